"""The grasping task simstate/PickCube-v0, with domain randomisation."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import mujoco
import torch

import simstate as ss
from simstate_envs import push_cube
from simstate_envs.control_modes import make_controller
from simstate_envs.vision import Observation, Vision

GRIPPER = Path(__file__).parent / "models" / "gripper.xml"
HOME = (0.0, 0.333, 0.0, 2.0, 0.0, 0.809, 0.0)  # the gripper pointing down, above the cube
OPEN = 0.04  # m, for each finger
HALF_SIZE = 0.02  # m
MAX_TARGET_STEP = 0.04  # rad
MASS = (0.05, 0.3)  # kg
FRICTION = (0.5, 1.2)
MIN_GRIP = 1.0  # N from each finger
GOAL_RADIUS = 0.025  # m
MAX_SPEED = 0.1  # m/s at the goal; without this limit, a policy swings the cube through it
LIFT = 0.05  # m: lifting this far earns by itself. Every goal is higher
SUCCESS_BONUS = 10.0


def arm_with_gripper() -> mujoco.MjSpec:
    """Return the model of PushCube's arm, with the gripper in place of its rod."""
    arm = mujoco.MjSpec.from_file(str(push_cube.MODEL))
    gripper = mujoco.MjSpec.from_file(str(GRIPPER))
    arm.delete(arm.body("tip"))
    arm.attach(gripper, prefix="gripper_", frame=arm.body("hand").add_frame())
    return arm


