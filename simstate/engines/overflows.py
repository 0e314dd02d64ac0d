"""Which envs found a capacity too small, and what would have been enough."""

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
    """A step sets the engine's own bits in `recent`, int32 `(num_envs,)`.

    `bits` has those of each capacity, and `diverged` those of an env whose physics blew up. Whoever
    clears `recent` must add it to `earlier`. `capacities` has the size of each capacity that can grow,
    and is replaced when one does. At an overflow, a step raises that capacity's entry of `demand`.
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
        flags = self.recent | self.earlier
        found = {name: (flags & bits).nonzero()[:, 0] for name, bits in self.bits.items()}
        return {name: envs.tolist() for name, envs in found.items() if len(envs)}

    def sufficient_capacities(self) -> dict[str, int]:
        """Sizes that leave slack above every demand so far. It waits for the device."""
        demands = zip(self.capacities.items(), self.demand.tolist(), strict=True)
        return {name: size if used <= size else 2 * used for (name, size), used in demands}

    def describe(self, name: str, envs: str) -> str:
        """Says what overflowed in `envs`, and what to do about it."""
        advice = (
            f": pass {name}={self.sufficient_capacities()[name]}" if name in self.capacities else ""
        )
        return _CAUSES[name].format(envs=envs) + advice

    def forget(self) -> None:
        for tensor in (self.recent, self.earlier, self.demand):
            tensor.zero_()
