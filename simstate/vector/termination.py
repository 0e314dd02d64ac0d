"""Turns a task's outcome, the time limit and the faults into a step's results, in one launch."""

from typing import Any, NamedTuple

import torch
import warp as wp
from torch import Tensor

from simstate.compute.launch import MODULE, Launcher
from simstate.random.counters import Counters
from simstate.random.generator import Random
from simstate.vector.faults import VOID, Faults
from simstate.vector.nan_checks import NanChecks, check_results

wp.set_module_options(MODULE)

_NO_LIMIT = 2**63 - 1


class StepResults(NamedTuple):
    """What a step returns for each env, besides the observation and the task's info."""

    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    fault: Tensor
    resets: Tensor  # the envs that this step resets
    others: Tensor


@wp.kernel
def _conclude(
    observation_in: wp.array2d[float],
    reward_in: wp.array[float],
    terminated_in: wp.array[wp.bool],
    truncated_in: wp.array[wp.bool],
    reward_out: wp.array[float],
    terminated_out: wp.array[wp.bool],
    truncated_out: wp.array[wp.bool],
    fault_out: wp.array[int],
    resets_out: wp.array[wp.bool],
    others_out: wp.array[wp.bool],
    step_in: wp.array[wp.int64],
    first_limit_in: wp.array[wp.int64],
    later_limit: wp.int64,
    resets_at_once: int,
    awaits_reset_out: wp.array[wp.bool],
    state_in: wp.array2d[wp.int64],
    limits_in: wp.array2d[int],
    episode_in: wp.array[wp.int64],
    flags_out: wp.array[int],
    masks_out: wp.array2d[wp.bool],
    reports_out: wp.array[wp.int64],
) -> None:
    env, lane = wp.tid()
    awaited = step_in[env] == wp.int64(0)  # it has just been reset, so the step is of no episode
    reward = wp.where(awaited, 0.0, reward_in[env])
    # These loads come first, so that they overlap with those of the check.
    limit = wp.where(episode_in[env] == wp.int64(0), first_limit_in[env], later_limit)
    is_over = terminated_in[env]
    is_cut = truncated_in[env]
    is_late = step_in[env] >= limit
    flags = check_results(
        env, lane, reward, observation_in, state_in, limits_in, episode_in, flags_out, masks_out,
        reports_out,
    )  # fmt: skip
    if lane != 0:
        return
    fault = wp.where(awaited, 0, flags)
    failed = fault != 0
    live = not awaited and not failed
    terminated = failed or (live and is_over)
    truncated = live and (is_cut or is_late)
    done = terminated or truncated
    resets = awaited or (resets_at_once != 0 and done)

    reward_out[env] = wp.where(live, reward, 0.0)
    terminated_out[env] = terminated
    truncated_out[env] = truncated
    fault_out[env] = fault
    resets_out[env] = resets
    others_out[env] = not resets
    masks_out[VOID, env] = not live
    if awaits_reset_out:
        awaits_reset_out[env] = done


class TimeLimit:
    """The number of steps after which each env's episode is truncated.

    Attributes:
        first: That of each env's first episode, which `stagger` shortens.
        later: That of all the others.
    """

    def __init__(self, rng: Random, counters: Counters, length: int | None, stagger: bool) -> None:
        self._rng = rng
        self._counters = counters
        self._stagger = stagger
        self.later = _NO_LIMIT if length is None else min(length, _NO_LIMIT)
        self.first = torch.full_like(counters.step, self.later)

    def follow_seeds(self) -> None:
        """Draw the first episodes' lengths again, after seeds or global ids were written."""
        if self._stagger:
            self.first.copy_(self._rng.integers("\0stagger", 1, self.later + 1, per="env"))

    def is_reached(self) -> Tensor:
        """Return a mask of the envs that have taken all their steps."""
        counters = self._counters
        return counters.step >= torch.where(counters.episode == 0, self.first, self.later)


class Termination:
    """Decides which episodes end in a step, and which envs the step resets.

    `awaits_reset` is `None` except in next-step mode. A call sets it for the next step.
    """

    def __init__(
        self,
        limit: TimeLimit,
        counters: Counters,
        faults: Faults,
        nan_checks: NanChecks,
        resets_at_once: bool,
        awaits_reset: Tensor | None,
    ) -> None:
        fixed = (counters.step, limit.first, limit.later, int(resets_at_once), awaits_reset)
        self._launch = Launcher(_conclude, counters.step.device, (*fixed, *nan_checks.arguments))
        self._nan_checks = nan_checks
        self._dim = faults.dim

    def __call__(
        self, observation: Any, reward: Tensor, terminated: Tensor, truncated: Tensor
    ) -> StepResults:
        """Conclude a step in new tensors, and bring the faults' masks up to date.

        The `observation` is checked for NaN, unless it is `None`.
        """
        dtypes = (torch.float32, torch.bool, torch.bool, torch.int32, torch.bool, torch.bool)
        results = StepResults(*(reward.new_empty(reward.shape, dtype=dtype) for dtype in dtypes))
        columns = None if observation is None else self._nan_checks.columns(observation)
        self._launch(self._dim, columns, reward, terminated, truncated, *results)
        return results
