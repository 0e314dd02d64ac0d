"""The manipulation task simstate/PegInsertion-v0, whose sizes differ between episodes."""

import torch

import simstate as ss
from simstate_envs.tabletop import Tabletop, is_grasped, limit_spin, nearness
from simstate_envs.vision import Observation

HALF_LENGTH = (0.085, 0.11)  # m, of the peg
HALF_WIDTH = (0.012, 0.022)  # m
CLEARANCE = 0.003  # m on each side of the peg
BLOCK = 0.08  # m: half of the block's width and height, and so the height of its hole
HALF_DEPTH = 0.05  # m, of the hole
HANDLE = -0.035  # m along the peg, where it is best held
FRONT = {"position": (0.45, -0.25, 0.42), "target": (0.0, 0.06, 0.06)}  # sees into the hole
# Across the hole, where each of the block's four walls lies.
SIDES = ((1.0, 0.0), (-1.0, 0.0), (0.0, 1.0), (0.0, -1.0))


class PegInsertion(Tabletop):
    """Pick up a square peg, and push it sideways into a hole that is 3 mm wider on each side.

    The peg's length and width, and so the hole's, are random. Both point along their own x axes. It
    succeeds once the peg's head is past the middle of the hole. The dense reward grows with
    reaching, grasping, lining the peg up and pushing it in.

    After the arm, the observation has the peg's pose (7) and half sizes (3), the pose of the hole's
    middle (7), the head in the hole's frame (3), and whether the peg is grasped (1).
    """

    episode_length = 150
    front_camera = FRONT
    nconmax = 48
    njmax = 256

    def build(self, builder: ss.SceneBuilder) -> None:
        super().build(builder)
        self.peg = builder.add_box("peg", [0.1, 0.02, 0.02], density=400, color=(0.9, 0.5, 0.2))
        away = ss.Pose([0, 0.5, BLOCK])
        wall = {"kinematic": True, "pose": away, "color": (0.55, 0.65, 0.8)}
        self.walls = [builder.add_box(f"wall_{i}", BLOCK, **wall) for i in range(4)]  # type: ignore[arg-type]
        builder.enable("size", [self.peg, *self.walls])
        self.grip = builder.add_contact("grip", self.fingers, against=self.peg)
        self.hole = builder.add_field("hole", shape=7, default=away.raw_pose)

    def reset(self) -> None:
        super().reset()
        rng = self.rng
        width = rng.uniform("width", *HALF_WIDTH, shape=1)
        self.peg.set_size(
            torch.cat([rng.uniform("length", *HALF_LENGTH, shape=1), width, width], 1)
        )
        p = torch.cat([rng.uniform("peg", low=[-0.05, -0.16], high=[0.05, -0.06]), width], dim=1)
        self.peg.set_pose(ss.Pose.from_euler(p, rng.uniform("peg_yaw", [0, 0, 1.1], [0, 0, 2.0])))

        p = rng.uniform("hole", low=[-0.05, 0.24, BLOCK], high=[0.05, 0.3, BLOCK])
        hole = ss.Pose.from_euler(p, rng.uniform("hole_yaw", [0, 0, 1.3], [0, 0, 1.85]))
        self.hole.set(hole.raw_pose)
        thickness = 0.5 * (BLOCK - CLEARANCE - width)  # half of a wall's
        for wall, (y, z) in zip(self.walls, SIDES, strict=True):
            across = [thickness if side else torch.full_like(width, BLOCK) for side in (y, z)]
            wall.set_size(torch.cat([torch.full_like(width, HALF_DEPTH), *across], dim=1))
            middle = BLOCK - thickness
            wall.set_pose(hole * ss.Pose(torch.cat([0 * middle, y * middle, z * middle], dim=1)))

    def act(self, action: torch.Tensor) -> None:
        super().act(action)
        limit_spin(self.peg)

    def evaluate(self) -> ss.Outcome:
        head, tail = self.ends()
        off_axis = [end[:, 1:].abs().amax(dim=1) for end in (head, tail)]
        success = (head[:, 0] > 0) & (head[:, 0] < HALF_DEPTH) & (off_axis[0] < 2 * CLEARANCE)

        handle = (self.peg.pose * ss.Pose([HANDLE, 0, 0])).p
        reaching = 0.25 * nearness((handle - self.hand.pose.p).norm(dim=1))
        astray = off_axis[0] + off_axis[1]
        lining_up = 0.15 * (nearness(astray) + nearness(5 * astray))
        pushing = 0.3 * nearness(head.norm(dim=1)) * nearness(5 * astray)
        progress = torch.where(is_grasped(self.grip), 0.4 + lining_up + pushing, reaching)
        return self.score(success, progress)

    def observe(self) -> Observation:
        peg = [self.peg.pose.raw_pose, self.peg.size, self.hole.value, self.ends()[0]]
        return self.observe_arm_and([*peg, is_grasped(self.grip)[:, None].float()])

    def ends(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the middles of the peg's head and tail, in the frame of the hole."""
        peg = ss.Pose.from_raw(self.hole.value).inv() * self.peg.pose
        half = self.peg.size[:, :1] * peg.rotate([1, 0, 0])
        return peg.p + half, peg.p - half
