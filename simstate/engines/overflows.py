"""Which envs found a capacity too small."""

from collections.abc import Mapping

import torch
from torch import Tensor


class Overflows:
    """A step sets the engine's own bits in `recent`, int32 `(num_envs,)`.

    `bits` has those of each capacity. Whoever clears `recent` must add it to `earlier`.
    """

    def __init__(self, recent: Tensor, bits: Mapping[str, int]) -> None:
        self.recent, self.earlier, self.bits = recent, torch.zeros_like(recent), bits

    def ever(self) -> dict[str, list[int]]:
        flags = self.recent | self.earlier
        found = {name: (flags & bits).nonzero()[:, 0] for name, bits in self.bits.items()}
        return {name: envs.tolist() for name, envs in found.items() if len(envs)}

    def forget(self) -> None:
        self.recent.zero_()
        self.earlier.zero_()
