"""A task whose every transition is known beforehand, for checking what RL libraries store."""

import numpy as np
import torch

import simstate as ss
from simstate_envs import Cartpole

NUM_ENVS, LIMIT = 3, 3
ENDS = [2, 99, 3]  # env 0 terminates, env 1 times out, and env 2 terminates at the time limit


class Clock(Cartpole):
    """On Cartpole's model, whose kernels are compiled anyway."""

    episode_length = LIMIT

    def __init__(self, action_space=None):
        self.action_space = action_space or self.action_space

    def build(self, builder):
        super().build(builder)
        self.ends = torch.tensor(ENDS, device=self.device)
        self.action = builder.add_field("action")

    def act(self, action):
        self.action.set(action.reshape(self.num_envs, -1).float().sum(dim=1))

    def evaluate(self):
        step = self.episode_step
        ended = step >= self.ends
        return ss.Outcome(step + 0.5, ended, info={"success": ended, "arm": {"time": step.float()}})

    def observe(self):
        counts = torch.stack([self.episode, self.episode_step], dim=1)
        return {"counts": counts, "inner": {"action": self.action.value}}


class WatchedClock(Clock):
    """Its action is privileged."""

    def observe(self):
        observation = super().observe()
        return {"counts": observation["counts"], "critic": observation["inner"]}


ss.register("tests/Clock-v0", Clock)
ss.register("tests/WatchedClock-v0", WatchedClock)


def transitions(steps):
    """Arrays of `(steps, NUM_ENVS, ...)`. `before` and `after` are the episode and its step."""
    rows = []
    for t in range(steps):
        for end in ENDS:
            episode, step = divmod(t, min(end, LIMIT))
            terminated = step + 1 == end
            timed_out = step + 1 == LIMIT and not terminated
            rows.append(([episode, step], [episode, step + 1], step + 1.5, terminated, timed_out))
    names = ("before", "after", "reward", "terminated", "timed_out")
    columns = (np.array(column) for column in zip(*rows, strict=True))
    arrays = (column.reshape(steps, NUM_ENVS, *column.shape[1:]) for column in columns)
    return dict(zip(names, arrays, strict=True))


# Six steps end three episodes of env 0, with return 4, and two of each other env, with return 7.5.
MEANS_OF_SIX_STEPS = {
    "return": (3 * 4 + 4 * 7.5) / 7,
    "length": (3 * 2 + 4 * 3) / 7,
    "terminated": 5 / 7,
    "success": 5 / 7,
    "fault": 0,
    "arm/time": (3 * 1.5 + 4 * 2) / 7,
}
