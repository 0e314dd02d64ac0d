"""Makes the env that a recording was made with, once more."""

import shlex
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import torch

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
    on_gpu = manifest.setup.device_type == "cuda" and torch.cuda.is_available()
    options = spec.kwargs | manifest.setup.env_options() | {"device": "cuda" if on_gpu else "cpu"}
    return make_quiet(spec.entry_point, num_envs, options | dict(changes))
