"""Where a camera is, how it is turned and what its lens is, from the ways that users say so."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from simstate.assets.arguments import as_numbers
from simstate.compute.options import positive_number, whole_number
from simstate.compute.tensors import as_tensor, device_of
from simstate.engines.optics import Lens
from simstate.geometry import rotations
from simstate.geometry.pose import Pose
from simstate.structs.frames import Frame

Size = tuple[int, int]  # the width and height
DEFAULT_SIZE = (480, 360)
DEFAULT_FOV = 40.0
_DEFAULT_DIRECTION = np.array([0.6, -0.68, 0.42])  # from the target to the eye


@dataclass(frozen=True)
class Viewpoint:
    """The camera of `render` and of videos.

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


def make_viewpoint(
    position: Any, target: Any, body: Frame | None, is_attached: bool, fov: float, size: Any
) -> Viewpoint:
    """Check the arguments of `SceneBuilder.set_camera`, and return the viewpoint."""
    eye, target = resolve_aim(position, target)
    return Viewpoint(eye, target, body, is_attached, resolve_fov(fov), resolve_size(size))


def resolve_aim(position: Any, target: Any) -> tuple[np.ndarray, np.ndarray]:
    """Check a camera's position and the point that it looks at, and return them."""
    eye = resolve_vector("a camera's position", position)
    target = resolve_vector("a camera's target", target)
    if np.array_equal(eye, target):
        raise ValueError(f"a camera's position and target must differ, but both are {eye.tolist()}")
    return eye, target


def resolve_vector(what: str, value: Any) -> np.ndarray:
    """Check that a value is three finite numbers, and return them."""
    vector = as_numbers(what, value)
    if vector.shape != (3,) or not np.isfinite(vector).all():
        raise ValueError(f"{what} must be 3 finite numbers, got {value!r}")
    return vector


def resolve_fov(fov: Any) -> float:
    """Check an angle of view in degrees, and return it."""
    if positive_number("fov", fov) >= 180:
        raise ValueError(f"fov is in degrees, and must be below 180, got {fov}")
    return float(fov)


def resolve_size(size: Any) -> Size:
    """Check a picture's width and height in pixels, and return them."""
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise TypeError(f"size must be (width, height) in pixels, got {size!r}")
    width, height = (whole_number("each side of size", side, below=4097) for side in size)
    return width, height


def lens_of_fov(fov: float, size: Size, near: float, far: float) -> Lens:
    """Return the centred lens with square pixels whose vertical angle is `fov` degrees."""
    focal = size[1] / 2 / math.tan(math.radians(fov) / 2)
    return Lens(size, (focal, focal), ((size[0] - 1) / 2, (size[1] - 1) / 2), near, far)


def lens_of_matrix(intrinsics: Any, size: Size, near: float, far: float) -> Lens:
    """Check an intrinsic matrix, and return its lens."""
    matrix = as_numbers("intrinsics", intrinsics)
    if matrix.shape == (3, 3) and np.isfinite(matrix).all():
        (fx, skew, cx), (below, fy, cy), last = matrix.tolist()
        if min(fx, fy) > 0 and [skew, below, *last] == [0, 0, 0, 0, 1]:
            return Lens(size, (fx, fy), (cx, cy), near, far)
    raise ValueError(
        "intrinsics must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]] in pixels, with positive focal "
        f"lengths, got {matrix.tolist()}"
    )


def looking_at(position: Any, target: Any) -> Pose:
    """Return the poses of cameras at `position` `(..., 3)`, with x right, y down and z forward.

    Up in the picture is towards z, or towards y for a view along z. A camera whose target is its
    own position gets a quaternion of zeros.
    """
    device = device_of(position, target)
    eye, target = (Pose(as_tensor(x, device, what="a point")).p for x in (position, target))
    forward = rotations.normalize(target - eye)
    is_upright = (forward[..., :2].abs() < 1e-6).all(dim=-1, keepdim=True)
    y, z = as_tensor([[0.0, 1, 0], [0, 0, 1]], device, torch.float32)
    right = rotations.normalize(rotations.cross(forward, torch.where(is_upright, y, z)))
    axes = torch.stack([right, rotations.cross(forward, right), forward], dim=-1)
    return Pose(eye, rotations.from_matrix(axes).nan_to_num())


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
