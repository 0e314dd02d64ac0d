"""Each env's figures for the episode that it is in. Nothing here waits for the device."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from simstate.vector.results import Info, named_leaves

Statistics = dict[str, Tensor]
_OWN = ("return", "length", "terminated", "fault")


class Totals:
    """No tensor is changed in place, so callers may keep them, in any grad mode."""

    def __init__(self, num_envs: int, device: torch.device) -> None:
        self.sums = {"length": torch.zeros(num_envs, dtype=torch.int64, device=device)}

    def add(self, reward: Tensor, terminated: Tensor, done: Tensor, info: Info) -> Statistics:
        """The figures of every episode, as if it ended with this step.

        Of the entries of `info` that have one number per env, floats are averaged over the episode,
        and the others are as at this step.
        """
        entries = {name: x for name, x in named_leaves(info).items() if x.ndim == 1}
        fault = entries.pop("fault") != 0
        entries = renamed(entries, "info/", taken=set(_OWN))
        floats = {name: x for name, x in entries.items() if x.is_floating_point()}

        sums = {
            name: self.sums.get(name, 0) + x for name, x in {"return": reward, **floats}.items()
        }
        sums["length"] = length = self.sums["length"] + 1
        self.sums = sums
        self.clear(done)
        own = dict(zip(_OWN, (sums["return"], length, terminated, fault), strict=True))
        return own | entries | {name: sums[name] / length for name in floats}

    def clear(self, mask: Tensor) -> None:
        self.sums = {name: torch.where(mask, 0, total) for name, total in self.sums.items()}


def renamed(values: Mapping[str, Any], prefix: str, taken: set[str]) -> dict[str, Any]:
    """Give each name that is `taken` the prefix, as often as it takes to make a new name."""
    result: dict[str, Any] = {}
    for name, value in values.items():
        if name in taken:
            while name in taken or name in values or name in result:
                name = prefix + name
        result[name] = value
    return result
