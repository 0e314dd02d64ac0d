"""Hands each batch of episodes its rows of the reset options."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from gymnasium.error import ResetNeeded
from torch import Tensor

from simstate.compute.tensors import as_tensor
from simstate.geometry.pose import Pose
from simstate.vector.env import TaskVectorEnv


class EpisodeOptions:
    """Reset options, each with a row for every episode or one for all."""

    def __init__(
        self, options: Mapping[str, Any] | None, episodes: int, env: TaskVectorEnv
    ) -> None:
        options = {} if options is None else options
        if not isinstance(options, Mapping):
            raise TypeError(f"options must be a dict, got {type(options).__name__}")
        if "reset_mask" in options:
            raise ValueError("evaluate resets every env, so its options cannot have a reset_mask")
        self._env = env
        self._rows = {
            name: _rows_of(name, value, episodes, env)
            for name, value in options.items()
            if value is not None
        }

    def of_batch(self, first: int, count: int) -> dict[str, Tensor]:
        """Return a row for each env: those of `count` episodes from `first`, and then the last."""
        rows = torch.arange(self._env.num_envs, device="cpu").clamp(max=count - 1) + first
        return {name: value[rows] for name, value in self._rows.items()}


def _rows_of(name: str, value: Any, episodes: int, env: TaskVectorEnv) -> Tensor:
    """Return an option's value with a row for each episode.

    Its length cannot tell one goal of three numbers from the scalars of three episodes. So the env
    is asked whether it takes the whole value as each env's row, in a reset that selects none.
    """
    raw = value.raw_pose if isinstance(value, Pose) else value
    tensor = as_tensor(raw, what=f"the option {name!r}")
    row = tensor.to(env.device, torch.float32 if tensor.is_floating_point() else tensor.dtype)
    none = torch.zeros(env.num_envs, dtype=torch.bool, device=env.device)
    try:
        with suppress(ResetNeeded):  # which comes after the options were checked
            env.reset(options={name: row.expand(env.num_envs, *row.shape), "reset_mask": none})
    except ValueError as error:
        if tensor.ndim and len(tensor) in (1, episodes):
            return tensor.expand(episodes, *tensor.shape[1:])
        if not tensor.ndim:
            raise
        raise ValueError(
            f"the option {name!r} needs a row for each of the {episodes} episodes, or one for all, "
            f"and has shape {tuple(tensor.shape)}. Given to each env, it is refused: {error}"
        ) from None
    return tensor.expand(episodes, *tensor.shape)
