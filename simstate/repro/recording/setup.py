"""What a run was made with: all that a replay must repeat, or else report."""

import os
import warnings
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any

import gymnasium as gym

from simstate.repro.conditions import changes, conditions_of
from simstate.repro.encoding import decode, encode
from simstate.vector.env import TaskVectorEnv

_OF_THE_BATCH = ("device", "env_offset", "graph", "render_mode")  # no replay takes these over


@dataclass(frozen=True)
class Setup:
    """`options` are as JSON holds them. `unrecorded` names those that it cannot."""

    options: dict[str, Any]
    unrecorded: list[str]
    device_type: str
    num_envs: int
    guarantee: str
    conditions: dict[str, str]  # versions, the device model, and a hash of the task's source

    def env_options(self) -> dict[str, Any]:
        return {name: decode(value) for name, value in self.options.items()}

    def differences(self, env: TaskVectorEnv) -> list[str]:
        """What may keep `env` from repeating this run."""
        found = changes(self.conditions, conditions_of(env))
        found += [f"the option {name} could not be recorded" for name in self.unrecorded]
        if self.guarantee != "BATCH_INVARIANT":
            found.append(
                f"the run had {self.num_envs} envs, and only the guarantee {self.guarantee}"
            )
        return found


def describe(env: TaskVectorEnv) -> Setup:
    """Warns of an option that cannot be stored, unless the task is registered with it."""
    given = {name: x for name, x in env._options.items() if name not in _OF_THE_BATCH}
    given |= {"engine": env.scene.engine, "backend": env.scene.backend}
    given |= {"autoreset_mode": env.autoreset_mode, "episode_length": env.episode_length}
    for name in given.keys() & {"autoreset_mode", "guarantee"}:
        given[name] = given[name].value if isinstance(given[name], Enum) else given[name]
    spec, options = gym.registry.get(env._task_id or ""), {}
    for name, value in ({} if spec is None else spec.kwargs).items():
        if _holds_absolute_path(value) and repr(given.get(name)) == repr(value):
            del given[name]  # the user never gave it, and a replay gets it from the registry too
    for name, value in given.items():
        with suppress(TypeError, RecursionError):
            options[name] = encode(value)
    unrecorded = [name for name in given if name not in options]
    if lost := [name for name in unrecorded if spec is None or name not in spec.kwargs]:
        warnings.warn(
            f"a recording cannot hold the option {', '.join(lost)}; for a replay to have it, "
            "make it a default of simstate.register",
            stacklevel=3,
        )
    guarantee = env.scene.guarantee.name
    return Setup(options, unrecorded, env.device.type, env.num_envs, guarantee, conditions_of(env))


def _holds_absolute_path(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_absolute_path, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | os.PathLike) and os.path.isabs(value)
