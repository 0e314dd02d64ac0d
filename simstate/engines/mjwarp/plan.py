"""The guarantee that a model gets on MuJoCo Warp, and what must change in the engine for it.

An env is independent of its batch once its constraint rows are sorted, no float is summed in the
order in which threads finish, and no kernel is chosen by the batch's size. A model with a feature
for which that is not known gets the engine's own ordered atomics on a GPU. They are slow, and
promise the same bits only at the same `num_envs`.
"""

import copy
import math
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass

import mujoco
import mujoco_warp as mjw
import warp as wp
from mujoco_warp import DeterminismType

from simstate.engines.guarantee import Guarantee
from simstate.engines.mjwarp import newton, private, sparse, sums
from simstate.engines.mjwarp.dispatch import Changes
from simstate.engines.mjwarp.features import ON_CHIP_DOFS, unordered_features
from simstate.engines.mjwarp.row_order import sort_rows
from simstate.engines.protocol import Settings
from simstate.engines.sensing import DISTANCE_SENSORS, has_sensor

_ON_CHIP_DOFS_ELLIPTIC = 32
_DENSE_DOFS = 60  # the most that MuJoCo Warp allows
_LARGE_DOFS = 96
_HOPPER = 90  # the compute capability for which the engine's choices are made on every GPU
_JACOBIANS = mujoco.mjtJacobian

# The engine leaves its on-chip solver for a large `njmax`, which says little of the rows in use.
_KEEP_ON_CHIP_SOLVER = Changes({private.ON_CHIP_ROW_FACTOR: math.inf})
# These take the place of every choice that reads the batch's size, a capacity or the GPU's model.
_BATCH_INDEPENDENT_CHOICES = Changes(
    {
        # One kernel for each type of convex pair, so that they also compile side by side.
        private.FUSED_COLLISIONS_FROM: math.inf,
        private.BUCKET_SORT_UP_TO: math.inf,
        private.SEEDS_MESH_EXTREMA: lambda usual, most, is_cuda, _: private.seeds_mesh_extrema(
            usual, most, is_cuda, _HOPPER
        ),
        private.LINE_SEARCH_SETS_FORCES: lambda model, _: (
            model.opt.solver == mjw.SolverType.CG and model.opt.cone == mjw.ConeType.PYRAMIDAL
        ),
        private.SORT_ROWS: sort_rows,
    }
)
_ORDERED_SPARSE_SOLVER = Changes(
    {private.SOLVE: newton.solve, private.SOLVE_SPARSE_MASS: sparse.solve_sparse_mass},
    {private.SPARSE_CONTACT_ROWS: sparse.with_contact_velocities},
)


@dataclass(frozen=True)
class Plan:
    """How MuJoCo Warp is to run a model, and the guarantee that results.

    It follows from the model, the settings and the kind of device, and never from the batch.
    """

    guarantee: Guarantee
    reason: str
    determinism: DeterminismType
    jacobian: int
    changes: Changes = _KEEP_ON_CHIP_SOLVER


def make_plan(model: mujoco.MjModel, settings: Settings, on_gpu: bool) -> Plan:
    """Plan how to run a model, or raise if it cannot have the guarantee that was asked for."""
    if settings.guarantee is Guarantee.NONE:
        jacobian = _jacobian(model, _fits_on_chip(model))
        return Plan(Guarantee.NONE, "no guarantee was asked for", DeterminismType.NONE, jacobian)
    if not (features := unordered_features(model)):
        return _batch_invariant(model, settings)
    reason = f"it has {' and '.join(features)}, for which no order of the sums is known"
    if settings.guarantee is Guarantee.BATCH_INVARIANT:
        raise ValueError(
            f"MuJoCo Warp cannot make this scene batch invariant: {reason}. "
            "Change that, ask for Guarantee.REPEATABLE, or use engine='mujoco'"
        )
    # A CPU runs kernels in order, so its atomics need no help. On a GPU, ordering the sums over a
    # sparse Jacobian takes megabytes for each env.
    determinism = DeterminismType.ALL if on_gpu else ~DeterminismType.ATOMICS
    jacobian = _jacobian(model, model.nv <= (_DENSE_DOFS if on_gpu else ON_CHIP_DOFS))
    return Plan(Guarantee.REPEATABLE, reason, determinism, jacobian)


