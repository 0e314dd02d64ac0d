"""The rotor inertia that keeps a servo stable while its force is at its limit.

MuJoCo integrates a servo's damping implicitly only while its force is not clamped. If one substep
at full force takes a light joint across the whole band of speeds in which it is not, the force
flips from one limit to the other at every substep. An inertia of `timestep * kd` prevents that, and
is what the implicit damping would have added. A speed limit is such a band too. The rotor is the
actuator's own armature, so it is part of the model, and plain MuJoCo runs it as both engines do.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence

import mujoco
import numpy as np

from simstate.engines.actuation import (
    drives_one_joint,
    has_speed_limit,
    servo_gains,
    servo_kind,
    speed_line,
    write_gain,
)
from simstate.engines.quantity import Form, Quantity, Target

ROTORS = "actuator_armature"
# A joint is stable from half of the full inertia on. One that has this share of it gets no rotor.
_ENOUGH = 0.6
EXPLICIT = (mujoco.mjtIntegrator.mjINT_EULER.value, mujoco.mjtIntegrator.mjINT_RK4.value)
# The change of speed in one substep that does no harm, in rad/s or m/s.
_TREMORS = {mujoco.mjtJoint.mjJNT_HINGE.value: 0.1, mujoco.mjtJoint.mjJNT_SLIDE.value: 0.05}
_FARTHEST_TARGET = 3  # times a joint's range, which bounds the force of a weak servo
_POSES = 12  # in which a joint's least inertia is sought
_GOLDEN = (5**0.5 - 1) / 2
_PRESENT = 1e-30  # MuJoCo reads only the armatures that are not zero at the compile


def stable_inertia(kp: float, kd: float, timestep: float) -> float:
    """Return the inertia with which a servo's explicit force overshoots nothing."""
    return timestep * kd + timestep**2 * kp / 2


def add_rotors(
    spec: mujoco.MjSpec, model: mujoco.MjModel, also: Mapping[int, float], varied: Collection[int]
) -> None:
    """Give a rotor to each servo with a force limit that needs one.

    Args:
        spec: The scene's spec.
        model: That spec compiled, which is changed likewise.
        also: Actuators that count as if they had a limit, each with the least inertia it needs.
        varied: Servos whose damping may be raised in an env.
    """
    servos = (
        i for i in range(model.nactuator) if servo_kind(model, i) or has_speed_limit(model, i)
    )
    wanted = {i: 0.0 for i in servos if _force_limit(model, i) < np.inf} | dict(also)
    wanted = {i: inertia for i, inertia in wanted.items() if _branches(model, i)}
    for servo, lacking in _lacking_inertia(model, wanted).items():
        actuator = spec.actuator(model.actuator(servo).name)
        if lacking > 0:  # rounded, so that another machine's compile gives the same
            actuator.armature += float(f"{lacking * _branches(model, servo):.3g}")
        if servo in varied and drives_one_joint(model, servo):
            actuator.armature = max(actuator.armature, _PRESENT)
            body = model.body(model.jnt_bodyid[model.actuator_trnid[servo, 0]])
            if body.simple[0]:  # whose inertia MuJoCo takes for a constant
                spec.body(body.name).simple = False
        model.actuator_armature[servo] = actuator.armature


def write_damping(kd: Quantity, model: mujoco.MjModel, servos: Sequence[int]) -> Iterator[Target]:
    """List each servo's damping, and its rotor, which grows once the damping outgrows it."""
    yield from write_gain(kd, model, servos)
    timestep = model.opt.timestep
    servos = [
        i
        for i in servos
        if model.actuator_armature[i] and drives_one_joint(model, i)
        if timestep * servo_gains(model, i)[1] < _most_inertia(model, i)
    ]
    for servo, lacking in _lacking_inertia(model, dict.fromkeys(servos, 0.0)).items():
        most = servo_gains(model, servo)[1] + max(-lacking, 0) / timestep
        yield Target(ROTORS, servo, [servo], timestep, most, Form.EXCESS)


def _force_limit(model: mujoco.MjModel, actuator: int) -> float:
    """Return an actuator's largest force, within that of its joint or tendon, or infinity."""
    limits = [np.inf]
    if model.actuator_forcelimited[actuator]:
        limits.append(abs(model.actuator_forcerange[actuator]).max())
    kind = "jnt" if drives_one_joint(model, actuator) else "tendon"
    target = model.actuator_trnid[actuator, 0]
    gear = abs(model.actuator_gear[actuator, 0])
    if _branches(model, actuator) and gear and getattr(model, f"{kind}_actfrclimited")[target]:
        limits.append(abs(getattr(model, f"{kind}_actfrcrange")[target]).max() / gear)
    return float(min(limits))


