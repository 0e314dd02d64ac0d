"""Writes the numbers of a changed model into the spec that it was compiled from."""

import math
from collections.abc import Collection
from operator import attrgetter

import mujoco
import numpy as np
from mujoco.batch import MODEL_FIELDS

from simstate.assets.editing import quietly

_NEUTRAL = mujoco.MjSpec()
# The settings by which an attached model's numbers would come out otherwise than they are written.
_INFERRING = (
    *("alignfree", "balanceinertia", "boundinertia", "boundmass", "fitaabb"),
    *("inertiafromgeom", "inertiagrouprange", "discardvisual", "fusestatic", "autolimits"),
)
_SHAPE = ("geom_size", "geom_pos", "geom_quat", "geom_rgba")
# MJCF has one of each for a joint, and a model has one for each of its degrees of freedom.
_PER_JOINT = ("dof_damping", "dof_armature", "dof_frictionloss")
# How the names of a model's arrays start that looks neither add to nor renumber.
_OF_PHYSICS = ("qpos", "body_", "jnt_", "dof_", "tendon_", "actuator_", "eq_", "pair_", "opt.")


def write_back(spec: mujoco.MjSpec, changed: mujoco.MjModel, reshaped: Collection[int]) -> None:
    """Give a spec the numbers of `changed`, and every body an inertia that no geom can change.

    Args:
        spec: The spec.
        changed: That spec compiled, and then given other values.
        reshaped: The ids of the geoms that keep the spec's shape, pose and colour.
    """
    for compiler in [x.compiler for x in spec.bodies]:
        for setting in _INFERRING:
            setattr(compiler, setting, getattr(_NEUTRAL.compiler, setting))
    for joint in spec.joints:
        joint.align = mujoco.mjtAlignFree.mjALIGNFREE_AUTO
    for body in spec.bodies[1:]:
        _state_inertia(body, changed.body(body.name))
    with quietly():
        model = spec.compile()
    kept = {name: getattr(model, name)[list(reshaped)] for name in _SHAPE}
    _copy(model, changed, [x for x in MODEL_FIELDS if not x.startswith("bvh_")])
    for name, values in kept.items():
        getattr(model, name)[list(reshaped)] = values
    for name, joint in uneven_joints(model):
        dofs = model.dof_jntid == joint
        getattr(model, name)[dofs] = getattr(model, name)[dofs].mean()
    low, high = model.jnt_range.T
    is_held = (model.jnt_limited != 0) & (low == high)  # which the compiler refuses
    high[is_held] += 1e-12
    spec.copy_back(model)
    for actuator, delay in zip(spec.actuators, model.actuator_delay, strict=True):
        actuator.delay = delay  # which copying back leaves out


def uneven_joints(model: mujoco.MjModel) -> list[tuple[str, int]]:
    """List the arrays and the ids of the ball joints whose axes differ, which MJCF cannot say."""
    firsts = model.jnt_dofadr[model.dof_jntid]
    return [
        (name, joint)
        for name in _PER_JOINT
        for joint in np.unique(
            model.dof_jntid[getattr(model, name) != getattr(model, name)[firsts]]
        )
    ]


def take_exact_numbers(model: mujoco.MjModel, changed: mujoco.MjModel) -> None:
    """Give a model the very numbers and constants of `changed`, which has other looks.

    A compile may round them, and derives constants with the servos' present rotors.
    """
    _copy(model, changed, [x for x in MODEL_FIELDS if x.startswith(_OF_PHYSICS)])
    model.stat.meaninertia = changed.stat.meaninertia


def _copy(model: mujoco.MjModel, source: mujoco.MjModel, names: list[str]) -> None:
    """Copy those of some fields that are arrays of real numbers."""
    for name in names:
        values = attrgetter(name)(source)
        if isinstance(values, np.ndarray) and values.dtype.kind == "f":
            attrgetter(name)(model)[:] = values


def _state_inertia(body: mujoco.MjsBody, compiled: mujoco.MjModel) -> None:
    """Give a spec's body the inertia of a model's, in place of its own or that of its geoms."""
    body.explicitinertial = True
    body.mass = compiled.mass[0]
    body.inertia = compiled.inertia
    body.ipos = compiled.ipos
    body.iquat = compiled.iquat
    body.fullinertia = [math.nan, 0, 0, 0, 0, 0]
    body.ialt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT
