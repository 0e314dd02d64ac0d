"""Makes a terrain's contacts on MuJoCo Warp, in one launch whose cost ignores the terrain's size.

The engine's model has none of the terrain but a plane far below, whose friction and softness these
contacts have. Each thread takes one geom of one env, and looks only at the cells beneath it.
"""

from typing import Any

import mujoco
import mujoco_warp as mjw
import numpy as np
import torch
import warp as wp

from simstate.compute.launch import MODULE
from simstate.engines.mjwarp import private
from simstate.engines.mjwarp.convex import CAPSULE, MESH, SPHERE, Convex, hulls_of
from simstate.engines.mjwarp.terrain_features import (
    DEPTH,
    MOST_TOUCHES,
    Search,
    Touch,
    normal_of,
    point_of,
    touch_edges,
    touch_faces,
)
from simstate.engines.sensing import has_sensor
from simstate.engines.surface import FARTHEST, TERRAIN, Surface, corners_of, index_of, make_grid

wp.set_module_options({**MODULE, "max_unroll": 0})  # unrolled, the searches take long to compile

_BLOCK = 64


@wp.struct
class _Geoms:
    """The model's fields that begin with `geom_`."""

    type: wp.array[int]
    dataid: wp.array2d[int]
    size: wp.array2d[wp.vec3]
    aabb: wp.array3d[wp.vec3]
    rbound: wp.array2d[float]
    margin: wp.array2d[float]
    gap: wp.array2d[float]
    condim: wp.array[int]
    priority: wp.array[int]
    solref: wp.array2d[wp.vec2]
    solimp: wp.array2d[private.vec5]
    friction: wp.array2d[wp.vec3]
    adhesion: wp.array2d[float]


@wp.struct
class _Pool:
    """The fields of the engine's pool of contacts."""

    dist: wp.array[float]
    pos: wp.array[wp.vec3]
    frame: wp.array[wp.mat33]
    includemargin: wp.array[float]
    friction: wp.array[private.vec5]
    solref: wp.array[wp.vec2]
    solreffriction: wp.array[wp.vec2]
    solimp: wp.array[private.vec5]
    dim: wp.array[int]
    geom: wp.array[wp.vec2i]
    efc_address: wp.array2d[int]
    worldid: wp.array[int]
    type: wp.array[int]
    geomcollisionid: wp.array[int]
    adhesion: wp.array[float]


@wp.func
def _of_env(field: wp.array2d[Any], env: int, geom: int):  # type: ignore[no-untyped-def]  # noqa: ANN202
    """Read a field of the model, which has one row or one for each env."""
    return field[env % field.shape[0], geom]


@wp.func
def _find_touches(search: Search, low: wp.vec3, high: wp.vec3) -> int:
    """Find a geom's touches, given the corners of a box around it, and return their number."""
    grid = search.grid
    first = index_of(grid, low[0], low[1])
    last = index_of(grid, high[0], high[1])
    lowest = wp.float32(wp.inf)
    highest = wp.float32(-wp.inf)
    for i in range(first[0], last[0] + 1):
        for j in range(first[1], last[1] + 1):
            heights = corners_of(grid, wp.vec2i(i, j))
            lowest = wp.min(lowest, wp.min(heights))
            highest = wp.max(highest, wp.max(heights))
    count = wp.int32(0)
    if highest < low[2]:
        return count
    is_level = lowest == highest
    for i in range(first[0], wp.where(is_level, first[0], last[0]) + 1):
        for j in range(first[1], wp.where(is_level, first[1], last[1]) + 1):
            cell = wp.vec2i(i, j)
            if wp.max(corners_of(grid, cell)) >= low[2]:
                count = touch_faces(search, count, cell, is_level)
                if not is_level:
                    count = touch_edges(search, count, cell)
    return count


