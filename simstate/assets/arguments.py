"""Checks the poses, sizes and colours that a builder is given."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from simstate.compute.options import positive_number
from simstate.compute.tensors import CPU, as_tensor
from simstate.geometry.pose import Pose, in_wxyz

Placement = tuple[np.ndarray, np.ndarray]  # a position, and a unit wxyz quaternion


def resolve_placement(pose: Any) -> Placement:
    """Check one pose, and return its position and unit quaternion. `None` is the identity."""
    pose = Pose() if pose is None else pose
    raw = as_numbers("pose", pose.raw_pose if isinstance(pose, Pose) else in_wxyz(pose))
    if raw.shape not in ((7,), (1, 7)):
        raise ValueError(
            f"pose must be one Pose or 7 numbers, got shape {raw.shape}; "
            "use set_pose for a pose per env"
        )
    p, q = np.split(raw.ravel(), [3])
    if not np.isfinite(raw).all() or not q.any():
        raise ValueError(f"pose must be finite, with a nonzero quaternion, got {raw.tolist()}")
    return p, q / np.linalg.norm(q)


def per_axis(what: str, value: Any) -> list[float]:
    """Return three positive numbers, from one or three."""
    sizes = as_numbers(what, value)
    if sizes.shape not in ((), (3,)):
        raise ValueError(f"{what} must be one number or three, got {value!r}")
    return [positive_number(what, size) for size in np.broadcast_to(sizes, 3)]


def resolve_color(color: Sequence[float]) -> list[float]:
    """Check an RGB or RGBA colour, and return it as RGBA."""
    values = as_numbers("color", color)
    if values.shape not in ((3,), (4,)) or not ((values >= 0) & (values <= 1)).all():
        raise ValueError(f"color must be 3 or 4 numbers from 0 to 1, got {color!r}")
    return [*values.tolist(), 1.0][:4]


def as_numbers(what: str, value: Any) -> np.ndarray:
    """Convert an argument to a float64 array on the host. Errors call it `what`."""
    return as_tensor(value, CPU, torch.float64, what=what).numpy()
