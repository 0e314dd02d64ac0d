"""The manipulation task simstate/PickClutter-v0, whose objects differ between episodes."""

import colorsys
from typing import Any

import torch

import simstate as ss
from simstate_envs.tabletop import Tabletop, limit_spin, nearness
from simstate_envs.vision import Observation

Box = ss.shapes.Box
# Each is longest along its own z axis.
SHAPES = (
    Box(0.018),
    Box([0.012, 0.015, 0.032]),
    ss.shapes.Sphere(0.02),
    ss.shapes.Cylinder(0.017, 0.025),
    ss.shapes.Capsule(0.014, 0.02),
    [Box([0.01, 0.01, 0.024]), Box([0.011, 0.018, 0.008], pose=ss.Pose([0, 0, 0.024]))],  # a hammer
)
BIN = (0.115, 0.145, 0.02)  # m: half of its inside, and of its walls' height
WALL = 0.01  # m: half of their thickness
# Six objects start just above the floor, and four are dropped on them.
PLACES = [
    *([x, y, 0.036] for x in (-0.05, 0.05) for y in (-0.085, 0, 0.085)),
    *([x, y, 0.1] for x in (-0.045, 0.045) for y in (-0.045, 0.045)),
]
GOAL_RADIUS = 0.025  # m
MAX_SPEED = 0.1  # m/s at the goal
LIFT = 0.1  # m of height that earn by themselves. Every goal is higher


class PickClutter(Tabletop):
    """Take a given one of ten objects out of a bin, and hold it at a goal above.

    Each object has one of six shapes, and the episode starts as they fall into the bin. It succeeds
    once the target is still and within 2.5 cm of the goal. The dense reward grows with reaching,
    lifting and carrying.

    After the arm, the observation has the target's pose (7) and shape (6, one-hot), the goal (3),
    the offsets from the gripper to the target and from that to the goal (3 each), and the offset
    from the gripper to each object (30). In a visual mode, a policy is told the goal, and the
    target's number (10, one-hot), which always has the same colour.
    """

    episode_length = 200
    nconmax = 96
    njmax = 448

    def build(self, builder: ss.SceneBuilder) -> None:
        super().build(builder)
        x, y, z = BIN
        walls = [
            *(Box([WALL, y + 2 * WALL, z], pose=ss.Pose([s * (x + WALL), 0, z])) for s in (-1, 1)),
            *(Box([x, WALL, z], pose=ss.Pose([0, s * (y + WALL), z])) for s in (-1, 1)),
        ]
        builder.add_compound("bin", walls, kinematic=True, color=(0.55, 0.65, 0.8))
        colors = [colorsys.hsv_to_rgb(i / len(PLACES), 0.7, 0.9) for i in range(len(PLACES))]
        self.objects = [
            self.add_object(builder, i, density=600, pose=ss.Pose(place), color=colors[i])
            for i, place in enumerate(PLACES)
        ]
        self.target = builder.add_field("target", dtype=int)
        self.goal = builder.add_field("goal", shape=3)
        builder.add_marker(self.goal, radius=GOAL_RADIUS / 2)

    def reset(self) -> None:
        super().reset()
        rng = self.rng
        self.draw_shapes()
        turns = rng.quaternion("turns", shape=len(PLACES))
        poses = ss.Pose(rng.normal("places", mean=PLACES, std=0.002), turns).raw_pose
        for i, each in enumerate(self.objects):
            each.set_pose(poses[:, i])
        self.target.set(rng.integers("target", 0, len(PLACES)))
        self.goal.set(rng.uniform("goal", low=[-0.07, -0.1, 0.17], high=[0.07, 0.1, 0.27]))

    def act(self, action: torch.Tensor) -> None:
        super().act(action)
        for each in self.objects:
            limit_spin(each)

    def evaluate(self) -> ss.Outcome:
        state = self.of_target([each.state for each in self.objects])
        to_goal = (self.goal.value - state[:, :3]).norm(dim=1)
        success = (to_goal < GOAL_RADIUS) & (state[:, 7:10].norm(dim=1) < MAX_SPEED)
        reaching = nearness((state[:, :3] - self.hand.pose.p).norm(dim=1))
        lifting = (state[:, 2] / LIFT).clamp(0, 1)
        return self.score(success, reaching * (0.3 + 0.3 * lifting + 0.4 * nearness(to_goal)))

    def observe(self) -> Observation:
        hand = self.hand.pose.p
        poses = [each.pose.raw_pose for each in self.objects]
        pose = self.of_target(poses)
        variant = self.of_target(self.variants())
        shape = variant == torch.arange(len(SHAPES), device=self.device)
        goal = self.goal.value
        target = [pose, shape.float(), goal, pose[:, :3] - hand, goal - pose[:, :3]]
        objects = [*target, *(x[:, :3] - hand for x in poses)]
        if not self.cameras:
            return self.observe_arm_and(objects)
        wanted = self.target.value[:, None] == torch.arange(len(PLACES), device=self.device)
        return self.observe_arm_and(objects, orders=[goal, wanted.float()])

    def add_object(self, builder: ss.SceneBuilder, i: int, **options: Any) -> ss.Actor:
        """Add one of the objects. A subclass may give it meshes of its own."""
        return builder.add_variants(f"object_{i}", SHAPES, **options)

    def draw_shapes(self) -> None:
        """Give each object a random shape."""
        variants = self.rng.integers("variants", 0, len(SHAPES), shape=len(PLACES)).float()
        for i, each in enumerate(self.objects):
            each.set_variant(variants[:, i])

    def variants(self) -> list[torch.Tensor]:
        """Return the index of each object's shape, of shape `(num_envs, 1)`."""
        return [each.variant[:, None] for each in self.objects]

    def of_target(self, values: list[torch.Tensor]) -> torch.Tensor:
        """Return the target's rows among `values`, which has `(num_envs, n)` for each object."""
        index = self.target.value[:, None, None].expand(-1, 1, values[0].shape[1])
        return torch.stack(values, dim=1).gather(1, index)[:, 0]
