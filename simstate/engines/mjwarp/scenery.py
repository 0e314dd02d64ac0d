"""The geoms that pictures show, as tables on the device, and where they are in each env."""

from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np
import torch
import warp as wp

from simstate.compute.launch import MODULE, Launcher
from simstate.compute.streams import warp_scope
from simstate.engines.mjwarp import private
from simstate.engines.mjwarp.entries import HEIGHT_FIELD, PLANE
from simstate.engines.mjwarp.meshes import Meshes, triangles_of
from simstate.engines.mjwarp.rays import transform_of
from simstate.engines.optics import Sights
from simstate.engines.primitives import half_extents
from simstate.geometry.fused import vector_at

wp.set_module_options(MODULE)

FARTHEST = 1e6  # m; what lies beyond, or is not finite, is not drawn


@wp.struct
class Geom:
    """What is the same about a geom in all envs. An index is -1 where there is nothing."""

    row: int  # its body's, in `Sights.bodies`
    size_column: int  # in `Sights.physics`
    variant_column: int
    variant: int  # the one that it belongs to
    color_row: int  # in `Sights.colors`
    segmentation: int
    is_ground: int  # whether it fades into the haze
    square: float  # the metres of a square of its chequered pattern, or 0
    rgba: wp.vec4
    pos: wp.vec3
    quat: wp.quat
    size: wp.vec3
    middle: wp.vec3  # of its bounding box, in its own frame
    half: wp.vec3
    mesh: int  # the model's id of its mesh
    tree_axes: wp.mat33  # those of its Warp mesh, in its own frame
    is_two_sided: int
    texture: int
    repeat: wp.vec2
    is_uniform: int
    specular: float
    shininess: float
    emission: float


@wp.struct
class Tables:
    """A scene's geoms, and the arrays of its model that the engine's functions take."""

    geoms: wp.array[Geom]
    types: wp.array[int]
    warp_meshes: wp.array[wp.uint64]  # for each geom, and 0 for a primitive
    textures: wp.array[wp.Texture2D]
    mesh_faceadr: wp.array[int]
    mesh_normaladr: wp.array[int]
    mesh_texcoordadr: wp.array[int]
    mesh_normal: wp.array[wp.vec3]
    mesh_texcoord: wp.array[wp.vec2]
    mesh_facenormal: wp.array[wp.vec3i]
    mesh_facetexcoord: wp.array[wp.vec3i]


@wp.struct
class Placed:
    """A geom in one env, in the world frame."""

    pos: wp.vec3
    axes: wp.mat33
    tree_axes: wp.mat33
    size: wp.vec3
    middle: wp.vec3  # of its bounding box, which has the same axes
    half: wp.vec3
    color: wp.vec3
    is_painted: int  # whether that colour takes the place of any texture too
    is_shown: int


@wp.kernel
def _place(
    bodies_in: wp.array3d[float],
    physics_in: wp.array2d[float],
    colors_in: wp.array3d[float],
    tables: Tables,
    placed_out: wp.array2d[Placed],
) -> None:
    env, index = wp.tid()
    geom = tables.geoms[index]
    pose = wp.transform(geom.pos, geom.quat)
    if geom.row >= 0:
        pose = transform_of(bodies_in[env, geom.row]) * pose
    placed = Placed()
    placed.pos = pose.p
    placed.axes = wp.quat_to_matrix(pose.q)
    placed.tree_axes = placed.axes @ geom.tree_axes
    placed.middle = wp.transform_point(pose, geom.middle)
    placed.size = geom.size
    placed.half = geom.half
    if geom.size_column >= 0:
        placed.size = vector_at(physics_in[env], geom.size_column)
        placed.half = half_extents(tables.types[index], placed.size)
    placed.color = wp.vec3(geom.rgba[0], geom.rgba[1], geom.rgba[2])
    is_shown = wp.length(placed.middle) < FARTHEST
    if geom.color_row >= 0:
        color = colors_in[env, geom.color_row]
        is_shown = is_shown and color[3] != 0.0
        if color[3] > 0.0:
            placed.color = vector_at(color, 0)
            placed.is_painted = 1
    if geom.variant_column >= 0:
        is_shown = is_shown and physics_in[env, geom.variant_column] == float(geom.variant)
    placed.is_shown = int(is_shown)
    placed_out[env, index] = placed


