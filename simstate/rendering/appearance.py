"""Adds what a scene has only in pictures: a camera, lights, chequered ground, haze and markers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import mujoco
import numpy as np
from torch import Tensor

from simstate.assets.arguments import resolve_color
from simstate.compute.options import positive_number
from simstate.engines.surface import TERRAIN, terrain_geoms
from simstate.rendering.camera import Camera
from simstate.structs.bodies import Actor
from simstate.structs.fields import Field

_UNSET_RGBA = (0.5, 0.5, 0.5, 1.0)  # MuJoCo's default
_FLOOR_RGBA = (0.88, 0.89, 0.91, 1.0)
_SKY = np.array([218, 228, 240], np.float32)
_NEAR = 0.001  # m
_FAR = 2000.0  # m
_DARK_SQUARES = 0.88  # their share of the light
_TERRAIN_SQUARE = 0.5  # m
_SQUARE_SIZES = np.outer(10.0 ** np.arange(-3, 3), [1, 5]).ravel()  # m, for a floor's pattern


@dataclass(frozen=True)
class Marker:
    """A ball in pictures, at the position that a field holds. Its radius is in metres."""

    field: Field
    radius: float
    rgba: list[float]


@dataclass(frozen=True)
class ChangingShape:
    """An actor whose size or variant differs between envs.

    Attributes:
        body: The name of its body in the model for drawing.
        variants: The variant that each geom of that body belongs to, or `None` if it has a size.
    """

    actor: Actor
    body: str
    variants: np.ndarray | None

    def read(self) -> Tensor:
        """Return each env's size or variant."""
        return self.actor.size if self.variants is None else self.actor.variant


def make_marker(field: Field, radius: float, color: Sequence[float]) -> Marker:
    """Check the arguments of `SceneBuilder.add_marker`, and return the marker."""
    if field.shape not in ((2,), (3,)):
        raise ValueError(f"a marker needs a field of shape 3 or 2, but {field!r} has {field.shape}")
    return Marker(field, positive_number("radius", radius), resolve_color(color))


@dataclass
class Appearance:
    """The camera and the markers of a scene."""

    camera: Camera = field(default_factory=Camera)
    markers: list[Marker] = field(default_factory=list)

    def apply_to(self, spec: mujoco.MjSpec, draft: mujoco.MjModel) -> None:
        """Turn a scene's spec into one for drawing, in which the bodies keep their ids.

        `draft` is the spec as compiled before this call.
        """
        _strip_unseen(spec)
        world = spec.worldbody
        world.add_camera(fovy=self.camera.fov)
        sun = mujoco.mjtLightType.mjLIGHT_DIRECTIONAL
        world.add_light(type=sun, dir=[-0.2, 0.4, -1], diffuse=[0.55] * 3, specular=[0.15] * 3)
        headlight = spec.visual.headlight
        headlight.active = 1
        headlight.ambient = [0.33] * 3
        headlight.diffuse = [0.27] * 3
        headlight.specular = [0] * 3
        spec.stat.extent = 1
        spec.visual.map.znear = _NEAR
        spec.visual.map.zfar = _FAR
        self._chequer_floors(spec, draft)
        world.add_geom(size=[_NEAR, 0, 0], rgba=[0, 0, 0, 0])  # the ray tracer needs a geom
        for i, marker in enumerate(self.markers):
            world.add_geom(name=marker_name(i), size=[marker.radius, 0, 0], rgba=marker.rgba)
        for geom in spec.geoms:
            geom.contype = geom.conaffinity = 0

    def _chequer_floors(self, spec: mujoco.MjSpec, draft: mujoco.MjModel) -> None:
        """Give a chequered pattern to each plane that has no material.

        A square is about a tenth of the distance from the camera to its target.
        """
        texture = spec.add_texture(name="/floor", type=mujoco.mjtTexture.mjTEXTURE_2D)
        texture.builtin = mujoco.mjtBuiltin.mjBUILTIN_CHECKER
        texture.width = texture.height = 256
        texture.rgb1 = [1] * 3
        texture.rgb2 = [_DARK_SQUARES] * 3
        eye = self.camera.position
        target = self.camera.target
        distance = 3 * draft.stat.extent if eye is None else np.linalg.norm(eye - target)
        square = _SQUARE_SIZES[abs(np.log(10 * _SQUARE_SIZES / distance)).argmin()]
        material = spec.add_material(name="/floor", texrepeat=[1 / square] * 2)
        material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = texture.name
        material.texuniform = True
        material.specular = 0
        for geom in spec.geoms:
            is_floor = geom.type == mujoco.mjtGeom.mjGEOM_PLANE and not geom.material
            if is_floor:
                geom.material = material.name
            if (is_floor or geom.name.startswith(TERRAIN)) and tuple(geom.rgba) == _UNSET_RGBA:
                geom.rgba = _FLOOR_RGBA


