"""The controllers of the arm tasks, under ManiSkill's names."""

from functools import partial
from typing import Any

import simstate as ss
from simstate import control

JOINT_MODES: dict[str, Any] = {
    "pd_joint_pos": control.JointPosition,
    "pd_joint_delta_pos": partial(control.JointPosition, delta=True),
    "pd_joint_target_delta_pos": partial(control.JointPosition, delta=True, use_target=True),
    "pd_joint_vel": control.JointVelocity,
}
SITE_MODES: dict[str, Any] = {
    "pd_ee_delta_pos": partial(control.EndEffectorPosition, delta=True),
    "pd_ee_target_delta_pos": partial(control.EndEffectorPosition, delta=True, use_target=True),
    "pd_ee_pose": control.EndEffectorPose,
    "pd_ee_delta_pose": partial(control.EndEffectorPose, delta=True),
    "pd_ee_target_delta_pose": partial(control.EndEffectorPose, delta=True, use_target=True),
}
CLOSED = -0.01  # m: past the fingers' limit, so that they also squeeze what is thin


def make_controller(
    mode: str,
    builder: ss.SceneBuilder,
    arm: ss.Articulation,
    site: ss.Site | ss.Link,
    joints: list[str],
    fingers: str | None = None,
    **servos: Any,
) -> control.Controller:
    """Make the controller of an arm's `joints`, with one more entry if it has `fingers`."""
    if mode in JOINT_MODES:
        moving = JOINT_MODES[mode](builder, arm, joints, **servos)
    elif mode in SITE_MODES:
        moving = SITE_MODES[mode](builder, arm, site, joints, **servos)
    else:
        known = ", ".join([*JOINT_MODES, *SITE_MODES])
        raise ValueError(f"control_mode must be one of {known}, got {mode!r}")
    if fingers is None:
        return moving
    return control.Combined(moving, control.Gripper(builder, arm, fingers, closed=CLOSED, **servos))
