"""Solves PushCube with no training, by model predictive path integral control (MPPI)."""

import argparse
import time
from typing import Any

import gymnasium as gym
import torch
from torch.nn.functional import interpolate
from tqdm import trange

import simstate_envs  # noqa: F401

HORIZON = 12  # steps of 20 ms
KNOTS = 3  # between which the noise is linear, since an arm would average out a shiver
NOISE = 0.5
TEMPERATURE = 0.03  # the loss of return that makes a sample count e times less

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--episodes", type=int, default=10)
parser.add_argument("--samples", type=int, default=1024 if torch.cuda.is_available() else 128)
arguments = parser.parse_args()

plant: Any = gym.make_vec("simstate/PushCube-v0", 1)
planner: Any = gym.make_vec("simstate/PushCube-v0", arguments.samples)
torch.manual_seed(0)


def improve(plan: torch.Tensor) -> torch.Tensor:
    """Return the mean of many variations of a `(HORIZON, 7)` plan, weighted by their returns."""
    knots = NOISE * torch.randn(arguments.samples, 7, KNOTS, device=plan.device)
    noise = interpolate(knots, HORIZON, mode="linear", align_corners=True).permute(2, 0, 1)
    actions = (plan[:, None] + noise).clamp(-1, 1)
    returns = planner.rollout(plant.snapshot(), actions).returns
    return ((returns / TEMPERATURE).softmax(dim=0)[:, None] * actions).sum(dim=1)


successes = plans = 0
began = time.perf_counter()
for episode in trange(arguments.episodes, unit="episode", disable=None):
    plant.reset(seed=episode)
    plan = torch.zeros(HORIZON, 7, device=plant.device)
    done = False
    while not done:
        plan = improve(plan)
        _, _, terminated, truncated, info = plant.step(plan[:1])
        plan = torch.cat([plan[1:], torch.zeros_like(plan[:1])])
        done = bool(terminated | truncated)
        plans += 1
    successes += int(info["success"])
rate = plans / (time.perf_counter() - began)
print(f"{successes} of {arguments.episodes} episodes succeeded, at {rate:.1f} plans a second")
