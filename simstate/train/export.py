"""Makes one ONNX file of a checkpoint's policy, with metadata for a robot's controller."""

import json
import math
import warnings
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from torch import Tensor

from simstate.compute.installation import needs_extra
from simstate.compute.tensors import CPU
from simstate.rl.actions import for_learner
from simstate.storage.files import PathLike, check_destination, write_file
from simstate.train.checkpoint import Checkpoint, weights_hash
from simstate.train.interface import Interface, make_space
from simstate.train.policy import actor_of, load_checkpoint
from simstate.train.rebuilding import describe_again, with_moved_files
from simstate.vector.discovery import find_task
from simstate.vector.results import named_leaves
from simstate.wrappers import NormalizeObservation


def export_policy(
    source: PathLike,
    out: PathLike,
    *,
    task: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write a run's actor and its normaliser as one ONNX file, as `simstate export` does.

    Args:
        source: The run's folder, or its checkpoint. If its actor is of a class of your own, import
            that first.
        out: The file, whose name ends in ".onnx". It is replaced whole or not at all.
        task: The run's task as `module:Id`, unless it is installed or imported. Only a run that has
            not finished needs its task, or one of an older format.
        options: For that task, the present paths of files that the run's options name.

    Returns:
        The file's metadata, with the observation groups, control period, joints and actuators.
    """
    if Path(out).suffix.lower() != ".onnx":
        raise ValueError(f"a run is exported as ONNX, so OUT must end in .onnx; got {out}")
    check_destination(Path(out))
    if Path(out).resolve() == Path(source).resolve():
        raise ValueError(f"{out} is the checkpoint itself; give another OUT")
    task_id = task and find_task(task)
    checkpoint = with_moved_files(load_checkpoint(source), options or {})
    if task_id and task_id != checkpoint.plan.task:
        raise ValueError(f"the run in {source} is of {checkpoint.plan.task}, not {task_id}")
    content, metadata = to_onnx(checkpoint, source)
    write_file(out, content)
    return metadata


def to_onnx(checkpoint: Checkpoint, source: PathLike) -> tuple[bytes, dict[str, Any]]:
    """Return the content of a policy's file, and its metadata. Errors name `source`."""
    with needs_extra("exporting a policy", "rsl-rl"):
        import onnx

        from simstate.train.tracing import ACTIONS, trace_actor
    actor = actor_of(checkpoint, source)
    interface = _interface_of(checkpoint, source)
    _check_wrappers(interface, source)
    networks: Any = checkpoint.networks
    dtypes = interface.obs_dtypes if interface else getattr(actor, "dtypes", {})
    groups = {
        name: (networks.obs_shapes[name], dtypes.get(name, "float32"))
        for name in networks.obs_groups["actor"]
    }
    space = interface and make_space(interface.action_space)

    def parts(actions: Tensor) -> dict[str, Tensor]:
        """Return the leaves of a `Dict` action, as the env is given them."""
        if not isinstance(space, gym.spaces.Dict):
            return {}
        return named_leaves({ACTIONS: for_learner(space, CPU).to_env(actions)})

    try:
        model = trace_actor(actor, groups, parts)
    except Exception as error:  # the actor may be any code of the user's
        what = f"the actor of {source}, a {type(actor).__name__}"
        raise ValueError(f"ONNX cannot hold {what}: {error}") from error
    metadata = _jsonable(_metadata(checkpoint, groups, interface))
    model.producer_name = "simstate"
    model.producer_version = version("simstate")
    onnx.helper.set_model_props(model, {key: json.dumps(x) for key, x in metadata.items()})
    return model.SerializeToString(deterministic=True), metadata


def _metadata(checkpoint: Checkpoint, groups: Any, interface: Interface | None) -> dict[str, Any]:
    metadata = {
        "task": checkpoint.plan.task,
        "iterations": len(checkpoint.curve),
        "weights_sha256": weights_hash(checkpoint.learner),
        "observation_groups": [
            {"name": name, "size": math.prod(shape), "shape": shape, "dtype": dtype}
            for name, (shape, dtype) in groups.items()
        ],
        "action_size": checkpoint.networks.num_actions,
    }
    if interface is None:
        return metadata
    space, _ = for_learner(make_space(interface.action_space), CPU)
    return metadata | {
        "action_low": space.low.ravel().tolist(),
        "action_high": space.high.ravel().tolist(),
        "control_period": interface.control_period,
        "joints": interface.joints,
        "actuators": interface.actuators,
        "cameras": interface.cameras,
        "wrappers": interface.wrappers,
    }


def _jsonable(value: Any) -> Any:
    """Return `value` with `None` for each limit that is infinite, and no float32's noise."""
    if isinstance(value, dict):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_jsonable, value))
    if not isinstance(value, float):
        return value
    if not abs(value) < np.finfo(np.float32).max:
        return None
    return float(str(np.float32(value))) if float(np.float32(value)) == value else value


def _check_wrappers(interface: Interface | None, source: PathLike) -> None:
    """Refuse a policy that nobody could give its inputs, and warn of one that needs more code."""
    wrappers = interface.wrappers if interface else []
    if NormalizeObservation.__name__ in wrappers:
        raise ValueError(
            f"the policy of {source} sees what a NormalizeObservation made, whose statistics no "
            "checkpoint holds; train with the model's own obs_normalization in its place"
        )
    if wrappers:
        warnings.warn(
            f"the file lacks the env's wrappers ({', '.join(wrappers)}), so a controller must "
            "repeat what they do to observations and actions",
            stacklevel=1,
        )


def _interface_of(checkpoint: Checkpoint, source: PathLike) -> Interface | None:
    """Return a checkpoint's interface, with what it lacks from its task if that can be made."""
    stored = checkpoint.interface
    is_finished = len(checkpoint.curve) == checkpoint.plan.iterations
    if stored and (is_finished or not stored.may_gain_formulas):
        return stored
    state = "has not finished" if stored else "is of a format that does not describe its env"
    try:
        interface = describe_again(checkpoint)
    except Exception as error:  # the task may be any code of the user's
        lacks = "from_action" if stored else "control period, joints or actuators"
        warnings.warn(
            f"{source} {state}, so the file has no {lacks} unless its task is made again, and "
            f"that failed: {error}. A run that --resume has brought to its end needs no task",
            stacklevel=1,
        )
        return stored
    if not stored:
        warnings.warn(
            f"{source} {state}, so the metadata is of its task alone, without any wrappers of its "
            "script",
            stacklevel=1,
        )
    return interface
