"""Converts Python values to JSON and back, as part of the formats of recordings and checkpoints.

A value of a type that JSON lacks becomes a dict whose one key names that type.
"""

import math
import os
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from simstate.geometry.pose import Pose
from simstate.storage.files import Arrays


def encode(value: Any, arrays: Arrays | None = None, name: str = "") -> Any:
    """Return a value in a form that JSON can hold, or raise `TypeError` if it has none.

    With `arrays`, each array goes there, under `name` and the keys on the way to it.
    """
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if type(value) is float and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [encode(item, arrays, f"{name}/{i}") for i, item in enumerate(value)]
    if type(value) is tuple:
        return {"tuple": encode(list(value), arrays, name)}
    if type(value) in (dict, OrderedDict):
        return {"dict": [[encode(k), encode(x, arrays, f"{name}/{k}")] for k, x in value.items()]}
    if isinstance(value, os.PathLike):
        return {"path": Path(value).as_posix()}
    if isinstance(value, Pose):
        return {"pose": encode(value.raw_pose, arrays, name)}
    if isinstance(value, torch.Tensor):
        return {"tensor": encode(value.detach().cpu().numpy(), arrays, name)}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        if arrays is None:
            return {"array": [value.dtype.name, value.shape, encode(value.ravel().tolist())]}
        arrays[name] = value
        return {"stored": name}
    where = f", which is at {name}" if arrays is not None else ""
    raise TypeError(f"JSON cannot hold {type(value).__name__}{where}")


def decode(value: Any, arrays: Arrays | None = None) -> Any:
    """Undo `encode`, with the `arrays` that it filled. Tensors come back on the CPU."""
    if not isinstance(value, dict):
        return [decode(item, arrays) for item in value] if isinstance(value, list) else value
    ((kind, content),) = value.items()
    makers: dict[str, Any] = {
        "float": float,
        "tuple": tuple,
        "dict": dict,
        "path": Path,
        "pose": Pose.from_raw,
        "tensor": torch.from_numpy,
        "array": lambda array: np.array(array[2], array[0]).reshape(array[1]),
        "stored": (arrays or {}).__getitem__,
    }
    return makers[kind](decode(content, arrays))
