"""A task that paints its own pictures, and what a policy saw of it as it was recorded."""

import gymnasium as gym
import numpy as np
import torch

import simstate as ss
from helpers import make, random_actions
from simstate.vector.results import map_tensors

SKETCH = "tests/Sketch-v0"


class Sketch(ss.Task):
    """Slide the puck to the right.

    Its pictures are brighter the later the step, and redder the further right the puck is.
    """

    timestep, substeps, episode_length = 0.01, 5, 6
    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, obs_mode="state", size=(9, 6), mass=1.0, gain=1.0, pay=1.0):
        self.obs_mode, self.size, self.mass, self.gain, self.pay = obs_mode, size, mass, gain, pay

    def build(self, builder):
        builder.add_ground(friction=0)
        self.puck = builder.add_sphere("puck", 0.1, mass=self.mass, friction=0)
        self.wind = builder.add_parameter("wind", 0.0)

    def reset(self):
        self.puck.set_pose(ss.Pose(self.rng.uniform("p", [-0.1, 0, 0.1], [0.1, 0, 0.1])))

    def act(self, action):
        velocity = self.gain * action + self.wind.value
        self.puck.set_linear_velocity(torch.nn.functional.pad(velocity, (0, 1)))

    def evaluate(self):
        x = self.puck.pose.p[:, 0]
        return ss.Outcome(self.pay * x, x > 0.06, info={"success": x > 0.06})

    def observe(self):
        p = self.puck.pose.p
        state = torch.cat([p, self.rng.uniform("noise", shape=1)], dim=1)
        if self.obs_mode == "state":
            return state
        width, height = self.size
        across = torch.arange(width, device=self.device).expand(self.num_envs, height, width)
        down = torch.arange(height, device=self.device)[:, None]
        x, step = p[:, 0, None, None], self.episode_step[:, None, None]
        colours = torch.broadcast_tensors(128 + 300 * x, 30.0 * step + down, 200.0 * across / width)
        observation = {
            "proprioception": p[:, :2],
            "front_rgb": torch.stack(colours, dim=3).clamp(0, 255).to(torch.uint8),
            "step": self.episode_step,
            "critic": state,
        }
        if self.obs_mode == "all":
            observation["front_depth"] = (x + across + 0.5 * down)[..., None]
            observation["front_segmentation"] = (step + across).int()[..., None]
        return observation


ss.register(SKETCH, Sketch)


def as_numpy(tree, env_id):
    return map_tensors(lambda tensor: tensor[env_id].cpu().numpy(), tree)


def stack(rows):
    if isinstance(rows[0], dict):
        return {key: stack([row[key] for row in rows]) for key in rows[0]}
    return np.stack(rows)


def watch(path=None, task=SKETCH, num_envs=3, steps=16, meddle=None, recorder=(), **options):
    """Run a batch, recorded if there is a `path`, and return what each episode's policy met.

    The episodes are dicts of arrays, by env and number, in the order in which they began.
    """
    env = make(task, num_envs, **{"device": "cpu", "on_fault": "ignore"} | options)
    mode = env.autoreset_mode.value
    if path is not None:
        env = ss.Recorder(env, path, **{"chunk_steps": 5} | dict(recorder))
    observation, _ = env.reset(seed=3)
    episodes = {}
    done = torch.zeros(num_envs, dtype=torch.bool)
    for time, action in enumerate(random_actions(env, steps)):
        if meddle is not None:
            meddle(env.unwrapped, time, action)
        numbers, before = env.unwrapped.episode.tolist(), observation
        resting = done.tolist() if mode == "NextStep" else [False] * num_envs
        observation, reward, terminated, truncated, info = env.step(action)
        done = terminated | truncated
        for i in (i for i in range(num_envs) if not resting[i]):
            after = info["final_obs"] if mode == "SameStep" and done[i] else observation
            results = {"observations": after, "actions": action, "rewards": reward}
            results |= {"terminated": terminated, "truncated": truncated}
            results["success"] = info.get("success", done)
            episode = episodes.setdefault((i, numbers[i]), {"observations": [as_numpy(before, i)]})
            for name, value in results.items():
                episode.setdefault(name, []).append(as_numpy(value, i))
        if mode == "Disabled":
            observation, _ = env.reset(options={"reset_mask": done})
    env.close()
    return {key: {name: stack(x) for name, x in each.items()} for key, each in episodes.items()}


def assert_equal(actual, expected):
    """Of arrays, or dicts of them."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_equal(actual[key], expected[key])
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)
