"""What every adapter needs of an env: time-outs, final observations and episode statistics."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from simstate.compute.tensors import as_tensor
from simstate.rl.statistics import Statistics, Totals
from simstate.scene.snapshot import Snapshot
from simstate.vector.env import TaskVectorEnv
from simstate.vector.results import Info, named_leaves, without_masks

Env = VectorEnv[Any, Any, Any]


@dataclass(frozen=True)
class Step:
    """Each has a row for every env. Where `done`, `observation` is of the next episode."""

    observation: Any
    final_observation: Any  # before any reset; after a fault, the last good one
    reward: Tensor
    terminated: Tensor  # by the task
    timed_out: Tensor  # cut off by a limit or a fault: the one case in which to bootstrap
    done: Tensor
    info: Info  # before any reset
    episode: Statistics


class Batch:
    """Resets `env` at once, with `seed`. `adapter` is its owner's name, for errors."""

    def __init__(self, env: Env, seed: int | None, adapter: str) -> None:
        core = getattr(env, "unwrapped", None)
        how = "gym.make_vec(id, num_envs, autoreset_mode='SameStep')"
        if not isinstance(core, TaskVectorEnv):
            raise TypeError(f"{adapter} wraps a simstate vector env, as from {how}; got {env!r}")
        if core.autoreset_mode is not AutoresetMode.SAME_STEP:
            raise ValueError(
                f"{adapter} needs an env that resets in the same step, as from {how}; this one "
                f"has autoreset_mode={core.autoreset_mode.value!r}"
            )
        self.env = env
        self.core = core
        self.action_space, self._first_choice = _from_zero(env.single_action_space, core.device)
        self.listener: Callable[[Step], None] | None = None
        self.restart(seed)

    def restart(self, seed: int | None, options: dict[str, Any] | None = None) -> None:
        observation, _ = self.env.reset(seed=seed, options=options)
        device = self.core.device
        if not all(isinstance(x, Tensor) for x in named_leaves({"": observation}).values()):
            raise TypeError(
                "an adapter needs the env's own tensors; leave out ArrayConversion and output="
            )
        self.observation = observation
        self.totals = Totals(self.core.num_envs, device)
        self._unclaimed = torch.ones(self.core.num_envs, dtype=torch.bool, device=device)

    def reset(self, mask: Tensor | None = None) -> Any:
        """For libraries that reset envs themselves. Waits for the device.

        An env that has just been reset keeps that episode, so that none is skipped.
        """
        mask = torch.ones_like(self._unclaimed) if mask is None else mask
        stale = mask & ~self._unclaimed
        if stale.any():
            self.observation, _ = self.env.reset(options={"reset_mask": stale})
            self.totals.clear(stale)
        self._unclaimed = self._unclaimed & ~mask
        return self.observation

    def step(self, actions: Any) -> Step:
        """Choices count from zero, as in `action_space`."""
        if self._first_choice is not None:
            actions = as_tensor(actions, self.core.device) + self._first_choice
        before = self.observation
        self.observation, reward, terminated, truncated, extras = self.env.step(actions)
        self._unclaimed = extras["_final_obs"]
        done = terminated | truncated
        info = without_masks(extras["final_info"])
        episode = self.totals.add(reward, terminated, done, info)
        # A terminal state is worth 0, so where rewards are costs a fault would pay.
        failed = episode["fault"]
        final = _last_good(failed, before, extras["final_obs"])
        terminated = terminated & ~failed
        ends = (terminated, done ^ terminated, done)
        step = Step(self.observation, final, reward, *ends, info, episode)
        if self.listener is not None:
            self.listener(step)
        return step

    def preview(self) -> tuple[Info, Statistics]:
        """What a step's `info` and `episode` look like. No wrapper sees it, and it is undone."""
        before = self.core.snapshot()
        _, reward, terminated, _, extras = self.core.runner.step_unobserved()
        self.core.restore(before)
        self.core.runner.reporter.forget()
        info = without_masks(extras["final_info"])
        totals = Totals(len(reward), reward.device)
        return info, totals.add(reward, terminated, terminated, info)

    def restore(self, snapshot: Snapshot, sums: Statistics) -> None:
        self.observation = self.core.restore(snapshot)
        self.totals.sums = sums


def _last_good(failed: Tensor, before: Any, final: Any) -> Any:
    """The final observation, with the one before it in the rows of the envs that failed."""
    if isinstance(final, dict):
        return {key: _last_good(failed, before[key], item) for key, item in final.items()}
    return torch.where(failed.view(-1, *[1] * (final.ndim - 1)), before, final)


def _from_zero(space: Any, device: torch.device) -> tuple[Any, Tensor | None]:
    """No library knows of a discrete space's `start`. Gives the space without it, and it."""
    if not np.any(start := getattr(space, "start", 0)):
        return space, None
    is_single = isinstance(space, spaces.Discrete)
    space = spaces.Discrete(space.n) if is_single else spaces.MultiDiscrete(space.nvec)
    return space, as_tensor(start, device)
