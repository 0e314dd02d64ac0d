"""What a run was made with: all that a replay must repeat, or else report."""

import hashlib
import inspect
import os
import platform
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from importlib import metadata
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from simstate.vector.env import TaskVectorEnv
from simstate.vector.task import Task

_PACKAGES = ("simstate", "torch", "warp-lang", "mujoco-core", "mujoco-warp", "numpy")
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
        return {name: _decode(value) for name, value in self.options.items()}

    def differences(self, env: TaskVectorEnv) -> list[str]:
        """What may keep `env` from repeating this run."""
        now = _conditions(env)
        found = [
            f"{name} was {value}, and is {now[name]}"
            for name, value in self.conditions.items()
            if now.get(name, value) != value
        ]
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
    options = {}
    for name, value in given.items():
        with suppress(TypeError):
            options[name] = _encode(value)
    spec = gym.registry.get(env._task_id or "")
    unrecorded = [name for name in given if name not in options]
    if lost := [name for name in unrecorded if spec is None or name not in spec.kwargs]:
        warnings.warn(
            f"a recording cannot hold the option {', '.join(lost)}; for a replay to have it, "
            "make it a default of simstate.register",
            stacklevel=3,
        )
    guarantee = env.scene.guarantee.name
    return Setup(options, unrecorded, env.device.type, env.num_envs, guarantee, _conditions(env))


def _conditions(env: TaskVectorEnv) -> dict[str, str]:
    conditions = {"the device": _device_model(env.device)}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            conditions[package] = metadata.version(package)
    digest = hashlib.sha256()
    for each in type(env.task).__mro__:
        if each is not Task:
            with suppress(TypeError, OSError):  # it has no file
                digest.update(Path(inspect.getfile(each)).read_bytes())
    return conditions | {"the hash of the task's source": digest.hexdigest()[:12]}


def _device_model(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M):
            return f"a CPU, {found[1]}"
    return f"a CPU, {platform.processor() or platform.machine()}"


def _encode(value: Any) -> Any:
    """What JSON lacks becomes a dict whose one key names its type."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) is list:
        return [_encode(item) for item in value]
    if type(value) is tuple:
        return {"tuple": _encode(list(value))}
    if type(value) is dict:
        return {"dict": _encode([list(pair) for pair in value.items()])}
    if isinstance(value, os.PathLike):
        return {"path": os.path.abspath(value)}
    if isinstance(value, torch.Tensor):
        return {"tensor": _encode(value.detach().cpu().numpy())}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"array": [value.dtype.name, value.shape, value.ravel().tolist()]}
    raise TypeError(f"JSON cannot hold {type(value).__name__}")


def _decode(value: Any) -> Any:
    if not isinstance(value, dict):
        return [_decode(item) for item in value] if isinstance(value, list) else value
    ((kind, content),) = value.items()
    makers: dict[str, Any] = {
        "tuple": tuple,
        "dict": dict,
        "path": Path,
        "tensor": torch.from_numpy,
    }
    makers["array"] = lambda array: np.array(array[2], array[0]).reshape(array[1])
    return makers[kind](_decode(content))
