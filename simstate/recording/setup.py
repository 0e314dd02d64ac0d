"""What a run was made with: all that a replay must repeat, or else report."""

import hashlib
import inspect
import os
import platform
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from importlib import metadata
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

from simstate.storage.encoding import decode, encode
from simstate.vector.env import TaskVectorEnv
from simstate.vector.task import Task

_PACKAGES = ("simstate", "torch", "warp-lang", "mujoco-core", "mujoco-warp", "numpy")


def conditions_of(env: TaskVectorEnv, more_packages: Sequence[str] = ()) -> dict[str, str]:
    conditions = {"the device": _device_model(env.device)}
    for package in (*_PACKAGES, *more_packages):
        with suppress(metadata.PackageNotFoundError):
            conditions[package] = metadata.version(package)
    classes = [each for each in type(env.task).__mro__ if each is not Task]
    return conditions | {"the hash of the task's source": source_hash(classes)}


def source_hash(definitions: Sequence[Any]) -> str:
    """Of the files that some classes or functions are in."""
    digest = hashlib.sha256()
    for each in definitions:
        with suppress(TypeError, OSError):  # it has no file
            digest.update(Path(inspect.getfile(each)).read_bytes())
    return digest.hexdigest()[:12]


def changes(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """In the conditions that both name."""
    changed = [name for name, value in then.items() if now.get(name, value) != value]
    return [f"{name} was {then[name]}, and is {now[name]}" for name in changed]


def _device_model(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M):
            return f"a CPU, {found[1]}"
    return f"a CPU, {platform.processor() or platform.machine()}"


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
    given = {name: x for name, x in env.runner.spec.options.items() if name not in _OF_THE_BATCH}
    given |= {"engine": env.scene.engine, "backend": env.scene.backend}
    given |= {"autoreset_mode": env.autoreset_mode, "episode_length": env.episode_length}
    for name in given.keys() & {"autoreset_mode", "guarantee"}:
        given[name] = given[name].value if isinstance(given[name], Enum) else given[name]
    spec = gym.registry.get(env.runner.spec.id or "")
    options = {}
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
