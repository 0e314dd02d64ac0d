"""Makes a terrain's contacts on MuJoCo Warp, at a cost that ignores the terrain's size.

The engine's model has none of the terrain but a plane far below, whose friction and softness these
contacts have. A first launch looks at the cells beneath each geom, and settles all that are clear
of the ground or over one plane. A second gives each of the others a CUDA warp, whose lanes share
those cells' faces and edges.
"""

import math
from typing import Any

import mujoco
import mujoco_warp as mjw
import numpy as np
import torch
import warp as wp

from simstate.compute import lanes
from simstate.compute.launch import MODULE
from simstate.engines.mjwarp import private
from simstate.engines.mjwarp.convex import CAPSULE, MESH, SPHERE, Convex, hulls_of
from simstate.engines.mjwarp.terrain_features import (
    DEPTH,
    EDGES,
    FACES,
    MOST_TOUCHES,
    Search,
    Touch,
    is_under,
    keep,
    normal_of,
    point_of,
    survey,
    touch_edge,
    touch_face,
)
from simstate.engines.sensing import has_sensor
from simstate.engines.surface import (
    FARTHEST,
    TERRAIN,
    Grid,
    Surface,
    corners_of,
    index_of,
    make_grid,
)

wp.set_module_options({**MODULE, "max_unroll": 0})  # unrolled, the searches take long to compile

_BLOCK = 64
_MOST_WARPS = 8192  # of the second launch. Each takes several geoms if there are more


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


@wp.struct
class _World:
    """All that both launches read, and the pool of contacts with the number that are `used`."""

    cells: wp.array2d[wp.vec4]
    frame: wp.vec4
    ground: int
    spans: wp.array[wp.vec4i]
    vertices: wp.array[wp.vec3]
    planes: wp.array[wp.vec4]
    geoms: _Geoms
    fricmix: int
    solmix: int
    xpos: wp.array2d[wp.vec3]
    xquat: wp.array2d[wp.quat]
    pool: _Pool
    used: wp.array[int]


@wp.func
def _of_env(field: wp.array2d[Any], env: int, geom: int):  # type: ignore[no-untyped-def]  # noqa: ANN202
    """Read a field of the model, which has one row or one for each env."""
    return field[env % field.shape[0], geom]


@wp.func
def _margins(world: _World, env: int, id: int) -> wp.vec2:
    """Return the margin and the gap of a geom's contacts with the ground."""
    geoms = world.geoms
    margin = _of_env(geoms.margin, env, world.ground) + _of_env(geoms.margin, env, id)
    return wp.vec2(margin, _of_env(geoms.gap, env, world.ground) + _of_env(geoms.gap, env, id))


@wp.func
def _origin(grid: Grid) -> wp.vec3:
    """Return the point of the world from which a search counts."""
    shift = grid.corner + grid.cell * wp.vec2(float(grid.first[0]), float(grid.first[1]))
    return wp.vec3(shift[0], shift[1], 0.0)


@wp.func
def _start_search(world: _World, env: int, id: int) -> tuple[Search, wp.vec2i, wp.vec2i, float]:
    """Return a geom's search, the first and last cell beneath it, and its least height."""
    geoms = world.geoms
    position = world.xpos[env, id]
    grid = make_grid(world.cells, world.frame)
    grid.first = index_of(grid, position[0] - grid.corner[0], position[1] - grid.corner[1])
    margins = _margins(world, env, id)
    reach = margins[0] + margins[1]

    geom = Convex()
    geom.type = geoms.type[id]
    geom.position = position - _origin(grid)
    geom.axes = private.quat_to_mat(world.xquat[env, id])
    geom.size = _of_env(geoms.size, env, id)
    geom.radius = reach + wp.where(geom.type == SPHERE or geom.type == CAPSULE, geom.size[0], 0.0)
    if geom.type == MESH:
        geom.spans = world.spans[_of_env(geoms.dataid, env, id)]
    geom.vertices = world.vertices
    geom.planes = world.planes

    bounds = geoms.aabb[env % geoms.aabb.shape[0], id]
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
    search.bound = _of_env(geoms.rbound, env, id) + reach
    search.thinnest = wp.transpose(geom.axes)[int(wp.argmin(half))]
    search.apart = 0.25 * wp.min(half)
    low = wp.max(middle - extent, geom.position - wp.vec3(search.bound))
    high = wp.min(middle + extent, geom.position + wp.vec3(search.bound))
    return search, index_of(grid, low[0], low[1]), index_of(grid, high[0], high[1]), low[2]


