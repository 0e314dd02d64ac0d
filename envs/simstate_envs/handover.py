"""The task for two agents simstate/Handover-v0."""

import math
import os
from collections.abc import Mapping

import gymnasium as gym
import mujoco
import torch
from torch import Tensor

import simstate as ss
from simstate import control
from simstate_envs.control_modes import CLOSED
from simstate_envs.pick_cube import HALF_SIZE, OPEN, arm_with_gripper
from simstate_envs.tabletop import FORCE_LIMIT, MIN_GRIP, add_panda_grasp, nearness

BASE = 0.8  # m from the origin to each arm, whose fingertips reach 0.9 m
HOME = (0.0, 0.416, 0.0, 2.139, 0.0, -0.984, 0.0)  # the gripper level, 0.3 m short of x = 0
PANDA_HOME = (0.884, 0.228, 0.0, -2.235, -2.139, 1.979, 0.229)  # likewise
# The metres along y to each Panda. From straight behind a level hand, its wrist would be singular.
PANDA_ASIDE = 0.4
MAX_STEP = 0.05  # m
STAND = (0.05, 0.12, 0.1)  # m: half its size
STAND_X = -0.17  # m
MEETING = (0.0, 0.0, 0.32)  # m: where the giver holds the cube out
WAITING = (0.07, 0.0, 0.32)  # m: where the taker waits for it
MEETING_RADIUS = 0.05  # m, within which the cube is offered
GOAL_RADIUS = 0.03  # m
DROPPED_Z = 0.1  # m
SUCCESS_BONUS = 20.0  # as much as the best progress is worth for ever, at a discount of 0.95


def closeness(distance: Tensor) -> Tensor:
    """Map distances in metres to scores as `nearness` does, with more weight on the last 3 cm."""
    return 0.5 * (nearness(distance) + nearness(5 * distance))


class Arm:
    """One agent's arm, whose gripper faces the origin from the `side` -1 or 1 along x.

    It is the shipped arm, or the Panda in the file `panda`.
    """

    def __init__(
        self,
        builder: ss.SceneBuilder,
        name: str,
        side: int,
        cube: ss.Actor,
        panda: str | os.PathLike[str] | None = None,
    ) -> None:
        base = [side * BASE, 0 if panda is None else side * PANDA_ASIDE, 0]
        pose = ss.Pose(base, [1, 0, 0, 0] if side < 0 else [0, 0, 0, 1])
        if panda is None:
            spec = arm_with_gripper()
            for geom in spec.geoms:  # it hits the other arm, and not itself
                if geom.contype:
                    geom.contype, geom.conaffinity = (3, 0) if side < 0 else (1, 2)
            robot = builder.add_articulation(name, spec, pose=pose, actuators=False)
            self.hand = robot.sites_map["gripper_grasp"]
        else:
            robot = builder.add_articulation(
                name,
                panda,
                pose=pose,
                actuators=False,
                self_collision=False,
                gravity_compensation=True,
            )
            self.hand = add_panda_grasp(builder, f"{name}_grasp", robot, panda)
        self.robot = robot
        *arm, roll = HOME if panda is None else PANDA_HOME
        self.home = (*arm, roll if side < 0 else roll + math.pi / 2)  # the fingers interleave
        self.joints = robot.joint_names[:7]
        fingers = robot.find_links(".*(left|right)_?finger")
        self.grip = builder.add_contact(f"{name}_grip", fingers, against=cube)
        self.command = builder.add_field(f"{name}_command")
        self.controller = control.Combined(
            control.EndEffectorPosition(
                builder, robot, self.hand, delta=True, max_step=MAX_STEP, force_limit=FORCE_LIMIT
            ),
            control.Gripper(builder, robot, ".*finger.*", closed=CLOSED, force_limit=FORCE_LIMIT),
        )

    def grasps(self) -> Tensor:
        """Return whether the cube presses each finger outwards, however the other arm drags it."""
        outwards = self.hand.pose.rotate([0, 1, 0])
        left, right = (self.grip.force * outwards[:, None]).sum(dim=2).unbind(dim=1)
        return (left > MIN_GRIP) & (right < -MIN_GRIP)

    def asks_for(self, command: float) -> Tensor:
        """Score from 0 to 1 how near the gripper's last action was to a `command`.

        It judges the action before it is clamped. Otherwise a policy drifts so far beyond open or
        closed that its noise never finds the other.
        """
        return (1 - ((self.command.value - command) / 2.5).square()).clamp(min=0)

    def readiness(self, cube: Tensor) -> Tensor:
        """Score an approach from 0 to 1: open on the way, and closing around the cube."""
        distance = self.distance_to(cube)
        fingers = torch.where(distance < HALF_SIZE, 1 + self.asks_for(-1), self.asks_for(1))
        return 0.5 * closeness(distance) + 0.25 * fingers

    def distance_to(self, point: Tensor) -> Tensor:
        """Return the metres from between the fingers to a point."""
        return (point - self.hand.pose.p).norm(dim=1)


