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

    MuJoCo turns a mesh into its axes of inertia, where the long triangles of a machined part lie
    askew and get large boxes. `for_pictures` turns it back, and gives each triangle a leaf of its
    own, which is faster. A ray sensor's last bits would change with that, and recordings hold them.
    """

    def __init__(
        self, model: mujoco.MjModel, device: torch.device, for_pictures: bool = False
    ) -> None:
        self._model = model
        self._device = device
        self._for_pictures = for_pictures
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
            points = points @ self.axes_of(kind, data)
            with warp_scope(self._device):
                arrays = wp.array(points, dtype=wp.vec3), wp.array(faces.ravel(), dtype=int)
                leaf = 1 if self._for_pictures else None
                self._meshes[key] = wp.Mesh(*arrays, bvh_constructor="sah", bvh_leaf_size=leaf)
        return int(self._meshes[key].id)

    def axes_of(self, kind: int, data: int) -> np.ndarray:
        """Return the axes of that Warp mesh in its geom's frame, as the columns of a matrix."""
        turn = np.eye(3)
        if self._for_pictures and kind in _MESHES:
            mujoco.mju_quat2Mat(turn.ravel(), self._model.mesh_quat[data])
        return turn.T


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