class Scenery:
    """The geoms of a model for pictures, which all of a scene's ray tracers share.

    Args:
        model: That model.
        shown: The ids of the geoms to draw.
        roles: The first fields of `Geom`, up to `rgba`, with a value for every geom of the model.
        markers: How many of the geoms, at the end, are markers.
        device: The device that draws.

    Attributes:
        count: The number of geoms.
        has_assets: Whether any has triangles or a texture, which take a larger kernel.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        shown: np.ndarray,
        roles: Mapping[str, np.ndarray],
        markers: int,
        device: torch.device,
    ) -> None:
        self.count = len(shown)
        self.markers = markers
        self.device = device
        geoms: Any = np.zeros(model.ngeom, Geom.numpy_dtype())  # type: ignore[attr-defined]
        for name, values in {**roles, **_fields_of(model)}.items():
            geoms[name] = values
        geoms = geoms[shown]
        self._meshes = meshes = Meshes(model, device, for_pictures=True)
        geoms["is_two_sided"] = [_has_no_outside(model, i) for i in shown]
        keys = [(int(model.geom_type[i]), int(model.geom_dataid[i])) for i in shown]
        geoms["tree_axes"] = np.reshape([meshes.axes_of(*key) for key in keys], (-1, 3, 3))
        ids = [meshes.id_of(*key) for key in keys]
        is_textured = geoms["texture"] >= 0
        used, geoms["texture"][is_textured] = np.unique(
            geoms["texture"][is_textured], return_inverse=True
        )
        self.has_assets = any(ids) or bool(len(used))
        arrays = {"geoms": geoms, "types": model.geom_type[shown], "warp_meshes": ids}
        self.tables: Any = Tables()
        with warp_scope(device):
            arrays["textures"] = self._textures = [private.make_texture(model, i) for i in used]
            for name, field in Tables.vars.items():  # type: ignore[attr-defined]
                values = arrays[name] if name in arrays else getattr(model, name)
                setattr(self.tables, name, wp.array(values, dtype=field.type.dtype))


class Placement:
    """Where the geoms of a `Scenery` are in each of `count` envs, with its markers or without.

    Attributes:
        placed: A `Placed` for each env and geom.
    """

    def __init__(self, scenery: Scenery, count: int, has_markers: bool) -> None:
        self._dim = (count, scenery.count - (0 if has_markers else scenery.markers))
        self._device = scenery.device
        with warp_scope(scenery.device):
            self.placed = wp.zeros(self._dim, dtype=Placed)
        fixed = (scenery.tables.__ctype__(), self.placed.__ctype__())
        self._launch = Launcher(_place, scenery.device, fixed)

    def update(self, sights: Sights) -> None:
        """Put the geoms where `sights` has their bodies."""
        self._launch(self._dim, sights.bodies, sights.physics, sights.colors)

    def to_host(self) -> np.ndarray:
        """Return `placed` as an array of records, which waits for the device."""
        with warp_scope(self._device):
            return self.placed.numpy()


def _has_no_outside(model: mujoco.MjModel, geom: int) -> bool:
    """Tell whether a geom's triangles face either way, or inwards as in a mirrored mesh."""
    if model.geom_dataid[geom] < 0 or model.geom_type[geom] == HEIGHT_FIELD:
        return bool(model.geom_type[geom] == HEIGHT_FIELD)
    points, faces = triangles_of(model, model.geom_dataid[geom])
    return bool(np.linalg.det(points[faces]).sum() <= 0)


def _fields_of(model: mujoco.MjModel) -> dict[str, np.ndarray]:
    """Return the fields of `Geom` that follow from the model alone."""

    def of_material(values: np.ndarray, default: Any) -> np.ndarray:
        return np.concatenate([values, [default]])[model.geom_matid]

    is_plane = model.geom_type[:, None] == PLANE
    planes = np.where(model.geom_size > 0, model.geom_size, FARTHEST) * [1, 1, 0]
    return {
        "pos": model.geom_pos,
        "quat": np.roll(model.geom_quat, -1, axis=1),
        "size": model.geom_size,
        "middle": np.where(is_plane, 0, model.geom_aabb[:, :3]),
        "half": np.where(is_plane, planes, model.geom_aabb[:, 3:]),
        "mesh": np.where(model.geom_type == HEIGHT_FIELD, -1, model.geom_dataid),
        "texture": of_material(model.mat_texid[:, mujoco.mjtTextureRole.mjTEXROLE_RGB], -1),
        "repeat": of_material(model.mat_texrepeat, [1, 1]),
        "is_uniform": of_material(model.mat_texuniform, False),
        "specular": of_material(model.mat_specular, 0.5),
        "shininess": of_material(model.mat_shininess, 0.5),
        "emission": of_material(model.mat_emission, 0),
    }
