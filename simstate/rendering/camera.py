"""Describes the camera of a scene's pictures, and works out where it is and how it is turned."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from simstate.assets.arguments import as_numbers
from simstate.compute.options import positive_number, whole_number
from simstate.structs.frames import Frame

Size = tuple[int, int]  # the width and height
DEFAULT_SIZE = (480, 360)
DEFAULT_FOV = 40.0
_DEFAULT_DIRECTION = np.array([0.6, -0.68, 0.42])  # from the target to the eye


@dataclass(frozen=True)
class Camera:
    """The camera of a scene's pictures.

    Attributes:
        position: Where it is, in metres, of shape `(3,)`. With `None` it frames the whole scene.
        target: The point that it looks at, likewise.
        body: The body or site that both points are offsets from, or `None` for the world.
        is_attached: Whether the offsets are in that body's axes, and not in the world's.
        fov: The vertical angle of view, in degrees.
        size: The width and height in pixels.
    """

    position: np.ndarray | None = None
    target: np.ndarray | None = None
    body: Frame | None = None
    is_attached: bool = False
    fov: float = DEFAULT_FOV
    size: Size = DEFAULT_SIZE


def make_camera(
    position: Any, target: Any, body: Frame | None, is_attached: bool, fov: float, size: Any
) -> Camera:
    """Check the arguments of `SceneBuilder.set_camera`, and return the camera."""
    eye = _point("position", position)
    target = _point("target", target)
    if np.array_equal(eye, target):
        raise ValueError(f"a camera's position and target must differ, but both are {eye.tolist()}")
    if positive_number("fov", fov) >= 180:
        raise ValueError(f"fov is in degrees, and must be below 180, got {fov}")
    return Camera(eye, target, body, is_attached, float(fov), resolve_size(size))


def resolve_size(size: Any) -> Size:
    """Check a picture's width and height in pixels, and return them."""
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise TypeError(f"size must be (width, height) in pixels, got {size!r}")
    width, height = (whole_number("each side of size", side, below=4097) for side in size)
    return width, height


def default_view(
    start_box: np.ndarray, box: np.ndarray, fov: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the eye and the target of a camera that frames a scene, in the world frame.

    It shows `start_box`, slid and grown no more than it takes to hold `box`. Each box is a low and
    a high corner in metres, of shape `(2, 3)`, and `fov` is in degrees.
    """
    size = start_box[1] - start_box[0]
    low = np.minimum(box[0], np.maximum(start_box[0], box[1] - size))
    high = np.maximum(box[1], low + size)
    target = (low + high) / 2
    radius = np.linalg.norm(high - low) / 2
    return target + _DEFAULT_DIRECTION * radius / np.sin(np.radians(fov / 2)), target


def camera_axes(eye: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return a camera's rotation matrix, whose columns point to its right, up and back.

    Up is towards z, or towards y for a view along z.
    """
    back = (eye - target) / np.linalg.norm(eye - target)
    right = np.cross([0, 0, 1] if abs(back[2]) < 1 - 1e-9 else [0, 1, 0], back)
    right /= np.linalg.norm(right)
    return np.stack([right, np.cross(back, right), back], axis=1)


def _point(what: str, value: Any) -> np.ndarray:
    point = as_numbers(what, value)
    if point.shape != (3,) or not np.isfinite(point).all():
        raise ValueError(f"a camera's {what} must be 3 finite numbers, got {value!r}")
    return point
