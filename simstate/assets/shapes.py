"""Checks the arguments of a shape, and turns them into MuJoCo's attributes."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import mujoco
import numpy as np
import torch

from simstate.assets.files import source_path
from simstate.assets.meshes import FORMATS, read_mesh
from simstate.compute.options import positive_number
from simstate.compute.tensors import CPU, as_tensor
from simstate.geometry.pose import Pose, in_wxyz
from simstate.storage.files import PathLike

Placement = tuple[np.ndarray, np.ndarray]  # a position, and a unit wxyz quaternion
# Adds any asset that it needs to a spec, and returns the attributes of its geom.
Shape = Callable[[mujoco.MjSpec], dict[str, Any]]


class ShapeOptions(TypedDict, total=False):
    """The keywords that `SceneBuilder.add_box` and the other shapes take. All are optional.

    Attributes:
        mass: The mass in kg. By default it follows from the density of water, 1000 kg/m³.
        pose: Where the actor starts and where a reset puts it, in the world frame. It is a `Pose`,
            or a position in metres and a wxyz quaternion of shape `(7,)`. By default it is the
            origin.
        friction: The sliding friction coefficient, which overrides that of any geom without a
            priority. By default it is 1.
        color: Red, green, blue and optional alpha, each from 0 to 1.
        kinematic: Whether the actor moves only when its pose is written. By default it is free.
        collide: Whether it collides with anything, which it does by default.
    """

    mass: float | None
    pose: Any
    friction: float | None
    color: Sequence[float] | None
    kinematic: bool
    collide: bool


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


def box_shape(half_size: Any) -> Shape:
    """Return a box with half sizes in metres, from one number or three."""
    size = _per_axis("half_size", half_size)
    return lambda spec: {"type": mujoco.mjtGeom.mjGEOM_BOX, "size": size}


def round_shape(kind: str, radius: float, half_length: float | None = None) -> Shape:
    """Return a "SPHERE", "CAPSULE" or "CYLINDER", with sizes in metres."""
    length = 0.0 if half_length is None else positive_number("half_length", half_length)
    size = [positive_number("radius", radius), length, 0.0]
    return lambda spec: {"type": getattr(mujoco.mjtGeom, f"mjGEOM_{kind}"), "size": size}


def mesh_shape(name: str, source: PathLike, scale: Any) -> Shape:
    """Read a mesh file, and return it as the convex shape of the actor `name`."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be the path of a mesh file, got {source!r}")
    factors = _per_axis("scale", scale)
    triangles = read_mesh(source_path(source, "mesh", FORMATS))

    def add_to(spec: mujoco.MjSpec) -> dict[str, Any]:
        convex = mujoco.mjtMeshInertia.mjMESH_INERTIA_CONVEX
        triangles.fill(spec.add_mesh(name=f"/{name}", scale=factors, inertia=convex))
        return {"type": mujoco.mjtGeom.mjGEOM_MESH, "meshname": f"/{name}"}

    return add_to


def _per_axis(what: str, value: Any) -> list[float]:
    """Return three positive numbers, from one or three."""
    sizes = as_numbers(what, value)
    if sizes.shape not in ((), (3,)):
        raise ValueError(f"{what} must be one number or three, got {value!r}")
    return [positive_number(what, size) for size in np.broadcast_to(sizes, 3)]


def geom_attributes(options: ShapeOptions) -> dict[str, Any]:
    """Check a shape's options, and return the attributes that they give its geom."""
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
        attributes["rgba"] = resolve_color(color)
    if not options.get("collide", True):
        attributes["contype"] = attributes["conaffinity"] = 0
    return attributes


def resolve_color(color: Sequence[float]) -> list[float]:
    """Check an RGB or RGBA colour, and return it as RGBA."""
    values = as_numbers("color", color)
    if values.shape not in ((3,), (4,)) or not ((values >= 0) & (values <= 1)).all():
        raise ValueError(f"color must be 3 or 4 numbers from 0 to 1, got {color!r}")
    return [*values.tolist(), 1.0][:4]


def as_numbers(what: str, value: Any) -> np.ndarray:
    """Convert an argument to a float64 array on the host. Errors call it `what`."""
    return as_tensor(value, CPU, torch.float64, what=what).numpy()
