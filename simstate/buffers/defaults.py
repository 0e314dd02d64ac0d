"""Default values of per-env tensors, which a reset puts back for some envs."""

from collections.abc import Sequence

import warp as wp
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.table import Table, fill
from simstate.buffers.view import View
from simstate.compute.lanes import lanes
from simstate.compute.launch import MODULE, Launcher

wp.set_module_options(MODULE)

_WIDEST = 256  # elements in a row. One launch restores all that are no wider


@wp.kernel
def _restore(
    mask_in: wp.array[wp.bool],
    counter_out: wp.array[wp.int64],
    words_in: wp.array2d[wp.int64],
) -> None:
    """Store the default words in each env of the mask, and add 1 to its counter if there is one."""
    env, lane = wp.tid()
    if mask_in[env]:
        fill(words_in, env, lane)
        if counter_out and lane == 0:
            counter_out[env] = counter_out[env] + wp.int64(1)


class Defaults:
    """The default values of some `(num_envs, ...)` tensors, which are those of env 0 right now."""

    def __init__(self, context: WriteContext, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        narrow = {str(i): x for i, x in enumerate(tensors) if x[0].numel() <= _WIDEST}
        wide = (x for x in tensors if x[0].numel() > _WIDEST)
        self._wide = [(View.over(context, "default", x), x[0].clone()) for x in wide]
        table = Table(narrow, len(tensors[0]), context.device)
        self._launch = Launcher(_restore, context.device, (table.filling(),))
        self._dim = (table.num_envs, lanes(context.device))

    def restore(self, mask: Tensor, counter: Tensor | None = None) -> None:
        """Put the defaults back in the envs of `mask`, and add 1 to their int64 `counter`."""
        self._launch(self._dim, mask, counter)
        for view, row in self._wide:
            view.write(row, mask)
