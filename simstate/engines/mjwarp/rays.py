"""Casts rays against a terrain's cells and a list of geoms. It serves both engines.

It needs only the bodies' poses, and takes no account of the ground's size: a ray visits the cells
that it crosses, and a height scan looks up one.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import mujoco
import numpy as np
import torch
import warp as wp
from torch import Tensor

from simstate.compute.launch import MODULE, Launcher
from simstate.engines.mjwarp import private
from simstate.engines.mjwarp.meshes import Meshes
from simstate.engines.protocol import Buffers
from simstate.engines.surface import (
    FARTHEST,
    Grid,
    Surface,
    corners_of,
    height_at,
    height_in,
    index_of,
    make_grid,
)
from simstate.geometry.fused import vector_at

wp.set_module_options(MODULE)

_GEOM = mujoco.mjtGeom
# The columns of a geom's whole numbers, and of the floats that follow its pose.
# The last three are the columns of its size and its variant among the per-env quantities or -1, and
# the variant that it belongs to.
_TYPE, _ROW, _MESH, _SIZED, _VARIED, _VARIANT = range(6)
_SIZE, _BOUND = 7, 10


@wp.func
def transform_of(pose: wp.array[float]) -> wp.transform:
    """Read a position and a wxyz quaternion of any length."""
    quat = wp.normalize(wp.quat(pose[4], pose[5], pose[6], pose[3]))
    return wp.transform(vector_at(pose, 0), quat)


@wp.func
def _hit_geoms(
    kinds: wp.array2d[wp.int64],
    shapes: wp.array2d[float],
    bodies: wp.array2d[float],
    physics: wp.array[float],
    start: wp.vec3,
    direction: wp.vec3,
    reach: float,
) -> float:
    """Return the distance to the first geom on a ray, or `reach` if none is nearer."""
    nearest = wp.float32(reach)
    for geom in range(kinds.shape[0]):
        shape = shapes[geom]
        size = vector_at(shape, _SIZE)
        bound = wp.float32(shape[_BOUND])
        if kinds[geom, _SIZED] >= wp.int64(0):
            size = vector_at(physics, int(kinds[geom, _SIZED]))
            bound = 1.001 * (size[0] + size[1] + size[2])
        if kinds[geom, _VARIED] >= wp.int64(0):  # noqa: SIM102  (a kernel's `and` reads both sides)
            if physics[int(kinds[geom, _VARIED])] != float(kinds[geom, _VARIANT]):
                continue
        pose = transform_of(shape)
        if kinds[geom, _ROW] >= wp.int64(0):
            pose = transform_of(bodies[int(kinds[geom, _ROW])]) * pose
        offset = pose.p - start
        closest = wp.clamp(wp.dot(offset, direction), 0.0, nearest) * direction
        if not wp.length(offset - closest) <= bound:
            continue
        origin = wp.quat_rotate_inv(pose.q, -offset)
        heading = wp.quat_rotate_inv(pose.q, direction)
        distance = wp.float32(-1.0)
        if kinds[geom, _MESH] != wp.int64(0):
            query = wp.mesh_query_ray(wp.uint64(kinds[geom, _MESH]), origin, heading, nearest)
            distance = wp.where(query.result, query.t, -1.0)
        else:
            distance, _ = private.ray_to_primitive(
                wp.vec3(), wp.identity(3, float), size, origin, heading, int(kinds[geom, _TYPE])
            )
        if distance >= 0.0:
            nearest = wp.min(nearest, distance)
    return nearest


@wp.func
def _clearance(heights: wp.vec4, start: wp.vec3, direction: wp.vec3, t: float) -> float:
    """Return a ray's height above a cell. Its x and y are in shares of that cell."""
    point = start + t * direction
    return point[2] - height_in(heights, point[0], point[1])


