"""Scales observations and rewards by their running statistics."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from simstate.compute.options import positive_number
from simstate.compute.streams import is_capturing
from simstate.vector.agents import AGENTS
from simstate.vector.results import Info, Transition
from simstate.vector.spaces import is_picture_shape
from simstate.wrappers.base import TensorWrapper

_FIRST_COUNT = 1e-4  # the weight of the first mean and variance, as in Gymnasium
_SMALLEST_FLOAT_PICTURE = 16  # a smaller array of several channels is likelier a history of points


class RunningMeanStd:
    """The running mean and variance of each entry of a tensor.

    Attributes:
        mean: The means, as float64 of the tensor's shape.
        var: The variances, likewise.
        count: The number of values that each entry has taken in, likewise. It starts at 0.0001.
    """

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self.mean = torch.zeros(shape, dtype=torch.float64, device=device)
        self.var = self.mean + 1
        self.count = self.mean + _FIRST_COUNT

    def update(self, rows: Tensor, mask: Tensor | None = None) -> None:
        """Take in a batch of values, except those that are not finite, which would stay for good.

        Args:
            rows: The values, of shape `(num_envs, *mean.shape)`.
            mask: Which rows count, as bools of shape `(num_envs,)`. By default all do.
        """
        included = rows.isfinite()
        if mask is not None:
            included = included & mask.view(-1, *[1] * self.mean.ndim)
        deviations = torch.where(included, rows - self.mean[None], 0)
        total = self.count + included.sum(dim=0)
        shift = deviations.sum(dim=0) / total
        squares = self.var * self.count + deviations.square().sum(dim=0)
        self.mean = _replace(self.mean, self.mean + shift)
        self.var = _replace(self.var, squares / total - shift.square())
        self.count = _replace(self.count, total)


def _replace(old: Tensor, new: Tensor) -> Tensor:
    """Return `new`, but in a CUDA graph copy it into `old`, where the next replay reads it."""
    return old.copy_(new) if is_capturing(new.device) else new


def _held(statistics: Any) -> list[Any]:
    """List the tensors of some statistics, or of a dict of them."""
    if isinstance(statistics, dict):
        return [tensor for each in statistics.values() for tensor in _held(each)]
    return [statistics.mean, statistics.var, statistics.count]


def _is_picture(space: Any) -> bool:
    """Tell whether a space is of pictures, and not of a small history of points."""
    if not is_picture_shape(space.shape or ()):
        return False
    *sides, channels = space.shape
    may_be_points = channels > 1 and np.issubdtype(space.dtype, np.floating)
    return not (may_be_points and min(sides) < _SMALLEST_FLOAT_PICTURE)


class NormalizeObservation(TensorWrapper):
    """A wrapper that scales each entry of the observation to a mean of 0 and a variance of 1.

    The statistics are of all envs and steps so far, and the result is float32. Of a dict it scales
    the float tensors. A same-step `final_obs` is scaled too. Pictures, of shape `(H, W, C)`, are
    left as they are.

    Args:
        env: A simstate vector env that gives tensors, in any autoreset mode.
        epsilon: A small number that is added to the variance.

    Attributes:
        obs_rms: The running `mean`, `var` and `count`, as float64 tensors in the shape of one env's
            observation. For a dict observation it is a dict of such statistics, and for a lone
            picture it is an empty one.
        update_running_mean: Whether the statistics are updated. Set it to `False` to evaluate.
    """

    capturable = True

    def __init__(self, env: VectorEnv[Any, Any, Any], epsilon: float = 1e-8) -> None:
        super().__init__(env)
        self.epsilon = positive_number("epsilon", epsilon)
        self.update_running_mean = True
        self.single_observation_space, self.obs_rms = self._prepare(env.single_observation_space)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        """Reset the env, and scale its observation. Only restarted envs update the statistics."""
        observation, info = self.env.reset(seed=seed, options=options)
        mask = self._reset_mask(options)
        return self._scale(observation, self.obs_rms, self.update_running_mean, mask), info

    def step(self, actions: Any) -> Transition:
        """Step the env, update the statistics, and scale its observation."""
        self._core.runner.assume(self._settings)
        observation, reward, terminated, truncated, info = self.env.step(actions)
        observation = self._scale(observation, self.obs_rms, self.update_running_mean)
        if "final_obs" in info:
            info = info | {"final_obs": self._scale(info["final_obs"], self.obs_rms)}
        return observation, reward, terminated, truncated, info

    def restore(self, *arguments: Any, **options: Any) -> Any:
        """Restore the env, and scale its observation. The statistics stay as they are."""
        return self._scale(super().restore(*arguments, **options), self.obs_rms)

    def _settings(self) -> list[Any]:
        return [self.epsilon, self.update_running_mean, *_held(self.obs_rms)]

    def _prepare(self, space: Any) -> tuple[Any, Any]:
        """Return the space of the scaled observation, and new statistics for it."""
        if _is_picture(space):
            return space, {}
        if not isinstance(space, spaces.Dict):
            scaled = spaces.Box(-np.inf, np.inf, space.shape, np.float32)
            return scaled, RunningMeanStd(space.shape, self.device)
        entries = dict(space.items())
        statistics = {}
        for key, entry in space.items():
            is_scaled = isinstance(entry, spaces.Dict) or np.issubdtype(entry.dtype, np.floating)
            if is_scaled and not _is_picture(entry):
                entries[key], statistics[key] = self._prepare(entry)
        return spaces.Dict(list(entries.items())), statistics

    def _scale(self, rows: Any, rms: Any, update: bool = False, mask: Tensor | None = None) -> Any:
        if isinstance(rms, dict):
            scaled = {key: self._scale(rows[key], rms[key], update, mask) for key in rms}
            return rows | scaled if scaled else rows
        rows = rows.double()
        if update:
            rms.update(rows, mask)
        return ((rows - rms.mean) / (rms.var + self.epsilon).sqrt()).float()


class NormalizeReward(TensorWrapper):
    """A wrapper that divides rewards by the standard deviation of the discounted returns so far.

    If the task has several agents, their own rewards in the info are divided by the same number.

    Args:
        env: A simstate vector env that gives tensors.
        gamma: The discount, from 0 to 1.
        epsilon: A small number that is added to the variance.

    Attributes:
        return_rms: The running `mean`, `var` and `count` of the returns, as float64 tensors of
            shape `()`.
        accumulated_reward: Each env's discounted return, as float64 of shape `(num_envs,)`.
        update_running_mean: Whether the statistics are updated. Set it to `False` to evaluate.
    """

    capturable = True
    accumulated_reward: Tensor
    _live: Tensor  # false for an env whose next step only resets it

    def __init__(
        self, env: VectorEnv[Any, Any, Any], gamma: float = 0.99, epsilon: float = 1e-8
    ) -> None:
        super().__init__(env)
        self.gamma = positive_number("gamma", gamma, or_zero=True)
        if self.gamma > 1:
            raise ValueError(f"gamma must be at most 1, got {gamma}")
        self.epsilon = positive_number("epsilon", epsilon)
        self.update_running_mean = True
        self.return_rms = RunningMeanStd((), self.device)
        self._forget_returns()

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        """Reset the env, and clear every env's discounted return, even after a partial reset."""
        result = self.env.reset(seed=seed, options=options)
        self._forget_returns()
        return result

    def step(self, actions: Any) -> Transition:
        """Step the env, update the statistics, and scale its rewards, which stay float32."""
        self._core.runner.assume(self._settings)
        observation, reward, terminated, truncated, info = self.env.step(actions)
        returns = self.gamma * self.accumulated_reward.masked_fill(terminated, 0) + reward
        returns = torch.where(self._live, returns, self.accumulated_reward)
        if self.update_running_mean:
            self.return_rms.update(returns, self._live)
        done = terminated | truncated
        if self._resets_in_same_step:
            returns = returns.masked_fill(done, 0)
        else:
            self._live = _replace(self._live, ~done)
        self.accumulated_reward = _replace(self.accumulated_reward, returns)
        scale = (self.return_rms.var + self.epsilon).sqrt()
        if self._core.task.possible_agents:
            info = self._scale_agents(info, scale)
        return observation, reward / scale, terminated, truncated, info

    def _scale_agents(self, info: Info, scale: Tensor) -> Info:
        """Return the info with each agent's reward divided by `scale`."""
        agents = dict(info[AGENTS])
        for name in self._core.task.possible_agents:
            agents[name] = agents[name] | {"reward": agents[name]["reward"] / scale}
        info = info | {AGENTS: agents}
        if "final_info" in info:
            info["final_info"] = self._scale_agents(info["final_info"], scale)
        return info

    def _forget_episodes(self, mask: Tensor, awaits_reset: Tensor) -> None:
        self.accumulated_reward = self.accumulated_reward.masked_fill(mask, 0)
        self._live = torch.where(mask, ~awaits_reset, self._live)

    def _forget_returns(self) -> None:
        self.accumulated_reward = self._zeros()
        self._live = ~self._zeros(torch.bool)

    def _settings(self) -> list[Any]:
        numbers = [self.gamma, self.epsilon, self.update_running_mean]
        return [*numbers, self.accumulated_reward, self._live, *_held(self.return_rms)]
