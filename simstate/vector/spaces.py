"""Infers the observation space, and checks actions against the action space."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from simstate.compute.tensors import as_tensor
from simstate.random.generator import Random
from simstate.vector.task import Task

_ACTION_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def infer_space(observation: Any) -> gym.Space[Any]:
    """Return the space of one env's row of an observation, with all that its dtype can hold."""
    if isinstance(observation, dict):
        return spaces.Dict([(key, infer_space(item)) for key, item in observation.items()])
    row = observation[0].cpu().numpy()
    if row.dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, row.shape, row.dtype)
    if row.dtype.kind == "b":
        return spaces.Box(0, 1, row.shape, row.dtype)
    return spaces.Box(np.iinfo(row.dtype).min, np.iinfo(row.dtype).max, row.shape, row.dtype)


def is_picture_shape(shape: Sequence[int]) -> bool:
    """Tell whether one env's row has the shape `(H, W, C)`, with `C` below `H` and `W`."""
    return len(shape) == 3 and shape[2] < min(shape[:2])


def action_space_of(task: Task) -> gym.Space[Any]:
    """Return a task's action space, and raise if it is not of a kind that an env can batch."""
    space = getattr(task, "action_space", None)
    if not isinstance(space, _ACTION_SPACES):
        raise TypeError(
            f"{type(task).__name__}.action_space must be the Box, Discrete, MultiDiscrete or "
            f"MultiBinary of one env, got {space!r}"
        )
    return space


def make_action_buffer(space: gym.Space[Any], num_envs: int, device: torch.device) -> Tensor:
    """Make a float32 or int64 buffer, filled with a valid action that is the same in every run."""
    if isinstance(space, spaces.Box):  # not zeros, which are no quaternion and no mass
        action = np.clip(np.full_like(space.low, 0.5), space.low, space.high)
    else:
        action = np.broadcast_to(getattr(space, "start", 0), space.shape or ())
    row = as_tensor(action, device, torch.float32 if action.dtype.kind == "f" else torch.int64)
    return row.expand(num_envs, *row.shape).clone(memory_format=torch.contiguous_format)


def check_actions(actions: Any, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Return actions as a tensor, and raise if they do not fit a buffer's shape and dtype."""
    tensor = as_tensor(actions, what="the action")
    if tensor.shape != shape:
        raise ValueError(f"the action must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
    if tensor.is_floating_point() and not dtype.is_floating_point:
        raise TypeError(f"the action space is discrete, so give integers; got {tensor.dtype}")
    return tensor


def random_actions(rng: Random, space: Any) -> Tensor:
    """Draw actions uniformly. An open end of a Box is cut off 1 beyond zero or the other end."""
    if not isinstance(space, spaces.Box):
        start = getattr(space, "start", 0)
        binary = isinstance(space, spaces.MultiBinary)
        count = 2 if binary else space.nvec if hasattr(space, "nvec") else space.n
        return rng.integers("action", start, start + count, shape=space.shape)
    low = np.where(space.bounded_below, space.low, np.minimum(space.high, 0) - 1)
    high = np.where(space.bounded_above, space.high, np.maximum(space.low, 0) + 1)
    if low.dtype.kind == "f":
        return rng.uniform("action", low, high)
    return rng.integers("action", low, high.astype(np.int64) + 1)
