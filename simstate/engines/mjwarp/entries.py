"""Where a ray enters a primitive, in the primitive's own frame.

A picture shows surfaces from outside only, and every primitive is convex, so this is much less than
the engine's functions find. Those would double the registers of the ray tracer's kernel.

Each function returns a normal of any length and then the distance, in multiples of the ray. The
distance is negative for a miss, and for a ray that starts inside.
"""

import mujoco
import warp as wp

PLANE, HEIGHT_FIELD, SPHERE, CAPSULE, ELLIPSOID, CYLINDER = (
    getattr(mujoco.mjtGeom, f"mjGEOM_{name}").value
    for name in ("PLANE", "HFIELD", "SPHERE", "CAPSULE", "ELLIPSOID", "CYLINDER")
)
_TINY = 1e-12  # stands for a zero in a ray


@wp.func
def _entry(normal: wp.vec3, distance: float, is_hit: bool) -> wp.vec4:
    return wp.vec4(normal[0], normal[1], normal[2], wp.where(is_hit, distance, -1.0))


@wp.func
def _chord(start: wp.vec3, ray: wp.vec3, radius: float) -> wp.vec2:
    """Return where a line enters and leaves a ball at the origin. A miss leaves first."""
    square = wp.dot(ray, ray)
    middle = -wp.dot(start, ray) / square
    room = radius * radius - wp.length_sq(start + middle * ray)
    half = wp.sign(room) * wp.sqrt(wp.abs(room) / square)
    return wp.vec2(middle - half, middle + half)


@wp.func
def _level(vector: wp.vec3) -> wp.vec3:
    return wp.vec3(vector[0], vector[1], 0.0)


@wp.func
def _enter_ellipsoid(radii: wp.vec3, start: wp.vec3, ray: wp.vec3) -> wp.vec4:
    chord = _chord(wp.cw_div(start, radii), wp.cw_div(ray, radii), 1.0)
    normal = wp.cw_div(start + chord[0] * ray, wp.cw_mul(radii, radii))
    return _entry(normal, chord[0], chord[0] < chord[1])


@wp.func
def _enter_capsule(size: wp.vec3, start: wp.vec3, ray: wp.vec3) -> wp.vec4:
    """Enter the ball on the axis that is nearest to where the ray enters the endless tube."""
    tube = _chord(_level(start), _level(ray), size[0])
    height = wp.clamp(start[2] + tube[0] * ray[2], -size[1], size[1])
    own = start - wp.vec3(0.0, 0.0, height)
    chord = _chord(own, ray, size[0])
    return _entry(own + chord[0] * ray, chord[0], chord[0] < chord[1])


@wp.func
def _enter_cylinder(size: wp.vec3, start: wp.vec3, ray: wp.vec3) -> wp.vec4:
    tube = _chord(_level(start), _level(ray), size[0])
    end = -wp.sign(ray[2]) * size[1]
    cap = (end - start[2]) / ray[2]
    distance = wp.max(tube[0], cap)
    normal = wp.where(cap > tube[0], wp.vec3(0.0, 0.0, end), _level(start + distance * ray))
    return _entry(normal, distance, distance < wp.min(tube[1], (-end - start[2]) / ray[2]))


@wp.func
def _enter_box(size: wp.vec3, start: wp.vec3, ray: wp.vec3) -> wp.vec4:
    corner = -wp.cw_mul(wp.sign(ray), size)
    entries = wp.cw_div(corner - start, ray)
    distance = wp.max(entries)
    normal = wp.vec3()
    for i in range(3):
        normal[i] = wp.where(entries[i] == distance, -wp.sign(ray[i]), 0.0)
    return _entry(normal, distance, distance <= wp.min(wp.cw_div(-corner - start, ray)))


@wp.func
def _enter_plane(size: wp.vec3, start: wp.vec3, ray: wp.vec3) -> wp.vec4:
    """Enter a plane from above. A side of zero is endless."""
    distance = -start[2] / ray[2]
    point = wp.abs(start + distance * ray)
    is_beside = (size[0] > 0.0 and point[0] > size[0]) or (size[1] > 0.0 and point[1] > size[1])
    return _entry(wp.vec3(0.0, 0.0, 1.0), distance, ray[2] < 0.0 and not is_beside)


@wp.func
def enter(kind: int, size: wp.vec3, start: wp.vec3, direction: wp.vec3) -> wp.vec4:
    """Enter a primitive that has MuJoCo's type `kind` and its `size`."""
    ray = wp.vec3()
    for i in range(3):
        ray[i] = wp.where(wp.abs(direction[i]) < _TINY, _TINY, direction[i])
    if kind == PLANE:
        return _enter_plane(size, start, ray)
    if kind == SPHERE:
        return _enter_ellipsoid(wp.vec3(size[0]), start, ray)
    if kind == ELLIPSOID:
        return _enter_ellipsoid(size, start, ray)
    if kind == CAPSULE:
        return _enter_capsule(size, start, ray)
    if kind == CYLINDER:
        return _enter_cylinder(size, start, ray)
    return _enter_box(size, start, ray)
