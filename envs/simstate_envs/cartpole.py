"""The smallest task, simstate/Cartpole-v0."""

from pathlib import Path

import gymnasium as gym
import torch

import simstate as ss

MODEL = Path(__file__).parent / "models" / "cartpole.xml"
MAX_OFFSET = 2.4  # m
MAX_ANGLE = 0.25  # rad


class Cartpole(ss.Task):
    """Keep a pole upright by pushing its cart.

    The action is the push, from -1 to 1. Each step with the pole up earns 1. The episode ends when
    the pole leans by 0.25 rad, or the cart is 2.4 m from the middle.

    The observation is the cart's position in metres, the pole's angle in radians, and their
    velocities.
    """

    timestep = 0.01
    substeps = 2
    episode_length = 500
    action_space = gym.spaces.Box(-1, 1, (1,))
    nconmax = 1
    njmax = 4

    def build(self, builder: ss.SceneBuilder) -> None:
        builder.add_ground()
        self.cartpole = builder.add_articulation("cartpole", MODEL)
        builder.set_camera([0.8, -5.2, 2.1], [0.05, 0, 1.3])

    def reset(self) -> None:
        self.cartpole.set_qpos(self.rng.uniform("qpos", -0.05, 0.05, shape=2))
        self.cartpole.set_qvel(self.rng.uniform("qvel", -0.05, 0.05, shape=2))

    def act(self, action: torch.Tensor) -> None:
        self.cartpole.set_ctrl(action)

    def evaluate(self) -> ss.Outcome:
        offset, angle = self.cartpole.qpos.abs().unbind(dim=1)
        balanced = (offset < MAX_OFFSET) & (angle < MAX_ANGLE)
        return ss.Outcome(reward=balanced.float(), terminated=~balanced)

    def observe(self) -> torch.Tensor:
        return torch.cat([self.cartpole.qpos, self.cartpole.qvel], dim=1)
