"""Loads a trained policy from its checkpoint alone."""

import warnings
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import torch

from simstate.compute.installation import needs_extra
from simstate.compute.options import DeviceLike, resolve_device
from simstate.recording.setup import TASK_HASH, conditions_of
from simstate.storage.files import PathLike
from simstate.storage.formats import DamagedFileError
from simstate.structs.names import list_briefly
from simstate.train.checkpoint import Checkpoint
from simstate.train.folder import Folder
from simstate.train.interface import changes_in
from simstate.train.rebuilding import infer_networks
from simstate.vector.env import TaskVectorEnv


def load_policy(path: PathLike, device: DeviceLike = None) -> torch.nn.Module:
    """Make a run's actor again, with no need of its script or its task.

    Args:
        path: The run's folder, or its checkpoint.
        device: A torch device. By default it is a GPU, if there is one.

    Returns:
        rsl-rl's model with its normaliser, in evaluation mode. Call it with a dict of the groups
            that it sees, as from `RslRlEnv.get_observations`, for each env's mean action.
    """
    with needs_extra("load_policy", "rsl-rl"):
        import_module("rsl_rl.models")
    return actor_of(load_checkpoint(path), path).to(resolve_device(device))


def load_checkpoint(path: PathLike) -> Checkpoint:
    """Read a checkpoint for its policy, from its file or from its run's folder."""
    file = Folder(Path(path)).checkpoint if Path(path).is_dir() else Path(path)
    try:
        checkpoint = Checkpoint.load(file)
    except DamagedFileError:
        if file.suffix.lower() != ".onnx":
            raise
        raise ValueError(
            f"{path} is no checkpoint; give the folder of the run that it was exported from"
        ) from None
    if checkpoint.networks.obs_groups is None:
        return replace(checkpoint, networks=infer_networks(checkpoint, path))
    return checkpoint


def warn_of_changes(checkpoint: Checkpoint, core: TaskVectorEnv) -> None:
    """Warn if the env that a policy is to act in differs from the one that it was trained in."""
    found = changes_in(core, checkpoint.interface) if checkpoint.interface else []
    code = conditions_of(core)[TASK_HASH]
    if checkpoint.conditions.get(TASK_HASH, code) != code:
        found.insert(0, "its code has changed")
    if found:
        warnings.warn(
            f"the task is not as the policy learnt it: {list_briefly(found, are_phrases=True)}",
            stacklevel=1,
        )


def actor_of(checkpoint: Checkpoint, path: PathLike) -> torch.nn.Module:
    """Make a checkpoint's actor on the CPU, in evaluation mode. Errors name `path`."""
    networks = checkpoint.networks
    if "actor" not in networks.configs:
        raise ValueError(
            f"{path} does not describe its actor, because its script did not make that with "
            "PPO.construct_algorithm from a configuration of numbers, strings and classes"
        )
    with torch.random.fork_rng(devices=[]):  # new weights are drawn, and then replaced
        actor = networks.make_actor()
    actor.load_state_dict(checkpoint.learner["actor_state_dict"])
    return actor.cpu().eval().requires_grad_(False)
