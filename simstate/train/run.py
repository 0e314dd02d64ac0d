"""What a training script is told, and what it supplies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

Settings = Mapping[str, Any]
BATCH = ("num_envs", "iterations")  # the defaults that have flags of their own


@dataclass(frozen=True, kw_only=True)
class Run:
    """The options of one process of a run, all checked."""

    task: str  # a registered id
    seed: int
    num_envs: int  # of this process
    device: torch.device
    options: Mapping[str, Any]  # for `gym.make_vec`
    settings: Settings  # the script's own
    out: Path
    iteration: int = 0  # how many are done
    is_play: bool = False
    rank: int = 0
    world_size: int = 1

    @property
    def learner_seed(self) -> int:
        """`seed` for rank 0. The others' are hashed, so no two runs' ranks explore alike."""
        sequence = np.random.SeedSequence(self.seed, spawn_key=(self.rank,))
        return int(sequence.generate_state(1, np.uint64)[0]) if self.rank else self.seed


Build = Callable[[Run], tuple[Any, Any]]
Iterate = Callable[[Run, Any, Any], Mapping[str, float]]


@dataclass(frozen=True)
class Script:
    """The arguments of `main`."""

    build: Build
    iterate: Iterate
    defaults: Settings
    tuned: Mapping[str, Settings]

    def defaults_for(self, task: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """`num_envs` and `iterations`, and apart from them the script's own settings."""
        settings = {**self.defaults, **self.tuned.get(task, {})}
        return {name: settings.pop(name) for name in BATCH}, settings
