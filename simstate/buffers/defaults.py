"""Puts tensors back as they once were, for some envs."""

from collections.abc import Sequence

import warp as wp
from torch import Tensor

from simstate.buffers.table import Table, fill
from simstate.compute.lanes import lanes
from simstate.compute.launch import MODULE, Launcher

wp.set_module_options(MODULE)


@wp.kernel
def _restore(
    mask_in: wp.array[wp.bool],
    counter_out: wp.array[wp.int64],
    words_in: wp.array2d[wp.int64],
) -> None:
    env, lane = wp.tid()
    if mask_in[env]:
        fill(words_in, env, lane)
        if counter_out and lane == 0:
            counter_out[env] = counter_out[env] + wp.int64(1)


class Defaults:
    """Remembers env 0 of each `(num_envs, ...)` tensor, as it is now."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        num_envs, device = len(tensors[0]), tensors[0].device
        table = Table({str(i): tensor for i, tensor in enumerate(tensors)}, num_envs, device)
        self._launch = Launcher(_restore, device, (table.filling(),))
        self._dim = (num_envs, lanes(device))

    def restore(self, mask: Tensor, counter: Tensor | None = None) -> None:
        """In one launch, which also adds 1 to those envs' entries of the int64 `counter`."""
        self._launch(self._dim, mask, counter)
