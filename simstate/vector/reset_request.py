"""Checks the arguments of `reset`, before anything is changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simstate.buffers.selection import as_mask
from simstate.compute.tensors import as_tensor
from simstate.random.cursor import as_counter, resolve_seed, signed

_OPTIONS = ("reset_mask", "episode")


@dataclass(frozen=True)
class ResetRequest:
    """Each is one value, or one per env, on the device."""

    mask: Tensor
    seeded: Tensor  # the envs in `mask` that take `seed` and `global_id`
    seed: Tensor
    global_id: Tensor
    episode: Tensor | None


def parse_reset(
    seed: Any, options: Any, num_envs: int, env_offset: int, device: torch.device
) -> ResetRequest:
    options = {} if options is None else options
    if not isinstance(options, Mapping):
        raise TypeError(f"options must be a dict, got {type(options).__name__}")
    for key in options:
        if key not in _OPTIONS:
            raise ValueError(f"reset has no option {key!r}; its options are {_OPTIONS}")
    mask = torch.ones(num_envs, dtype=torch.bool, device=device)
    if options.get("reset_mask") is not None:
        mask = mask & as_mask(options["reset_mask"], (num_envs,), device, "reset_mask")
    episode = options.get("episode")
    if episode is not None:
        episode = as_counter("episode", episode, num_envs, device)

    if isinstance(seed, Tensor | np.ndarray):
        seed = seed.tolist()
    global_id = torch.arange(num_envs, device=device) + env_offset
    if isinstance(seed, Sequence) and not isinstance(seed, str):
        if len(seed) != num_envs:
            raise ValueError(f"a list of seeds needs one per env, {num_envs}, got {len(seed)}")
        seeds, global_id = list(seed), torch.zeros_like(global_id)
    else:
        seeds = [seed]
    bits = [0 if seed is None else signed(resolve_seed(seed)) for seed in seeds]
    seeded = mask & as_tensor([seed is not None for seed in seeds], device)
    return ResetRequest(mask, seeded, as_tensor(bits, device, torch.int64), global_id, episode)
