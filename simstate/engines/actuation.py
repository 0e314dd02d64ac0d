"""Where MuJoCo keeps an actuator's gains, limits and delay, for the per-env quantities.

A servo with a speed limit is one of MuJoCo's DC motors, whose voltage is capped. Its motor constant
is 1, so the cap equals the speed limit, and its resistance is that over the force at a stall.
"""

from collections.abc import Iterator, Sequence

import mujoco
import numpy as np

from simstate.engines.quantity import Form, Quantity, Target

_INPUT = mujoco.mjtCtrlInput
INPUTS = {
    "position": _INPUT.mjINPUT_POS.value,
    "velocity": _INPUT.mjINPUT_VEL.value,
    "motor": _INPUT.mjINPUT_FF.value,
}
# The places in a DC motor's `gainprm`. MuJoCo leaves the last unused, and it marks ours.
_RESISTANCE, _KP, _KD, _SPEED, _OURS = 0, 4, 6, 7, 9
_LEAST_RESISTANCE = 1e-5  # with less, float32 loses the force beside the speed
# A force that is clamped is integrated explicitly. So the speed limit must set in just before.
_BELOW_THE_CLAMP = 1 - 1e-5
# MuJoCo takes the last control from before `time - delay`. Were a delay exactly whole substeps, the
# clock's rounding would sometimes make that the one before.
_JUST_SHORT = 1 - 1e-6


def limit_speed(
    actuator: mujoco.MjsActuator, control: int, kp: float, kd: float, speed: float, stall: float
) -> None:
    """Make an actuator a DC motor that takes one of `INPUTS`, and keep its range of force."""
    forces = actuator.forcerange.copy()
    resistance = max(speed / (_BELOW_THE_CLAMP * stall), _LEAST_RESISTANCE)
    controller = [kp, 0, kd, 0, 0, speed]
    actuator.set_to_dcmotor([1, 1], resistance, controller=controller, ctrlspec=control)
    actuator.gainprm[_OURS] = 1
    actuator.forcerange = forces


def has_speed_limit(model: mujoco.MjModel, actuator: int) -> bool:
    """Tell whether `limit_speed` made an actuator."""
    is_dc_motor = model.actuator_gaintype[actuator] == mujoco.mjtGain.mjGAIN_DCMOTOR
    return bool(is_dc_motor and model.actuator_gainprm[actuator, _OURS])


def speed_line(model: mujoco.MjModel, actuator: int) -> tuple[float, float]:
    """Return an actuator's force at a stall and its speed limit, or else 0 and infinity."""
    if not has_speed_limit(model, actuator):
        return 0.0, np.inf
    resistance, speed = model.actuator_gainprm[actuator, [_RESISTANCE, _SPEED]]
    return speed / resistance, speed


def servo_kind(model: mujoco.MjModel, actuator: int) -> str | None:
    """Tell whether an actuator is a "position" servo, a "velocity" servo, or neither."""
    stiffness, damping = servo_gains(model, actuator)
    return "position" if stiffness > 0 else "velocity" if damping > 0 else None


def servo_gains(model: mujoco.MjModel, actuator: int) -> np.ndarray:
    """Return an actuator's stiffness and damping, which are zeros unless it may be a servo."""
    if has_speed_limit(model, actuator):
        return model.actuator_gainprm[actuator, [_KP, _KD]]
    gains = (mujoco.mjtGain.mjGAIN_FIXED.value, mujoco.mjtGain.mjGAIN_PID.value)
    affine = model.actuator_biastype[actuator] == mujoco.mjtBias.mjBIAS_AFFINE
    if not affine or model.actuator_gaintype[actuator] not in gains:
        return np.zeros(2)
    return -model.actuator_biasprm[actuator, 1:3]


def read_gain(gain: Quantity, model: mujoco.MjModel, _: Sequence[int]) -> np.ndarray:
    """Return each servo's "kp" or "kd", and 0 for any other actuator."""
    gains = (servo_gains(model, i) * bool(servo_kind(model, i)) for i in range(model.nactuator))
    return np.array([abs(pair[gain.column - 1]) for pair in gains])


def write_gain(gain: Quantity, model: mujoco.MjModel, servos: Sequence[int]) -> Iterator[Target]:
    """List the numbers of each servo that hold a gain.

    With no speed limit, its force is `gainprm[0] * ctrl + biasprm[1] * position + biasprm[2] *
    velocity`.
    """
    for servo in servos:
        if has_speed_limit(model, servo):
            place = _KP if gain.name == "kp" else _KD
            yield Target("actuator_gainprm", mujoco.mjNGAIN * servo + place, [servo])
            continue
        bias = mujoco.mjNBIAS * servo + gain.column
        yield Target("actuator_biasprm", bias, [servo], -1)
        scales_the_input = (gain.name == "kp") == (servo_kind(model, servo) == "position")
        if scales_the_input and model.actuator_gaintype[servo] == mujoco.mjtGain.mjGAIN_FIXED:
            ratio = model.actuator_gainprm[servo, 0] / -model.actuator_biasprm.flat[bias]
            yield Target("actuator_gainprm", mujoco.mjNGAIN * servo, [servo], ratio)


