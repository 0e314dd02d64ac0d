"""Checks what a task's hooks return, and copies it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from simstate.compute.tensors import as_tensor
from simstate.scene.scene import Scene
from simstate.vector.task import Outcome

Info = dict[str, Any]
# Observation, reward, terminated, truncated, info.
Transition = tuple[Any, Tensor, Tensor, Tensor, Info]
WIDE = 2048  # elements in one env's row of a tensor, beyond which it is handled as a picture is


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Apply `function` to every tensor within dicts and tuples."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, tuple):
        return tuple(map_tensors(function, item) for item in tree)
    return {key: map_tensors(function, item) for key, item in tree.items()}


def named_leaves(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested dicts, with their keys joined by "/". A name that is taken gets a "_"."""
    leaves: dict[str, Any] = {}
    for key, item in tree.items():
        name = f"{prefix}{key}"
        found = named_leaves(item, f"{name}/") if isinstance(item, Mapping) else {name: item}
        for name, leaf in found.items():
            while name in leaves:
                name += "_"
            leaves[name] = leaf
    return leaves


def nested(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `named_leaves`, for a tree whose keys have no "/"."""
    tree: dict[str, Any] = {}
    for name, leaf in leaves.items():
        *folders, key = name.split("/")
        branch = tree
        for folder in folders:
            branch = branch.setdefault(folder, {})
        branch[key] = leaf
    return tree


def check_rows(what: str, tree: Any, scene: Scene) -> Any:
    """Check a tensor with one row per env, or a dict of them, and make its floats float32."""
    if isinstance(tree, Mapping):
        return {key: check_rows(f"{what}[{key!r}]", x, scene) for key, x in tree.items()}
    if not isinstance(tree, Tensor):
        raise TypeError(f"{what} must be a tensor or a dict of tensors, got {type(tree).__name__}")
    if tree.shape[:1] != (scene.num_envs,):
        raise ValueError(
            f"{what} must have one row per env, shape ({scene.num_envs}, ...), "
            f"got {tuple(tree.shape)}"
        )
    dtype = torch.float32 if tree.is_floating_point() else None
    return as_tensor(tree, scene.device, dtype, what=what)


def copy_rows(tree: Any, blank: Tensor) -> Any:
    """Copy what `check_rows` gave, with zeros for the envs in the mask `blank`."""

    def copy(tensor: Tensor) -> Tensor:
        result = tensor.new_empty(tensor.shape)
        source, out = map(_in_words, (tensor, result)) if _fills_words(tensor) else (tensor, result)
        zero = as_tensor(0, blank.device, out.dtype)
        torch.where(blank.view(-1, *[1] * (out.ndim - 1)), zero, source, out=out)
        return result

    return map_tensors(copy, tree)


def as_outcome(outcome: Any) -> Outcome:
    """Return what `evaluate` returned, and raise unless it is an `Outcome`."""
    if not isinstance(outcome, Outcome):
        raise TypeError(f"evaluate() must return a simstate.Outcome, got {type(outcome).__name__}")
    return outcome


def read_outcome(outcome: Outcome, scene: Scene) -> tuple[Tensor, Tensor, Tensor, Info]:
    """Check and return reward, terminated, truncated and info. They may be the task's own."""
    info = {} if outcome.info is None else outcome.info
    if not isinstance(info, Mapping):
        raise TypeError(f"Outcome.info must be a dict of tensors, got {type(info).__name__}")
    if "fault" in info:
        raise ValueError("Outcome.info cannot have the key 'fault', which the env adds; rename it")
    _check_keys(info)
    return (
        per_env("reward", outcome.reward, torch.float32, scene),
        per_env("terminated", outcome.terminated, torch.bool, scene),
        per_env("truncated", outcome.truncated, torch.bool, scene),
        check_rows("Outcome.info", info, scene),
    )


def per_env(name: str, value: Any, dtype: torch.dtype, scene: Scene) -> Tensor:
    """Check the value of the outcome's field `name`, and return it with one entry for each env."""
    if isinstance(value, Mapping):
        raise TypeError(
            f"Outcome.{name} cannot be a dict, unless it is one with a key for each of the task's "
            "possible_agents"
        )
    tensor = as_tensor(value, scene.device, what=f"Outcome.{name}")
    if dtype == torch.bool and tensor.dtype != torch.bool:
        raise TypeError(f"Outcome.{name} must have dtype bool, got {tensor.dtype}")
    if tensor.shape not in ((), (scene.num_envs,)):
        raise ValueError(
            f"Outcome.{name} must have shape ({scene.num_envs},), got {tuple(tensor.shape)}"
        )
    return tensor.to(dtype).expand(scene.num_envs)


def with_masks(info: Info, valid: Tensor) -> Info:
    """Add Gymnasium's `_key` beside each key, which marks the envs for which the entry counts."""
    masked = {}
    for key, value in info.items():
        masked[key] = with_masks(value, valid) if isinstance(value, dict) else value
        masked[f"_{key}"] = valid
    return masked


def without_masks(info: Info) -> Info:
    """Undo `with_masks`."""
    entries = ((key, value) for key, value in info.items() if not key.startswith("_"))
    return {key: without_masks(x) if isinstance(x, dict) else x for key, x in entries}


def _fills_words(tensor: Tensor) -> bool:
    """Tell whether a tensor's rows are wide, and can be moved eight bytes at a time."""
    is_aligned = tensor.is_contiguous() and not (tensor.storage_offset() or tensor[0].nbytes % 8)
    return tensor[0].numel() > WIDE and is_aligned


def _in_words(tensor: Tensor) -> Tensor:
    return tensor.flatten(1).view(torch.int64)


def _check_keys(info: Mapping[Any, Any]) -> None:
    for key, value in info.items():
        if not isinstance(key, str) or key.startswith("_") or key in ("final_obs", "final_info"):
            raise ValueError(
                f"Outcome.info cannot have the key {key!r}; use a str other than 'final_obs' and "
                "'final_info', without the leading '_' that marks Gymnasium's masks"
            )
        if isinstance(value, Mapping):
            _check_keys(value)
