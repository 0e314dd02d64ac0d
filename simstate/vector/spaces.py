"""Infers the observation space."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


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
