"""Hands each batch of episodes its rows of the reset options."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from simstate.random.counters import as_counter
from simstate.vector.env import TaskVectorEnv


class EpisodeOptions:
    """Reset options, each with a row for every episode or one for all. All are checked at once."""

    def __init__(
        self, options: Mapping[str, Any] | None, episodes: int, env: TaskVectorEnv
    ) -> None:
        options = {} if options is None else options
        if not isinstance(options, Mapping):
            raise TypeError(f"options must be a dict, got {type(options).__name__}")
        if "reset_mask" in options:
            raise ValueError("evaluate resets every env, so its options cannot have a reset_mask")
        self._num_envs = env.num_envs
        everyone = torch.ones(episodes, dtype=torch.bool, device=env.device)
        self._rows = env.runner.episodes.reset_options.check(options, everyone, each="episode")
        if options.get("episode") is not None:
            numbers = as_counter("the option 'episode'", options["episode"], episodes, env.device)
            self._rows["episode"] = numbers.expand(episodes)

    def of_batch(self, first: int, count: int) -> dict[str, Tensor]:
        """Return a row for each env: those of `count` episodes from `first`, and then the last."""
        rows = torch.arange(self._num_envs, device="cpu").clamp(max=count - 1) + first
        return {name: value[rows] for name, value in self._rows.items()}
