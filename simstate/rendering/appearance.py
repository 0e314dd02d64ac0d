"""What a scene has only in pictures: a viewpoint, lights, colours, markers and chequered ground."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import mujoco
import numpy as np

from simstate.assets.arguments import resolve_color
from simstate.assets.looks import LAST_SHOWN_GROUP, UNSET_RGBA
from simstate.compute.options import positive_number
from simstate.engines.protocol import Buffers
from simstate.engines.surface import terrain_geoms
from simstate.rendering.lights import Lights
from simstate.rendering.viewpoint import Viewpoint
from simstate.structs.fields import Field

FLOOR_RGBA = (0.88, 0.89, 0.91, 1.0)
_TERRAIN_SQUARE = 0.5  # m
_SQUARE_SIZES = np.outer(10.0 ** np.arange(-3, 3), [1, 5]).ravel()  # m, for a floor's pattern


@dataclass(frozen=True)
class Marker:
    """A ball in pictures, at the position that a field holds. Its radius is in metres."""

    field: Field
    radius: float
    rgba: list[float]


def make_marker(field: Field, radius: float, color: Sequence[float]) -> Marker:
    """Check the arguments of `SceneBuilder.add_marker`, and return the marker."""
    if field.shape not in ((2,), (3,)):
        raise ValueError(f"a marker needs a field of shape 3 or 2, but {field!r} has {field.shape}")
    return Marker(field, positive_number("radius", radius), resolve_color(color))


@dataclass
class Appearance:
    """The viewpoint, lights and markers of a scene.

    Attributes:
        painted: The names of the bodies whose colour each env can set.
        variants: For each body that has variants, the one that each of its geoms belongs to.
    """

    lights: Lights
    camera: Viewpoint = field(default_factory=Viewpoint)
    markers: list[Marker] = field(default_factory=list)
    painted: list[str] = field(default_factory=list)
    variants: dict[str, np.ndarray] = field(default_factory=dict)

    def apply_to(self, spec: mujoco.MjSpec, _: mujoco.MjModel) -> None:
        """Turn a scene's spec into one for drawing, in which the bodies keep their ids.

        Each marker is one more body. What only the physics needs goes, which saves compiling it.
        """
        for kind in ("sensors", "actuators", "equalities", "tendons", "pairs"):
            for part in getattr(spec, kind):
                spec.delete(part)
        for marker in self.markers:
            spec.worldbody.add_body().add_geom(size=[marker.radius, 0, 0], rgba=marker.rgba)
        for geom in spec.geoms:
            geom.contype = geom.conaffinity = 0

    def roles(
        self, model: mujoco.MjModel, buffers: Buffers, solids: Iterable[str]
    ) -> Mapping[str, np.ndarray]:
        """Say what each geom of the model for drawing is to the scene, as `Scenery` takes it.

        `solids` names the actors and links. The markers' rows follow those of the scene's bodies.
        """
        bodies = model.geom_bodyid
        count = buffers.bodies.shape[1]
        rows = np.array([*buffers.body_rows, *range(count, count + len(self.markers))])[bodies]
        keys = ("size_column", "variant_column", "variant", "color_row")
        roles = {key: np.full(model.ngeom, -1) for key in keys}
        for body in (each for each in range(model.nbody) if each in buffers.shapes):
            key = "variant_column" if body in buffers.shapes.variants else "size_column"
            roles[key][bodies == body] = buffers.shapes.column(body)
        for name, variants in self.variants.items():
            roles["variant"][bodies == model.body(name).id] = variants
        for row, name in enumerate(self.painted):
            roles["color_row"][bodies == model.body(name).id] = row

        is_terrain = np.isin(np.arange(model.ngeom), terrain_geoms(model))
        is_plane = model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE.value
        is_floor = is_plane & (model.geom_matid < 0)
        unset = np.vstack([model.mat_rgba, UNSET_RGBA])[model.geom_matid]
        unset[is_floor | is_terrain] = FLOOR_RGBA
        is_unset = (model.geom_rgba == UNSET_RGBA).all(axis=1, keepdims=True)
        return roles | {
            "row": rows,
            "segmentation": np.isin(bodies, [model.body(x).id for x in solids]) * (rows + 1),
            "is_ground": is_plane | is_terrain,
            "square": np.where(is_terrain, _TERRAIN_SQUARE, is_floor * self._square(model)),
            "rgba": np.where(is_unset, unset, model.geom_rgba),
        }

    def _square(self, model: mujoco.MjModel) -> float:
        """Return the size of a floor's squares: a tenth of the viewpoint's distance, or near it."""
        eye = self.camera.position
        distance = (
            3 * model.stat.extent if eye is None else np.linalg.norm(eye - self.camera.target)
        )
        return float(_SQUARE_SIZES[abs(np.log(10 * _SQUARE_SIZES / distance)).argmin()])


def shown_geoms(model: mujoco.MjModel, roles: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the ids of the geoms that pictures show, which no wholly transparent one is among."""
    in_group = np.isin(model.geom_group, range(LAST_SHOWN_GROUP + 1))
    return np.flatnonzero(in_group & (roles["rgba"][:, 3] != 0))
