"""What StackCube, PegInsertion and PickClutter share: an arm with a gripper, and its actions."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import mujoco
import torch

import simstate as ss
from simstate_envs import pick_cube, push_cube
from simstate_envs.control_modes import make_controller
from simstate_envs.vision import FRONT, Observation, Vision

PANDA_HOME = (0.0, -0.06, 0.0, -2.39, 0.0, 2.33, 0.785)  # as ours: pointing down, over the origin
PANDA_GRASP = (0.0, 0.0, 0.1034)  # m from its hand to between its pads
FORCE_LIMIT = 100.0  # N m or N
MIN_GRIP = 0.5  # N on each finger
SUCCESS_BONUS = 10.0
MAX_SPIN = 30.0  # rad/s


def nearness(distance: torch.Tensor) -> torch.Tensor:
    """Map distances in metres to scores, which fall from 1 towards 0."""
    return 1 - push_cube.remoteness(distance)


def add_panda_grasp(
    builder: ss.SceneBuilder, name: str, robot: ss.Articulation, file: str | os.PathLike[str]
) -> ss.Site:
    """Add a site between a Panda's fingertips, and raise if the robot from `file` is no Panda."""
    hands = [link for key, link in robot.links_map.items() if key.endswith("hand")]
    if robot.dof != 9 or not hands:
        raise ValueError(
            f"robot= takes a Panda, with seven joints, a hand and two fingers, but "
            f"{file} has the joints {', '.join(robot.joint_names)}"
        )
    return builder.add_site(name, hands[0], pose=ss.Pose(PANDA_GRASP))


class Tabletop(ss.Task):
    """A 7-joint arm with a parallel gripper, whose base is 45 cm behind the origin.

    It acts 20 times a second. An action's last entry is the gripper's, from closed at -1 to open
    at 1. Success ends the episode, and the info has it as the bool "success". The observation
    starts with the joints' positions and velocities (9 each) and the gripper's pose (7). It is in
    the world frame and SI units, with wxyz quaternions.

    Args:
        robot: The path of a Franka Panda's URDF or MJCF file, in place of the shipped arm.
        control_mode: One of ManiSkill's names, such as "pd_ee_delta_pose".
        reward_mode: With "dense", success earns 10, and any other step costs up to 1 for the
            progress that it lacks. With "sparse", success earns 1 and all else nothing.
        **vision: `obs_mode`, `camera_size` and `cameras`, as `Vision` has them.
    """

    timestep = 0.005
    substeps = 10
    episode_length = 100
    front_camera: Mapping[str, Any] = FRONT

    def __init__(
        self,
        robot: str | os.PathLike[str] | None = None,
        control_mode: str = "pd_joint_delta_pos",
        reward_mode: str = "dense",
        **vision: Any,
    ) -> None:
        if reward_mode not in ("dense", "sparse"):
            raise ValueError(f"reward_mode must be 'dense' or 'sparse', got {reward_mode!r}")
        self.robot = robot
        self.control_mode = control_mode
        self.reward_mode = reward_mode
        self.vision = Vision(**vision)
        self.critic_groups = self.critic_groups or self.vision.critic_groups

    def build(self, builder: ss.SceneBuilder) -> None:
        builder.add_ground()
        # Its solver sees all the forces that move the hand, so a grasp outlasts wild actions.
        builder.option.integrator = mujoco.mjtIntegrator.mjINT_EULER
        builder.set_camera(*push_cube.CAMERA)
        self.arm = arm = builder.add_articulation(
            "arm",
            pick_cube.arm_with_gripper() if self.robot is None else self.robot,
            pose=ss.Pose(push_cube.BASE),
            actuators=False,
            self_collision=False,
            gravity_compensation=True,
        )
        self.joints = arm.joint_names[:7]
        if self.robot is None:
            self.home = pick_cube.HOME
            self.hand = arm.sites_map["gripper_grasp"]
        else:
            self.home = PANDA_HOME
            self.hand = add_panda_grasp(builder, "grasp", arm, self.robot)
        self.cameras = self.vision.add_cameras(builder, self.hand, self.front_camera)
        self.fingers = arm.find_links(".*(left|right)_?finger")
        parts = (builder, arm, self.hand, self.joints, ".*finger.*")
        self.controller = make_controller(self.control_mode, *parts, force_limit=FORCE_LIMIT)
        self.action_space = self.controller.action_space

    def reset(self) -> None:
        self.arm.set_qpos([*self.home, pick_cube.OPEN, pick_cube.OPEN])
        self.arm.set_qpos(self.rng.normal("arm", mean=self.home, std=0.02), joints=self.joints)

    def act(self, action: torch.Tensor) -> None:
        self.controller.apply(action)

    def observe_arm_and(
        self, objects: list[torch.Tensor], orders: Sequence[torch.Tensor] = ()
    ) -> Observation:
        """Return the observation. In a visual mode, a policy gets `orders` and not `objects`."""
        arm = [self.arm.qpos, self.arm.qvel, self.hand.pose.raw_pose]
        return self.vision.observe(self.cameras, [*arm, *orders], [*arm, *objects])

    def score(self, success: torch.Tensor, progress: torch.Tensor) -> ss.Outcome:
        """Return a step's outcome, given how far the task has come from 0 to 1."""
        reward = success.float()
        if self.reward_mode == "dense":
            reward = torch.where(success, SUCCESS_BONUS, progress - 1)
        return ss.Outcome(reward, success, info={"success": success})


def is_grasped(grip: ss.Contact) -> torch.Tensor:
    """Return whether what a sensor on the two fingers feels presses them apart."""
    left, right = grip.force.unbind(dim=1)
    return (left * right).sum(dim=1) < -(MIN_GRIP**2)


def limit_spin(actor: ss.Actor) -> None:
    """Slow an actor that spins fast. Under Euler, a long one that tumbles would gain speed."""
    spin = actor.angular_velocity
    actor.set_angular_velocity(spin / (spin.norm(dim=1, keepdim=True) / MAX_SPIN).clamp(min=1))
