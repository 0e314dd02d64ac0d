"""The manipulation task simstate/StackCube-v0."""

import torch

import simstate as ss
from simstate_envs.pick_cube import OPEN
from simstate_envs.tabletop import Tabletop, is_grasped, nearness
from simstate_envs.vision import Observation

HALF_SIZE = 0.02  # m
APART = (0.08, 0.2)  # m between the cubes at the start
MAX_SPEED = 0.02  # m/s of a cube that rests
MAX_SPIN = 0.5  # rad/s
RESET_OPTIONS = {"cube_pose": ss.Pose, "base_pose": ss.Pose}


class StackCube(Tabletop):
    """Put the red cube on the green one, and let go of it.

    It succeeds once the red cube rests there, within half a cube of the middle, and no finger
    touches it. The dense reward grows with reaching, grasping, carrying and opening the gripper.

    After the arm, the observation has the red and the green cube's poses (7 each), the offsets from
    the gripper to the red cube and from that to its goal (3 each), and whether it is grasped (1).
    A reset takes their poses as the options "cube_pose" and "base_pose".
    """

    reset_options = RESET_OPTIONS
    nconmax = 32
    njmax = 192

    def build(self, builder: ss.SceneBuilder) -> None:
        super().build(builder)
        self.cube = self.add_cube(builder)
        self.base = builder.add_box("base", HALF_SIZE, color=(0.2, 0.7, 0.3))
        self.grip = builder.add_contact("grip", self.fingers, against=self.cube)

    def add_cube(self, builder: ss.SceneBuilder) -> ss.Actor:
        """Add the red cube. A subclass may stack something else."""
        return builder.add_box("cube", HALF_SIZE, color=(0.9, 0.3, 0.2))

    def reset(self) -> None:
        super().reset()
        rng = self.rng
        middle = rng.uniform("middle", low=[-0.03, -0.08, HALF_SIZE], high=[0.06, 0.08, HALF_SIZE])
        apart = rng.uniform("apart", low=[APART[0], 0, 0], high=[APART[1], 0, 0])
        offset = ss.Pose(q=rng.yaw("direction")).rotate(0.5 * apart)
        for name, sign in (("cube_pose", -1), ("base_pose", 1)):  # the other is drawn beside it
            if (chosen := self.reset_option(name, None)) is not None:
                middle[:, :2] = (chosen.p + sign * offset)[:, :2]
        cube = ss.Pose(middle + offset, rng.yaw("cube_yaw"))
        base = ss.Pose(middle - offset, rng.yaw("base_yaw"))
        self.cube.set_pose(self.reset_option("cube_pose", cube))
        self.base.set_pose(self.reset_option("base_pose", base))

    def evaluate(self) -> ss.Outcome:
        to_goal = self.to_goal()
        is_on_top = (to_goal[:, :2].norm(dim=1) < HALF_SIZE) & (to_goal[:, 2].abs() < 0.005)
        speed = self.cube.linear_velocity.norm(dim=1)
        is_still = (speed < MAX_SPEED) & (self.cube.angular_velocity.norm(dim=1) < MAX_SPIN)
        success = is_on_top & is_still & ~self.grip.touched.any(dim=1)

        reaching = 0.25 * nearness((self.cube.pose.p - self.hand.pose.p).norm(dim=1))
        carrying = 0.4 + 0.3 * nearness(to_goal.norm(dim=1))
        opening = 0.75 + 0.15 * self.arm.qpos[:, -1] / OPEN + 0.1 * nearness(2 * speed)
        progress = torch.where(is_grasped(self.grip), carrying, reaching)
        return self.score(success, torch.where(is_on_top, opening, progress))

    def observe(self) -> Observation:
        cube = self.cube.pose
        cubes = [cube.raw_pose, self.base.pose.raw_pose, cube.p - self.hand.pose.p, self.to_goal()]
        return self.observe_arm_and([*cubes, is_grasped(self.grip)[:, None].float()])

    def to_goal(self) -> torch.Tensor:
        """Return the offset from the red cube to its place on the green one."""
        offset = self.base.pose.p - self.cube.pose.p
        return torch.cat([offset[:, :2], offset[:, 2:] + 2 * HALF_SIZE], dim=1)
