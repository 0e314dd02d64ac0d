"""Controllers whose actions are about joints."""

from typing import Any, Unpack

import numpy as np
from torch import Tensor

from simstate.assets.arguments import as_numbers
from simstate.compute.options import flag, positive_number
from simstate.control.base import Controller
from simstate.control.drive import Drive, Increments, limits_of
from simstate.control.servos import ServoOptions
from simstate.scene.builder import SceneBuilder
from simstate.structs.articulation import Articulation
from simstate.structs.names import Selection

_ENDLESS = 2 * np.pi  # the bound of an action for a joint without limits


class JointPosition(Controller):
    """Moves joints to positions. An action has one entry for each joint.

    Args:
        builder: The builder of the robot's scene.
        robot: The articulation, or its name.
        joints: Names or patterns of its joints. By default they are those that the file gives
            such a servo, or if it gives none, all.
        delta: Whether an action is a step from -1 to 1. Otherwise it is the target in radians or
            metres, within the joint's limits or else within 2π.
        max_step: The radians or metres of a step of 1.
        use_target: Whether a step starts from the last target, and not from the joint's position.
        **options: The gains and limits of the servos that it adds, as `ServoOptions` lists them.
    """

    def __init__(
        self,
        builder: SceneBuilder,
        robot: Articulation,
        joints: Selection = None,
        *,
        delta: bool = False,
        max_step: float = 0.1,
        use_target: bool = False,
        **options: Unpack[ServoOptions],
    ) -> None:
        self._max_step = positive_number("max_step", max_step)
        check_steps(delta, use_target)
        self._drive = drive = Drive(builder, robot, joints, "position", options)
        self._increments = Increments(drive, use_target) if delta else None
        limits = limits_of(builder, robot, drive.joints)
        bounds = np.nan_to_num(limits, neginf=-_ENDLESS, posinf=_ENDLESS)
        super().__init__(unit_bounds(len(drive.joints)) if delta else bounds, [drive])

    def command(self, action: Tensor) -> None:
        drive = self._drive
        if self._increments is not None:
            target = self._increments.start(action) + self._max_step * action
            action = target.clamp(*drive.ranges().unbind(dim=2))
        drive.write(action)


class JointVelocity(Controller):
    """Moves joints at velocities. An action has one entry from -1 to 1 for each joint.

    Args:
        builder: The builder of the robot's scene.
        robot: The articulation, or its name.
        joints: Names or patterns of its joints. By default they are those that the file gives
            such a servo, or if it gives none, all.
        max_speed: The rad/s or m/s of an action of 1.
        **options: The gain and limits of the servos that it adds, as `ServoOptions` lists them.
    """

    def __init__(
        self,
        builder: SceneBuilder,
        robot: Articulation,
        joints: Selection = None,
        *,
        max_speed: float = 1.0,
        **options: Unpack[ServoOptions],
    ) -> None:
        self._max_speed = positive_number("max_speed", max_speed)
        self._drive = Drive(builder, robot, joints, "velocity", options)
        super().__init__(unit_bounds(len(self._drive.joints)), [self._drive])

    def command(self, action: Tensor) -> None:
        self._drive.write(self._max_speed * action)


class Gripper(Controller):
    """Opens and closes a gripper. An action is one number, from closed at -1 to open at 1.

    Args:
        builder: The builder of the robot's scene.
        robot: The articulation, or its name.
        joints: Names or patterns of the fingers' joints. Of coupled ones, any one will do.
        closed: The joints' target at -1, in metres or radians, as one number or one for each. By
            default it is the lower limit. A target past the limit squeezes thin things harder.
        opened: Their target at 1, likewise. By default it is the upper limit.
        **options: The gains and limits of the servos that it adds, as `ServoOptions` lists them.
    """

    def __init__(
        self,
        builder: SceneBuilder,
        robot: Articulation,
        joints: Selection,
        *,
        closed: Any = None,
        opened: Any = None,
        **options: Unpack[ServoOptions],
    ) -> None:
        lower, upper = limits_of(builder, robot, joints)
        start = _end_of_stroke("closed", closed, lower)
        end = _end_of_stroke("opened", opened, upper)
        self._middle = (end + start) / 2
        self._half = (end - start) / 2
        self._drive = Drive(builder, robot, joints, "position", options)
        super().__init__(unit_bounds(1), [self._drive])

    def command(self, action: Tensor) -> None:
        drive = self._drive
        drive.write(drive.constant(self._middle) + drive.constant(self._half) * action)


def _end_of_stroke(what: str, given: Any, limits: np.ndarray) -> np.ndarray:
    """Return each finger's target at one end of a gripper's action."""
    end = limits if given is None else as_numbers(what, given)
    if end.shape not in ((), limits.shape) or not np.isfinite(end).all():
        raise ValueError(
            f"{what} must be one finite number, or one for each of the {len(limits)} servos, got "
            + ("none, and a joint has no limit" if given is None else repr(given))
        )
    return np.broadcast_to(end, limits.shape)


def unit_bounds(width: int) -> np.ndarray:
    """Return the lower and upper bounds of an action whose entries run from -1 to 1."""
    return np.outer([-1, 1], np.ones(width))


def check_steps(delta: Any, use_target: Any) -> None:
    """Check the two arguments that say whether a controller takes steps, and from where."""
    if flag("use_target", use_target) > flag("delta", delta):
        raise ValueError("use_target says where a step starts from, so it needs delta=True")