@wp.func
def _add_contacts(world: _World, env: int, id: int, search: Search, count: int) -> None:
    """Add a contact to the pool for each touch that a search has found."""
    if count == 0:
        return
    geoms = world.geoms
    pool = world.pool
    pair = wp.vec2i(world.ground, id)
    margins = _margins(world, env, id)
    # With no explicit pair, the arrays of pairs go unread. The geoms' own stand in for them.
    condim, friction, solref, solreffriction, solimp, adhesion = private.contact_material(
        world.fricmix, world.solmix, geoms.condim, geoms.priority, geoms.solref, geoms.solimp,
        geoms.friction, geoms.adhesion, geoms.condim, geoms.solref, geoms.solref, geoms.solimp,
        geoms.adhesion, geoms.solimp, pair, -1, env,
    )  # fmt: skip
    reach = margins[0] + margins[1]
    for k in range(count):
        touch = search.touches[k]
        normal = normal_of(touch)
        distance = reach - touch[DEPTH]
        to_middle = search.geom.radius - reach + 0.5 * distance
        point = _origin(search.grid) + point_of(touch) - to_middle * normal
        private.write_contact(
            pool.dist.shape[0], k, distance, point, private.make_frame(normal), margins[0],
            margins[1], condim, friction, solref, solreffriction, solimp, adhesion, pair,
            wp.vec2i(-1), env, pool.dist, pool.pos, pool.frame, pool.includemargin, pool.friction,
            pool.solref, pool.solreffriction, pool.solimp, pool.dim, pool.geom, pool.efc_address,
            pool.worldid, pool.type, pool.geomcollisionid, pool.adhesion, world.used,
        )  # fmt: skip


@wp.kernel
def _collide_with_planes(
    world: _World,
    moving_in: wp.array[int],
    touches_out: wp.array3d[Touch],
    queue_out: wp.array[wp.vec2i],
    queued_out: wp.array[int],
) -> None:
    """Collide one geom, or queue it if the ground is uneven. Neighbours have the same geom."""
    index, env = wp.tid()
    id = moving_in[index]
    if not wp.length(world.xpos[env, id]) + wp.length(world.xquat[env, id]) < FARTHEST:
        return
    search, first, last, bottom = _start_search(world, env, id)
    highest, is_plane = survey(search.grid, first, last)
    if highest < bottom:
        return
    if not is_plane or is_under(search.grid, search.geom.position):  # it may be inside a wall
        queue_out[wp.atomic_add(queued_out, 0, 1)] = wp.vec2i(env, id)
        return
    search.touches = touches_out[index, env]
    _add_contacts(world, env, id, search, touch_face(search, 0, first, 0, True))


