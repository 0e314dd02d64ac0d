"""The record of which envs found a capacity too small, and of what would have been enough."""

from collections.abc import Mapping

import torch
from torch import Tensor

# For each capacity, what happened in some envs. Those that do not grow also say what to change.
_CAUSES = {
    "nconmax": "contacts overflowed the pool of {envs}",
    "njmax": "constraint rows overflowed in {envs}",
    "memory": 'MuJoCo\'s arena overflowed in {envs}: raise <size memory="..."/> in a model file',
    "hfield": "a geom touched too many cells of a height field in {envs}: use larger cells, or "
    "split the geom",
    "epa": "a convex collision outgrew its polytope in {envs}: raise builder.option.ccd_iterations",
    "sensor": "a contact sensor matched too many contacts, or a tactile sensor touched over 50 "
    'geoms, in {envs}: for the first, raise <numeric name="contact_sensor_maxmatch"> in the file',
}


class Overflows:
    """The overflow flags of an engine's envs, and the capacities that they concern.

    Attributes:
        recent: The engine's own flags, as int32 of shape `(num_envs,)`, which a step sets.
        earlier: The flags from before. Whoever clears `recent` must add it to these.
        bits: The flags of each capacity, by its name.
        diverged: The flags of an env whose physics blew up.
        capacities: The size of each capacity that can grow. It is replaced when one does.
        demand: For each of those, the most that was in use at an overflow.
    """

    def __init__(
        self,
        recent: Tensor,
        bits: Mapping[str, int],
        diverged: int = 0,
        capacities: Mapping[str, int] | None = None,
    ) -> None:
        self.recent = recent
        self.earlier = torch.zeros_like(recent)
        self.bits = {name: int(x) for name, x in bits.items()}
        self.diverged = int(diverged)
        self.capacities = capacities or {}
        self.demand = recent.new_zeros(len(self.capacities))

    def ever(self) -> dict[str, list[int]]:
        """Return, for each capacity that has overflowed, the envs in which it did."""
        flags = self.recent | self.earlier
        found = {name: (flags & bits).nonzero()[:, 0] for name, bits in self.bits.items()}
        return {name: envs.tolist() for name, envs in found.items() if len(envs)}

    def sufficient_capacities(self) -> dict[str, int]:
        """Return sizes that leave slack above every demand so far. It waits for the device."""
        demands = zip(self.capacities.items(), self.demand.tolist(), strict=True)
        return {name: size if used <= size else 2 * used for (name, size), used in demands}

    def describe(self, name: str, envs: str) -> str:
        """Say what overflowed in `envs`, and what to do about it."""
        advice = (
            f": pass {name}={self.sufficient_capacities()[name]}" if name in self.capacities else ""
        )
        return _CAUSES[name].format(envs=envs) + advice

    def forget(self) -> None:
        """Clear all flags and demands."""
        for tensor in (self.recent, self.earlier, self.demand):
            tensor.zero_()
