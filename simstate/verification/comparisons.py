"""The ways in which a task is run against itself.

Each comparison returns its first difference from the plain run, or `None`, or raises `Skipped`.
"""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils import deterministic

from simstate.compute.tensors import tensors_in
from simstate.engines.guarantee import Guarantee
from simstate.storage.files import under
from simstate.vector.env import TaskVectorEnv
from simstate.vector.faults import NOT_FINITE
from simstate.verification.fresh import FreshRuns
from simstate.verification.report import Skipped
from simstate.verification.trial import Trace, Trial, first_difference, starting_quantities

Comparison = Callable[[], str | None]


class Comparisons:
    """The comparisons of a trial with its plain run, which it makes in `env` and then closes that.

    Attributes:
        overflows: A description of each capacity that overflowed in the plain run.
    """

    def __init__(self, trial: Trial, env: TaskVectorEnv) -> None:
        self._trial = trial
        self._scene = env.scene
        self._has_graph = env.graph
        self._expected = trial.start(env) | trial.play(env, range(trial.steps))
        describe = env.scene.simulation.engine.overflows.describe
        self.overflows = [describe(k, f"env {x[0]}") for k, x in env.scene.overflows().items()]
        env.close()
        infos = [under("info/", now) for step, now in self._expected.items() if step]
        faults = np.array([info["fault"] for info in infos])
        self._nans = np.argwhere(faults & NOT_FINITE)  # rows of the step less one, and the env

    @property
    def notes(self) -> list[str]:
        """The report's note on the first episode that a NaN ended, if there was one."""
        return [f"NaN ended an episode at step {i + 1}, env {env}." for i, env in self._nans[:1]]

    def in_this_process(self) -> dict[str, Comparison]:
        """Return the comparisons that need no other process, by their names in the report."""
        other = "torch" if self._scene.backend == "warp" else "warp"
        comparisons = {
            "twice": self._rerun,
            "alone": self._alone,
            "at another position": self._shifted,
            "with other neighbours": self._neighbours,
            "on the other backend": lambda: self._rerun(backend=other),
            "with torch's deterministic flag": lambda: self._deterministic(fill=False),
            "without the graph": self._eager,
            "through snapshot and restore": self._restored,
            "after a reset": self._reused,
            "with poisoned memory": lambda: self._deterministic(fill=True),
        }
        if self.overflows:
            comparisons = dict.fromkeys(comparisons, _skip_after_overflow)
        return {"without faults": self._faults} | comparisons

    def in_fresh_processes(self, runs: FreshRuns) -> str | None:
        """Compare the runs of other processes."""
        if self.overflows:
            _skip_after_overflow()
        return next(filter(None, map(self._compare, runs.traces())), None)

    def _compare(self, trace: Trace, envs: range | None = None, shift: int = 0) -> str | None:
        return first_difference(self._expected, trace, envs or range(self._trial.num_envs), shift)

    def _faults(self) -> str | None:
        """Fail at an overflow, or at a NaN in every env. An odd NaN repeats like anything else."""
        found = list(self.overflows)
        if len(set(self._nans[:, 1])) == self._trial.num_envs:
            found.append("NaN ended an episode in every env, which leaves little to compare")
        return "; ".join(found) or None

    def _rerun(self, **changes: Any) -> str | None:
        return self._compare(self._trial.run(self._trial.make(**changes)))

    def _eager(self) -> str | None:
        if not self._has_graph:
            raise Skipped("there is no CUDA graph: the plain run is eager already")
        return self._rerun(graph=False)

    def _deterministic(self, fill: bool) -> str | None:
        with torch_flags(on=True, fill=fill):
            return self._rerun()

    def _alone(self) -> str | None:
        """Compare two of the envs, each in a batch of one."""
        count = self._need_a_batch()
        positions = sorted({count // 3, count - 1})  # a CPU takes the last rows of a tensor apart
        return next(filter(None, (self._part(1, position) for position in positions)), None)

    def _shifted(self) -> str | None:
        """Compare a batch of the same size, in which the envs have other positions."""
        count = self._need_a_batch()
        return self._part(count, max(count // 3, 1))

    def _part(self, num_envs: int, shift: int) -> str | None:
        """Compare a batch of `num_envs` that begins with the plain run's env `shift`."""
        trace = self._trial.run(self._trial.make(num_envs, shift))
        shared = range(shift, min(shift + num_envs, self._trial.num_envs))
        return self._compare(trace, shared, shift)

    def _neighbours(self) -> str | None:
        """Compare the even envs, while the odd ones get other actions, seeds and reset times."""
        count = self._need_a_batch()
        trial = self._trial
        env = trial.make()
        positions = torch.arange(count, device=env.device)
        is_odd = positions % 2 == 1

        def policy(step: int) -> Any:
            due = is_odd & ((positions + step) % 7 == 1)
            env.reset(seed=step, options={"reset_mask": due, "episode": 1})
            action = trial.action(env, step)
            others = tensors_in(trial.action(env, step, other=True))
            for tensor, other in zip(tensors_in(action), others, strict=True):
                tensor[is_odd] = other[is_odd]
            return action

        return self._compare(trial.run(env, policy), range(0, count, 2))

    def _restored(self) -> str | None:
        """Compare the steps after a restore, in the env that had gone on and in a new one."""
        trial = self._trial
        middle = trial.steps // 3
        with closing(trial.make()) as env, closing(trial.make()) as new:
            trial.start(env)
            trial.play(env, range(middle))
            snapshot = env.snapshot()
            rest = range(middle, trial.steps)
            expected = self._expected[middle]
            trial.play(env, rest)
            for each in (env, new):
                restored = starting_quantities(each, each.restore(snapshot))
                restored = {name: x for name, x in restored.items() if name in expected}
                if found := self._compare({middle: restored} | trial.play(each, rest)):
                    return found
        return None

    def _reused(self) -> str | None:
        """Compare a run in an env that has played another seed, of which a reset leaves nothing.

        Parameters are inputs, so they are put back first.
        """
        trial = self._trial
        env = trial.make()
        parameters = {each: each.value for each in env.scene.parameters.values()}
        env.reset(seed=trial.seed ^ 1)
        trial.play(env, range(trial.steps), lambda step: trial.action(env, step, other=True))
        for parameter, value in parameters.items():
            parameter.set(value)
        return self._compare(trial.run(env))

    def _need_a_batch(self) -> int:
        """Return the number of envs, or skip unless there are several that must be independent."""
        scene = self._scene
        if scene.num_envs == 1:
            raise Skipped("it needs num_envs of at least 2")
        if scene.guarantee is not Guarantee.BATCH_INVARIANT:
            raise Skipped(f"the guarantee is only {scene.guarantee.name}: {scene.guarantee_reason}")
        return scene.num_envs


def _skip_after_overflow() -> NoReturn:
    raise Skipped("which episodes an overflow ends depends on the batch and its past")


@contextmanager
def torch_flags(on: bool, fill: bool = False) -> Iterator[None]:
    """Turn torch's deterministic algorithms on or off for a while.

    With `fill`, torch fills new memory with NaN, and integers with their maximum.
    """
    was_on = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    filled = deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(on, warn_only=True)
    deterministic.fill_uninitialized_memory = fill  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warned_only)
        deterministic.fill_uninitialized_memory = filled  # type: ignore[attr-defined]
