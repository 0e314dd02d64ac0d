"""Makes one ONNX file of a checkpoint's policy, with metadata for a robot's controller."""

import json
import math
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from torch import Tensor

from simstate.compute.installation import needs_extra
from simstate.compute.tensors import CPU
from simstate.recording.setup import conditions_of
from simstate.rl.actions import for_learner
from simstate.scene.snapshot import SnapshotData
from simstate.storage.files import PathLike, check_destination, write_file
from simstate.train.checkpoint import Checkpoint, weights_hash
from simstate.train.interface import Describer, Interface, make_space
from simstate.train.policy import actor_of, load_checkpoint
from simstate.vector.discovery import registered_tasks
from simstate.vector.results import named_leaves
from simstate.wrappers import NormalizeObservation

_REBUILT_ENVS = 64
_OF_THE_DEVICE = ("graph", "compile", "guarantee")  # options that no description depends on
_SOURCE = "the hash of the task's source"
_DESCRIBED = ("actuator_", "jnt_", "default_", "body_gravcomp", "opt.timestep")  # of the digests


def export_policy(source: PathLike, out: PathLike) -> dict[str, Any]:
    """Write a run's actor and its normaliser as one ONNX file, as `simstate export` does.

    Args:
        source: The run's folder, or its checkpoint. If its actor is of a class of your own, import
            that first.
        out: The file, whose name ends in ".onnx". It is replaced whole or not at all.

    Returns:
        The file's metadata, with the observation groups, control period, joints and actuators.
    """
    if Path(out).suffix.lower() != ".onnx":
        raise ValueError(f"a run is exported as ONNX, so OUT must end in .onnx; got {out}")
    check_destination(Path(out))
    content, metadata = to_onnx(load_checkpoint(source), source)
    write_file(out, content)
    return metadata


def to_onnx(checkpoint: Checkpoint, source: PathLike) -> tuple[bytes, dict[str, Any]]:
    """Return the content of a policy's file, and its metadata. Errors name `source`."""
    with needs_extra("exporting a policy", "rsl-rl"):
        import onnx

        from simstate.train.tracing import ACTIONS, trace_actor
    actor = actor_of(checkpoint, source)
    interface = checkpoint.interface or _describe_again(checkpoint, source)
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


def _describe_again(checkpoint: Checkpoint, source: PathLike) -> Interface | None:
    """Describe the env of a checkpoint that does not, if its task is installed and unchanged."""
    lacks = f"{source} is of a format that does not describe its env"
    try:
        interface = _rebuild(checkpoint)
    except Exception as error:  # the task may be any code of the user's
        warnings.warn(
            f"{lacks}, and its task cannot: {error}. So the file has no control period, joints or "
            "actuators; run the training script with --resume once, which adds them and changes no "
            "weight",
            stacklevel=1,
        )
        return None
    warnings.warn(
        f"{lacks}, so the metadata is of its task alone, without any wrappers of its script",
        stacklevel=1,
    )
    return interface


def _rebuild(checkpoint: Checkpoint) -> Interface:
    from simstate.rl import RslRlEnv  # needs the extra

    plan = checkpoint.plan
    if plan.task not in registered_tasks([]):
        raise ValueError(f"no installed package has {plan.task}")
    state = checkpoint.ranks[0]
    saved = SnapshotData.from_stored(state["snapshot"], state["about"])
    options = {name: x for name, x in plan.options.items() if name not in _OF_THE_DEVICE}
    count = min(plan.num_envs, _REBUILT_ENVS)
    core: Any = gym.make_vec(plan.task, count, device="cpu", autoreset_mode="SameStep", **options)
    try:
        changes = core.scene.simulation.provenance.changes_since(saved.provenance)
        is_same_code = conditions_of(core)[_SOURCE] == checkpoint.conditions.get(_SOURCE)
        if not is_same_code or any(name.startswith(_DESCRIBED) for name in changes):
            raise ValueError("its code or its model has changed since")
        describer = Describer(RslRlEnv(core, seed=plan.seed))
        for name, value in saved.parameters.items():
            core.scene.parameters[name].set(value)
        return describer.describe()
    finally:
        core.close()
