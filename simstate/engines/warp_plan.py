"""Chooses MuJoCo Warp's capacities and determinism settings for a model, and applies them.

Its on-chip solver runs one block per env, without atomics. Where a model fits that solver and
reaches no other float atomics, sorting contacts and constraints is enough to make an env
independent of its batch. Any other model needs ordered atomics on a GPU, which is slow, and
promises the same bits only at the same `num_envs`.
"""

import copy
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import mujoco
import mujoco_warp as mjw
import numpy as np
import warp as wp
from mujoco_warp import DeterminismType

from simstate.engines.dynamics import chain
from simstate.engines.guarantee import Guarantee
from simstate.engines.protocol import Declared, Settings
from simstate.engines.readings import is_unordered, needs_constraints, sensor_kind
from simstate.engines.row_order import sort_rows

_SORTS = DeterminismType.CONTACTS | DeterminismType.CONSTRAINT
_ON_CHIP_DOFS = 48
_ON_CHIP_DOFS_ELLIPTIC = 32
_ON_CHIP_NJMAX = 336
_DENSE_DOFS = 60  # the most that MuJoCo Warp allows
# Envs share one pool of contacts. One that borrows from it in a batch must still fit when alone.
_SMALLEST_POOL_IN_ENVS = 8


@dataclass(frozen=True)
class Plan:
    guarantee: Guarantee
    reason: str
    determinism: DeterminismType
    dense: bool  # whether to insist on a dense Jacobian
    contact_pool: int
    njmax: int


def capacities(model: mujoco.MjModel, settings: Settings) -> tuple[int, int]:
    """`nconmax` and `njmax`."""
    return settings.nconmax or max(48, 2 * model.nv), settings.njmax or max(192, 7 * model.nv)


def make_plan(model: mujoco.MjModel, settings: Settings, num_envs: int, on_gpu: bool) -> Plan:
    nconmax, njmax = capacities(model, settings)
    obstacles = "; ".join(_obstacles(model, njmax, settings.declared))

    if settings.guarantee is Guarantee.NONE:
        choice = Guarantee.NONE, "no guarantee was asked for", DeterminismType.NONE
    elif not obstacles:
        reason = "contacts and constraints are sorted, and each env is solved on its own"
        choice = Guarantee.BATCH_INVARIANT, reason, _SORTS
    elif settings.guarantee is Guarantee.BATCH_INVARIANT:
        raise ValueError(
            f"MuJoCo Warp cannot make this scene batch invariant: {obstacles}. "
            "Change that, ask for Guarantee.REPEATABLE, or use engine='mujoco'"
        )
    else:  # a CPU runs kernels in order, so its atomics need no help
        choice = Guarantee.REPEATABLE, obstacles, DeterminismType.ALL if on_gpu else _SORTS
    # Ordering the sums over a sparse Jacobian takes megabytes for each env.
    most_dense = _DENSE_DOFS if choice[2] & DeterminismType.ATOMICS else _ON_CHIP_DOFS
    dense = model.opt.jacobian == mujoco.mjtJacobian.mjJAC_AUTO and model.nv <= most_dense
    return Plan(*choice, dense, nconmax * max(num_envs, _SMALLEST_POOL_IN_ENVS), njmax)


def check_ordered_sums(
    plan: Plan, asked: Guarantee | None, num_envs: int, capture_step: Callable[[], object]
) -> Plan:
    """Tries a plan that orders float sums. Their scratch arrays cannot hold every batch."""
    try:
        capture_step()
    except ValueError as error:
        if "32-bit integer" not in str(error):
            raise
        reason = f"{plan.reason}, and MuJoCo Warp cannot order its sums for {num_envs} envs"
        advice = "Use fewer envs, or pass guarantee=Guarantee.NONE."
        if asked is not None:
            raise ValueError(f"this scene cannot be repeatable: {reason}. {advice}") from None
        warnings.warn(f"two runs of this scene may differ: {reason}. {advice}", stacklevel=3)
        none = {"guarantee": Guarantee.NONE, "determinism": DeterminismType.NONE}
        return replace(plan, reason=reason, **none)
    if asked is None:
        warnings.warn(
            "this scene is only repeatable at the same num_envs, and its physics runs 6 to 20 "
            f"times slower to be so, because {plan.reason}. Pass guarantee=Guarantee.NONE for "
            "speed, or Guarantee.REPEATABLE to accept the cost.",
            stacklevel=3,
        )
    return plan


