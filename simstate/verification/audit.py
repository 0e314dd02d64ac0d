"""Runs a task under watch, and lists the lines that could keep it from repeating."""

import math
from itertools import count

from simstate.vector.arguments import has_own_option
from simstate.vector.task_code import Line, TaskCode
from simstate.verification.lines import LineWatcher
from simstate.verification.ops import OpWatcher
from simstate.verification.report import Suspect
from simstate.verification.trial import Trial

_FEWEST_ENVS = 41  # larger than most axes that are not the envs'
_SET = "iterates over a set, whose order changes between processes; use a list, or sorted()"
_POSITION = "numbers the envs by position; to tell them apart, draw with per='env'"


class Audit:
    """An eager run of a trial, during which the task's lines and torch ops are watched.

    Any audit finds draws from global generators, loops over sets, and calls whose results vary.
    A `deep` one also finds changes of Python state, reads of uninitialised memory, and ops that do
    not treat rows alike. It is slow, and uses the torch backend, where every op can be seen.

    Attributes:
        draws_in_hooks: The lines that drew from a global generator once the env had been made.
    """

    def __init__(self, trial: Trial, deep: bool) -> None:
        self._trial = trial
        self._deep = deep
        self._is_built = False
        self._num_envs = _prime_from(max(trial.num_envs, _FEWEST_ENVS)) if deep else trial.num_envs
        self.draws_in_hooks: list[Suspect] = []
        self._draws_in_build: list[Suspect] = []
        self._others: list[Suspect] = []
        code = TaskCode(trial.entry_point.task)
        self._lines = LineWatcher(code, self._on_draw, self._on_change)
        self._ops = OpWatcher(code, self._on_draw, self._on_suspect, self._num_envs, poison=deep)

    def run(self) -> None:
        """Make an env, reset it, and take the trial's steps, all under watch."""
        trial = self._trial
        backend = "torch" if self._deep else trial.options.get("backend")
        uncompiled = {} if has_own_option(trial.entry_point.task, "compile") else {"compile": False}
        with self._lines.watching(), self._ops:
            env = trial.make(self._num_envs, backend=backend, graph=False, **uncompiled)
            self._is_built = True
            if self._deep:
                self._lines.task = env.task
                self._ops.probing = True
            env.reset(seed=trial.seed)
            for step in range(trial.steps):
                env.step(trial.action(env, step))
            env.close()

    @property
    def sets_of_names(self) -> list[list[str]]:
        """The sets of strings that the task iterated over, each in its order in this process."""
        found = self._lines.reader.sets.values()
        return [items for items in found if all(isinstance(item, str) for item in items)]

    def suspects(self, processes_differ: bool) -> list[Suspect]:
        """Return the lines of the most telling kinds that were found.

        Sound tasks have lines of the weaker kinds too, so those count only if there are no others.
        A set counts only if `processes_differ`.
        """
        reader = self._lines.reader
        sets = [Suspect(line, _SET) for line in reader.sets if processes_differ]
        varying = [Suspect(*call) for call in reader.calls.items()] + self._draws_in_build
        positions = [Suspect(line, _POSITION) for line in sorted(self._ops.positions)]
        found = (self.draws_in_hooks + self._others) or (sets + varying) or positions
        return list(dict.fromkeys(found))

    def _on_draw(self, line: Line, generator: str) -> None:
        found = self.draws_in_hooks if self._is_built else self._draws_in_build
        found.append(Suspect(line, f"draws from {generator}; use self.rng"))

    def _on_change(self, line: Line, path: str) -> None:
        cure = "keep state in a field, and draw from self.rng"
        whole = path.partition("[")[0]
        self._on_suspect(line, f"changes {whole}, which no reset or restore undoes; {cure}")

    def _on_suspect(self, line: Line, cause: str) -> None:
        self._others.append(Suspect(line, cause))


def _prime_from(least: int) -> int:
    """Return the first prime from `least` on, which is a size that no reshape makes by accident."""
    return next(n for n in count(least) if all(n % k for k in range(2, math.isqrt(n) + 1)))
