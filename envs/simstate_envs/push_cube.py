"""The manipulation task simstate/PushCube-v0."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

import simstate as ss
from simstate_envs.control_modes import make_controller
from simstate_envs.vision import Observation, Vision

MODEL = Path(__file__).parent / "models" / "arm.xml"
BASE = (-0.45, 0.0, 0.0)
HOME = (0.0, 0.333, 0.0, 2.09, 0.0, 0.719, 0.0)  # the rod upright, above and behind the cube
CAMERA = ((0.55, -1.0, 0.7), (-0.16, 0, 0.27))  # its position and target
HALF_SIZE = 0.025  # m
MAX_TARGET_STEP = 0.04  # rad
GOAL_RADIUS = 0.025  # m
MAX_SPEED = 0.05  # m/s at the goal; without this limit, a policy swats the cube through it
BEHIND = 0.035  # m from the cube's centre to where the tip pushes
SUCCESS_BONUS = 10.0
RESET_OPTIONS = {"cube_pose": ss.Pose, "goal": gym.spaces.Box(-torch.inf, torch.inf, (3,))}


def remoteness(distance: torch.Tensor) -> torch.Tensor:
    """Map distances in metres to costs, which rise from 0 towards 1.

    The curve is steepest over the last 10 cm, where precision counts.
    """
    return (5 * distance).tanh()


class PushCube(ss.Task):
    """Push a cube to a goal with a 7-joint arm.

    An action has seven entries from -1 to 1, which move the servos' targets by up to 0.04 rad.
    A step costs more the further the cube is from the goal, and the tip from behind the cube.
    Bringing the cube to rest at the goal earns 10, and ends the episode.

    `control_mode` takes one of ManiSkill's names, such as "pd_ee_delta_pose", for other actions.
    `obs_mode`, `camera_size` and `cameras` are those of `Vision`, for pictures. A reset takes the
    options "cube_pose" and "goal", in the world frame.

    The observation is the joints' positions, velocities and targets (7 each), the tip's position
    (3), the cube's pose (7) and the goal (3). It is in the world frame and SI units, with a wxyz
    quaternion. The info has the bool "success".
    """

    timestep = 0.005
    substeps = 4
    episode_length = 200
    action_space = gym.spaces.Box(-1, 1, (7,))
    reset_options = RESET_OPTIONS
    nconmax = 16
    njmax = 128
    control_mode: str | None = None
    vision = Vision()

    def __init__(self, control_mode: str | None = None, **vision: Any) -> None:
        self.control_mode = control_mode
        self.vision = Vision(**vision)
        self.critic_groups = self.critic_groups or self.vision.critic_groups

    def build(self, builder: ss.SceneBuilder) -> None:
        builder.add_ground()
        self.arm = builder.add_articulation("arm", MODEL, pose=ss.Pose(BASE))
        self.tip = self.arm.links_map["tip"]
        self.cube = builder.add_box(
            "cube", HALF_SIZE, mass=0.1, friction=0.4, color=(0.9, 0.3, 0.2)
        )
        self.goal = builder.add_field("goal", shape=3)
        builder.add_marker(self.goal, radius=GOAL_RADIUS / 2)
        builder.set_camera(*CAMERA)
        self.lowest, self.highest = self.arm.joint_limits.unbind(dim=1)
        self.cameras = self.vision.add_cameras(builder, self.tip)
        self.controller = None
        if self.control_mode is not None:
            parts = (builder, self.arm, self.tip, self.arm.joint_names)
            self.controller = make_controller(self.control_mode, *parts)
            self.action_space = self.controller.action_space

    def reset(self) -> None:
        qpos = self.rng.normal("arm", mean=HOME, std=0.02)
        self.arm.set_qpos(qpos)
        self.arm.set_ctrl(qpos)
        p = self.rng.uniform("cube", low=[-0.05, -0.1, HALF_SIZE], high=[0.03, 0.1, HALF_SIZE])
        cube = self.reset_option("cube_pose", ss.Pose(p, self.rng.yaw("cube_yaw")))
        self.cube.set_pose(cube)
        way = self.rng.uniform("goal", low=[0.08, -0.06, 0], high=[0.14, 0.06, 0])
        self.goal.set(self.reset_option("goal", cube.p + way))

    def act(self, action: torch.Tensor) -> None:
        if self.controller is not None:
            self.controller.apply(action)
            return
        target = self.arm.ctrl + MAX_TARGET_STEP * action.clamp(-1, 1)
        self.arm.set_ctrl(target.clamp(self.lowest, self.highest))

    def evaluate(self) -> ss.Outcome:
        cube = self.cube.pose.p
        way = self.goal.value - cube
        to_goal = way.norm(dim=1)
        behind = cube - BEHIND * way / to_goal.clamp(min=1e-3)[:, None]
        to_behind = (behind - self.tip.pose.p).norm(dim=1)
        success = (to_goal < GOAL_RADIUS) & (self.cube.linear_velocity.norm(dim=1) < MAX_SPEED)
        cost = 0.5 * remoteness(to_goal) + 0.25 * remoteness(to_behind)
        reward = SUCCESS_BONUS * success.float() - cost
        return ss.Outcome(reward=reward, terminated=success, info={"success": success})

    def observe(self) -> Observation:
        arm = [self.arm.qpos, self.arm.qvel, self.arm.ctrl, self.tip.pose.p]
        goal = self.goal.value
        return self.vision.observe(
            self.cameras, [*arm, goal], [*arm, self.cube.pose.raw_pose, goal]
        )