class Handover(ss.Task):
    """Take a cube from a stand with one arm, and pass it to another, which brings it to a goal.

    The agents are "giver" and "taker". The stand is out of the taker's reach, and the goal is out
    of the giver's. Each acts 20 times a second, with four entries from -1 to 1: a shift of its
    level gripper by up to 5 cm, in the axes of its base, and the gripper's, from closed to open.

    Each agent earns up to 1 a step, more in each stage: the giver for reaching, grasping, holding
    out and letting go, and the taker for waiting, reaching, grasping and carrying. Both earn 20
    once the taker holds the cube at the goal. That ends the episode, as does a fallen cube.

    The observation has a key for each agent, with its joints' positions and velocities (9 each),
    its gripper's position (3), the offset from that to the cube (3), and whether it grasps the cube
    (1). Then come the last four of the other agent's, its opening (1), the cube's pose (7),
    and the offset from cube to goal (3). "critic" has the whole of both arms, and the cube's ten.
    All is in the world frame and SI units. The info has the bools "success", "offered" and "taken".

    Args:
        robot: The path of a Franka Panda's URDF or MJCF file, for both arms in place of the shipped
            one. Each then stands 40 cm to its right, and all else is the same.
    """

    timestep = 0.005
    substeps = 10
    episode_length = 100
    possible_agents = ("giver", "taker")
    critic_groups = ("critic",)
    nconmax = 48
    njmax = 192

    def __init__(self, robot: str | os.PathLike[str] | None = None) -> None:
        self.robot = robot

    def build(self, builder: ss.SceneBuilder) -> None:
        builder.add_ground()
        builder.option.integrator = mujoco.mjtIntegrator.mjINT_EULER  # as in `Tabletop`
        builder.set_camera((0.0, -2.1, 1.0), (0.0, 0.0, 0.25))
        builder.add_box("stand", STAND, kinematic=True, pose=ss.Pose([STAND_X, 0, STAND[2]]))
        self.cube = builder.add_box("cube", HALF_SIZE, color=(0.9, 0.3, 0.2))
        self.goal = builder.add_field("goal", shape=3)
        builder.add_marker(self.goal, radius=GOAL_RADIUS / 2)
        self.giver = Arm(builder, "giver", -1, self.cube, self.robot)
        self.taker = Arm(builder, "taker", 1, self.cube, self.robot)
        self.arms = {"giver": self.giver, "taker": self.taker}
        spaces = [(name, arm.controller.action_space) for name, arm in self.arms.items()]
        self.action_space = gym.spaces.Dict(spaces)
        self.meeting = torch.tensor(MEETING, device=self.device)
        self.waiting = torch.tensor(WAITING, device=self.device)

    def reset(self) -> None:
        rng = self.rng
        for name, arm in self.arms.items():
            arm.robot.set_qpos([*arm.home, OPEN, OPEN])
            arm.robot.set_qpos(rng.normal(name, mean=arm.home, std=0.02), joints=arm.joints)
        height = 2 * STAND[2] + HALF_SIZE
        p = rng.uniform("cube", low=[-0.2, -0.07, height], high=[-0.18, 0.07, height])
        q = rng.uniform("cube_yaw", low=[1, 0, 0, -0.15], high=[1, 0, 0, 0.15])  # up to 0.3 rad
        self.cube.set_pose(ss.Pose(p, q))
        self.goal.set(rng.uniform("goal", low=[0.18, -0.1, 0.25], high=[0.25, 0.1, 0.4]))

    def act(self, action: Mapping[str, Tensor]) -> None:
        for name, arm in self.arms.items():
            arm.controller.apply(action[name])
            arm.command.set(action[name][:, -1])

    def evaluate(self) -> ss.Outcome:
        giver, taker = self.giver, self.taker
        cube = self.cube.pose.p
        to_goal = (self.goal.value - cube).norm(dim=1)
        to_meeting = (self.meeting - cube).norm(dim=1)
        held, taken = giver.grasps(), taker.grasps()
        offered = to_meeting < MEETING_RADIUS
        success = taken & (to_goal < GOAL_RADIUS)
        dropped = cube[:, 2] < DROPPED_Z

        # Both earn from the taker's approach, or the giver would keep the cube safe from it.
        meeting = offered * taker.readiness(cube)
        reaching = 0.2 * giver.readiness(cube)
        offering = 0.2 + 0.2 * nearness(to_meeting) + 0.05 * giver.asks_for(-1) + 0.2 * meeting
        letting_go = 0.6 + 0.2 * giver.asks_for(1) + 0.2 * nearness(to_goal)
        giving = torch.where(taken, letting_go, torch.where(held | offered, offering, reaching))
        waiting = 0.1 * nearness(taker.distance_to(self.waiting))
        carrying = 0.6 + 0.3 * nearness(to_goal) + 0.1 * taker.asks_for(-1)
        taking = torch.where(taken, carrying, torch.where(offered, 0.1 + 0.5 * meeting, waiting))

        progress = {"giver": giving, "taker": taking}
        reward = {name: torch.where(success, SUCCESS_BONUS, x) for name, x in progress.items()}
        info = {"success": success, "offered": offered, "taken": taken}
        return ss.Outcome(reward, success | dropped, info=info)

    def observe(self) -> dict[str, Tensor]:
        cube = self.cube.pose
        shared = [cube.raw_pose, self.goal.value - cube.p]
        own, shown = {}, {}
        for name, arm in self.arms.items():
            qpos, hand = arm.robot.qpos, arm.hand.pose.p
            grasp = [cube.p - hand, arm.grasps()[:, None].float()]
            own[name] = [qpos, arm.robot.qvel, hand, *grasp]
            shown[name] = [*grasp, qpos[:, -1:]]
        return {
            "giver": torch.cat([*own["giver"], *shown["taker"], *shared], dim=1),
            "taker": torch.cat([*own["taker"], *shown["giver"], *shared], dim=1),
            "critic": torch.cat([*own["giver"], *own["taker"], *shared], dim=1),
        }
