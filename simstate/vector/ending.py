"""Turns a task's outcome, the time limit and the faults into a step's results, in one launch."""

from typing import NamedTuple

import torch
import warp as wp
from torch import Tensor

from simstate.compute.launch import MODULE, Launcher
from simstate.random.generator import Random
from simstate.vector.faults import Faults

wp.set_module_options(MODULE)

_NO_LIMIT = 2**63 - 1


class Verdict(NamedTuple):
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    fault: Tensor
    resets: Tensor  # the envs that this step resets
    others: Tensor


@wp.kernel
def _conclude(
    reward_in: wp.array[float],
    terminated_in: wp.array[wp.bool],
    truncated_in: wp.array[wp.bool],
    reward_out: wp.array[float],
    terminated_out: wp.array[wp.bool],
    truncated_out: wp.array[wp.bool],
    fault_out: wp.array[int],
    resets_out: wp.array[wp.bool],
    others_out: wp.array[wp.bool],
    flags_in: wp.array[int],
    episode_in: wp.array[wp.int64],
    step_in: wp.array[wp.int64],
    first_limit_in: wp.array[wp.int64],
    later_limit: wp.int64,
    resets_at_once: int,
    awaits_reset_out: wp.array[wp.bool],
) -> None:
    env = wp.tid()
    awaited = False  # then the step is of no episode
    if awaits_reset_out:
        awaited = awaits_reset_out[env]
    fault = wp.where(awaited, 0, flags_in[env])
    failed = fault != 0
    live = not awaited and not failed
    limit = wp.where(episode_in[env] == wp.int64(0), first_limit_in[env], later_limit)
    terminated = failed or (live and terminated_in[env])
    truncated = live and (truncated_in[env] or step_in[env] >= limit)
    done = terminated or truncated
    resets = awaited or (resets_at_once != 0 and done)

    reward_out[env] = wp.where(live, reward_in[env], 0.0)
    terminated_out[env] = terminated
    truncated_out[env] = truncated
    fault_out[env] = fault
    resets_out[env] = resets
    others_out[env] = not resets
    if awaits_reset_out:
        awaits_reset_out[env] = done


class Ending:
    """`awaits_reset` is `None` except in next-step mode. A call sets it for the next step."""

    def __init__(
        self,
        rng: Random,
        faults: Faults,
        length: int | None,
        stagger: bool,
        resets_at_once: bool,
        awaits_reset: Tensor | None,
    ) -> None:
        self._rng, self._stagger, cursor = rng, stagger, rng._cursor
        self._length = _NO_LIMIT if length is None else min(length, _NO_LIMIT)
        self._first_limit = torch.full_like(cursor.step, self._length)
        counters = (faults.flags, cursor.episode, cursor.step, self._first_limit)
        fixed = (*counters, self._length, int(resets_at_once), awaits_reset)
        self._launch = Launcher(_conclude, rng.device, fixed)

    def follow_seeds(self) -> None:
        """Called when seeds or global ids were written."""
        if self._stagger:
            self._first_limit.copy_(self._rng.integers("\0stagger", 1, self._length + 1, per="env"))

    def __call__(self, reward: Tensor, terminated: Tensor, truncated: Tensor) -> Verdict:
        """The tensors returned are new."""
        dtypes = (torch.float32, torch.bool, torch.bool, torch.int32, torch.bool, torch.bool)
        verdict = Verdict(*(reward.new_empty(reward.shape, dtype=dtype) for dtype in dtypes))
        self._launch((len(reward),), reward, terminated, truncated, *verdict)
        return verdict
