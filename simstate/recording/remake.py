"""Makes the env that a recording was made with, once more."""

import shlex
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import torch

from simstate.compute.options import resolve_device
from simstate.recording.folder import Manifest
from simstate.vector.discovery import find_task, make_quiet, registered_tasks
from simstate.vector.env import TaskVectorEnv


def find_recorded_task(manifest: Manifest, named: str | None) -> str:
    """Return the id of the recording's task, which the user may have `named` as `module:Id`.

    The recorded id causes no import: it is only looked up among the tasks that are installed.
    """
    recorded = manifest.provenance.task_id
    if named is None and recorded not in registered_tasks([]):
        reference = shlex.quote(f"module:{recorded or 'Id'}")
        raise ValueError(
            f"the recording is of {manifest.provenance.owner}, which no installed package has; "
            f"import the module that registers it, or name that with --task {reference}"
        )
    task_id = str(recorded) if named is None else find_task(named)
    if recorded not in (None, task_id):
        raise ValueError(f"the recording is of the task {recorded}, but --task names {task_id}")
    return task_id


def remake_env(
    manifest: Manifest, task_id: str, num_envs: int, changes: Mapping[str, Any]
) -> TaskVectorEnv:
    """Make a batch with the recorded options but for `changes`, on the recorded kind of device."""
    spec = gym.spec(task_id)
    options = spec.kwargs | manifest.setup.env_options() | {"device": _nearest_device(manifest)}
    return make_quiet(spec.entry_point, num_envs, options | dict(changes))


def remake_alone(
    manifest: Manifest, task: str | None, changes: Mapping[str, Any], only_draws: bool
) -> TaskVectorEnv:
    """Make a batch of one, in which a print or a breakpoint in a hook runs at each step.

    One that `only_draws` gets its device's own engine, in place of the recorded one.
    """
    how: dict[str, Any] = {"graph": False}
    if only_draws:
        how |= {"engine": None, "guarantee": "none", "device": None}
    return remake_env(manifest, find_recorded_task(manifest, task), 1, how | dict(changes))


def remake_to_watch(
    manifest: Manifest, task: str | None, changes: Mapping[str, Any]
) -> TaskVectorEnv:
    """Make a batch of one, which only draws unless it is on the recorded kind of device."""
    device = resolve_device(changes.get("device", _nearest_device(manifest)))
    only_draws = device.type != manifest.setup.device_type
    return remake_alone(manifest, task, {**changes, "device": device}, only_draws)


def _nearest_device(manifest: Manifest) -> str:
    on_gpu = manifest.setup.device_type == "cuda" and torch.cuda.is_available()
    return "cuda" if on_gpu else "cpu"