@wp.func
def _hit_terrain(grid: Grid, top: float, start: wp.vec3, direction: wp.vec3, reach: float) -> float:
    """Walk a ray through the cells, and return its distance to the ground or else `reach`."""
    x = start[0] - grid.corner[0]
    y = start[1] - grid.corner[1]
    cell = index_of(grid, x, y)
    origin = wp.vec3(x / grid.cell, y / grid.cell, start[2])
    pace = wp.vec3(direction[0] / grid.cell, direction[1] / grid.cell, direction[2])
    near = wp.float32(0.0)
    while near < reach:
        own = origin - wp.vec3(float(cell[0]), float(cell[1]), 0.0)
        if direction[2] >= 0.0 and own[2] + near * direction[2] > top:
            break
        exits = wp.vec2(reach)
        has_left = wp.bool(False)
        for axis in range(2):
            if pace[axis] != 0.0:
                exits[axis] = (wp.where(pace[axis] > 0.0, 1.0, 0.0) - own[axis]) / pace[axis]
            has_left = has_left or (cell[axis] < 0 and pace[axis] <= 0.0)
            has_left = has_left or (cell[axis] >= grid.cells.shape[axis] and pace[axis] >= 0.0)
        far = wp.where(has_left, reach, wp.clamp(wp.min(exits), near, reach))
        heights = corners_of(grid, cell)
        before = _clearance(heights, own, pace, near)
        if before <= 0.0:  # a wall, or a start under the ground
            return near
        diagonal = wp.float32(far)
        if pace[0] != pace[1]:
            diagonal = wp.clamp((own[1] - own[0]) / (pace[0] - pace[1]), near, far)
        for half in range(2):
            end = wp.where(half == 0, diagonal, far)
            after = _clearance(heights, own, pace, end)
            if after <= 0.0:
                return near + (end - near) * before / (before - after)
            near = end
            before = after
        crossed = int(exits[1] < exits[0])
        cell[crossed] = cell[crossed] + wp.where(pace[crossed] > 0.0, 1, -1)
    return reach


@wp.kernel
def _cast(
    poses_in: wp.array2d[float],
    directions_in: wp.array2d[float],
    reach: float,
    distances_out: wp.array2d[float],
    points_out: wp.array3d[float],
    cells_in: wp.array2d[wp.vec4],
    frame: wp.vec4,
    top: float,
    kinds_in: wp.array2d[wp.int64],
    shapes_in: wp.array2d[float],
    bodies_in: wp.array3d[float],
    physics_in: wp.array2d[float],
) -> None:
    env, ray = wp.tid()
    pose = transform_of(poses_in[env])
    direction = wp.quat_rotate(pose.q, vector_at(directions_in[ray], 0))
    distance = wp.float32(reach)
    if wp.length(pose.p) + wp.length(direction) < FARTHEST:
        if cells_in:
            distance = _hit_terrain(make_grid(cells_in, frame), top, pose.p, direction, reach)
        distance = _hit_geoms(
            kinds_in, shapes_in, bodies_in[env], physics_in[env], pose.p, direction, distance
        )
    distances_out[env, ray] = distance
    for i in range(3):
        points_out[env, ray, i] = pose.p[i] + distance * direction[i]


