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

TASK_HASH = "the hash of the task's source"  # its key among the conditions, which files store
_PACKAGES = ("simstate", "torch", "warp-lang", "mujoco-core", "mujoco-warp", "numpy")
_OF_THE_BATCH = ("device", "env_offset", "graph", "render_mode")  # no replay takes these over


@dataclass(frozen=True)
class Setup:
    """What a recorded run was made with.

    Attributes:
        options: The options of the env and its task, as JSON holds them.
        unrecorded: The names of the options that JSON cannot hold.
        device_type: "cpu" or "cuda".
        num_envs: The size of the whole batch.
        guarantee: The name of the scene's `Guarantee`.
        conditions: What `conditions_of` returned for the run.
    """

    options: dict[str, Any]
    unrecorded: list[str]
    device_type: str
    num_envs: int
    guarantee: str
    conditions: dict[str, str]

    def env_options(self) -> dict[str, Any]:
        """Return the options as the env takes them."""
        return {name: decode(value) for name, value in self.options.items()}

    def differences(self, env: TaskVectorEnv) -> list[str]:
        """Return a phrase for each thing that may keep `env` from repeating this run."""
        found = changes(self.conditions, conditions_of(env))
        found += [f"the option {name} could not be recorded" for name in self.unrecorded]
        if self.guarantee != "BATCH_INVARIANT":
            found.append(
                f"the run had {self.num_envs} envs, and only the guarantee {self.guarantee}"
            )
        return found


def setup_of(env: TaskVectorEnv) -> Setup:
    """Return what an env was made with.

    It warns of an option that cannot be stored, unless the task is registered with it.
    """
    options = {name: x for name, x in env.runner.spec.options.items() if name not in _OF_THE_BATCH}
    options |= {"engine": env.scene.engine, "backend": env.scene.backend}
    options |= {"autoreset_mode": env.autoreset_mode, "episode_length": env.episode_length}
    for name in ("autoreset_mode", "guarantee"):
        if isinstance(options.get(name), Enum):
            options[name] = options[name].value
    spec = gym.registry.get(env.runner.spec.id or "")
    defaults = {} if spec is None else spec.kwargs
    for name, value in defaults.items():
        if _holds_absolute_path(value) and repr(options.get(name)) == repr(value):
            del options[name]  # the user never passed it, and a replay has the registry too

    encoded = {}
    for name, value in options.items():
        with suppress(TypeError, RecursionError):
            encoded[name] = encode(value)
    unrecorded = [name for name in options if name not in encoded]
    if lost := [name for name in unrecorded if name not in defaults]:
        warnings.warn(
            f"a recording cannot hold the option {', '.join(lost)}; for a replay to have it, "
            "make it a default of simstate.register",
            stacklevel=3,
        )
    guarantee = env.scene.guarantee.name
    return Setup(encoded, unrecorded, env.device.type, env.num_envs, guarantee, conditions_of(env))


def conditions_of(env: TaskVectorEnv, more_packages: Sequence[str] = ()) -> dict[str, str]:
    """Return an env's device model, the versions of packages, and a hash of its task's source."""
    conditions = {"the device": device_model(env.device)}
    for package in (*_PACKAGES, *more_packages):
        with suppress(metadata.PackageNotFoundError):
            conditions[package] = metadata.version(package)
    classes = [each for each in type(env.task).__mro__ if each is not Task]
    return conditions | {TASK_HASH: source_hash(classes)}


def changes(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Return a phrase for each condition that both name, and whose value has changed."""
    changed = [name for name, value in then.items() if now.get(name, value) != value]
    return [f"{name} was {then[name]}, and is {now[name]}" for name in changed]


def source_hash(definitions: Sequence[Any]) -> str:
    """Return a short hash of the files that some classes or functions are defined in."""
    digest = hashlib.sha256()
    for each in definitions:
        with suppress(TypeError, OSError):  # it has no file
            digest.update(Path(inspect.getfile(each)).read_bytes())
    return digest.hexdigest()[:12]


def device_model(device: torch.device) -> str:
    """Return the name of a GPU's model, or "a CPU, " and the name of the CPU's."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M):
            return f"a CPU, {found[1]}"
    return f"a CPU, {platform.processor() or platform.machine()}"


def _holds_absolute_path(value: Any) -> bool:
    """Return whether a value is an absolute path, or a container with one at any depth."""
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_absolute_path, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | os.PathLike) and os.path.isabs(value)
