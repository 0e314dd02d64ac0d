"""The task of the files in `stored/`. Never change it: its model is part of what they hold.

It uses no `sin` or `log` of the platform's, so its bits are the same on any CPU.
"""

import gymnasium as gym
import torch

import simstate as ss


class Ball(ss.Task):
    timestep, substeps, episode_length = 0.01, 2, 6
    action_space = gym.spaces.Box(-1, 1, (1,))

    def build(self, builder):
        builder.add_ground(friction=0)
        self.ball = builder.add_sphere("ball", 0.1, mass=1, friction=0)
        builder.enable("force", self.ball)
        self.floor = builder.add_contact("floor", self.ball)
        self.landed = builder.add_field("landed", dtype=bool)
        self.strength = builder.add_parameter("strength", 1.0)

    def reset(self):
        self.ball.set_pose(ss.Pose(self.rng.uniform("p", [0, 0, 0.1], [0, 0, 0.11])))

    def act(self, action):
        self.ball.set_force(torch.nn.functional.pad(self.strength.value * action, (2, 0)))

    def evaluate(self):
        self.landed.set(True, mask=self.floor.touching)
        return ss.Outcome(reward=self.ball.pose.p[:, 2])

    def observe(self):
        return torch.cat([self.ball.state, self.landed.value[:, None]], dim=1)


ss.register("stored/Ball-v0", Ball)
