"""The sizes of MuJoCo Warp's arrays for a model's contacts and constraints, and how they grow."""

import math
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cache, partial
from types import FunctionType

import mujoco
import mujoco_warp as mjw
import numpy as np
import warp as wp

from simstate.engines.mjwarp import private
from simstate.engines.mjwarp.dispatch import Changes, Launch, recompiled
from simstate.engines.protocol import Settings
from simstate.engines.sensing import DISTANCE_SENSORS, has_sensor, sensors_of

_GEOM = mujoco.mjtGeom
_EQUALITY = mujoco.mjtEq
# Envs share one pool of contacts. One that borrows from it in a batch must still fit when alone.
_SMALLEST_POOL_IN_ENVS = 8
_NEIGHBOURS = 3  # that a loose object touches, besides what it lies on
_MOST_RESTING = 192  # contacts. A robot of a hundred meshes does not lie on all of them
_MOST_PRESSED = 96
_MOST_PRISMS = 512  # each takes 28 bytes in every thread that the device can hold
_MATCHES = "contact_sensor_maxmatch"


def capacities(model: mujoco.MjModel, settings: Settings) -> dict[str, int]:
    """Return each env's `nconmax` and `njmax`, as asked for or else estimated from the model."""
    contacts, rows = _expected_contacts(model)
    nconmax = max(48, 2 * model.nv, contacts + _sensor_contacts(model))
    njmax = max(192, 7 * model.nv, rows + _other_rows(model))
    njmax += len(settings.declared.physics.get("friction_loss", ()))
    return {"nconmax": settings.nconmax or nconmax, "njmax": settings.njmax or njmax}


def pool_envs(num_envs: int) -> int:
    """Return the number of envs whose `nconmax` make up the batch's pool of contacts."""
    return max(num_envs, _SMALLEST_POOL_IN_ENVS)


def make_data(host: mujoco.MjModel, sizes: Mapping[str, int], num_envs: int) -> mjw.Data:
    """Make the engine's data for a batch, with the `nconmax` and `njmax` in `sizes`."""
    pool = sizes["nconmax"] * pool_envs(num_envs)
    return mjw.make_data(host, nworld=num_envs, naconmax=pool, njmax=sizes["njmax"])


def grown_data(host: mujoco.MjModel, sizes: Mapping[str, int], data: mjw.Data) -> mjw.Data:
    """Make data of larger `sizes`, which shares with `data` every array that keeps its shape."""
    grown = make_data(host, sizes, data.nworld)
    arrays = {x.name: getattr(data, x.name) for x in fields(data)}
    arrays = {name: x for name, x in arrays.items() if isinstance(x, wp.array)}
    return replace(grown, **{k: x for k, x in arrays.items() if x.shape == getattr(grown, k).shape})


def sensor_matches(model: mujoco.MjModel) -> int:
    """Return how many contacts a contact sensor may match: what a file asks, or all expected."""
    numerics = (model.numeric(i) for i in range(model.nnumeric))
    asked = [int(each.data[0]) for each in numerics if each.name.endswith(_MATCHES)]
    expected = _expected_contacts(model)[0] if has_sensor(model, "CONTACT") else 0
    return max(64, 1 << (expected - 1).bit_length(), *asked)


def larger_collision_lists(model: mujoco.MjModel) -> Changes:
    """Lengthen two lists of the convex collision kernels, which changes no result that fitted."""
    horizon = {private.EPA_HORIZON_SIZE: lambda steps: private.EPA_FACES_PER_ITERATION * steps + 24}
    if (needed := _prisms(model)) <= private.PRISMS.find():
        return Changes(horizon)
    prisms = min(1 << (needed - 1).bit_length(), _MOST_PRISMS)
    return Changes(horizon, {private.HEIGHT_FIELD_COLLISIONS: partial(_with_prisms, prisms)})


def _pairs(model: mujoco.MjModel) -> tuple[np.ndarray, np.ndarray]:
    """Return the geoms `(n, 2)` of the pairs that can collide, and each pair's `condim`."""
    first, second, explicit = private.collision_pairs(model)
    geoms = np.stack([first, second], axis=1)[explicit > -2]
    explicit = explicit[explicit > -2]
    dims = model.geom_condim[geoms]
    priorities = model.geom_priority[geoms]
    dims = np.where(priorities == priorities.max(axis=1, keepdims=True), dims, 0).max(axis=1)
    dims[explicit >= 0] = model.pair_dim[explicit[explicit >= 0]]
    return geoms, dims


def _points(model: mujoco.MjModel, geoms: np.ndarray) -> np.ndarray:
    """Return the number of contacts that each pair of geoms makes when one rests on the other."""
    types = model.geom_type[geoms]
    is_round = np.isin(types, [_GEOM.mjGEOM_SPHERE.value, _GEOM.mjGEOM_ELLIPSOID.value])
    points = np.select([is_round, types == _GEOM.mjGEOM_CAPSULE.value], [1, 2], 4).min(axis=1)
    return np.where((types == _GEOM.mjGEOM_HFIELD.value).any(axis=1), 4, points)


