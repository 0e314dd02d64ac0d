"""What follows from the size of a box, a sphere, a capsule, a cylinder or an ellipsoid."""

from collections.abc import Iterator, Sequence

import mujoco
import numpy as np
import warp as wp

from simstate.compute.launch import EXACT_MODULE
from simstate.engines.quantity import Quantity, Target

wp.set_module_options(EXACT_MODULE)

_SPHERE, _CAPSULE, _CYLINDER, _ELLIPSOID, _BOX = (
    getattr(mujoco.mjtGeom, f"mjGEOM_{name}").value
    for name in ("SPHERE", "CAPSULE", "CYLINDER", "ELLIPSOID", "BOX")
)
# The shape of each kind's size, as users give it.
SIZE_SHAPES = {_SPHERE: (), _CAPSULE: (2,), _CYLINDER: (2,), _ELLIPSOID: (3,), _BOX: (3,)}
NO_SIZE = "only an actor that is a single primitive has one. Give others add_variants"


def sized_geom(model: mujoco.MjModel, body: int) -> int | None:
    """Return a body's geom, if it has only one, and that is a primitive whose inertia it has."""
    geom = int(model.body_geomadr[body])
    if model.body_geomnum[body] != 1 or model.geom_type[geom] not in SIZE_SHAPES:
        return None
    is_centred = np.allclose(model.body_ipos[body], model.geom_pos[geom], atol=1e-6)
    is_aligned = abs(model.body_iquat[body] @ model.geom_quat[geom]) > 1 - 1e-9
    return geom if is_centred and is_aligned and model.body_mass[body] > 0 else None


def read_size(_: Quantity, model: mujoco.MjModel, __: Sequence[int]) -> np.ndarray:
    """Return the three sizes of each body's `sized_geom`, and zeros for a body without one."""
    geoms = (sized_geom(model, body) for body in range(model.nbody))
    return np.array([np.zeros(3) if geom is None else model.geom_size[geom] for geom in geoms])


def write_size(_: Quantity, model: mujoco.MjModel, bodies: Sequence[int]) -> Iterator[Target]:
    """List the sizes of each body's geom."""
    for body in bodies:
        for k in range(3):
            yield Target("geom_size", 3 * model.body_geomadr[body] + k, [3 * body + k])


@wp.func
def half_extents(kind: int, size: wp.vec3) -> wp.vec3:
    """Return the half sizes of the box around a primitive."""
    if kind == _SPHERE:
        return wp.vec3(size[0])
    if kind == _CAPSULE or kind == _CYLINDER:
        return wp.vec3(size[0], size[0], size[1] + wp.where(kind == _CAPSULE, size[0], 0.0))
    return size


@wp.func
def radius_around(kind: int, size: wp.vec3) -> float:
    """Return the radius of the ball around a primitive."""
    if kind == _BOX:
        return wp.length(size)
    if kind == _CYLINDER:
        return wp.length(wp.vec2(size[0], size[1]))
    return wp.max(half_extents(kind, size))


@wp.func
def proportions(kind: int, size: wp.vec3) -> wp.vec4:
    """Return a primitive's volume and its three moments of inertia, each but for a constant."""
    if kind == _CAPSULE or kind == _CYLINDER:
        r = size[0]
        half = size[1]
        tube = 2.0 * half * r * r
        caps = wp.where(kind == _CAPSULE, 4.0 / 3.0 * r * r * r, 0.0)
        across = tube * (r * r / 4.0 + half * half / 3.0)
        across += caps * (0.4 * r * r + half * half + 0.75 * half * r)
        return wp.vec4(tube + caps, across, across, (0.5 * tube + 0.4 * caps) * r * r)
    sides = half_extents(kind, size)
    squares = wp.cw_mul(sides, sides)
    sums = wp.vec4(1.0, squares[1] + squares[2], squares[0] + squares[2], squares[0] + squares[1])
    return sides[0] * sides[1] * sides[2] * sums