def drives_one_joint(model: mujoco.MjModel, actuator: int) -> bool:
    """Tell whether an actuator drives a hinge or a slide, so that its gear is one number."""
    on_joints = (mujoco.mjtTrn.mjTRN_JOINT.value, mujoco.mjtTrn.mjTRN_JOINTINPARENT.value)
    is_on_joint = model.actuator_trntype[actuator] in on_joints
    return is_on_joint and len(model.joint(model.actuator_trnid[actuator, 0]).qpos0) == 1


def has_one_gear(model: mujoco.MjModel, actuator: int) -> bool:
    """Tell whether an actuator drives a hinge, a slide or a tendon."""
    on_tendon = model.actuator_trntype[actuator] == mujoco.mjtTrn.mjTRN_TENDON
    return bool(on_tendon or drives_one_joint(model, actuator))


def _limited_joints(model: mujoco.MjModel) -> dict[int, int]:
    """Return the joint of each actuator that is alone on one with a force limit of its own."""
    driving = [i for i in range(model.nactuator) if drives_one_joint(model, i)]
    joints = model.actuator_trnid[driving, 0].tolist()
    alone = ((i, x) for i, x in zip(driving, joints, strict=True) if joints.count(x) == 1)
    return {i: x for i, x in alone if model.jnt_actfrclimited[x] and model.actuator_gear[i, 0]}


def _force_ranges(model: mujoco.MjModel) -> np.ndarray:
    """Return each actuator's least and most force, within its joint's. None is infinite."""
    most = np.array([-mujoco.mjMAXVAL, mujoco.mjMAXVAL])
    ranges = np.where(model.actuator_forcelimited[:, None], model.actuator_forcerange, most)
    for actuator, joint in _limited_joints(model).items():
        of_joint = np.sort(model.jnt_actfrcrange[joint] / model.actuator_gear[actuator, 0])
        ranges[actuator] = ranges[actuator].clip(*of_joint)
    return ranges


def read_force_limit(_: Quantity, model: mujoco.MjModel, __: Sequence[int]) -> np.ndarray:
    """Return the largest force that each actuator may exert, or infinity."""
    limits = abs(_force_ranges(model)).max(axis=1)
    return np.where(limits < mujoco.mjMAXVAL, limits, np.inf)


def write_force_limit(_: Quantity, model: mujoco.MjModel, ids: Sequence[int]) -> Iterator[Target]:
    """List both ends of each actuator's range, and its force at a stall. All keep their ratio."""
    for i in ids:
        ends = model.actuator_forcerange[i]
        limit = abs(ends).max()
        yield from (Target("actuator_forcerange", 2 * i + k, [i], ends[k] / limit) for k in (0, 1))
        if has_speed_limit(model, i) and limit < mujoco.mjMAXVAL:
            place = mujoco.mjNGAIN * i + _RESISTANCE
            product = limit * model.actuator_gainprm.flat[place]
            yield Target("actuator_gainprm", place, [i], product, _LEAST_RESISTANCE, Form.INVERSE)


def prepare_force_limits(spec: mujoco.MjSpec, model: mujoco.MjModel, robots: Sequence[str]) -> None:
    """Give each actuator a range of force, and move its joint's there, or that would cap it."""
    ranges = _force_ranges(model)
    joints = _limited_joints(model)
    for i in range(model.nactuator):
        name = model.actuator(i).name
        if name.partition("/")[0] in robots and model.actuator_outnum[i] == 1:
            spec.actuator(name).forcerange = ranges[i]
            spec.actuator(name).forcelimited = mujoco.mjtLimited.mjLIMITED_TRUE
            if i in joints:
                joint = spec.joint(model.joint(joints[i]).name)
                joint.actfrclimited = mujoco.mjtLimited.mjLIMITED_FALSE


def can_be_delayed(model: mujoco.MjModel, actuator: int) -> bool:
    """Tell whether an actuator remembers its controls, and its file gives it no delay."""
    return bool(model.actuator_history[actuator, 0] and not model.actuator_delay[actuator])


def write_delay(_: Quantity, model: mujoco.MjModel, ids: Sequence[int]) -> Iterator[Target]:
    """List each actuator's delay in seconds. All of one articulation take the first's substeps."""
    firsts: dict[str, int] = {}
    for i in ids:
        first = firsts.setdefault(model.actuator(i).name.partition("/")[0], i)
        yield Target("actuator_delay", i, [first], _JUST_SHORT * model.opt.timestep)