class PickCube(ss.Task):
    """Lift a cube to a goal with a 7-joint arm and a parallel gripper.

    An action has eight entries from -1 to 1. The first seven move the servos' targets by up to
    0.04 rad, and the last is the gripper's, from closed at -1 to open at 1. The cube's mass and
    friction are random. It is grasped while both fingers squeeze it. A step costs less for reaching
    the cube, grasping it, lifting it and nearing the goal, and more for tilting the gripper and
    straining the servos. Holding the cube still at the goal earns 10, and ends the episode.

    `control_mode` takes one of ManiSkill's names, such as "pd_ee_delta_pose", for other actions.
    `obs_mode`, `camera_size` and `cameras` are those of `Vision`, for pictures. A reset takes the
    options "cube_pose" and "goal", in the world frame.

    The observation is the joints' positions and velocities (9 each), the targets (8), the
    gripper's pose (7), the cube's pose (7), the goal (3), the offsets from gripper to cube and from
    cube to goal (3 each), and whether the cube is grasped (1). It is in the world frame and SI
    units, with wxyz quaternions. The info has the bools "success" and "grasped".
    """

    timestep = 0.005
    substeps = 4
    episode_length = 200
    action_space = gym.spaces.Box(-1, 1, (8,))
    reset_options = push_cube.RESET_OPTIONS
    nconmax = 24
    njmax = 192
    control_mode: str | None = None
    vision = Vision()

    def __init__(self, control_mode: str | None = None, **vision: Any) -> None:
        self.control_mode = control_mode
        self.vision = Vision(**vision)
        self.critic_groups = self.critic_groups or self.vision.critic_groups

    def build(self, builder: ss.SceneBuilder) -> None:
        builder.add_ground()
        self.arm = builder.add_articulation(
            "arm",
            arm_with_gripper(),
            pose=ss.Pose(push_cube.BASE),
            default_qpos=[*HOME, OPEN, OPEN],
        )
        self.joints = self.arm.joint_names[:7]
        self.lowest, self.highest = self.arm.joint_limits[:7].unbind(dim=1)
        self.hand = self.arm.sites_map["gripper_grasp"]
        self.cube = builder.add_box("cube", HALF_SIZE, mass=0.1, color=(0.9, 0.3, 0.2))
        builder.enable(["mass", "friction"], self.cube)
        fingers = self.arm.find_links(".*_finger")
        self.grip = builder.add_contact("grip", fingers, against=self.cube)
        self.goal = builder.add_field("goal", shape=3)
        builder.add_marker(self.goal, radius=GOAL_RADIUS / 2)
        builder.set_camera(*push_cube.CAMERA)
        self.cameras = self.vision.add_cameras(builder, self.hand)
        self.controller = None
        if self.control_mode is not None:
            parts = (builder, self.arm, self.hand, self.joints, "gripper_left_finger")
            self.controller = make_controller(self.control_mode, *parts)
            self.action_space = self.controller.action_space

    def reset(self) -> None:
        rng = self.rng
        cube = self.cube
        qpos = rng.normal("arm", mean=HOME, std=0.02)
        self.arm.set_qpos(qpos, joints=self.joints)
        self.arm.set_ctrl(qpos, actuators=self.joints)
        p = rng.uniform("cube", low=[-0.07, -0.1, HALF_SIZE], high=[0.07, 0.1, HALF_SIZE])
        cube.set_pose(self.reset_option("cube_pose", ss.Pose(p, rng.yaw("cube_yaw"))))
        cube.set_mass(rng.uniform("mass", *MASS))
        cube.set_friction(rng.uniform("friction", *FRICTION))
        goal = rng.uniform("goal", low=[-0.07, -0.1, 0.1], high=[0.07, 0.1, 0.25])
        self.goal.set(self.reset_option("goal", goal))

    def act(self, action: torch.Tensor) -> None:
        if self.controller is not None:
            self.controller.apply(action)
            return
        step, opening = action.clamp(-1, 1).split([7, 1], dim=1)
        target = (self.arm.ctrl[:, :7] + MAX_TARGET_STEP * step).clamp(self.lowest, self.highest)
        self.arm.set_ctrl(torch.cat([target, (opening + 1) * (OPEN / 2)], dim=1))

    def evaluate(self) -> ss.Outcome:
        cube = self.cube.pose.p
        hand = self.hand.pose
        to_cube = (cube - hand.p).norm(dim=1)
        to_goal = (self.goal.value - cube).norm(dim=1)
        grasped = self._is_grasped(hand)
        is_still = self.cube.linear_velocity.norm(dim=1) < MAX_SPEED
        success = grasped & (to_goal < GOAL_RADIUS) & is_still
        # Without `low` and `strain`, a policy steadies its grasp against the floor and stays there.
        low = (1 - (cube[:, 2] - HALF_SIZE) / LIFT).clamp(0, 1)
        strain = (self.arm.ctrl[:, :7] - self.arm.qpos[:, :7]).abs().amax(dim=1)
        carrying = torch.where(grasped, push_cube.remoteness(to_goal) + low, 2.2)
        tilt = hand.q[:, ::3].square().sum(dim=1)  # w² + z²: 0 pointing down, and 1 pointing up
        cost = 0.3 * (push_cube.remoteness(to_cube) + carrying + tilt + 2 * strain)
        reward = SUCCESS_BONUS * success.float() - cost
        return ss.Outcome(reward, success, info={"success": success, "grasped": grasped})

    def observe(self) -> Observation:
        cube = self.cube.pose
        hand = self.hand.pose
        goal = self.goal.value
        arm = [self.arm.qpos, self.arm.qvel, self.arm.ctrl, hand.raw_pose]
        task = [cube.raw_pose, goal, cube.p - hand.p, goal - cube.p]
        state = [*arm, *task, self._is_grasped(hand).float()[:, None]]
        return self.vision.observe(self.cameras, [*arm, goal], state)

    def _is_grasped(self, hand: ss.Pose) -> torch.Tensor:
        """Return whether the cube presses each finger outwards, along the gripper's y axis."""
        outwards = hand.rotate([0, 1, 0])
        left, right = (self.grip.force * outwards[:, None]).sum(dim=2).unbind(dim=1)
        return (left > MIN_GRIP) & (right < -MIN_GRIP)
