"""A task that can only be solved by looking, whose pictures are drawn with torch."""

import torch

import simstate as ss
from simstate_envs import Cartpole


class Spot(Cartpole):
    """The best action is the x of a spot, from -1 to 1. A blind policy's mean error is 0.5."""

    episode_length = 1
    critic_groups = ("critic",)

    def __init__(self, obs_mode="rgb", size=(18, 12), is_lone=False):
        self.kinds, self.size, self.is_lone = obs_mode.split("+"), size, is_lone
        if is_lone:
            self.critic_groups = None

    def build(self, builder):
        super().build(builder)
        self.spot = builder.add_field("spot", shape=2)
        self.guess = builder.add_field("guess")

    def reset(self):
        self.spot.set(self.rng.uniform("spot", [-1, -1], [1, 1]))

    def act(self, action):
        self.guess.set(action[:, 0])

    def evaluate(self):
        error = (self.guess.value - self.spot.value[:, 0]).abs()
        return ss.Outcome(-error, info={"error": error})

    def observe(self):
        x, y = (torch.linspace(-1.3, 1.3, count, device=self.device) for count in self.size)
        at = self.spot.value[:, None, None]
        inside = ((x - at[..., 0]).abs().maximum((y[:, None] - at[..., 1]).abs()) < 0.3)[..., None]
        floor = torch.where(y < -1, 0.0, 1 + (-6 * y).exp())[:, None, None]  # with a horizon
        pictures = {
            "rgb": torch.cat([90 + 150 * inside, 90 - 60 * inside, 90 + 0 * inside], 3).byte(),
            "depth": torch.where(inside, 0.5, floor),
            "segmentation": 7 * inside.int(),
        }
        if self.is_lone:
            return pictures[self.kinds[0]]
        vectors = {"proprioception": self.cartpole.qpos, "critic": self.spot.value}
        return vectors | {f"front_{kind}": pictures[kind] for kind in self.kinds}


ss.register("tests/Spot-v0", Spot)
SPOT = "tests/Spot-v0"
EVERY_KIND = "rgb+depth+segmentation"
