"""A 64-bit hash of each row. Recordings store it, so its definition never changes."""

import torch
import warp as wp
from torch import Tensor

from simstate.compute.launch import MODULE, shared_launcher

wp.set_module_options(MODULE)

_MULTIPLIER = wp.constant(wp.uint64(0x5851F42D4C957F2D))


@wp.kernel
def _hash(
    rows_in: wp.array2d[wp.uint32], columns_in: wp.array[int], hash_out: wp.array[wp.uint64]
) -> None:
    """Each round is invertible, so rows that differ in one word never collide."""
    row = wp.tid()
    state = wp.uint64(1)
    for i in range(columns_in.shape[0]):
        state = (state ^ wp.uint64(rows_in[row, columns_in[i]])) * _MULTIPLIER
        state = state ^ (state >> wp.uint64(32))
    hash_out[row] = state


def hash_rows(rows: Tensor, columns: Tensor) -> Tensor:
    """int64, of the words `columns` of contiguous int32 `rows`, `(..., width)`."""
    hashes = rows.new_empty(rows.shape[:-1], dtype=torch.int64)
    launch = shared_launcher(_hash, rows.device)
    launch((hashes.numel(),), rows.flatten(0, -2), columns, hashes.view(-1))
    return hashes
