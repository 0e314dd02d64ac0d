"""Checks the options of an env and the arguments of `reset`, before anything is changed."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from simstate.buffers.selection import as_mask
from simstate.compute.options import whole_number
from simstate.compute.tensors import as_tensor
from simstate.random.counters import as_counter, resolve_seed, signed
from simstate.vector.task import Task

RENDER_MODES = ["human", "rgb_array", "rgb_array_list"]


class Default(Enum):
    """The default of an option for which `None` is a value of its own."""

    OF_THE_TASK = "the task's"


def resolve_mode(mode: AutoresetMode | str) -> AutoresetMode:
    """Return the autoreset mode that a user means by a member or its value."""
    try:
        return AutoresetMode(mode)
    except ValueError:
        choices = ", ".join(repr(choice.value) for choice in AutoresetMode)
        raise ValueError(
            f"autoreset_mode must be a gymnasium.vector.AutoresetMode or one of {choices}, "
            f"got {mode!r}"
        ) from None


def resolve_length(length: int | Default | None, task: Task, stagger: bool) -> int | None:
    """Return the episode length that was asked for, or else the task's, or `None` for no limit."""
    length = task.episode_length if length is Default.OF_THE_TASK else length
    if length is None and stagger:
        raise ValueError("stagger shortens the first episodes, so it needs an episode_length")
    return None if length is None else whole_number("episode_length", length)


def resolve_render_mode(mode: str | None) -> str | None:
    """Return a render mode, and raise if it is not one that an env has."""
    if mode is not None and mode not in RENDER_MODES:
        raise ValueError(
            f"render_mode must be 'human', 'rgb_array', 'rgb_array_list' or None, got {mode!r}"
        )
    return mode


def installed_render_modes() -> list[str]:
    """List the modes that work without a further extra. Gymnasium's `check_env` tries each."""
    return [mode for mode in RENDER_MODES if mode != "human" or find_spec("viser")]


def has_own_option(task_class: type[Task], name: str) -> bool:
    """Tell whether a task's constructor has a parameter of this name."""
    return name in inspect.signature(task_class).parameters


def refuse_own_on_fault(task_class: type[Task]) -> None:
    """Raise if a task's constructor takes `on_fault`, which the env would keep from it."""
    if has_own_option(task_class, "on_fault"):
        raise TypeError(
            f"{task_class.__name__} has a parameter on_fault, but that is an option of the env; "
            "rename the task's"
        )


@dataclass(frozen=True)
class ResetRequest:
    """The checked arguments of a reset. Each is one value, or one per env, on the device."""

    mask: Tensor
    seeded: Tensor  # the envs in `mask` that take `seed` and `global_id`
    seed: Tensor
    global_id: Tensor
    episode: Tensor | None


def parse_reset(
    seed: Any, options: Any, num_envs: int, env_offset: int, device: torch.device
) -> ResetRequest:
    """Check the arguments of `reset` but for the task's own options, and turn them into tensors."""
    options = {} if options is None else options
    if not isinstance(options, Mapping):
        raise TypeError(f"options must be a dict, got {type(options).__name__}")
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
        seeds = list(seed)
        global_id = torch.zeros_like(global_id)
    else:
        seeds = [seed]
    bits = [0 if seed is None else signed(resolve_seed(seed)) for seed in seeds]
    seeded = mask & as_tensor([seed is not None for seed in seeds], device)
    return ResetRequest(mask, seeded, as_tensor(bits, device, torch.int64), global_id, episode)
