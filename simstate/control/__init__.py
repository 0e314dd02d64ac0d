"""Controllers, which turn a policy's actions into the targets of an articulation's servos.

Make one in a task's `build`, take its `action_space`, and call its `apply` in `act`.
"""

from simstate.control.base import Combined, Controller
from simstate.control.end_effector import EndEffectorPose, EndEffectorPosition
from simstate.control.joints import Gripper, JointPosition, JointVelocity

__all__ = [
    "Combined",
    "Controller",
    "EndEffectorPose",
    "EndEffectorPosition",
    "Gripper",
    "JointPosition",
    "JointVelocity",
]
