"""Decides which groups of an observation an actor sees, and which its critic."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from simstate.vector.results import named_leaves
from simstate.vector.spaces import is_picture_shape
from simstate.vector.task import Task

_PRIVILEGED = "critic"
_CNN_RANK = 4  # envs, channels, height and width, which rsl-rl's CNN takes as they are


def as_groups(observation: Any) -> dict[str, Any]:
    """Return an observation's tensors by name. A lone tensor is the group "policy"."""
    return named_leaves(observation) if isinstance(observation, dict) else {"policy": observation}


def assign_groups(task: Task, observation: Any) -> dict[str, list[str]]:
    """Return the names of the groups that the "actor" sees, and those that the "critic" does."""
    names = sorted(as_groups(observation))
    public = [name for name in names if not _is_within(name, _PRIVILEGED)]
    return {
        "actor": _declared(task, "actor_groups", names, default=public),
        "critic": _declared(task, "critic_groups", names, default=names),
    }


def select_groups(observation: Any, names: Sequence[str]) -> Any:
    """Return an observation with only the groups in `names`, nested as they were."""
    if not isinstance(observation, dict):
        return observation
    wanted = iter([name in names for name in named_leaves(observation)])

    def prune(tree: dict[Any, Any]) -> dict[Any, Any]:
        kept = {}
        for key, item in tree.items():
            if not isinstance(item, dict):
                if next(wanted):
                    kept[key] = item
            elif branch := prune(item):
                kept[key] = branch
        return kept

    return prune(observation)


def _declared(task: Task, attribute: str, names: list[str], default: list[str]) -> list[str]:
    """Return the groups that an attribute of the task names, or `default` if it is `None`."""
    declared = getattr(task, attribute)
    what = f"{type(task).__name__}.{attribute}"
    if declared is not None and not (
        isinstance(declared, list | tuple) and all(isinstance(x, str) for x in declared)
    ):
        raise TypeError(f"{what} must be a tuple of names, such as ('policy',); got {declared!r}")
    chosen = list(default) if declared is None else []
    for group in declared or ():
        if not (within := [name for name in names if _is_within(name, group)]):
            raise ValueError(f"{what} names {group!r}, but the observation has the groups {names}")
        chosen += within
    if not chosen:
        network = attribute.removesuffix("_groups")
        raise ValueError(f"the {network} would see nothing; set {what} to some of {names}")
    return list(dict.fromkeys(chosen))


def _is_within(name: str, group: str) -> bool:
    return name == group or name.startswith(f"{group}/")


def groups_for_rsl_rl(observation: Any) -> dict[Any, Tensor]:
    """Return the groups as float32 vectors, but for pictures and other inputs of a CNN."""

    def convert(x: Tensor) -> Tensor:
        if is_picture_shape(x.shape[1:]):
            return x
        return (x if x.ndim == _CNN_RANK else x.reshape(len(x), -1)).to(torch.float32)

    return {name: convert(x) for name, x in as_groups(observation).items()}