def _expected_contacts(model: mujoco.MjModel) -> tuple[int, int]:
    """Estimate an env's contacts and their rows, within what all its pairs could make.

    Each moving geom rests on something, loose objects pile up, and two bodies of many geoms, such
    as a gripper's fingers, press on each other.
    """
    geoms, dims = _pairs(model)
    points = _points(model, geoms)
    bodies = model.geom_bodyid[geoms]
    is_elliptic = model.opt.cone == mujoco.mjtCone.mjCONE_ELLIPTIC
    rows = points * (dims if is_elliptic else np.maximum(2 * (dims - 1), 1))
    sizes = np.stack([points, rows], axis=1)
    trees = model.body_treeid[bodies]
    is_moving = trees >= 0
    both_move = is_moving.all(axis=1)

    def by(owners: np.ndarray, chosen: np.ndarray, combine: np.ufunc) -> np.ndarray:
        """Combine the sizes of the chosen pairs that have the same owner."""
        _, places = np.unique(owners[chosen], return_inverse=True)
        combined = np.zeros((len(places) + 1, 2), int)
        combine.at(combined, places, sizes[np.nonzero(chosen)[0]])
        return combined

    resting = by(geoms, is_moving, np.maximum).sum(axis=0)
    piled = by(trees, (both_move & (trees[:, 0] != trees[:, 1]))[:, None].repeat(2, 1), np.maximum)
    pressed = by(bodies @ [model.nbody, 1], both_move, np.add).max(axis=0)
    expected = _at_most(resting, _MOST_RESTING) + _at_most(pressed, _MOST_PRESSED)
    expected += _NEIGHBOURS * piled.sum(axis=0)
    contacts, their_rows = np.minimum(expected, sizes.sum(axis=0))
    return int(contacts), int(their_rows)


def _at_most(size: np.ndarray, contacts: int) -> np.ndarray:
    """Scale a number of contacts and their rows down to at most `contacts` contacts."""
    return size * min(contacts / max(size[0], 1), 1.0)


def _sensor_contacts(model: mujoco.MjModel) -> int:
    """Count the contacts that distance sensors take, however far apart their geoms are."""

    def geoms(kind: int, id: int) -> int:
        return model.body_geomnum[id] if kind == mujoco.mjtObj.mjOBJ_BODY.value else 1

    sides = (model.sensor_objtype, model.sensor_objid, model.sensor_reftype, model.sensor_refid)
    sensed = {tuple(x) for x in np.stack(sides, axis=1)[sensors_of(model, *DISTANCE_SENSORS)]}
    return int(sum(4 * geoms(*each[:2]) * geoms(*each[2:]) for each in sensed))


def _other_rows(model: mujoco.MjModel) -> int:
    """Count the constraint rows of equalities, dry friction and limits."""
    wide = [
        model.eq_type == _EQUALITY.mjEQ_CONNECT.value,
        model.eq_type == _EQUALITY.mjEQ_WELD.value,
    ]
    single = (model.dof_frictionloss, model.tendon_frictionloss, model.jnt_limited)
    single_rows = sum(map(np.count_nonzero, (*single, model.tendon_limited)))
    return int(np.select(wide, [3, 6], 1).sum() + single_rows)


def _prisms(model: mujoco.MjModel) -> int:
    """Return the most prisms of a height field under any geom's largest face, two per cell."""
    most = 0.0
    geoms = _pairs(model)[0] if model.nhfield else np.zeros((0, 2), int)
    for pair, side in np.argwhere(model.geom_type[geoms] == _GEOM.mjGEOM_HFIELD.value):
        field = model.geom_dataid[geoms[pair, side]]
        counts = np.array([model.hfield_ncol[field], model.hfield_nrow[field]]) - 1
        cell = (2 * model.hfield_size[field, :2] / counts).min()
        face = 2 * np.sort(model.geom_aabb[geoms[pair, 1 - side], 3:])[1:]
        most = max(most, 2 * min((face / cell + 2).prod(), counts.prod()))
    return math.ceil(most)


def _with_prisms(prisms: int, launch: Launch, *_: object) -> list[Launch]:
    return [replace(launch, kernel=_height_field_kernel(launch.kernel, prisms))]


@cache
def _height_field_kernel(kernel: wp.Kernel, prisms: int) -> wp.Kernel:
    """Recompile the engine's kernel with other values for the globals that size its prisms."""
    sizes = {
        private.PRISMS.name: prisms,
        private.PRISM_DISTANCES.name: wp.types.vector(prisms, float),
        private.PRISM_VECTORS.name: wp.types.matrix((prisms, 3), float),
    }
    old = kernel.func
    function = FunctionType(old.__code__, old.__globals__ | sizes, closure=old.__closure__)
    function.__annotations__ = old.__annotations__
    function.__qualname__ = f"prisms_{prisms}"
    return recompiled(kernel, function)
