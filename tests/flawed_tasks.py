"""Tasks that break the promise, each in one way. `BLAMED` marks the line to name."""

import itertools
import random

import numpy as np
import torch

import simstate as ss
from simstate_envs import Cartpole

calls = 0


class TorchRand(Cartpole):
    def reset(self):
        start = 0.05 * torch.rand(self.num_envs, 2, device=self.device)  # BLAMED
        self.cartpole.set_qpos(start)


class RareTorchRand(Cartpole):
    """It changes no result in a short run."""

    def act(self, action):
        slips = torch.rand_like(action) < 0  # BLAMED
        super().act(action * ~slips)


class NumpyRandom(Cartpole):
    def reset(self):
        super().reset()
        self.cartpole.set_qvel(np.random.uniform(-0.1, 0.1, (self.num_envs, 2)))  # BLAMED


class PythonRandom(Cartpole):
    def build(self, builder):
        super().build(builder)
        self.gain = random.uniform(0.5, 1)  # BLAMED

    def act(self, action):
        super().act(self.gain * action)


class Empty(Cartpole):
    def observe(self):
        observation = torch.empty(self.num_envs, 5, device=self.device)  # BLAMED
        observation[:, :4] = super().observe()
        return observation


class EmptyIntegers(Cartpole):
    def evaluate(self):
        count = torch.empty_like(self.episode)  # BLAMED
        return ss.Outcome(reward=(count > 2**62).float())


class BatchMean(Cartpole):
    def observe(self):
        observation = super().observe()
        return observation - observation.mean(dim=0)  # BLAMED


class Global(Cartpole):
    def act(self, action):
        global calls
        calls += 1  # BLAMED
        super().act(action * (1 + calls % 997) / 997)


class InPlace(Cartpole):
    def build(self, builder):
        super().build(builder)
        self.ticks = itertools.count()

    def act(self, action):
        super().act(action * (next(self.ticks) % 7) / 7)  # BLAMED


class SetOfNames(Cartpole):
    def observe(self):
        wanted = {"qpos", "qvel"}
        return torch.cat([getattr(self.cartpole, name) for name in wanted], dim=1)  # BLAMED


@torch.library.custom_op("flawed_tasks::racy", mutates_args=())
def racy(x: torch.Tensor) -> torch.Tensor:
    """Stands for an op whose float atomics race."""
    racy.runs = getattr(racy, "runs", 0) + 1
    return x + 1e-3 * (racy.runs % 101)


class RacyOp(Cartpole):
    def observe(self):
        return racy(super().observe())  # BLAMED


class SizeDependentOp(Cartpole):
    def observe(self):
        return by_size(super().observe())  # BLAMED


@torch.library.custom_op("flawed_tasks::by_size", mutates_args=())
def by_size(x: torch.Tensor) -> torch.Tensor:
    """Stands for an op that picks its algorithm by the size of the batch."""
    return x * (1.000001 if len(x) > 1 else 1)


class FreshGenerator(Cartpole):
    def reset(self):
        self.cartpole.set_qpos(np.random.default_rng().uniform(0, 0.1, 2))  # BLAMED


class Closure(Cartpole):
    def build(self, builder):
        super().build(builder)
        level = 0

        def smooth(action):
            nonlocal level
            level = (level + action) / 2  # BLAMED
            return level

        self.smooth = smooth

    def act(self, action):
        super().act(self.smooth(action))


class Position(Cartpole):
    def act(self, action):
        position = torch.arange(self.num_envs, device=self.device)  # BLAMED
        super().act(action * position[:, None] / 64)


class Squeezes(Cartpole):
    def observe(self):
        return super().observe().squeeze().flip(1)


FLAWED = [
    *(TorchRand, RareTorchRand, NumpyRandom, PythonRandom, Empty, EmptyIntegers, BatchMean),
    *(Global, InPlace, SetOfNames, RacyOp, SizeDependentOp, Squeezes),
    *(FreshGenerator, Closure, Position),
]
for task in FLAWED:
    ss.register(f"flawed/{task.__name__}-v0", task)
