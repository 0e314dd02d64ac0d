"""What a run's bits depend on beyond its options: versions, the device model, the task's source."""

import hashlib
import inspect
import platform
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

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
