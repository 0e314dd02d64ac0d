"""Finds the tasks of installed packages and of a user's modules, and makes their envs."""

import difflib
import importlib
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any

import gymnasium as gym

from simstate.vector.env import TaskVectorEnv
from simstate.vector.registration import EntryPoint
from simstate.vector.task import Task

_GROUP = "simstate.tasks"
_loaded: set[str] = set()  # the entry points that were tried


def registered_tasks(modules: Sequence[str]) -> dict[str, type[Task]]:
    """Return the tasks of the installed packages, and those that `modules` register, by their ids.

    The working folder is searched for `modules` too.
    """
    _load_installed_tasks()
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


def _load_installed_tasks() -> None:
    """Import each module of the entry-point group, or call it if it names a function.

    A package that fails gets a warning, so that it does not take the others' tasks with it.
    """
    for entry in sorted(entry_points(group=_GROUP), key=lambda entry: entry.value):
        if entry.value in _loaded:
            continue
        _loaded.add(entry.value)
        try:
            if callable(target := entry.load()) and not isinstance(target, type):
                target()
        except Exception as error:
            warnings.warn(
                f"the tasks of the entry point {entry.name} = {entry.value!r} in the group "
                f"{_GROUP} are missing: {type(error).__name__}: {error}",
                stacklevel=1,
            )


def find_task(reference: str) -> str:
    """Return the id in `Id` or `module:Id`, once it is known to be registered."""
    if not isinstance(reference, str):
        raise TypeError(f"give the id that a task is registered under, a str; got {reference!r}")
    module, _, task_id = reference.rpartition(":")
    tasks = registered_tasks([module] if module else [])
    if task_id not in tasks:
        close = difflib.get_close_matches(task_id, tasks, n=1, cutoff=0.4)
        hint = f"Did you mean {close[0]}? " if close else ""
        raise ValueError(
            f"there is no simstate task {task_id!r}. {hint}"
            "`simstate list` shows the tasks; give one that is not installed as module:Id"
        )
    return task_id


def make_quiet(entry_point: Any, num_envs: int, options: Mapping[str, Any]) -> TaskVectorEnv:
    """Make a vector env that neither warns nor raises at a fault, whatever its defaults say."""
    options = {name: value for name, value in options.items() if name != "num_envs"}
    env: TaskVectorEnv = entry_point.make(num_envs, options)
    env.runner.reporter.on_fault = "ignore"
    return env