@wp.kernel
def _scan(
    poses_in: wp.array2d[float],
    offsets_in: wp.array2d[float],
    headroom: float,
    reach: float,
    heights_out: wp.array2d[float],
    points_out: wp.array3d[float],
    cells_in: wp.array2d[wp.vec4],
    frame: wp.vec4,
    top: float,
    kinds_in: wp.array2d[wp.int64],
    shapes_in: wp.array2d[float],
    bodies_in: wp.array3d[float],
    physics_in: wp.array2d[float],
) -> None:
    env, point = wp.tid()
    pose = transform_of(poses_in[env])
    nose = wp.quat_rotate(pose.q, wp.vec3(1.0, 0.0, 0.0))
    ahead = wp.vec2(1.0, 0.0)
    if nose[0] != 0.0 or nose[1] != 0.0:
        ahead = wp.normalize(wp.vec2(nose[0], nose[1]))
    x = pose.p[0] + ahead[0] * offsets_in[point, 0] - ahead[1] * offsets_in[point, 1]
    y = pose.p[1] + ahead[1] * offsets_in[point, 0] + ahead[0] * offsets_in[point, 1]
    ground = pose.p[2] - reach
    if cells_in:
        ground = wp.max(ground, height_at(make_grid(cells_in, frame), x, y))
    start = wp.vec3(x, y, pose.p[2] + headroom)
    if kinds_in.shape[0] > 0 and wp.length(start) < FARTHEST:
        room = start[2] - ground
        down = wp.vec3(0.0, 0.0, -1.0)
        distance = _hit_geoms(
            kinds_in, shapes_in, bodies_in[env], physics_in[env], start, down, room
        )
        ground = wp.where(distance < room, start[2] - distance, ground)
    heights_out[env, point] = pose.p[2] - ground
    points_out[env, point, 0] = x
    points_out[env, point, 1] = y
    points_out[env, point, 2] = ground


class Targets:
    """All that one sensor's rays can hit.

    Args:
        model: The scene's model.
        geoms: The ids of the geoms, which are none of a terrain's.
        surface: The terrain's surface, if the rays hit one.
        buffers: The scene's buffers, with its bodies' poses and shapes.
        endless_planes: Whether a plane ignores its size, as it does in collisions.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        geoms: Sequence[int],
        surface: Surface | None,
        buffers: Buffers,
        endless_planes: bool = False,
    ) -> None:
        self._device = device = buffers.bodies.device
        self._num_envs = len(buffers.bodies)
        self._meshes = meshes = Meshes(model, device)
        kinds = []
        shapes = []
        for geom in geoms:
            kind = int(model.geom_type[geom])
            is_plane = kind == _GEOM.mjGEOM_PLANE
            row = buffers.body_rows[model.geom_bodyid[geom]]
            for columns, form in buffers.shapes.forms(geom):
                kinds.append((kind, row, meshes.id_of(kind, form["geom_dataid"]), *columns))
                size = form["geom_size"] * (not (is_plane and endless_planes))
                bound = np.inf if is_plane else 1.001 * form["geom_rbound"]
                shapes.append((*form["geom_pos"], *form["geom_quat"], *size, bound))
        terrain: tuple[Any, ...] = (None, [0.0] * 4, 0.0)
        if surface is not None:
            top = max(float(surface.cells.max()), surface.outside)
            terrain = (surface.cells_on(device), surface.frame, top)
        self._fixed = (
            *terrain,
            torch.tensor(kinds, dtype=torch.int64, device=device).view(-1, _VARIANT + 1),
            torch.tensor(shapes, dtype=torch.float32, device=device).view(-1, _BOUND + 1),
            buffers.bodies,
            buffers.physics.matrix,
        )

    def caster(self, directions: Tensor, reach: float, distances: Tensor, points: Tensor) -> Any:
        """Return a function of poses `(num_envs, 7)` that fills `distances` and `points`.

        `directions` are unit vectors `(rays, 3)` in the frame of a pose.
        """
        return self._launcher(_cast, directions, reach, distances, points)

    def scanner(
        self, offsets: Tensor, headroom: float, reach: float, heights: Tensor, points: Tensor
    ) -> Any:
        """Return a function of poses `(num_envs, 7)` that fills `heights` and `points`.

        `offsets` are the metres `(points, 2)` ahead and to the left. Geoms count up to `headroom`
        above a pose, and all ground down to `reach` below it.
        """
        return self._launcher(_scan, offsets, headroom, reach, heights, points)

    def _launcher(self, kernel: wp.Kernel, pattern: Tensor, *more: Any) -> Any:
        launch = Launcher(kernel, self._device, (pattern, *more, *self._fixed))
        return partial(launch, (self._num_envs, len(pattern)))