@wp.kernel
def _collide(
    cells_in: wp.array2d[wp.vec4],
    frame: wp.vec4,
    ground: int,
    moving_in: wp.array[int],
    spans_in: wp.array[wp.vec4i],
    vertices_in: wp.array[wp.vec3],
    planes_in: wp.array[wp.vec4],
    geoms_in: _Geoms,
    fricmix: int,
    solmix: int,
    xpos_in: wp.array2d[wp.vec3],
    xquat_in: wp.array2d[wp.quat],
    touches_out: wp.array3d[Touch],
    pool_out: _Pool,
    used_out: wp.array[int],
) -> None:
    """Add the contacts of one geom to the pool. Neighbouring threads have the same geom."""
    index, env = wp.tid()
    id = moving_in[index]
    position = xpos_in[env, id]
    quat = xquat_in[env, id]
    if not wp.length(position) + wp.length(quat) < FARTHEST:
        return
    grid = make_grid(cells_in, frame)
    grid.first = index_of(grid, position[0] - grid.corner[0], position[1] - grid.corner[1])
    shift = grid.corner + grid.cell * wp.vec2(float(grid.first[0]), float(grid.first[1]))
    origin = wp.vec3(shift[0], shift[1], 0.0)
    margin = _of_env(geoms_in.margin, env, ground) + _of_env(geoms_in.margin, env, id)
    gap = _of_env(geoms_in.gap, env, ground) + _of_env(geoms_in.gap, env, id)
    reach = margin + gap

    geom = Convex()
    geom.type = geoms_in.type[id]
    geom.position = position - origin
    geom.axes = private.quat_to_mat(quat)
    geom.size = _of_env(geoms_in.size, env, id)
    radius = wp.where(geom.type == SPHERE or geom.type == CAPSULE, geom.size[0], 0.0)
    geom.radius = radius + reach
    if geom.type == MESH:
        geom.spans = spans_in[_of_env(geoms_in.dataid, env, id)]
        geom.vertices = vertices_in
        geom.planes = planes_in

    bounds = geoms_in.aabb[env % geoms_in.aabb.shape[0], id]
    half = bounds[1]
    middle = geom.position + geom.axes @ bounds[0]
    extent = wp.vec3(reach) + wp.vec3(
        wp.dot(wp.abs(geom.axes[0]), half),
        wp.dot(wp.abs(geom.axes[1]), half),
        wp.dot(wp.abs(geom.axes[2]), half),
    )
    search = Search()
    search.grid = grid
    search.geom = geom
    search.bound = _of_env(geoms_in.rbound, env, id) + reach
    search.apart = 0.25 * wp.min(half)
    search.touches = touches_out[index, env]
    low = wp.max(middle - extent, geom.position - wp.vec3(search.bound))
    high = wp.min(middle + extent, geom.position + wp.vec3(search.bound))
    count = _find_touches(search, low, high)
    if count == 0:
        return

    pair = wp.vec2i(ground, id)
    # With no explicit pair, the arrays of pairs go unread. The geoms' own stand in for them.
    condim, friction, solref, solreffriction, solimp, adhesion = private.contact_material(
        fricmix, solmix, geoms_in.condim, geoms_in.priority, geoms_in.solref, geoms_in.solimp,
        geoms_in.friction, geoms_in.adhesion, geoms_in.condim, geoms_in.solref, geoms_in.solref,
        geoms_in.solimp, geoms_in.adhesion, geoms_in.solimp, pair, -1, env,
    )  # fmt: skip
    for k in range(count):
        touch = search.touches[k]
        normal = normal_of(touch)
        distance = reach - touch[DEPTH]
        point = origin + point_of(touch) - (radius + 0.5 * distance) * normal
        private.write_contact(
            pool_out.dist.shape[0], k, distance, point, private.make_frame(normal), margin, gap,
            condim, friction, solref, solreffriction, solimp, adhesion, pair, wp.vec2i(-1), env,
            pool_out.dist, pool_out.pos, pool_out.frame, pool_out.includemargin, pool_out.friction,
            pool_out.solref, pool_out.solreffriction, pool_out.solimp, pool_out.dim, pool_out.geom,
            pool_out.efc_address, pool_out.worldid, pool_out.type, pool_out.geomcollisionid,
            pool_out.adhesion, used_out,
        )  # fmt: skip


class TerrainContacts:
    """The stage that follows the engine's own collisions. Make it in the engine's `warp_scope`."""

    def __init__(self, model: mujoco.MjModel, surface: Surface, device: torch.device) -> None:
        if has_sensor(model, "RANGEFINDER"):
            raise ValueError(
                "on MuJoCo Warp a model file's rangefinder cannot see a terrain; delete it from "
                "the file, and use builder.add_rays"
            )
        ground = model.geom(TERRAIN).id
        first, second, explicit = private.collision_pairs(model)
        pairs = np.stack([first, second], axis=1)[explicit == -1]
        pairs = pairs[(pairs == ground).any(axis=1)]
        self._moving = wp.array(pairs[pairs != ground], dtype=int)
        cells = torch.view_as_real(surface.cells_on(device)).view(torch.float32)
        self._fixed = [wp.from_torch(cells, dtype=wp.vec4), wp.vec4(*surface.frame), ground]
        self._fixed += [self._moving, *hulls_of(model)]

    def __call__(self, model: mjw.Model, data: mjw.Data) -> None:
        dim = (len(self._moving), data.nworld)
        inputs = [*self._fixed, _filled(_Geoms, model, "geom_"), model.opt.fricmix]
        inputs += [model.opt.solmix, data.geom_xpos, data.geom_xquat]
        outputs = [wp.empty((*dim, MOST_TOUCHES), Touch), _filled(_Pool, data.contact), data.nacon]
        wp.launch(_collide, dim, inputs, outputs, block_dim=_BLOCK)


def _filled(kind: Any, owner: Any, prefix: str = "") -> Any:
    """Return a struct of which each field has the array of that name in `owner`."""
    struct = kind()
    for name in kind.vars:
        setattr(struct, name, getattr(owner, prefix + name))
    return struct
