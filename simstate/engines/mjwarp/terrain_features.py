"""Finds where a convex geom touches the faces, edges and corners of a terrain's cells.

Only what belongs to the surface makes a contact: a face, or an edge or corner that sticks out, and
only with a normal that it can have. The joins between cells that lie in one plane therefore make
none, and level ground acts as a plane does.

All x and y count from the corner of the geom's own cell, so that float32 keeps their digits.
"""

from typing import TypeAlias

import warp as wp

from simstate.compute.launch import MODULE
from simstate.engines.mjwarp.convex import (
    BOX,
    CAPSULE,
    CYLINDER,
    ELLIPSOID,
    MESH,
    SPHERE,
    TILT,
    Convex,
    nearest,
    rest_point,
    rest_point_count,
    support,
)
from simstate.engines.surface import Grid, corners_of, height_in, index_of, rise_of, triangle_at

wp.set_module_options(MODULE)

FACES = 6  # of one cell
EDGES = 9
MOST_TOUCHES = 8  # of one geom. If there are more, the deepest stay
# A touch is a point of the geom's core, the normal that pushes it out, and the depth.
Touch: TypeAlias = wp.types.vector(length=7, dtype=float)  # type: ignore[valid-type]
DEPTH = 6

_STEP = 1e-5  # m. A smaller difference in height is no wall
_CREASE = 1e-3  # rad. A smaller one between two faces is no edge
# The radians by which a flat side may lean past an edge or corner and still rest on it. Without
# that, a sole that overhangs a step would rock between its heel and the edge.
_LEAN = 0.08
_MOST_LEANING_DEPTH = 0.005  # m. A deeper one is not a side that rests there
_ALIKE = 0.995  # the cosine between two normals that count as one, just wider than `_LEAN`
_FARTHEST_EXIT = 0.5  # m, to a wall through which a point under the ground may leave
_INSET = 1e-4  # m
_BISECTIONS = 12


@wp.struct
class Search:
    """One geom's search. Points nearer to each other than `apart` count as one."""

    grid: Grid
    geom: Convex
    bound: float  # the radius of a ball around the geom
    thinnest: wp.vec3  # the axis along which the geom is least wide
    apart: float
    touches: wp.array[Touch]


@wp.struct
class _Edge:
    """A segment of the surface, and the normals of the two faces that meet in it."""

    start: wp.vec3
    end: wp.vec3
    first: wp.vec3
    second: wp.vec3


@wp.func
def point_of(touch: Touch) -> wp.vec3:
    """Return a touch's point."""
    return wp.vec3(touch[0], touch[1], touch[2])


@wp.func
def normal_of(touch: Touch) -> wp.vec3:
    """Return a touch's normal."""
    return wp.vec3(touch[3], touch[4], touch[5])


@wp.func
def keep(search: Search, count: int, point: wp.vec3, normal: wp.vec3, depth: float) -> int:
    """Keep a touch, unless one that is alike is deeper, and return the new number of touches."""
    if not depth > 0.0:
        return count
    place = wp.where(count < MOST_TOUCHES, count, 0)
    for i in range(count):
        other = search.touches[i]
        is_near = wp.length(point_of(other) - point) < search.apart
        if is_near and wp.dot(normal_of(other), normal) > _ALIKE:
            place = i
            break
        if count == MOST_TOUCHES and other[DEPTH] < search.touches[place][DEPTH]:
            place = i
    if place == count or search.touches[place][DEPTH] < depth:
        search.touches[place] = Touch(
            point[0], point[1], point[2], normal[0], normal[1], normal[2], depth
        )
    return wp.max(count, place + 1)


@wp.func
def _offset(corner: int) -> wp.vec2i:
    """Return the steps from a cell's first corner to one of its corners."""
    return wp.vec2i(((corner + 1) & 2) >> 1, (corner & 2) >> 1)


