"""The rewards that make a robot walk: its feet step in time, lift clear, and do not slip."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

import simstate as ss
from simstate_envs import legs

SWING = 0.42  # the share of a stride that a foot spends in the air
STRIDE = 0.9  # s for a robot of 1 m. It grows with the root of the height, as a pendulum's does
LIFT = 0.14  # m for a robot of 1 m, likewise


class Gait:
    """A clock by which a biped's feet alternate, or a quadruped's diagonal pairs do."""

    def __init__(self, builder: ss.SceneBuilder, robot: ss.Articulation, body: legs.Body) -> None:
        device = robot.default_qpos.device
        feet = [robot.find_links(leg.foot) for leg in body.legs]
        self.contact = builder.add_contact("feet", feet, against="ground")
        self.links = robot.find_links([leg.foot[0] for leg in body.legs])
        self.soles = torch.tensor([leg.sole for leg in body.legs], device=device)
        sides = [y if len(feet) == 2 else x * y for x, y in (leg.place for leg in body.legs)]
        self.lags = torch.tensor([0.5 * (side < 0) for side in sides], device=device)
        self.stride = STRIDE * math.sqrt(body.height)
        self.lift = LIFT * math.sqrt(body.height)

    def clock(self, time: Tensor) -> Tensor:
        """Return the sine and cosine of the stride's phase, of shape `(num_envs, 2)`."""
        angle = time * (math.tau / self.stride)
        return torch.stack([angle.sin(), angle.cos()], dim=1)

    def contacts(self) -> Tensor:
        """Return each foot's time in the air, and then each one's time on the ground."""
        return torch.cat([self.contact.air_time, self.contact.contact_time], dim=1).clamp(max=1)

    def reward(
        self, time: Tensor, walks: Tensor, ground_under: Callable[[Tensor], Tensor | float]
    ) -> Tensor:
        """Score the feet. `walks` has shape `(num_envs, 1)`, and is 0 where all should stand."""
        contact = self.contact
        state = self.links.state
        arms = ss.Pose.from_raw(state[..., :7]).rotate(self.soles)
        soles = state[..., :3] + arms
        velocity = state[..., 7:10] + torch.linalg.cross(state[..., 10:], arms)

        phase = (time[:, None] * (1 / self.stride) + self.lags) % 1
        arc = walks * (phase.clamp(max=SWING) * (math.pi / SWING)).sin()
        swings = arc > 0.01
        touching = contact.touching
        height = (soles[..., 2] - ground_under(soles)) * (1 / self.lift)
        flight = SWING * self.stride
        each = (
            1.0 * (touching != swings)
            - 2.0 * (arc - height).clamp(0, 1) * swings
            - 1.0 * velocity[..., :2].square().sum(dim=2).clamp(max=4) * touching
            + 10 * (contact.last_air_time.clamp(max=flight) - flight / 2) * contact.landed * walks
        )
        return each.sum(dim=1) * (1 / len(self.links))
