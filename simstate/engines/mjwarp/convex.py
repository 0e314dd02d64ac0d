"""What a terrain's collisions ask of a convex geom: its farthest points, and its nearest face.

A geom is a convex core, grown by a radius. A sphere's core is a point and a capsule's a segment.
Every other geom is its own core.
"""

import mujoco
import numpy as np
import warp as wp

from simstate.compute.launch import MODULE

wp.set_module_options(MODULE)

SPHERE, CAPSULE, ELLIPSOID, CYLINDER, BOX, MESH = (
    getattr(mujoco.mjtGeom, f"mjGEOM_{name}").value
    for name in ("SPHERE", "CAPSULE", "ELLIPSOID", "CYLINDER", "BOX", "MESH")
)
# The radians by which a direction is tilted to find the ends of an edge or a face that lies flat.
TILT = 0.02
_TINY = 1e-9


@wp.struct
class Convex:
    """A geom at its pose. A mesh has the `spans` of its hull's `vertices` and then its `planes`."""

    type: int
    position: wp.vec3
    axes: wp.mat33
    size: wp.vec3
    radius: float
    spans: wp.vec4i
    vertices: wp.array[wp.vec3]
    planes: wp.array[wp.vec4]


def hulls_of(model: mujoco.MjModel) -> tuple[wp.array, wp.array, wp.array]:
    """Return each mesh's `spans`, and all the `vertices` and `planes`, on Warp's current device."""
    spans = []
    vertices = np.zeros((0, 3))
    planes = np.zeros((0, 4))
    for mesh in range(model.nmesh):
        start = model.mesh_polyadr[mesh]
        faces = np.arange(start, start + model.mesh_polynum[mesh])
        firsts = model.mesh_polyvertadr[faces]
        places = np.arange(model.mesh_polyvertnum[faces].sum()) + firsts[:1].sum()
        own = model.mesh_vert[model.mesh_vertadr[mesh] :]
        corners = own[np.unique(model.mesh_polyvert[places])]
        normals = model.mesh_polynormal[faces]
        offsets = (normals * own[model.mesh_polyvert[firsts]]).sum(axis=1)
        starts = len(vertices), len(planes)
        vertices = np.vstack([vertices, corners])
        planes = np.vstack([planes, np.column_stack([normals, offsets])])
        spans.append((starts[0], len(vertices), starts[1], len(planes)))
    return (
        wp.array(np.reshape(spans, (-1, 4)), dtype=wp.vec4i),
        wp.array(vertices, dtype=wp.vec3),
        wp.array(planes, dtype=wp.vec4),
    )


@wp.func
def _sign(x: float) -> float:
    return wp.where(x < 0.0, -1.0, 1.0)


@wp.func
def _radial(v: wp.vec3) -> wp.vec3:
    """Return the unit direction in which `v` leaves the z axis, or the x axis if it does not."""
    length = wp.sqrt(v[0] * v[0] + v[1] * v[1])
    if length < 1e-6:
        return wp.vec3(1.0, 0.0, 0.0)
    return wp.vec3(v[0] / length, v[1] / length, 0.0)


@wp.func
def _own_support(geom: Convex, d: wp.vec3) -> wp.vec3:
    """Do as `support`, in the geom's own frame."""
    size = geom.size
    point = wp.vec3()
    if geom.type == CAPSULE or geom.type == CYLINDER:
        point = wp.vec3(0.0, 0.0, size[1] * _sign(d[2]))
        if geom.type == CYLINDER:
            point += size[0] * _radial(d)
    elif geom.type == BOX:
        point = wp.cw_mul(size, wp.vec3(_sign(d[0]), _sign(d[1]), _sign(d[2])))
    elif geom.type == ELLIPSOID:
        point = wp.cw_mul(size, wp.normalize(wp.cw_mul(size, d)))
    elif geom.type == MESH:
        best = wp.float32(-wp.inf)
        for i in range(geom.spans[0], geom.spans[1]):
            vertex = geom.vertices[i]
            if wp.dot(vertex, d) > best:
                best = wp.dot(vertex, d)
                point = vertex
    return point