def _most_inertia(model: mujoco.MjModel, servo: int) -> float:
    """Return the inertia at which a servo's full force leaves only a tremor.

    With gains that are huge for its force, a servo could hardly move the rotor that they ask for.
    """
    joint = model.actuator_trnid[servo, 0]
    if not drives_one_joint(model, servo):
        joint = model.wrap_objid[model.tendon_adr[joint]]
    tremor = _TREMORS[model.jnt_type[joint]] * abs(model.actuator_gear[servo, 0])
    return float(model.opt.timestep * _force_limit(model, servo) / (tremor or 1))


def _inertia_for_speed(model: mujoco.MjModel, servo: int) -> float:
    """Return the inertia that a substep of a servo's force does not take past its speed limit."""
    force, speed = speed_line(model, servo)
    kp = servo_gains(model, servo)[0]
    joint = model.actuator_trnid[servo, 0]
    if force and kp and model.jnt_limited[joint] and model.opt.integrator not in EXPLICIT:
        force = min(force, kp * _FARTHEST_TARGET * np.ptp(model.jnt_range[joint]))
    return float(model.opt.timestep * force / speed)


def _branches(model: mujoco.MjModel, actuator: int) -> int:
    """Return the number of joints among which MuJoCo divides a rotor, or 0 if it takes none."""
    if model.actuator_trntype[actuator] != mujoco.mjtTrn.mjTRN_TENDON:
        return int(drives_one_joint(model, actuator))
    tendon = model.actuator_trnid[actuator, 0]
    is_fixed = model.wrap_type[model.tendon_adr[tendon]] == mujoco.mjtWrap.mjWRAP_JOINT
    return int(model.tendon_num[tendon] * is_fixed)


def _lacking_inertia(model: mujoco.MjModel, wanted: Mapping[int, float]) -> dict[int, float]:
    """Return the inertia that some servos lack to be stable, and to have what is `wanted`."""
    if not (servos := list(wanted)):
        return {}
    needed = np.zeros(len(servos))
    for k, (servo, least) in enumerate(wanted.items()):
        kp, kd = servo_gains(model, servo)
        own = stable_inertia(kp, kd, model.opt.timestep), _inertia_for_speed(model, servo)
        needed[k] = min(max(*own, least), _most_inertia(model, servo))
    if model.opt.integrator in EXPLICIT:
        # Here too little inertia is unstable below the limit as well. So each servo also answers
        # for the accelerations that the others give its joint.
        roots = np.sqrt(needed + mujoco.mjMINVAL)
        mobilities = [abs(each) @ roots / roots for each in _responses(model, servos)]
    else:
        mobilities = [each.diagonal() for each in _responses(model, servos)]
    least = 1 / np.fmax.reduce(mobilities, initial=mujoco.mjMINVAL)
    return dict(zip(servos, needed - least / _ENOUGH, strict=True))


def _responses(model: mujoco.MjModel, servos: Sequence[int]) -> Iterator[np.ndarray]:
    """Yield for some poses how each servo accelerates under a unit force of each."""
    data = mujoco.MjData(model)
    moments = np.zeros((model.nout, model.nv))
    accelerations = np.zeros((len(servos), model.nv))
    for qpos in _spread_poses(model):
        data.qpos = qpos
        for stage in ("kinematics", "comPos", "tendon", "makeM", "factorM", "transmission"):
            getattr(mujoco, f"mj_{stage}")(model, data)
        layout = (data.moment_rownnz, data.moment_rowadr, data.moment_colind)
        mujoco.mju_sparse2dense(moments, data.actuator_moment, *layout)
        own = moments[model.actuator_outadr[servos]]
        mujoco.mj_solveM(model, data, accelerations, own)
        yield own @ accelerations.T


def _spread_poses(model: mujoco.MjModel) -> Iterator[np.ndarray]:
    """Yield the model's zero pose, and others that spread over its hinges' ranges.

    A joint's positions follow from its place in its own tree, and not from the rest of the scene.
    """
    hinges = np.flatnonzero(model.jnt_type == mujoco.mjtJoint.mjJNT_HINGE.value)
    dofs = model.jnt_dofadr[hinges]
    places = dofs - model.tree_dofadr[model.dof_treeid[dofs]]
    low, high = np.where(model.jnt_limited[hinges, None], model.jnt_range[hinges], [-3, 3]).T
    yield model.qpos0
    for i in range(1, _POSES):
        qpos = model.qpos0.copy()
        qpos[model.jnt_qposadr[hinges]] = low + (high - low) * (i * (places + 1) * _GOLDEN % 1)
        yield qpos
