"""Tasks with `Dict` actions and with several agents, whose results are easy to work out by hand.

`Relay` is also the task of a file in `stored/`, so never change it.
"""

import gymnasium as gym
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

import simstate as ss
from simstate.vector.actions import random_actions

RUNNERS = ("ann", "bob", "cyd")


class Panel(ss.Task):
    """One agent with nested actions of every kind, which it keeps in fields and observes."""

    timestep, episode_length = 0.01, 5
    action_space = Dict(
        {
            "arm": Box(-1, 1, (2,)),
            "hand": Dict({"grip": Discrete(3, start=-1), "twist": Box(-1, 1, ())}),
            "lamps": MultiBinary(2),
            "tools": MultiDiscrete([2, 5]),
        }
    )

    def build(self, builder):
        self.ball = builder.add_sphere("ball", 0.1, mass=1)
        self.seen = builder.add_field("seen", 8)

    def act(self, action):
        hand = action.pop("hand")  # the dict is the task's to change
        parts = [action["arm"], hand["grip"][:, None], hand["twist"][:, None]]
        self.seen.set(torch.cat([*parts, action["lamps"], action["tools"]], dim=1))
        self.ball.set_linear_velocity(self.seen.value[:, :3])

    def evaluate(self):
        return ss.Outcome(self.seen.value[:, 0] + self.seen.value[:, 2])

    def observe(self):
        return torch.cat([self.seen.value, self.ball.pose.p], dim=1)


class Relay(ss.Task):
    """Each runner earns its stride, and is done at 1. Cyd may also give up, which truncates."""

    timestep, episode_length = 0.01, 6
    possible_agents = RUNNERS
    action_space = Dict(
        {
            "ann": Box(-1, 1, (1,)),
            "bob": Box(-1, 1, (1,)),
            "cyd": Dict({"stride": Box(0.25, 1, (1,)), "quit": Discrete(2)}),
        }
    )

    def build(self, builder):
        builder.add_sphere("ball", 0.1, mass=1)
        self.place = builder.add_field("place", 3)
        self.stride = builder.add_field("stride", 3)
        self.quit = builder.add_field("quit", dtype=bool)

    def reset(self):
        self.place.set(self.rng.integers("place", 0, 4, shape=3) * 0.125)

    def act(self, action):
        self.stride.set(torch.cat([action["ann"], action["bob"], action["cyd"]["stride"]], dim=1))
        self.place.set(self.place.value + self.stride.value)
        self.quit.set(action["cyd"]["quit"] == 1)

    def evaluate(self):
        return ss.Outcome(
            reward=dict(zip(RUNNERS, self.stride.value.unbind(1), strict=True)),
            terminated=dict(zip(RUNNERS, (self.place.value >= 1).unbind(1), strict=True)),
            truncated={"ann": False, "bob": False, "cyd": self.quit.value},
            info={"lead": self.place.value.amax(dim=1), "ann": {"place": self.place.value[:, 0]}},
        )

    def observe(self):
        own = {name: self.place.value[:, i, None] for i, name in enumerate(RUNNERS)}
        active = torch.stack([self.is_active(name) for name in RUNNERS], dim=1)
        return own | {"critic": torch.cat([self.place.value, self.stride.value, active], dim=1)}


ss.register("tests/Panel-v0", Panel)
ss.register("stored/Relay-v0", Relay)


def draw_actions(env, steps, env_offset=0):
    """A list of actions of any space. Each env's depend on its global id alone."""
    rng = ss.Random(99, env.num_envs, device=env.device, env_offset=env_offset)
    actions = []
    for step in range(steps):
        rng.seek(step=step)
        actions.append(random_actions(rng, env.single_action_space))
    return actions


def record(task, path, steps=14, **options):
    """Records three envs, and returns their actions and what each step gave."""
    env = ss.Recorder(gym.make_vec(task, 3, **options), path, chunk_steps=8)
    env.reset(seed=7)
    actions = draw_actions(env.unwrapped, steps)
    results = [env.step(action) for action in actions]
    env.close()
    return actions, results