def put_model(
    model: mujoco.MjModel, plan: Plan, num_envs: int = 1, per_env: Collection[str] = ()
) -> mjw.Model:
    """On Warp's current device, with a copy for each env of the fields in `per_env`."""
    batch_sizes = {name: num_envs for name in per_env if hasattr(model, name)}
    try:
        if model.ncap:  # its state lies outside what a reset restores
            raise NotImplementedError("capstan friction is not supported.")
        placed = mjw.put_model(_with_jacobian(model, plan), batch_sizes)
    except NotImplementedError as error:
        raise ValueError(
            f"MuJoCo Warp cannot run this scene: {error} Change the scene, or use engine='mujoco'"
        ) from None
    placed.opt.deterministic, placed.opt.warn_overflow = plan.determinism, 0
    if plan.guarantee is Guarantee.BATCH_INVARIANT and _can_sort_rows(model, placed):
        # On a CPU, sorted contacts also settle which rows an env keeps when `njmax` overflows.
        rest = DeterminismType.CONTACTS if placed.qpos0.device.is_cpu else DeterminismType.NONE
        placed.opt.deterministic, placed.callback.control = rest, sort_rows
    if "opt.gravity" in per_env:
        placed.opt.gravity = wp.full(num_envs, wp.vec3(*model.opt.gravity))
    return placed


def make_data(model: mujoco.MjModel, plan: Plan, num_envs: int) -> mjw.Data:
    model = _with_jacobian(model, plan)
    return mjw.make_data(model, nworld=num_envs, naconmax=plan.contact_pool, njmax=plan.njmax)


def _can_sort_rows(model: mujoco.MjModel, placed: mjw.Model) -> bool:
    """Whether `sort_rows` can stand in for both sorts: only the solver may depend on an order."""
    is_called = not model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_ACTUATION
    senses = needs_constraints(model) or any(is_unordered(model, i) for i in range(model.nsensor))
    return is_called and model.nv > 0 and not (placed.is_sparse or model.nflex or senses)


def _with_jacobian(model: mujoco.MjModel, plan: Plan) -> mujoco.MjModel:
    if plan.dense:
        model = copy.copy(model)
        model.opt.jacobian = mujoco.mjtJacobian.mjJAC_DENSE
    return model


def _obstacles(model: mujoco.MjModel, njmax: int, declared: Declared) -> list[str]:
    """What keeps this model off the on-chip solver, or sends it through float atomics."""
    option = model.opt
    elliptic = option.cone == mujoco.mjtCone.mjCONE_ELLIPTIC
    most_dofs = _ON_CHIP_DOFS_ELLIPTIC if elliptic else _ON_CHIP_DOFS
    integrators = mujoco.mjtIntegrator
    joint_drives = (mujoco.mjtTrn.mjTRN_JOINT.value, mujoco.mjtTrn.mjTRN_JOINTINPARENT.value)
    on_joint = np.isin(model.actuator_trntype, joint_drives)
    driven = model.actuator_trnid[on_joint, 0]
    pushed = [dof for body in declared.physics.get("force", ()) for dof in chain(model, body)]
    sensors = ", ".join(sorted({sensor_kind(model, sensor) for sensor in declared.sensors}))
    found = {
        f"it has {model.nv} degrees of freedom, over {most_dofs}": model.nv > most_dofs,
        f"njmax is {njmax}, over {_ON_CHIP_NJMAX}": njmax > _ON_CHIP_NJMAX,
        "its solver is not Newton": option.solver != mujoco.mjtSolver.mjSOL_NEWTON,
        "its solver has no iterations": option.iterations == 0,
        "it uses the noslip solver": option.noslip_iterations > 0,
        "its Jacobian is sparse": option.jacobian == mujoco.mjtJacobian.mjJAC_SPARSE,
        "its integrator is implicit or discrete": option.integrator
        in (integrators.mjINT_IMPLICIT, integrators.mjINT_DISCRETE),
        "it has tendons": model.ntendon > 0,
        "several actuators drive one joint": len(set(driven)) < len(driven),
        "an actuator drives something other than a joint": not on_joint.all(),
        "two bodies that take forces share a joint": len(set(pushed)) < len(pushed),
        f"it reads sensors with unordered sums ({sensors})": bool(sensors),
        "it has a fluid": option.density > 0 or option.viscosity > 0,
        "it has adhesive contacts": model.geom_adhesion.any() or model.pair_adhesion.any(),
        "it has SDF geoms": (model.geom_type == mujoco.mjtGeom.mjGEOM_SDF).any(),
    }
    return [obstacle for obstacle, present in found.items() if present]
