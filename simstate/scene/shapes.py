"""Checks the arguments of a primitive shape, and turns them into MuJoCo's attributes."""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
import torch

from simstate.compute.options import positive_number
from simstate.compute.tensors import CPU, as_tensor
from simstate.geometry.pose import Pose

Placement = tuple[np.ndarray, np.ndarray]  # a position, and a unit wxyz quaternion


class ShapeOptions(TypedDict, total=False):
    """The keywords that every primitive takes."""

    mass: float | None
    """In kg. The default follows from the density of water."""
    pose: Any
    """A `Pose` or 7 numbers: where the actor starts, and where a reset puts it."""
    friction: float | None
    """The sliding coefficient. It overrides that of any geom without a priority."""
    color: Sequence[float] | None
    """RGB or RGBA, from 0 to 1."""
    kinematic: bool
    """Whether it moves only when its pose is written."""
    collide: bool


def resolve_placement(pose: Any) -> Placement:
    pose = Pose() if pose is None else pose
    raw = _numbers("pose", pose.raw_pose if isinstance(pose, Pose) else pose)
    if raw.shape not in ((7,), (1, 7)):
        raise ValueError(
            f"pose must be one Pose or 7 numbers, got shape {raw.shape}; "
            "use set_pose for a pose per env"
        )
    p, q = np.split(raw.ravel(), [3])
    if not np.isfinite(raw).all() or not q.any():
        raise ValueError(f"pose must be finite, with a nonzero quaternion, got {raw.tolist()}")
    return p, q / np.linalg.norm(q)


def box_size(half_size: Any) -> list[float]:
    sizes = _numbers("half_size", half_size)
    if sizes.shape not in ((), (3,)):
        raise ValueError(f"half_size must be one number or three, got {half_size!r}")
    return [positive_number("half_size", size) for size in np.broadcast_to(sizes, 3)]


def round_size(radius: float, half_length: float | None = None) -> list[float]:
    length = 0.0 if half_length is None else positive_number("half_length", half_length)
    return [positive_number("radius", radius), length, 0.0]


def geom_attributes(options: ShapeOptions) -> dict[str, Any]:
    for key in options:
        if key not in ShapeOptions.__annotations__:
            known = ", ".join(ShapeOptions.__annotations__)
            raise TypeError(f"a shape has no option {key!r}; its options are: {known}")
    attributes: dict[str, Any] = {}
    if (mass := options.get("mass")) is not None:
        attributes["mass"] = positive_number("mass", mass)
    if (friction := options.get("friction")) is not None:
        # Between equal priorities MuJoCo takes the larger friction, so a low one would do nothing.
        attributes["priority"] = 1
        attributes["friction"] = [positive_number("friction", friction, or_zero=True), 5e-3, 1e-4]
        if friction == 0:  # a friction cone of no width makes the solver blow up
            attributes["condim"] = 1
    if (color := options.get("color")) is not None:
        attributes["rgba"] = _rgba(color)
    if not options.get("collide", True):
        attributes["contype"] = attributes["conaffinity"] = 0
    return attributes


def _rgba(color: Sequence[float]) -> list[float]:
    values = _numbers("color", color)
    if values.shape not in ((3,), (4,)) or not ((values >= 0) & (values <= 1)).all():
        raise ValueError(f"color must be 3 or 4 numbers from 0 to 1, got {color!r}")
    return [*values.tolist(), 1.0][:4]


def _numbers(what: str, value: Any) -> np.ndarray:
    return as_tensor(value, CPU, torch.float64, what=what).numpy()
