"""Checks the options of an env."""

import inspect
from enum import Enum

from gymnasium.vector import AutoresetMode

from simstate.compute.options import whole_number
from simstate.vector.task import Task

RENDER_MODES = ["rgb_array", "rgb_array_list"]


class Default(Enum):
    OF_THE_TASK = "the task's"


def resolve_mode(mode: AutoresetMode | str) -> AutoresetMode:
    try:
        return AutoresetMode(mode)
    except ValueError:
        choices = ", ".join(repr(choice.value) for choice in AutoresetMode)
        raise ValueError(
            f"autoreset_mode must be a gymnasium.vector.AutoresetMode or one of {choices}, "
            f"got {mode!r}"
        ) from None


def resolve_length(length: int | Default | None, task: Task, stagger: bool) -> int | None:
    length = task.episode_length if length is Default.OF_THE_TASK else length
    if length is None and stagger:
        raise ValueError("stagger shortens the first episodes, so it needs an episode_length")
    return None if length is None else whole_number("episode_length", length)


def resolve_render_mode(mode: str | None) -> str | None:
    if mode is not None and mode not in RENDER_MODES:
        raise ValueError(f"render_mode must be 'rgb_array', 'rgb_array_list' or None, got {mode!r}")
    return mode


def refuse_own_on_fault(task_class: type[Task]) -> None:
    if "on_fault" in inspect.signature(task_class).parameters:
        raise TypeError(
            f"{task_class.__name__} has a parameter on_fault, but that is an option of the env; "
            "rename the task's"
        )