def check_ordered_atomics(
    plan: Plan, asked: Guarantee | None, num_envs: int, capture_step: Callable[[], object]
) -> None:
    """Capture a step with the engine's ordered atomics, whose scratch cannot hold every batch.

    It raises if the batch is too large, and warns of the cost unless a guarantee was `asked` for.
    """
    try:
        capture_step()
    except ValueError as error:
        if "32-bit integer" not in str(error):
            raise
        raise ValueError(
            f"this scene cannot be repeatable with {num_envs} envs: {plan.reason}, and MuJoCo Warp "
            "has no room to order them itself. Use fewer envs, or pass guarantee=Guarantee.NONE"
        ) from None
    if asked is None:
        warnings.warn(
            "this scene is only repeatable at the same num_envs, and its physics runs 6 to 20 "
            f"times slower to be so, because {plan.reason}. Pass guarantee=Guarantee.NONE for "
            "speed, or Guarantee.REPEATABLE to accept the cost.",
            stacklevel=3,
        )


def host_model(model: mujoco.MjModel, plan: Plan) -> mujoco.MjModel:
    """Return the copy of `model` from which the engine's model and data are made."""
    model = copy.copy(model)
    model.opt.jacobian = plan.jacobian
    return model


def put_model(
    host: mujoco.MjModel, plan: Plan, num_envs: int = 1, per_env: Collection[str] = ()
) -> mjw.Model:
    """Place a `host_model` on Warp's current device, with the fields in `per_env` for each env."""
    batch_sizes = {name: num_envs for name in per_env if hasattr(host, name)}
    try:
        if host.ncap:  # its state lies outside what a reset restores
            raise NotImplementedError("capstan friction is not supported.")
        placed = mjw.put_model(host, batch_sizes)
    except NotImplementedError as error:
        raise ValueError(
            f"MuJoCo Warp cannot run this scene: {error} Change the scene, assign builder.option "
            "to override an option of a model's file, or use engine='mujoco'"
        ) from None
    placed.opt.deterministic = plan.determinism
    placed.opt.warn_overflow = 0
    if "opt.gravity" in per_env:
        placed.opt.gravity = wp.full(num_envs, wp.vec3(*host.opt.gravity))
    return placed


def _batch_invariant(model: mujoco.MjModel, settings: Settings) -> Plan:
    racing = sums.racing_sums(model, settings.declared)
    determinism = DeterminismType.CONSTRAINT
    changes = _KEEP_ON_CHIP_SOLVER | _BATCH_INDEPENDENT_CHOICES
    # Of a pair's equally deep contacts, a distance sensor takes the first in the pool.
    if any("contact" in axes for axes in racing.values()) or has_sensor(model, *DISTANCE_SENSORS):
        determinism |= DeterminismType.CONTACTS
    changes |= sums.ordered(racing)
    reason = "constraints are sorted, sums run in a fixed order, and each env is solved on its own"
    if _fits_on_chip(model) or model.opt.solver == mujoco.mjtSolver.mjSOL_CG:
        return Plan(Guarantee.BATCH_INVARIANT, reason, determinism, _JACOBIANS.mjJAC_DENSE, changes)
    if model.nv > _LARGE_DOFS:
        reason += (
            f". Its {model.nv} degrees of freedom are solved as one system, which in scenes of "
            "130 to 150 costs about 8% of the rate of Guarantee.NONE, and more in larger ones"
        )
    changes |= _ORDERED_SPARSE_SOLVER
    return Plan(Guarantee.BATCH_INVARIANT, reason, determinism, _JACOBIANS.mjJAC_SPARSE, changes)


def _fits_on_chip(model: mujoco.MjModel) -> bool:
    """Tell whether the engine's on-chip solver takes a model: a block per env, and no atomics."""
    is_elliptic = model.opt.cone == mujoco.mjtCone.mjCONE_ELLIPTIC
    return bool(model.nv <= (_ON_CHIP_DOFS_ELLIPTIC if is_elliptic else ON_CHIP_DOFS))


def _jacobian(model: mujoco.MjModel, prefers_dense: bool) -> int:
    """Return the kind of Jacobian: dense if preferred and left open, and else the model's own."""
    is_open = model.opt.jacobian == _JACOBIANS.mjJAC_AUTO
    return _JACOBIANS.mjJAC_DENSE if is_open and prefers_dense else model.opt.jacobian
