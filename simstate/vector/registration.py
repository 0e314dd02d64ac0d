"""Puts a task into Gymnasium's registry."""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Mapping
from enum import Enum
from typing import Any
from urllib.parse import quote, unquote

import gymnasium as gym
from gymnasium.vector import AutoresetMode

from simstate.compute.options import one_of
from simstate.vector.arguments import has_own_option
from simstate.vector.env import TaskVectorEnv
from simstate.vector.runner import TaskSpec
from simstate.vector.single import TaskEnv
from simstate.vector.task import Task
from simstate.vector.wrapping import NumpyOutput

_entry_points: dict[str, EntryPoint] = {}  # the newest of each text


def register(id: str, task: type[Task], **defaults: Any) -> None:
    """Make `gym.make(id)`, `gym.make(id, num_envs=N)` and `gym.make_vec(id, N)` work for a task.

    Args:
        id: Its name in Gymnasium's registry, such as "mine/Reach-v0".
        task: The subclass of `Task`.
        **defaults: Options of the env or of the task's constructor, which those calls can override.
    """
    if not (isinstance(task, type) and issubclass(task, Task)):
        raise TypeError(f"register takes a subclass of simstate.Task, not called; got {task!r}")
    if "max_episode_steps" in defaults:
        raise TypeError("register takes episode_length, not max_episode_steps")
    for name, value in defaults.items():
        if name in ("autoreset_mode", "guarantee") and isinstance(value, Enum):
            defaults[name] = value.value  # which JSON can hold
    entry_point = EntryPoint(task, id)
    gym.register(
        id,
        entry_point=entry_point,
        vector_entry_point=entry_point,
        order_enforce=False,  # both wrappers are for single envs only
        disable_env_checker=True,
        kwargs=defaults,
    )


class EntryPoint(str):
    """A task and its id, as the text `module:attribute`. A spec with a callable has no JSON.

    The attribute spells out the id and the class, and this module's `__getattr__` serves it.
    """

    task: type[Task]
    id: str

    def __new__(cls, task: type[Task], id: str) -> EntryPoint:
        words = (quote(word) for word in (id, task.__module__, task.__qualname__))
        entry_point = super().__new__(cls, f"{__name__}:{' '.join(words)}")
        entry_point.task = task
        entry_point.id = id
        _entry_points[entry_point] = entry_point
        return entry_point

    def __reduce__(self) -> tuple[Any, ...]:
        """Carry the class along, for a worker that cannot import it."""
        return EntryPoint, (self.task, self.id)

    def __deepcopy__(self, memo: Any) -> EntryPoint:
        return self

    def create(self, num_envs: int | None = None, **options: Any) -> Any:
        """Make what Gymnasium asks for: a vector env, or a single one without `num_envs`."""
        if "max_episode_steps" in options:
            options["episode_length"] = options.pop("max_episode_steps")
        time_limit = _time_limit_of(inspect.currentframe())
        output = self._output(options)
        if num_envs is None:
            if time_limit is not None:  # or a shorter limit of the task's would cut it off
                options["episode_length"] = time_limit
            if "autoreset_mode" in options:
                raise TypeError("a single env never resets itself; autoreset_mode needs num_envs")
            if output == "torch":
                raise TypeError("a single env gives NumPy arrays; output='torch' needs num_envs")
            return TaskEnv(self.make(1, {**options, "autoreset_mode": AutoresetMode.DISABLED}))
        if time_limit is not None:
            raise ValueError(
                "gym.make would turn max_episode_steps into one time limit for the whole batch; "
                "pass episode_length instead, or use gym.make_vec"
            )
        env = self.make(num_envs, options)
        return NumpyOutput(env) if output == "numpy" else env

    def make(self, num_envs: int, options: Mapping[str, Any]) -> TaskVectorEnv:
        """Make the env that gives tensors. `options` must include the registered defaults."""
        options = dict(options)
        if self._output(options) is not None:
            del options["output"]
        return TaskVectorEnv(TaskSpec(self.task, self.id, options), num_envs, **options)

    def _output(self, options: Mapping[str, Any]) -> str | None:
        """Return the option `output`, unless the task's constructor takes it for itself."""
        if "output" not in options or has_own_option(self.task, "output"):
            return None
        return one_of("output", options["output"], ("torch", "numpy"))


def __getattr__(name: str) -> Any:
    """Serve an `EntryPoint`'s attribute. For a spec from another process, it imports the class."""
    text = f"{__name__}:{name}"
    words = [unquote(word) for word in name.split(" ")]
    if len(words) != 3:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if text in _entry_points:
        return _entry_points[text].create
    id, module, qualname = words
    try:
        task = pkgutil.resolve_name(f"{module}:{qualname}")
    except (ImportError, AttributeError, ValueError) as error:
        raise ImportError(
            f"the spec of {id} names the task {module}.{qualname}, which cannot be imported "
            f"({error}); call simstate.register for it first"
        ) from None
    return EntryPoint(task, id).create


def _time_limit_of(frame: Any) -> int | None:
    """Find the `max_episode_steps` of a `gym.make` that called `frame`, and keeps it to itself."""
    caller = frame.f_back
    limit = caller.f_locals["max_episode_steps"] if caller.f_code is gym.make.__code__ else None
    return None if limit == -1 else limit
