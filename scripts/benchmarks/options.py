"""The options of a benchmark run, and the envs and actions that its parts share."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

import simstate as ss
import simstate_envs
from simstate.vector.actions import random_steps

TASKS = [f"simstate/{name}-v0" for name in simstate_envs.__all__ if name[0].isupper()]
ANT = "simstate/Ant-v0"


@dataclass(frozen=True)
class Options:
    """The values of the command line's flags, with the defaults filled in for the device."""

    device: torch.device
    engine: str | None
    num_envs: int
    tasks: list[str]
    models: list[str]
    repeats: int
    steps: int
    long_steps: int
    state_envs: int
    sizes: list[int]
    start_repeats: int
    mjlab_python: str | None
    out: Path

    @property
    def on_gpu(self) -> bool:
        """Whether the run's device is a GPU."""
        return self.device.type == "cuda"

    def make(self, task: str, num_envs: int | None = None, **keywords: Any) -> Any:
        """Make a task's vector env on the run's device and engine, by default of its size."""
        keywords |= {"device": self.device, "engine": self.engine}
        return gym.make_vec(task, num_envs or self.num_envs, **keywords)


def short_name(task: str) -> str:
    """Return a task id without its namespace and version, such as "Ant"."""
    return task.rpartition("/")[2].removesuffix("-v0")


def random_actions(env: Any, steps: int) -> Any:
    """Return fixed random actions from -1 to 1, of shape `(steps, num_envs, *action_shape)`.

    For a `Dict` of boxes they are a list, with a dict for each step.
    """
    rng = ss.Random(0, env.num_envs, device=env.device)
    actions = list(islice(random_steps(rng, env.single_action_space, limit=1), steps))
    return actions if isinstance(actions[0], dict) else torch.stack(actions)


def spread_over_levels(env: Any, levels: int) -> None:
    """Start a walking task's envs anew, in equal numbers on each of its terrain's first levels."""
    env.task.level.set(torch.arange(env.num_envs) % levels)
    env.reset(options={"episode": 0})


def play(env: Any, actions: Any) -> None:
    """Step an env with each of `actions` in turn."""
    for action in actions:
        env.step(action)
