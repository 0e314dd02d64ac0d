"""Gives a learner an action space that it can take, and turns its actions into the env's."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from simstate.compute.tensors import as_tensor


class LearnerActions(NamedTuple):
    """The action space of one env as a learner sees it, and the way from a batch of it back."""

    space: Any
    to_env: Callable[[Any], Any]


def for_learner(space: Any, device: torch.device) -> LearnerActions:
    """Make a `Dict` into one `Box` of floats, and have a discrete space count from zero."""
    if isinstance(space, spaces.Dict):
        low, high = _bounds(space)
        flat = spaces.Box(low.astype(np.float32), high.astype(np.float32))
        return LearnerActions(flat, partial(_from_flat, _decoder(space, device), len(low), device))
    if not np.any(start := getattr(space, "start", 0)):
        return LearnerActions(space, lambda actions: actions)
    first = as_tensor(start, device)
    is_single = isinstance(space, spaces.Discrete)
    space = spaces.Discrete(space.n) if is_single else spaces.MultiDiscrete(space.nvec)
    return LearnerActions(space, lambda actions: as_tensor(actions, device) + first)


def for_each_agent(space: Any, device: torch.device) -> LearnerActions:
    """Do as `for_learner` with each agent's part of a `Dict`."""
    agents = {name: for_learner(inner, device) for name, inner in space.items()}
    return LearnerActions(
        spaces.Dict([(name, each.space) for name, each in agents.items()]),
        lambda actions: {name: each.to_env(actions[name]) for name, each in agents.items()},
    )


def best_choices(scores: Tensor, space: Any) -> Tensor:
    """Return the choice with the highest score for each entry of a `Discrete` or `MultiDiscrete`.

    `scores` has a column for every choice, and the result one for every entry, counted from zero.
    """
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    return torch.stack([each.argmax(dim=1) for each in scores.split(counts, dim=1)], dim=1)


def _bounds(space: Any) -> np.ndarray:
    """Return the lowest and the highest entries, in the order of Gymnasium's `flatten`."""
    if isinstance(space, spaces.Dict):
        return np.hstack([_bounds(inner) for inner in space.values()])
    if isinstance(space, spaces.Box):
        return np.stack([space.low.ravel(), space.high.ravel()])
    return np.outer([-1, 1], np.ones(spaces.flatdim(space)))


def _from_flat(
    decode: Callable[[Tensor], Any], width: int, device: torch.device, actions: Any
) -> Any:
    rows = as_tensor(actions, device, torch.float32, what="the action")
    if rows.shape[1:] != (width,):
        raise ValueError(
            f"the flattened Dict action must have shape (num_envs, {width}), "
            f"got {tuple(rows.shape)}"
        )
    return decode(rows)


def _decoder(space: Any, device: torch.device) -> Callable[[Tensor], Any]:
    """Make the function that turns a space's own columns of flat actions into actions of it."""
    if isinstance(space, spaces.Dict):
        ends = accumulate(map(spaces.flatdim, space.values()))
        parts = [
            (key, _decoder(inner, device), slice(end - spaces.flatdim(inner), end))
            for (key, inner), end in zip(space.items(), ends, strict=True)
        ]
        return lambda rows: {key: decode(rows[:, columns]) for key, decode, columns in parts}
    shape = (-1, *space.shape)
    if isinstance(space, spaces.MultiBinary):
        return lambda rows: (rows > 0).long().reshape(shape)
    if isinstance(space, spaces.Box):
        is_float = space.low.dtype.kind == "f"
        return lambda rows: (rows if is_float else rows.round().long()).reshape(shape)
    start = as_tensor(space.start, device)
    return lambda rows: best_choices(rows, space).reshape(shape) + start
