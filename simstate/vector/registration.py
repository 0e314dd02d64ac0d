"""Puts a task into Gymnasium's registry."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode

from simstate.vector.env import TaskVectorEnv
from simstate.vector.single import TaskEnv
from simstate.vector.task import Task


def register(id: str, task: type[Task], **defaults: Any) -> None:
    """Makes `gym.make(id)`, `gym.make(id, num_envs=N)` and `gym.make_vec(id, N)` work.

    `defaults` are options of the env or of the task's constructor, which those calls can override.
    """
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise TypeError(f"register takes a subclass of simstate.Task, not called; got {task!r}")
    if "max_episode_steps" in defaults:
        raise TypeError("register takes episode_length, not max_episode_steps")
    entry_point = EntryPoint(task, id)
    gym.register(
        id,
        entry_point=entry_point,
        vector_entry_point=entry_point,
        order_enforce=False,  # both wrappers are for single envs only
        disable_env_checker=True,
        kwargs=defaults,
    )


@dataclass(frozen=True)
class EntryPoint:
    task: type[Task]
    id: str

    def __call__(self, num_envs: int | None = None, **options: Any) -> Any:
        if "max_episode_steps" in options:
            options["episode_length"] = options.pop("max_episode_steps")
        time_limit = _time_limit_of(sys._getframe(1))
        if num_envs is None:
            if time_limit is not None:  # or a shorter limit of the task's would cut it off
                options["episode_length"] = time_limit
            if "autoreset_mode" in options:
                raise TypeError("a single env never resets itself; autoreset_mode needs num_envs")
            return TaskEnv(self.make(1, {**options, "autoreset_mode": AutoresetMode.DISABLED}))
        if time_limit is not None:
            raise ValueError(
                "gym.make would turn max_episode_steps into one time limit for the whole batch; "
                "pass episode_length instead, or use gym.make_vec"
            )
        return self.make(num_envs, options)

    def make(self, num_envs: int, options: Mapping[str, Any]) -> TaskVectorEnv:
        """`options` must include the registered defaults."""
        env = TaskVectorEnv(self.task, num_envs, **options)
        env._task_id, env._options = self.id, dict(options)
        return env


def _time_limit_of(caller: Any) -> int | None:
    """`gym.make` keeps `max_episode_steps` to itself, so only its frame shows that it was given."""
    limit = caller.f_locals["max_episode_steps"] if caller.f_code is gym.make.__code__ else None
    return None if limit == -1 else limit
