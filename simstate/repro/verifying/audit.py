"""Runs a task under watch, and lists the lines that could keep it from repeating."""

import math
from itertools import count
from typing import Any

from simstate.repro.verifying.lines import LineWatcher
from simstate.repro.verifying.ops import OpWatcher
from simstate.repro.verifying.report import Suspect
from simstate.repro.verifying.trial import Trial
from simstate.vector.blame import Line, TaskCode

_FEWEST_ENVS = 41  # larger than most axes that are not the envs'


class Audit:
    """It runs eagerly and on the torch backend, where every op can be seen.

    Any audit finds draws and sets. A `deep` one, which is slow, finds the rest.
    """

    def __init__(self, trial: Trial, deep: bool) -> None:
        self._trial, self._deep = trial, deep
        self._found: dict[Suspect, None] = {}
        self._is_built = False
        self.draws_in_hooks: list[Suspect] = []
        code = TaskCode(trial.entry_point.task)
        self._lines = LineWatcher(code, self._draws, self._changes)
        self._ops = OpWatcher(code, self._draws, self._suspect, poison=deep)

    def run(self) -> None:
        trial = self._trial
        num_envs = _prime_from(max(trial.num_envs, _FEWEST_ENVS)) if self._deep else trial.num_envs
        with self._lines.watching(), self._ops:
            env = trial.make(num_envs, backend="torch", graph=False)
            self._is_built = True
            if self._deep:
                self._lines.task, self._ops.num_envs = env.task, num_envs
            env.reset(seed=trial.seed)
            for step in range(trial.steps):
                env.step(trial.action(env, step))
            env.close()

    @property
    def sets_of_names(self) -> list[list[str]]:
        found: Any = self._lines.sets.found.values()
        return [items for items in found if all(isinstance(item, str) for item in items)]

    @property
    def suspects(self) -> list[Suspect]:
        cause = (
            "iterates over a set, whose order changes between processes; use a list, or sorted()"
        )
        return [*self._found, *(Suspect(line, cause) for line in self._lines.sets.found)]

    def _draws(self, line: Line, generator: str) -> None:
        suspect = Suspect(line, f"draws from {generator}; use self.rng")
        self._found[suspect] = None
        if self._is_built and suspect not in self.draws_in_hooks:
            self.draws_in_hooks.append(suspect)

    def _changes(self, line: Line, path: str) -> None:
        whole = path.partition("[")[0]
        self._suspect(line, f"changes {whole}, which no reset or restore undoes; use add_field")

    def _suspect(self, line: Line, cause: str) -> None:
        self._found[Suspect(line, cause)] = None


def _prime_from(least: int) -> int:
    """No reshape makes an axis of a prime size by accident."""
    return next(n for n in count(least) if all(n % k for k in range(2, math.isqrt(n) + 1)))