@wp.func
def _cell_of(place: int, first: wp.vec2i, size: wp.vec2i) -> wp.vec2i:
    return first + wp.vec2i(place // size[1] % size[0], place % size[1])


@wp.kernel
def _collide_with_features(
    world: _World,
    queue_in: wp.array[wp.vec2i],
    queued_in: wp.array[int],
    touches_out: wp.array3d[Touch],
) -> None:
    """Collide the queued geoms. Each lane keeps its own touches, and the first merges them all."""
    warp, lane = wp.tid()
    for item in range(warp, queued_in[0], touches_out.shape[0]):
        env = queue_in[item][0]
        id = queue_in[item][1]
        search, first, last, bottom = _start_search(world, env, id)
        search.touches = touches_out[warp, lane]
        size = last - first + wp.vec2i(1)
        cells = size[0] * size[1]
        count = wp.int32(0)
        for place in range(lane, FACES * cells, lanes.count()):
            cell = _cell_of(place, first, size)
            if wp.max(corners_of(search.grid, cell)) >= bottom:
                count = touch_face(search, count, cell, place // cells, False)
        for place in range(lane, EDGES * cells, lanes.count()):
            cell = _cell_of(place, first, size)
            if wp.max(corners_of(search.grid, cell)) >= bottom:
                count = touch_edge(search, count, cell, place // cells)
        lanes.sync()
        has_some = lane > 0 and count > 0
        for rank in range(lanes.rank(has_some)[1]):
            other = lanes.with_rank(has_some, rank)
            theirs = lanes.read(count, other)
            for k in range(wp.where(lane == 0, theirs, 0)):
                touch = touches_out[warp, other, k]
                count = keep(search, count, point_of(touch), normal_of(touch), touch[DEPTH])
        if lane == 0:
            _add_contacts(world, env, id, search, count)
        lanes.sync()


def take_off_broadphase(model: mujoco.MjModel) -> None:
    """Spare the engine's own collisions the plane that stands in for a terrain."""
    plane = model.geom(TERRAIN)
    plane.contype = 0
    plane.conaffinity = 0


class TerrainContacts:
    """The stage that follows the engine's own collisions. Make it in the engine's `warp_scope`."""

    def __init__(self, model: mujoco.MjModel, surface: Surface, device: torch.device) -> None:
        if has_sensor(model, "RANGEFINDER"):
            raise ValueError(
                "on MuJoCo Warp a model file's rangefinder cannot see a terrain; delete it from "
                "the file, and use builder.add_rays"
            )
        self._world = world = _World()
        world.ground = ground = model.geom(TERRAIN).id
        first, second, explicit = private.collision_pairs(model)
        pairs = np.stack([first, second], axis=1)[explicit == -1]
        pairs = pairs[(pairs == ground).any(axis=1)]
        self._moving = wp.array(pairs[pairs != ground], dtype=int)
        cells = torch.view_as_real(surface.cells_on(device)).view(torch.float32)
        world.cells = wp.from_torch(cells, dtype=wp.vec4)
        world.frame = wp.vec4(*surface.frame)
        world.spans, world.vertices, world.planes = hulls_of(model)

    def __call__(self, model: mjw.Model, data: mjw.Data) -> None:
        world = self._world
        world.geoms = _filled(_Geoms, model, "geom_")
        world.fricmix = int(model.opt.fricmix)
        world.solmix = int(model.opt.solmix)
        world.xpos = data.geom_xpos
        world.xquat = data.geom_xquat
        world.pool = _filled(_Pool, data.contact)
        world.used = data.nacon
        geoms = (len(self._moving), data.nworld)
        queue = [wp.empty(math.prod(geoms), wp.vec2i), wp.zeros(1, int)]
        touches = wp.empty((*geoms, MOST_TOUCHES), Touch)
        inputs = [world, self._moving, touches, *queue]
        wp.launch(_collide_with_planes, geoms, inputs, block_dim=_BLOCK)
        warps = (min(math.prod(geoms), _MOST_WARPS), lanes.lanes(touches.device))
        touches = wp.empty((*warps, MOST_TOUCHES), Touch)
        wp.launch(_collide_with_features, warps, [world, *queue, touches], block_dim=_BLOCK)


def _filled(kind: Any, owner: Any, prefix: str = "") -> Any:
    """Return a struct of which each field has the array of that name in `owner`."""
    struct = kind()
    for name in kind.vars:
        setattr(struct, name, getattr(owner, prefix + name))
    return struct
