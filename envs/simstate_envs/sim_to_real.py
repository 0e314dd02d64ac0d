"""The randomisation that carries a walking policy over to a real robot."""

import torch

import simstate as ss
from simstate_envs import legs

LOAD = (0.8, 1.3)  # the heaviest link's mass, as a share of its own
MAX_SHIFT = 0.02  # m, of that link's centre of mass
FRICTION = (0.4, 1.2)
SOFTNESS = (0.015, 0.025)  # s
MAX_FRICTION_LOSS = 0.004  # rad of a servo's error that it takes to overcome
MAX_STIFFNESS = 0.005  # from cables, as a share of a servo's
MAX_RANGE_ERROR = 0.02  # rad


class Randomizer:
    """Draws a robot's physics anew for each episode. `drawn` has its friction and its load."""

    def __init__(
        self, builder: ss.SceneBuilder, robot: ss.Articulation, body: legs.Body, max_delay: int
    ) -> None:
        self.robot = robot
        self.max_delay = max_delay
        self.trunk = robot.links_map[body.heaviest]
        self.feet = [name for leg in body.legs for name in leg.foot]
        is_limited = robot.joint_limits.isfinite().all(dim=1).tolist()
        self.limited = [x for x, has in zip(robot.joint_names, is_limited, strict=True) if has]
        self.limits = robot.joint_limits[is_limited]
        self.drawn = builder.add_field("drawn", 2)
        builder.enable(["mass", "inertia", "center_of_mass"], self.trunk)
        builder.enable(["friction", "softness"], robot.find_links(self.feet))
        builder.enable(["gains", "gear", "force_limit"], robot)
        builder.enable(["friction_loss", "stiffness", "joint_range"], robot)

    def apply(self, rng: ss.Random) -> None:
        """Write the draws. Call it in `reset`, where every value is back at its default."""
        robot = self.robot
        trunk = self.trunk
        friction = rng.uniform("friction", *FRICTION, shape=1)
        load = rng.uniform("load", *LOAD, shape=1)
        self.drawn.set(torch.cat([friction, load], dim=1))
        trunk.set_mass(trunk.mass * load[:, 0])
        trunk.set_inertia_scale(rng.uniform("inertia", 0.8, 1.2))
        shift = rng.uniform("shift", -MAX_SHIFT, MAX_SHIFT, shape=3)
        trunk.set_center_of_mass(trunk.center_of_mass + shift)
        robot.set_link_frictions(friction.expand(-1, len(self.feet)), links=self.feet)
        softness = rng.uniform("softness", *SOFTNESS, shape=len(self.feet))
        robot.set_link_softnesses(softness, links=self.feet)

        dof = robot.dof
        kp = robot.kp
        robot.set_friction_loss(kp * rng.uniform("loss", 0, MAX_FRICTION_LOSS, shape=dof))
        robot.set_stiffness(kp * rng.uniform("stiffness", 0, MAX_STIFFNESS, shape=dof))
        errors = rng.uniform("range", -MAX_RANGE_ERROR, MAX_RANGE_ERROR, shape=self.limits.shape)
        robot.set_joint_ranges(self.limits + errors, joints=self.limited)
        robot.set_kp(kp * rng.uniform("kp", 0.85, 1.15, shape=dof))
        robot.set_kd(robot.kd * rng.uniform("kd", 0.8, 1.2, shape=dof))
        robot.set_force_limit(robot.force_limit * rng.uniform("limit", 0.85, 1.1, shape=dof))
        robot.set_gear(rng.uniform("gear", 0.99, 1.01, shape=dof))
        if self.max_delay:
            robot.set_delay(rng.integers("delay", self.max_delay + 1))