def chequer_terrain(
    colours: np.ndarray,
    depths: np.ndarray,
    on_terrain: np.ndarray,
    eye: np.ndarray,
    axes: np.ndarray,
    fov: float,
) -> np.ndarray:
    """Return a picture with a floor's pattern on the pixels `on_terrain`, which has no texture.

    `colours` and `depths` are as for `add_haze`. The columns of `axes` point to the camera's right,
    up and back, and `fov` is its vertical angle in degrees.
    """
    height, width = depths.shape
    rows, columns = np.indices(depths.shape) + 0.5
    pixel = 2 * np.tan(np.radians(fov) / 2) / height
    rays = np.dstack(
        [(columns - width / 2) * pixel, (height / 2 - rows) * pixel, -np.ones_like(rows)]
    )
    points = eye[:2] + depths[..., None] * rays @ axes[:2].T
    # The lines lie off the cells' own, where a wall would flicker between two squares.
    is_dark = np.floor(points / _TERRAIN_SQUARE + 0.03).sum(axis=-1) % 2 == 1
    return colours * np.where(on_terrain & is_dark, _DARK_SQUARES, 1)[..., None]


def add_haze(
    model: mujoco.MjModel,
    colours: np.ndarray,
    depths: np.ndarray,
    geoms: np.ndarray,
    distance: float,
) -> np.ndarray:
    """Paint the sky, and fade the ground into it far away, where its pattern would flicker.

    Args:
        model: The model that was drawn.
        colours: The picture as RGB from 0 to 255, of shape `(height, width, 3)`.
        depths: The depth of each pixel in metres, of shape `(height, width)`.
        geoms: The id of the geom in each pixel or -1 for the sky, of shape `(height, width)`.
        distance: The metres from the camera to its target, beyond which the haze begins.

    Returns:
        A new picture, as uint8.
    """
    terrain = terrain_geoms(model)
    clear = max((4 if terrain else 1.5) * distance, 1.5)
    on_floor = model.geom_type[geoms] == mujoco.mjtGeom.mjGEOM_PLANE.value
    on_floor |= np.isin(geoms, terrain)
    haze = np.where(geoms < 0, 1, on_floor * (1 - (clear / np.maximum(depths, clear)) ** 2))
    return (colours + haze[..., None] * (_SKY - colours) + 0.5).astype(np.uint8)


def marker_name(index: int) -> str:
    """Return the name of a marker's geom in the model for drawing."""
    return f"/marker {index}"


def _strip_unseen(spec: mujoco.MjSpec) -> None:
    """Remove from a spec the parts that do not show, and the files' cameras, lights and options.

    MuJoCo Warp refuses some of those, which a scene on the C engine may have.
    """
    for kind in ("sensors", "actuators", "equalities", "tendons", "pairs", "cameras", "lights"):
        for part in getattr(spec, kind):
            spec.delete(part)
    spec.option = mujoco.MjSpec().option
