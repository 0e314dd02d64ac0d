"""The shapes that actors are made of, and the geoms that each becomes."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from simstate.assets.arguments import (
    Placement,
    per_axis,
    resolve_color,
    resolve_placement,
)
from simstate.assets.decomposition import decompose as convex_parts
from simstate.assets.files import source_path
from simstate.assets.meshes import FORMATS, Triangles, read_mesh
from simstate.compute.options import flag, positive_number
from simstate.storage.files import PathLike

_GEOM = mujoco.mjtGeom


@dataclass(frozen=True)
class Piece:
    """One convex geom of an actor, or a mesh that is only drawn.

    Attributes:
        type: MuJoCo's type of geom.
        size: MuJoCo's three sizes, or else the scale of its `triangles`.
        placement: Its pose in the actor's frame.
        rgba: Its own colour, if it has one.
        file: The file of a mesh that is drawn.
    """

    type: mujoco.mjtGeom
    size: Sequence[float]
    placement: Placement
    rgba: list[float] | None
    triangles: Triangles | None = None
    file: Path | None = None

    def add_to(self, spec: mujoco.MjSpec, body: mujoco.MjsBody, shared: dict[str, Any]) -> None:
        """Add its geom to a body of a spec, with the attributes that are `shared` by the actor."""
        own: dict[str, Any] = {} if self.rgba is None else {"rgba": self.rgba}
        own |= {"size": self.size} if self.triangles is None else {"meshname": self.add_mesh(spec)}
        p, q = self.placement
        body.add_geom(type=self.type, pos=p, quat=q, **shared | own)

    def add_mesh(self, spec: mujoco.MjSpec) -> str:
        """Add its mesh to a spec that does not have the same one yet, and return its name."""
        assert self.triangles is not None
        content = b"".join(x.tobytes() for x in (*self.triangles, np.array(self.size)))
        name = f"/mesh {hashlib.blake2b(content, digest_size=16).hexdigest()}"
        if spec.mesh(name) is None:
            convex = mujoco.mjtMeshInertia.mjMESH_INERTIA_CONVEX
            mesh = spec.add_mesh(name=name, scale=self.size, inertia=convex)
            mesh.needhull = True  # also if only another variant than the first has it
            self.triangles.fill(mesh)
        return name


class Shape:
    """A shape for `SceneBuilder.add_compound` and `add_variants`. Sizes are in metres.

    Every kind also takes these keywords.

    Args:
        pose: Its pose in the actor's frame, as a `Pose`. By default it is centred on the origin.
        color: Its red, green, blue and optional alpha, each from 0 to 1, in place of the actor's.
    """

    def __init__(
        self, kind: mujoco.mjtGeom, size: Sequence[float], pose: Any, color: Sequence[float] | None
    ) -> None:
        rgba = None if color is None else resolve_color(color)
        self.drawn = Piece(kind, size, resolve_placement(pose), rgba)
        self.pieces = [self.drawn]  # those that collide

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{x:g}' for x in self.drawn.size if x)})"


class Box(Shape):
    """A box, whose `half_size` is one number or one along each of its own axes."""

    def __init__(
        self,
        half_size: float | Sequence[float],
        *,
        pose: Any = None,
        color: Sequence[float] | None = None,
    ) -> None:
        super().__init__(_GEOM.mjGEOM_BOX, per_axis("half_size", half_size), pose, color)


class Sphere(Shape):
    """A sphere."""

    def __init__(
        self, radius: float, *, pose: Any = None, color: Sequence[float] | None = None
    ) -> None:
        super().__init__(_GEOM.mjGEOM_SPHERE, _round(radius=radius), pose, color)


class Capsule(Shape):
    """A capsule along its own z axis, whose `half_length` leaves out the caps."""

    def __init__(
        self,
        radius: float,
        half_length: float,
        *,
        pose: Any = None,
        color: Sequence[float] | None = None,
    ) -> None:
        size = _round(radius=radius, half_length=half_length)
        super().__init__(_GEOM.mjGEOM_CAPSULE, size, pose, color)


class Cylinder(Shape):
    """A cylinder along its own z axis."""

    def __init__(
        self,
        radius: float,
        half_length: float,
        *,
        pose: Any = None,
        color: Sequence[float] | None = None,
    ) -> None:
        size = _round(radius=radius, half_length=half_length)
        super().__init__(_GEOM.mjGEOM_CYLINDER, size, pose, color)


class Mesh(Shape):
    """A mesh file, which collides as its convex hull or as several convex parts.

    Pictures show the file's colours and textures, unless the shape or its actor has a `color`.

    Args:
        source: An STL, OBJ, DAE, GLB, glTF or PLY file.
        scale: The factor that takes the file's units to metres, for all three axes or for each.
        decompose: Whether to split it into convex parts, so that its hollows stay open. That needs
            the extra "decompose". It takes seconds or minutes for a new mesh, and is then cached.
    """

    def __init__(
        self,
        source: PathLike,
        *,
        scale: float | Sequence[float] = 1.0,
        decompose: bool = False,
        pose: Any = None,
        color: Sequence[float] | None = None,
    ) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"source must be the path of a mesh file, got {source!r}")
        super().__init__(_GEOM.mjGEOM_MESH, per_axis("scale", scale), pose, color)
        self._path = source_path(source, "mesh", FORMATS)
        whole = read_mesh(self._path)
        parts = convex_parts(whole, self._path) if flag("decompose", decompose) else [whole]
        self.pieces = [replace(self.drawn, triangles=part) for part in parts]
        self.drawn = replace(self.drawn, triangles=whole, file=self._path)

    def __repr__(self) -> str:
        return f"Mesh({str(self._path)!r})"


def as_shapes(what: str, shapes: Any) -> list[Shape]:
    """Check one shape or a list of them, and return a list. Errors call the argument `what`."""
    listed = list(shapes) if isinstance(shapes, list | tuple) else [shapes]
    if not listed:
        raise ValueError(f"{what} must have at least one shape")
    for shape in listed:
        if not isinstance(shape, Shape):
            raise TypeError(f"{what} takes shapes such as ss.shapes.Box(0.02), got {shape!r}")
    return listed


def _round(**sizes: float) -> list[float]:
    return [*(positive_number(name, size) for name, size in sizes.items()), 0.0, 0.0][:3]
