"""Finds tasks through Gymnasium's registry, and makes their envs."""

import difflib
import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym

from simstate.vector.env import TaskVectorEnv
from simstate.vector.registration import EntryPoint
from simstate.vector.task import Task


def registered_tasks(modules: Sequence[str]) -> dict[str, type[Task]]:
    """The shipped tasks, and those that `modules` register. The working folder is searched too."""
    importlib.import_module("simstate_envs")
    if modules and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    for module in modules:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise ImportError(
                f"cannot import {module!r}: {error}. Give the name of a module, without .py, that "
                "is installed or in the working folder"
            ) from error
    return {
        task_id: spec.entry_point.task
        for task_id, spec in sorted(gym.registry.items())
        if isinstance(spec.entry_point, EntryPoint)
    }


def find_task(reference: str) -> str:
    """The id in `Id` or `module:Id`, once it is known to be registered."""
    if not isinstance(reference, str):
        raise TypeError(f"give the id that a task is registered under, a str; got {reference!r}")
    module, _, task_id = reference.rpartition(":")
    tasks = registered_tasks([module] if module else [])
    if task_id not in tasks:
        close = difflib.get_close_matches(task_id, tasks, n=1, cutoff=0.4)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise ValueError(
            f"there is no simstate task {task_id!r}. {hint}"
            "`simstate list` shows the tasks; give one of your own as module:Id"
        )
    return task_id


def make_quiet(entry_point: Any, num_envs: int, options: Mapping[str, Any]) -> TaskVectorEnv:
    """A vector env that neither warns nor raises at a fault. It overrides a default `num_envs`."""
    options = {name: value for name, value in options.items() if name != "num_envs"}
    env: TaskVectorEnv = entry_point.make(num_envs, options)
    env.runner.reporter.on_fault = "ignore"
    return env