@wp.func
def support(geom: Convex, direction: wp.vec3) -> wp.vec3:
    """Return the point of the core that lies farthest in a direction."""
    return geom.position + geom.axes @ _own_support(geom, direction @ geom.axes)


@wp.func
def rest_point_count(geom: Convex) -> int:
    """Return the number of points on which a geom may rest on a plane."""
    if geom.type == BOX or geom.type == CYLINDER:
        return 8
    return wp.where(geom.type == MESH, 4, wp.where(geom.type == CAPSULE, 2, 1))


@wp.func
def rest_point(geom: Convex, direction: wp.vec3, k: int) -> wp.vec3:
    """Return one of the core's points that may rest on a plane which lies in a direction.

    They are a box's corners, a capsule's ends, four points on each rim of a cylinder, and the
    vertices of a mesh that lie farthest when the direction is slightly tilted in four ways.
    """
    d = direction @ geom.axes
    signs = wp.vec3(float(k & 4) * 0.5 - 1.0, float(k & 2) - 1.0, float(k & 1) * 2.0 - 1.0)
    if geom.type == BOX or geom.type == CAPSULE:
        d = signs
    elif geom.type == CYLINDER:
        out = _radial(d)
        d = signs[0] * wp.where(signs[1] < 0.0, out, wp.vec3(-out[1], out[0], 0.0))
        d[2] = signs[2]
    elif geom.type == MESH:
        d += TILT * wp.vec3(signs[1] * signs[2], signs[1], signs[2])
    return geom.position + geom.axes @ _own_support(geom, d)


@wp.func
def _off_a_box(gaps: wp.vec3) -> wp.vec4:
    """Return the normal and distance of a point that has these gaps to three faces of a corner."""
    outside = wp.max(gaps, wp.vec3())
    if wp.length(outside) > _TINY:
        normal = wp.normalize(outside)
        return wp.vec4(normal[0], normal[1], normal[2], wp.length(outside))
    found = wp.vec4(0.0, 0.0, 0.0, wp.max(gaps))
    found[int(wp.argmax(gaps))] = 1.0
    return found


@wp.func
def nearest(geom: Convex, point: wp.vec3) -> tuple[wp.vec3, float]:
    """Return the core's outward normal nearest to a point, and the distance, negative inside.

    For an ellipsoid and a mesh, these are right close to the surface.
    """
    p = (point - geom.position) @ geom.axes
    size = geom.size
    normal = wp.vec3()
    distance = wp.float32(-wp.inf)
    if geom.type == BOX:
        off = _off_a_box(wp.abs(p) - size)
        normal = wp.vec3(off[0] * _sign(p[0]), off[1] * _sign(p[1]), off[2] * _sign(p[2]))
        distance = off[3]
    elif geom.type == CYLINDER:
        out = _radial(p)
        off = _off_a_box(wp.vec3(wp.dot(out, p) - size[0], wp.abs(p[2]) - size[1], -wp.inf))
        normal = off[0] * out + wp.vec3(0.0, 0.0, off[1] * _sign(p[2]))
        distance = off[3]
    elif geom.type == ELLIPSOID:
        scaled = wp.cw_div(p, size)
        gradient = wp.cw_div(scaled, size)
        normal = wp.normalize(gradient)
        length = wp.length(scaled)
        distance = length * (length - 1.0) / wp.max(wp.length(gradient), _TINY)
    elif geom.type == MESH:
        for i in range(geom.spans[2], geom.spans[3]):
            plane = geom.planes[i]
            facing = wp.vec3(plane[0], plane[1], plane[2])
            if wp.dot(facing, p) - plane[3] > distance:
                distance = wp.dot(facing, p) - plane[3]
                normal = facing
    else:
        half = wp.where(geom.type == CAPSULE, size[1], 0.0)
        gap = p - wp.vec3(0.0, 0.0, wp.clamp(p[2], -half, half))
        normal = wp.normalize(gap)
        distance = wp.length(gap)
    return geom.axes @ normal, distance
