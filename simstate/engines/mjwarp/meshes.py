"""The triangles of a model's meshes and height fields, as Warp meshes that rays can hit."""

import mujoco
import numpy as np
import torch
import warp as wp

from simstate.compute.streams import warp_scope

_GEOM = mujoco.mjtGeom
_MESHES = (_GEOM.mjGEOM_MESH.value, _GEOM.mjGEOM_SDF.value)


class Meshes:
    """The Warp meshes of a model, each made on first use. They last as long as this object.

    Their trees are built on the host, which gives the same one every time.
    """

    def __init__(self, model: mujoco.MjModel, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._meshes: dict[tuple[int, int], wp.Mesh] = {}

    def id_of(self, kind: int, data: int) -> int:
        """Return the Warp id for a geom of this type and `dataid`, or 0 for a primitive."""
        key = kind, data
        if kind not in (*_MESHES, _GEOM.mjGEOM_HFIELD.value):
            return 0
        if key not in self._meshes:
            points, faces = (triangles_of if kind in _MESHES else _of_height_field)(
                self._model, data
            )
            with warp_scope(self._device):
                arrays = wp.array(points, dtype=wp.vec3), wp.array(faces.ravel(), dtype=int)
                self._meshes[key] = wp.Mesh(*arrays, bvh_constructor="sah")
        return int(self._meshes[key].id)


def triangles_of(model: mujoco.MjModel, mesh: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the points and triangles of a mesh."""
    points = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
    return points, model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]]


def _of_height_field(model: mujoco.MjModel, field: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the points and triangles of a height field, with a skirt down to its base."""
    half_x, half_y, height, base = model.hfield_size[field]
    z = np.pad(height * model.hfield(field).data, 1, constant_values=-base)
    x = np.pad(np.linspace(-half_x, half_x, z.shape[1] - 2), 1, mode="edge")
    y = np.pad(np.linspace(-half_y, half_y, z.shape[0] - 2), 1, mode="edge")
    ids = np.arange(z.size).reshape(z.shape)
    sides = (ids[:-1, 1:], ids[1:, :-1])
    faces = [np.stack([ids[:-1, :-1], side, ids[1:, 1:]], axis=-1) for side in sides]
    return np.stack([*np.meshgrid(x, y), z], axis=-1).reshape(-1, 3), np.array(faces)
