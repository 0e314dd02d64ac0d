"""Checks a task's action space, and holds actions of it: one tensor, or nested dicts of them."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from simstate.compute.tensors import as_tensor
from simstate.random.generator import Random
from simstate.vector.results import named_leaves
from simstate.vector.task import Task

ACTION = "action"  # the name of a lone tensor, and the folder of a dict's tensors
_AT_FIRST = 0.5  # what a new buffer's actions are nearest to. Zeros are no quaternion
_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def action_space_of(task: Task) -> gym.Space[Any]:
    """Return a task's action space, and raise if it is not of a kind that an env can batch."""
    space: Any = getattr(task, "action_space", None)
    _check_space(space, f"{type(task).__name__}.action_space")
    return space


class ActionBuffer:
    """Tensors for the actions of a space, which stay in place so that a graph can read them.

    At first they hold a valid action that is the same in every run.

    Args:
        space: The action space of one env.
        leading: The axes before those of one action, such as `(num_envs,)`.
        device: The device of the tensors.

    Attributes:
        value: A float32 or int64 tensor, or for a `Dict` space nested dicts of them.
        parts: The same tensors by name: "action", or paths such as "action/left/gripper".
        choices: For each part whose space is discrete, the first choice of every entry and the
            number after its last, along a further axis of two.
    """

    def __init__(
        self, space: gym.Space[Any], leading: tuple[int, ...], device: torch.device
    ) -> None:
        self._leading = leading
        self._first = nearest_actions(space, _AT_FIRST, (), device)
        self.value = nearest_actions(space, _AT_FIRST, leading, device)
        self.parts: dict[str, Tensor] = named_leaves({ACTION: self.value})
        self.choices = dict(_named_choices(space, ACTION))

    def check(self, actions: Any, leading: tuple[int, ...] | None = None) -> Any:
        """Return actions as tensors, and raise if their keys, shapes or dtypes do not fit.

        `leading` are the actions' axes before those of one action, if they are not the buffer's.
        """
        leading = self._leading if leading is None else leading
        return _check(actions, self.value, leading, len(self._leading), "the action")

    def write(self, actions: Any) -> None:
        """Copy in actions that fit, such as `check` returns."""
        _copy(actions, self.value)

    def clear(self) -> None:
        """Go back to the valid action that they held at first."""
        self.write(self._first)


def nearest_actions(
    space: Any, number: float, leading: tuple[int, ...], device: torch.device
) -> Any:
    """Make actions whose `Box` entries are nearest to `number`, with each first discrete choice."""
    if isinstance(space, spaces.Dict):
        return {key: nearest_actions(x, number, leading, device) for key, x in space.items()}
    if isinstance(space, spaces.Box):
        action = np.clip(np.full_like(space.low, number), space.low, space.high)
    else:
        action = np.broadcast_to(getattr(space, "start", 0), space.shape or ())
    row = as_tensor(action, device, torch.float32 if action.dtype.kind == "f" else torch.int64)
    return row.expand((*leading, *row.shape)).clone(memory_format=torch.contiguous_format)


def random_steps(rng: Random, space: Any, limit: int | None = None) -> Iterator[Any]:
    """Yield the `random_actions` of steps 0, 1, 2 and so on, to each of which it moves `rng`."""
    for step in itertools.count():
        rng.seek(step=torch.full((), step, device=rng.device))
        yield random_actions(rng, space, limit=limit)


def random_actions(rng: Random, space: Any, name: str = ACTION, limit: int | None = None) -> Any:
    """Draw actions uniformly. An open end of a Box is cut off 1 beyond zero or the other end.

    A `limit` cuts off both ends of a Box at that distance from zero.
    """
    if isinstance(space, spaces.Dict):
        return {key: random_actions(rng, x, f"{name}/{key}", limit) for key, x in space.items()}
    if not isinstance(space, spaces.Box):
        return rng.integers(name, *_choices_of(space), shape=space.shape)
    low = np.where(space.bounded_below, space.low, np.minimum(space.high, 0) - 1)
    high = np.where(space.bounded_above, space.high, np.maximum(space.low, 0) + 1)
    if limit is not None:
        low, high = np.clip([low, high], -limit, limit)
    if low.dtype.kind == "f":
        return rng.uniform(name, low, high)
    return rng.integers(name, low, high.astype(np.int64) + 1)


def _choices_of(space: Any) -> tuple[Any, Any]:
    """Return the first choice of a discrete space, and the number after its last."""
    start = getattr(space, "start", 0)
    binary = isinstance(space, spaces.MultiBinary)
    return start, start + (2 if binary else space.nvec if hasattr(space, "nvec") else space.n)


def _named_choices(space: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(space, spaces.Dict):
        for key, inner in space.items():
            yield from _named_choices(inner, f"{name}/{key}")
    elif not isinstance(space, spaces.Box):
        ends = [np.broadcast_to(end, space.shape) for end in _choices_of(space)]
        yield name, np.stack(ends, axis=-1, dtype=np.int64)


def _check_space(space: Any, what: str) -> None:
    if isinstance(space, _LEAVES):
        return
    if not isinstance(space, spaces.Dict):
        raise TypeError(
            f"{what} must be the Box, Discrete, MultiDiscrete or MultiBinary of one env, or a "
            f"gymnasium.spaces.Dict of them, got {space!r}"
        )
    if not space:
        raise ValueError(f"{what} is an empty Dict; give it at least one key")
    for key, inner in space.items():
        if not isinstance(key, str) or "/" in key or key in ("", "."):
            raise ValueError(f"{what} cannot have the key {key!r}; use a name without '/'")
        _check_space(inner, f"{what}[{key!r}]")
        if 0 in (inner.shape or ()):
            raise ValueError(f"{what}[{key!r}] has no entries; leave it out")


def _check(actions: Any, buffer: Any, leading: tuple[int, ...], axes: int, what: str) -> Any:
    """Check actions against a buffer whose first `axes` stand for `leading`."""
    if isinstance(buffer, dict):
        if not isinstance(actions, Mapping):
            raise TypeError(
                f"{what} must be a dict with the keys {list(buffer)}, got {type(actions).__name__}"
            )
        if actions.keys() != buffer.keys():
            raise ValueError(f"{what} must have the keys {list(buffer)}, got {list(actions)}")
        return {
            k: _check(actions[k], x, leading, axes, f"{what}[{k!r}]") for k, x in buffer.items()
        }
    tensor = as_tensor(actions, what=what)
    if tensor.shape != (shape := (*leading, *buffer.shape[axes:])):
        raise ValueError(f"{what} must have shape {shape}, got {tuple(tensor.shape)}")
    if tensor.is_floating_point() and not buffer.is_floating_point():
        raise TypeError(f"the space of {what} is discrete, so give integers; got {tensor.dtype}")
    return tensor


def _copy(actions: Any, buffer: Any) -> None:
    if isinstance(buffer, dict):
        for key, item in buffer.items():
            _copy(actions[key], item)
    else:
        buffer.copy_(actions)
