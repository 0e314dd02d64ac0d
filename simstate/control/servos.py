"""Finds the servos of a controller's joints, and adds them to joints that have none."""

from dataclasses import replace
from typing import Any, NamedTuple

import mujoco
import numpy as np

from simstate.actuators.arguments import MotorOptions, drivable_joints, make_servos
from simstate.compute.options import check_keys
from simstate.engines.actuation import drives_one_joint, servo_gains, servo_kind
from simstate.engines.controls import control_ranges
from simstate.scene.builder import SceneBuilder
from simstate.scene.robot import Robot
from simstate.structs.articulation import Articulation
from simstate.structs.mimics import coupled_to
from simstate.structs.names import Selection, list_briefly

_GAINS = {"position": {"kp": 1000.0, "kd": 100.0}, "velocity": {"kd": 100.0}}
_FULL_TORQUE = 100.0  # N m, which those gains suit. A weaker hinge gets less, in proportion
_CRUISE = 0.7  # the share of its speed limit that a servo soon reaches
_INTEGRATOR = mujoco.mjtDyn.mjDYN_INTEGRATOR


class ServoOptions(MotorOptions, total=False):
    """The keywords of the servos that a controller adds to joints without any. All are optional.

    Those of `MotorOptions` are among them. A joint that has a servo keeps it as it is.

    Attributes:
        kp: The stiffness in N m/rad or N/m. By default it is 1000, or for a hinge with a force
            limit under 100 N m, ten times that limit.
        kd: The damping in N m s/rad or N s/m. By default it is a tenth of the default `kp`.
    """

    kp: Any
    kd: Any


class _Servo(NamedTuple):
    """An actuator that holds its joint at a target if its control is `offset + scale * target`."""

    name: str
    scale: float = 1.0
    offset: float = 0.0
    low: float = -np.inf  # of the controls that it takes
    high: float = np.inf


def provide_servos(
    builder: SceneBuilder,
    robot: Articulation,
    selection: Selection,
    kind: str,
    options: ServoOptions,
) -> tuple[list[str], list[_Servo | None]]:
    """Return the joints that a selection means and the servo of each, which it adds if need be."""
    check_keys("a controller", options, [*_GAINS[kind], *MotorOptions.__annotations__])
    source = builder.blueprint.robots[robot.name]
    joints = drivable_joints(robot, source.imported, selection)
    if selection is None:  # the other joints of a file with servos are passive, as in a linkage
        own = replace(source, servos=[])
        joints = [x for x in joints if _find_servo(own, x, kind)] or joints
    if bare := [joint for joint in joints if not _find_servo(source, joint, kind)]:
        _refuse_other_servos(source, bare, kind)
        _add_servos(builder, robot, bare, kind, options)
    elif options:
        raise ValueError(
            f"{list_briefly(joints)} of {robot!r} have servos, so {next(iter(options))} "
            "would change nothing; leave it out, or add the robot with actuators=False"
        )
    return joints, [_find_servo(source, joint, kind) for joint in joints]


def _add_servos(
    builder: SceneBuilder, robot: Articulation, joints: list[str], kind: str, options: ServoOptions
) -> None:
    """Add servos to some joints, with gains that suit their force limits unless they are given."""
    imported = builder.blueprint.robots[robot.name].imported
    given: Any = {key: x for key, x in options.items() if key not in _GAINS[kind]}
    shares = []
    for servo in make_servos(kind, robot, imported, [], joints, _GAINS[kind], given):
        joint = imported.model.joint(servo.joint)
        torque = servo.force_limit or imported.model.jnt_actfrcrange[joint.id, 1] or np.inf
        is_hinge = joint.type[0] == mujoco.mjtJoint.mjJNT_HINGE
        shares.append(min(torque / _FULL_TORQUE, 1) if is_hinge else 1)
    gains = {key: gain * np.array(shares) for key, gain in _GAINS[kind].items()}
    add: Any = builder.add_position_servos if kind == "position" else builder.add_velocity_servos
    add(robot, joints, **gains | options)


def longest_step(robot: Robot, actuator: str) -> float:
    """Return the distance to its target at which a servo would cruise, if it has a speed limit."""
    for servo in robot.servos:
        if servo.name == actuator and servo.kp and servo.kd:
            return _CRUISE * servo.speed_limit(robot.imported) * servo.kd / servo.kp
    return np.inf


def _refuse_other_servos(robot: Robot, joints: list[str], kind: str) -> None:
    """Raise if a joint has a servo of the other kind, which would work against a new one."""
    other = "velocity" if kind == "position" else "position"
    if taken := [joint for joint in joints if _find_servo(robot, joint, other)]:
        raise ValueError(
            f"{list_briefly(taken)} of {robot.name!r} have {other} servos, which would work "
            f"against {kind} control; do not add those, or add the robot with actuators=False"
        )


def _find_servo(robot: Robot, joint: str, kind: str) -> _Servo | None:
    """Return a joint's servo of some kind. It may drive a coupled joint, or a tendon of those."""
    lines = _lines(robot, joint)
    for servo in sorted(robot.servos, key=lambda servo: servo.joint != joint):
        if servo.kind == kind and servo.joint in lines:
            scale, offset = lines[servo.joint]
            return _Servo(servo.name, scale, offset * (kind == "position"))
    model = robot.imported.model
    for i in range(model.nactuator):
        is_direct = model.actuator_ctrlnum[i] == 1 and model.actuator_dyntype[i] != _INTEGRATOR
        if servo_kind(model, i) == kind and is_direct and (length := _length(robot, i, joint)):
            stiffness, damping = servo_gains(model, i)
            gain = stiffness if kind == "position" else damping
            is_fixed = model.actuator_gaintype[i] == mujoco.mjtGain.mjGAIN_FIXED
            own_gain = model.actuator_gainprm[i, 0] if is_fixed else gain
            scale, offset = gain * model.actuator_gear[i, 0] * np.array(length) / own_gain
            offset = offset * (kind == "position") - model.actuator_biasprm[i, 0] / own_gain
            ends = control_ranges(model)[model.actuator_ctrladr[i]]
            return _Servo(model.actuator(i).name, float(scale), float(offset), *ends)
    return None


def _length(robot: Robot, actuator: int, joint: str) -> tuple[float, float] | None:
    """Return the scale and offset that give an actuator's length from one joint, if any do."""
    model = robot.imported.model
    target = model.actuator_trnid[actuator, 0]
    if drives_one_joint(model, actuator):
        terms = [(target, 1.0)]
    elif model.actuator_trntype[actuator] == mujoco.mjtTrn.mjTRN_TENDON:
        wraps = model.tendon_adr[target] + np.arange(model.tendon_num[target])
        if (model.wrap_type[wraps] != mujoco.mjtWrap.mjWRAP_JOINT.value).any():
            return None
        terms = list(zip(model.wrap_objid[wraps], model.wrap_prm[wraps], strict=True))
    else:
        return None
    lines = _lines(robot, joint)
    if any(model.joint(i).name not in lines for i, _ in terms):
        return None
    scale, offset = np.dot([w for _, w in terms], [lines[model.joint(i).name] for i, _ in terms])
    return (scale, offset) if scale else None


def _lines(robot: Robot, joint: str) -> dict[str, tuple[float, float]]:
    """Return the scale and offset that give each joint which moves with `joint`, itself too."""
    coupled = coupled_to([joint], robot.imported.mimics).items()
    return {joint: (1.0, 0.0)} | {name: (x.multiplier, x.offset) for name, x in coupled}
