"""What a training script is told, and what it supplies."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

Settings = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Run:
    """The options of one process of a run, all checked."""

    task: str  # a registered id
    seed: int
    num_envs: int  # of this process
    device: torch.device
    options: Mapping[str, Any]  # for `gym.make_vec`
    settings: Settings  # the script's own
    rank: int = 0
    world_size: int = 1

    @property
    def learner_seed(self) -> int:
        """`seed` for rank 0. The others' are hashed, so no two runs' ranks explore alike."""
        sequence = np.random.SeedSequence(self.seed, spawn_key=(self.rank,))
        return int(sequence.generate_state(1, np.uint64)[0]) if self.rank else self.seed


# Makes an `RslRlEnv` and rsl-rl's algorithm.
Build = Callable[[Run], tuple[Any, Any]]
# Runs one iteration of them, and returns numbers for the curve.
Iterate = Callable[[Run, Any, Any], Mapping[str, float]]
