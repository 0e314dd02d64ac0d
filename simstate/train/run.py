"""What a training script is told about its run, and what it supplies to `main`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from simstate.train.networks import MODELS, Networks

Settings = Mapping[str, Any]
RUN_SIZES = ("num_envs", "iterations")  # the defaults that have flags of their own


@dataclass(frozen=True, kw_only=True)
class Run:
    """The checked options of one process of a run, which `build` and `iterate` receive.

    Attributes:
        task: The task's registered id.
        seed: The seed of the envs, which is the same in every process. Under `--play` it is that of
            the evaluation.
        num_envs: The number of envs in this process.
        device: This process's device, for both the envs and the learner.
        options: Keywords for `gym.make_vec`: `engine`, `backend`, `stagger` and each `--option`.
        settings: The script's own settings: its defaults, what is tuned for the task, and `--set`.
        out: The run's folder.
        iteration: The number of iterations done, on which to base any schedule.
        is_play: Whether the policy is being evaluated by `--play`, and not trained.
        rank: This process's index under `torchrun`, or else 0.
        world_size: The number of processes.
        saved: What the checkpoint that is resumed or played says of its networks, for `obs_groups`.
    """

    task: str
    seed: int
    num_envs: int
    device: torch.device
    options: Mapping[str, Any]
    settings: Settings
    out: Path
    iteration: int = 0
    is_play: bool = False
    rank: int = 0
    world_size: int = 1
    saved: Networks | None = field(default=None, repr=False)

    def obs_groups(self, env: Any) -> dict[str, list[str]]:
        """Return the entry "obs_groups" of rsl-rl's configuration, for the `RslRlEnv` `env`.

        A new run gets `env.obs_groups`. One that is resumed or played gets the groups with which
        it was trained, whatever its task says by now.
        """
        groups = env.obs_groups if self.saved is None else self.saved.obs_groups
        if groups is None:
            groups = dict.fromkeys(MODELS, sorted(env.get_observations().keys()))
        return {network: list(names) for network, names in groups.items()}

    @property
    def learner_seed(self) -> int:
        """The seed for this process's learner, which is `seed` in rank 0.

        The other ranks' are hashed from `seed` and `rank`, so no two runs' ranks explore alike.
        """
        sequence = np.random.SeedSequence(self.seed, spawn_key=(self.rank,))
        return int(sequence.generate_state(1, np.uint64)[0]) if self.rank else self.seed


Build = Callable[[Run], tuple[Any, Any]]
Iterate = Callable[[Run, Any, Any], Mapping[str, float]]


@dataclass(frozen=True)
class Script:
    """The functions and settings that a training script passes to `main`.

    Attributes:
        show: What to call with the env that `build` has made, without its wrappers.
    """

    build: Build
    iterate: Iterate
    defaults: Settings
    tuned: Mapping[str, Settings]
    visual: Settings
    show: Callable[[Any], object] = lambda env: None

    def defaults_for(self, task: str, options: Settings) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return a task's defaults as two dicts: the `RUN_SIZES`, and the other settings."""
        is_visual = options.get("obs_mode", "state") != "state"
        visual = self.visual if is_visual else {}
        settings = {**self.defaults, **self.tuned.get(task, {}), **visual}
        return {name: settings.pop(name) for name in RUN_SIZES}, settings