@wp.func
def _across(side: int) -> wp.vec2i:
    """Return the step to the neighbour beyond a side."""
    return _offset(side) - _offset(side + 3)


@wp.func
def _outward(side: int) -> wp.vec3:
    step = _across(side)
    return wp.vec3(float(step[0]), float(step[1]), 0.0)


@wp.func
def _corner(grid: Grid, cell: wp.vec2i, heights: wp.vec4, corner: int) -> wp.vec3:
    index = cell + _offset(corner)
    return wp.vec3(float(index[0]) * grid.cell, float(index[1]) * grid.cell, heights[corner & 3])


@wp.func
def _up(grid: Grid, heights: wp.vec4, triangle: int) -> wp.vec3:
    """Return the normal of one of a cell's triangles."""
    rise = rise_of(heights, triangle)
    return wp.normalize(wp.vec3(-rise[0], -rise[1], grid.cell))


@wp.func
def _shares(grid: Grid, cell: wp.vec2i, point: wp.vec3) -> wp.vec2:
    return wp.vec2(point[0] / grid.cell - float(cell[0]), point[1] / grid.cell - float(cell[1]))


@wp.func
def is_under(grid: Grid, point: wp.vec3) -> bool:
    """Tell whether a point lies under the ground."""
    cell = index_of(grid, point[0], point[1])
    at = _shares(grid, cell, point)
    return point[2] < height_in(corners_of(grid, cell), at[0], at[1])


@wp.func
def _drop(heights: wp.vec4, beyond: wp.vec4, side: int) -> float:
    """Return how far the neighbour `beyond` a side lies below the cell, in the side's middle."""
    own = heights[side] + heights[(side + 1) & 3]
    return 0.5 * (own - beyond[(side + 2) & 3] - beyond[(side + 3) & 3])


@wp.func
def _depth_along(geom: Convex, point: wp.vec3, normal: wp.vec3) -> float:
    """Return how far a geom must move along a normal to clear the plane through a point."""
    return geom.radius - wp.dot(normal, support(geom, -normal) - point)


