"""Puts a terrain into a MuJoCo model, in the form that each engine or a picture needs."""

from itertools import product
from typing import Any

import mujoco
import numpy as np

from simstate.engines.surface import TERRAIN
from simstate.terrain.terrain import Terrain

_GEOM = mujoco.mjtGeom
_THICKNESS = 1.0  # m, below the lowest point
_SURROUNDINGS = 1000.0  # m of level ground on every side
_OUT_OF_REACH = 1e5  # m
_CORNERS = np.array(list(product((-1, 1), repeat=3)))
# The triangles of a box with `_CORNERS`, but for its bottom.
_FACES = np.array(
    [
        *([0, 1, 3], [0, 3, 2], [4, 6, 7], [4, 7, 5], [0, 4, 5]),
        *([0, 5, 1], [2, 3, 7], [2, 7, 6], [1, 5, 7], [1, 7, 3]),
    ]
)


def add_solids(spec: mujoco.MjSpec, terrain: Terrain, attributes: dict[str, Any]) -> None:
    """Add a terrain as one height field and boxes, each with these attributes of a geom.

    One field spans all the tiles, so that no edge lies where two level ones meet.
    """
    _add_field_and_surroundings(spec, terrain, attributes)
    for i, (middle, half) in enumerate(_boxes(terrain)):
        spec.worldbody.add_geom(
            name=f"{TERRAIN} box {i}", type=_GEOM.mjGEOM_BOX, pos=middle, size=half, **attributes
        )


def add_stand_in(spec: mujoco.MjSpec, _: Terrain, attributes: dict[str, Any]) -> None:
    """Add a plane that nothing reaches, to which MuJoCo Warp's contacts with a terrain belong."""
    plane = {"type": _GEOM.mjGEOM_PLANE, "size": [0, 0, 1], "pos": [0, 0, -_OUT_OF_REACH]}
    spec.worldbody.add_geom(name=TERRAIN, **plane, **attributes)


def add_scenery(spec: mujoco.MjSpec, terrain: Terrain, attributes: dict[str, Any]) -> None:
    """Add a terrain for pictures, with all its boxes as one mesh: each env places every geom."""
    attributes = attributes | {"contype": 0, "conaffinity": 0}
    _add_field_and_surroundings(spec, terrain, attributes)
    if not len(boxes := _boxes(terrain)):
        return
    mesh = spec.add_mesh(name=TERRAIN, inertia=mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL)
    mesh.uservert = (boxes[:, :1] + boxes[:, 1:] * _CORNERS).ravel()
    mesh.userface = (len(_CORNERS) * np.arange(len(boxes))[:, None, None] + _FACES).ravel()
    spec.worldbody.add_geom(
        name=f"{TERRAIN} boxes", type=_GEOM.mjGEOM_MESH, meshname=TERRAIN, **attributes
    )


def remove_floors(spec: mujoco.MjSpec, model: mujoco.MjModel) -> None:
    """Let a terrain take the place of the level planes in model files, which would fill its pits.

    `model` is `spec` compiled. The planes stay, but neither collide nor show.
    """
    for geom in spec.worldbody.geoms:
        _, x, y, _ = model.geom_quat[geom.id]
        if geom.type != _GEOM.mjGEOM_PLANE or x * x + y * y > 1e-12:
            continue
        sensors = (each for each in spec.sensors if each.type == mujoco.mjtSensor.mjSENS_CONTACT)
        is_sensed = geom.name and any(geom.name in (x.objname, x.refname) for x in sensors)
        if is_sensed or geom.id in (*model.pair_geom1, *model.pair_geom2):
            raise ValueError(
                f"the terrain takes the place of the floor {geom.name!r}, but its file names that "
                "in a contact pair or sensor; load the robot from a file without a floor, and let "
                "its feet collide by contype and conaffinity"
            )
        geom.contype = 0
        geom.conaffinity = 0
        geom.rgba = [0, 0, 0, 0]


def _add_field_and_surroundings(
    spec: mujoco.MjSpec, terrain: Terrain, attributes: dict[str, Any]
) -> None:
    surface = terrain.surface
    heights = terrain.relief.heights
    low = heights.min()
    span = np.ptp(heights) or 1.0
    half = np.array(surface.cells.shape[:2]) * surface.cell / 2
    middle = surface.corner + half
    spec.add_hfield(
        name=TERRAIN,
        nrow=heights.shape[1],
        ncol=heights.shape[0],
        size=[*half, span, _THICKNESS],
        userdata=((heights.T - low) / span).astype(np.float32).ravel(),
    )
    world = spec.worldbody
    world.add_geom(
        name=TERRAIN, type=_GEOM.mjGEOM_HFIELD, hfieldname=TERRAIN, pos=[*middle, low], **attributes
    )
    reach = _SURROUNDINGS / 2
    for i, side in enumerate(np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])):
        world.add_geom(
            name=f"{TERRAIN} side {i}",
            type=_GEOM.mjGEOM_BOX,
            pos=[*(middle + side * (half + reach)), surface.outside - _THICKNESS],
            size=[*np.where(side, reach, half + _SURROUNDINGS * abs(side[0])), _THICKNESS],
            **attributes,
        )


def _boxes(terrain: Terrain) -> np.ndarray:
    """Return the middle and the half sizes of each box in metres, of shape `(n, 2, 3)`."""
    surface = terrain.surface
    boxes = np.array(terrain.relief.boxes).reshape(-1, 5)
    bottoms = np.full(len(boxes), terrain.relief.heights.min() - _THICKNESS)
    low = np.column_stack([boxes[:, [0, 2]] * surface.cell + surface.corner, bottoms])
    high = np.column_stack([boxes[:, [1, 3]] * surface.cell + surface.corner, boxes[:, 4]])
    return np.stack([high + low, high - low], axis=1) / 2