@wp.func
def _escape(search: Search, count: int, point: wp.vec3) -> int:
    """Push a point of the core that is under the ground out by the shortest way.

    That leads up, or through a wall. In the corner of a floor and walls it leads through each.
    """
    grid = search.grid
    radius = search.geom.radius
    cell = index_of(grid, point[0], point[1])
    heights = corners_of(grid, cell)
    at = _shares(grid, cell, point)
    up = _up(grid, heights, triangle_at(at[0], at[1]))
    shortest = wp.float32((height_in(heights, at[0], at[1]) - point[2]) * up[2])
    if shortest <= 0.0:
        return count
    exit = wp.vec2i()
    way = wp.vec3(0.0, 0.0, shortest)
    for k in range(9):
        step = wp.vec2i(k // 3 - 1, k % 3 - 1)
        far = wp.vec2i(step)
        while k != 4:
            u = wp.clamp(at[0], float(far[0]), float(far[0] + 1))
            v = wp.clamp(at[1], float(far[1]), float(far[1] + 1))
            sideways = wp.vec2(wp.abs(u - at[0]), wp.abs(v - at[1])) * grid.cell
            if not wp.length(sideways) < wp.min(shortest, _FARTHEST_EXIT):
                break
            floor = height_in(corners_of(grid, cell + far), u - float(far[0]), v - float(far[1]))
            own = height_in(heights, wp.clamp(u, 0.0, 1.0), wp.clamp(v, 0.0, 1.0))
            length = wp.length(wp.vec3(sideways[0], sideways[1], wp.max(floor - point[2], 0.0)))
            if floor < own - _STEP and length < shortest:
                shortest = length
                exit = step
                way = wp.vec3(sideways[0], sideways[1], floor - point[2])
                up = wp.vec3(0.0, 0.0, 1.0)
            far += step
    found = wp.int32(count)
    for axis in range(3):
        normal = wp.vec3(up)
        if axis < 2:
            normal = wp.vec3()
            normal[axis] = float(exit[axis])
        if wp.length_sq(normal) > 0.0:
            found = keep(search, found, point, normal, way[axis] + radius)
    return found


@wp.func
def _is_on_face(search: Search, cell: wp.vec2i, heights: wp.vec4, face: int, p: wp.vec3) -> bool:
    """Tell whether a point of a face's plane lies on the face, or all but."""
    at = _shares(search.grid, cell, p)
    slack = (_STEP + 2.0 * _CREASE * search.geom.radius) / search.grid.cell
    if wp.min(at) < -slack or wp.max(at) > 1.0 + slack:
        return False
    if face >= 2:
        return p[2] <= height_in(heights, at[0], at[1])
    return wp.where(face == 0, at[1] - at[0], at[0] - at[1]) <= slack


@wp.func
def touch_face(search: Search, count: int, cell: wp.vec2i, face: int, is_endless: bool) -> int:
    """Find the touches of one of a cell's `FACES`: its two triangles, and then its four walls.

    If the ground is one plane all under the geom, one triangle `is_endless` and stands for it.
    """
    grid = search.grid
    geom = search.geom
    heights = corners_of(grid, cell)
    side = wp.max(face - 2, 0)
    normal = _up(grid, heights, face)
    if face >= 2:
        if _drop(heights, corners_of(grid, cell + _across(side)), side) < _STEP:
            return count
        normal = _outward(side)
    origin = _corner(grid, cell, heights, side)
    if _depth_along(geom, origin, normal) <= 0.0:
        return count
    # Any other geom has the same points for every face, so each is left to the cell that holds it.
    follows_normal = geom.type == CYLINDER or geom.type == ELLIPSOID or geom.type == MESH
    found = wp.int32(count)
    for k in range(rest_point_count(geom)):
        point = rest_point(geom, -normal, k)
        gap = wp.dot(normal, point - origin)
        if gap >= geom.radius:
            continue
        if is_endless or gap >= 0.0:
            if is_endless or _is_on_face(search, cell, heights, face, point - gap * normal):
                found = keep(search, found, point, normal, geom.radius - gap)
        elif follows_normal or index_of(grid, point[0], point[1]) == cell:
            found = _escape(search, found, point)
    return found


@wp.func
def _cross_edge(search: Search, count: int, edge: _Edge, tilt: float) -> int:
    """Find the touch of an edge, by a search among its normals for that of the least depth.

    `tilt` favours one end of the edge, which decides where a side that lies along it touches.
    """
    geom = search.geom
    along = wp.normalize(edge.end - edge.start)
    axis = along * wp.sign(wp.dot(along, wp.cross(edge.first, edge.second)))
    low = wp.normalize(edge.first - _LEAN * wp.cross(axis, edge.first))
    high = wp.normalize(edge.second + _LEAN * wp.cross(axis, edge.second))
    clear = geom.radius + 2.0 * wp.abs(tilt) * search.bound  # a tilt misses the very farthest
    low_point = wp.vec3(wp.nan)
    high_point = wp.vec3(wp.nan)
    for _ in range(_BISECTIONS):
        middle = wp.normalize(low + high)
        farthest = support(geom, tilt * along - middle)
        if wp.dot(middle, farthest - edge.start) >= clear:
            return count
        if wp.dot(wp.cross(axis, middle), farthest - edge.start) > 0.0:
            low = middle
            low_point = farthest
        else:
            high = middle
            high_point = farthest
    if wp.isnan(low_point[0] + high_point[0]):  # the least depth is a face's
        return count
    normal = wp.normalize(low + high)
    chord = low_point - high_point
    point = wp.vec3(low_point)
    if wp.dot(wp.cross(axis, normal), chord) > 0.1 * search.apart:  # a straight side crosses it
        normal = wp.normalize(wp.cross(chord, axis))
        tangent = wp.cross(axis, normal)
        share = wp.dot(tangent, low_point - edge.start) / wp.dot(tangent, chord)
        point = low_point - wp.clamp(share, 0.0, 1.0) * chord
    to_ends = wp.vec2(wp.dot(along, point - edge.start), wp.dot(along, edge.end - point))
    depth = geom.radius - wp.dot(normal, point - edge.start)
    if wp.min(to_ends) < -_STEP:
        return count
    for face in range(2):  # the search may have missed a shorter way out, through a face
        other = wp.where(face == 0, edge.first, edge.second)
        if _depth_along(geom, edge.start, other) < depth - _INSET:
            return count
    # Where the ground stops at an end of the edge, the way out past that end may be shorter.
    inward = -10.0 * _INSET * (edge.first + edge.second)
    for end in range(2):
        beyond = wp.where(end == 0, edge.start - _INSET * along, edge.end + _INSET * along)
        if to_ends[end] < depth and not is_under(search.grid, beyond + inward):
            return _escape(search, count, point)
    is_before = wp.dot(axis, wp.cross(edge.first, normal)) < 0.0
    if is_before or wp.dot(axis, wp.cross(normal, edge.second)) < 0.0:
        if depth > _MOST_LEANING_DEPTH:
            return count
        normal = wp.where(is_before, edge.first, edge.second)
    return keep(search, count, point, normal, depth)


@wp.func
def _sticks_out(grid: Grid, corner: wp.vec3, normal: wp.vec3) -> bool:
    """Tell whether no ground around a corner lies farther along a normal."""
    index = index_of(grid, corner[0] + 0.5 * grid.cell, corner[1] + 0.5 * grid.cell)
    most = wp.float32(-normal[2])
    for own in range(4):
        cell = index - _offset(own)
        heights = corners_of(grid, cell)
        for k in range(1, 4, 1 + (own & 1)):  # no edge leads from corner 1 to corner 3
            away = wp.normalize(_corner(grid, cell, heights, own + k) - corner)
            most = wp.max(most, wp.dot(normal, away))
    return most < _LEAN


@wp.func
def _axis(k: int) -> wp.vec3:
    """Return one of the six directions along the axes."""
    direction = wp.vec3()
    direction[k % 3] = wp.where(k % 2 == 0, 1.0, -1.0)
    return direction


@wp.func
def _pull_off(search: Search, count: int, corner: wp.vec3, normal: wp.vec3) -> int:
    """Push a geom off a corner that has gone deep into it or through it, if `normal` is the way."""
    geom = search.geom
    depth = _depth_along(geom, corner, normal)
    underside = corner - (depth - geom.radius) * normal
    _normal, outside = nearest(geom, underside + search.apart * normal)
    if not (outside < 0.0 and is_under(search.grid, underside)):
        return count
    if not _sticks_out(search.grid, corner, normal):
        return count
    for k in range(12):  # a way out along an axis of the geom or of the world may be shorter
        other = wp.where(k < 6, geom.axes @ _axis(k), _axis(k))
        is_shorter = _depth_along(geom, corner, other) < depth - _INSET
        if is_shorter and _sticks_out(search.grid, corner, other):
            return count
    return keep(search, count, underside, normal, depth)


@wp.func
def _touch_corner(search: Search, count: int, corner: wp.vec3) -> int:
    """Find the touch of the end of an edge."""
    geom = search.geom
    outward, distance = nearest(geom, corner)
    if distance < geom.radius and _sticks_out(search.grid, corner, -outward):
        return keep(search, count, corner - distance * outward, -outward, geom.radius - distance)
    if geom.type == SPHERE or geom.type == CAPSULE:
        return count
    through = search.thinnest * wp.sign(wp.dot(search.thinnest, corner - geom.position))
    found = wp.int32(count)
    for k in range(wp.where(distance < 0.0, 6, 1)):
        normal = wp.where(distance < 0.0, geom.axes @ _axis(k), through)
        found = _pull_off(search, found, corner, normal)
    return found


@wp.func
def _edge_of(grid: Grid, cell: wp.vec2i, heights: wp.vec4, k: int) -> _Edge:
    """Return one of a cell's four sides, its four upright corners, or its diagonal.

    An edge that does not stick out has no length. Nor does one that a neighbour lists.
    """
    edge = _Edge()
    side = k & 3
    start = _corner(grid, cell, heights, side)
    end = wp.vec3(start)
    beyond = corners_of(grid, cell + _across(side))
    drop = _drop(heights, beyond, side)
    edge.first = _up(grid, heights, side >> 1)
    edge.second = _outward(side)
    if k == 8:
        edge.second = _up(grid, heights, 1)
        if wp.dot(edge.second - edge.first, wp.vec3(-1.0, 1.0, 0.0)) > _CREASE:
            end = _corner(grid, cell, heights, 2)
    elif k >= 4 and drop >= _STEP:
        before = corners_of(grid, cell + _across(side + 3))[(side + 1) & 3]
        opposite = corners_of(grid, cell + _across(side + 3) + _across(side))[(side + 2) & 3]
        end[2] = wp.min(start[2], wp.max(wp.vec3(before, opposite, beyond[(side + 3) & 3])))
        edge.first = _outward(side + 3)
    elif k < 4 and drop >= _STEP:
        end = _corner(grid, cell, heights, side + 1)
    elif k < 2 and drop > -_STEP:
        edge.second = _up(grid, beyond, 1)
        if wp.dot(edge.second - edge.first, _outward(side)) > _CREASE:
            end = _corner(grid, cell, heights, side + 1)
    edge.start = start
    edge.end = end
    return edge


@wp.func
def touch_edge(search: Search, count: int, cell: wp.vec2i, k: int) -> int:
    """Find the touches of one of a cell's `EDGES` and of its ends, if it sticks out."""
    geom = search.geom
    edge = _edge_of(search.grid, cell, corners_of(search.grid, cell), k)
    span = edge.end - edge.start
    if wp.length(span) < _STEP:
        return count
    share = wp.clamp(wp.dot(geom.position - edge.start, span) / wp.length_sq(span), 0.0, 1.0)
    if wp.length(edge.start + share * span - geom.position) > search.bound:
        return count
    is_round = geom.type == SPHERE or geom.type == ELLIPSOID
    is_angular = geom.type == BOX or geom.type == MESH
    found = wp.int32(count)
    for turn in range(int(is_angular), wp.where(is_round, 1, 3)):
        found = _cross_edge(search, found, edge, wp.where(turn == 2, -TILT, float(turn) * TILT))
    for end in range(wp.where(k >= 4 and k < 8, 0, 2)):
        found = _touch_corner(search, found, wp.where(end == 0, edge.start, edge.end))
    return found


@wp.func
def survey(grid: Grid, first: wp.vec2i, last: wp.vec2i) -> tuple[float, bool]:
    """Return the greatest height of a block of cells, and whether they all lie in one plane."""
    start = corners_of(grid, first)
    rise = rise_of(start, 0)
    plane = wp.vec4(start[0]) + wp.vec4(0.0, rise[0], rise[0] + rise[1], rise[1])
    highest = wp.float32(-wp.inf)
    unevenness = wp.float32(0.0)
    for i in range(last[0] - first[0] + 1):
        for j in range(last[1] - first[1] + 1):
            heights = corners_of(grid, first + wp.vec2i(i, j))
            errors = heights - plane - wp.vec4(float(i) * rise[0] + float(j) * rise[1])
            highest = wp.max(highest, wp.max(heights))
            unevenness = wp.max(unevenness, wp.max(wp.abs(errors)))
    return highest, unevenness < _STEP
