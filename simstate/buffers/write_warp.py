"""The masked write as a Warp kernel. `write_torch` is its twin."""

from typing import Any

import torch
import warp as wp

from simstate.compute.launch import Launcher, shared_launcher

wp.set_module_options({"enable_backward": False})


@wp.kernel
def _write(
    values_in: wp.array2d[Any],
    mask_in: wp.array[wp.bool],
    source_in: wp.array[wp.int64],
    scope_in: wp.array[wp.bool],
    rows_in: wp.array[wp.int64],
    columns_in: wp.array[wp.int64],
    matrix_out: wp.array2d[Any],
) -> None:
    """One thread per element, so that neighbouring threads touch neighbouring memory."""
    env, element = wp.tid()
    if mask_in and not mask_in[env]:
        return
    if scope_in and not scope_in[env]:
        return
    source, row, column = env, env, element
    if source_in:
        source = int(source_in[env])
        if source < 0:
            return
    if rows_in:
        row = int(rows_in[env])
    if columns_in:
        column = int(columns_in[element])
    matrix_out[row, column] = values_in[source, element]


@wp.kernel
def _last_mention(
    ids_in: wp.array[wp.int64], source_out: wp.array[wp.int64], dropped_out: wp.array[wp.int64]
) -> None:
    index = wp.tid()
    num_envs = wp.int64(source_out.shape[0])
    env = ids_in[index]
    if env < wp.int64(0):
        env += num_envs
    if env < wp.int64(0) or env >= num_envs:
        wp.atomic_add(dropped_out, 0, wp.int64(1))
    else:
        wp.atomic_max(source_out, int(env), wp.int64(index))


# Elements move as integers of their size, which keeps every bit, those of a NaN too.
_WRITE_BY_SIZE = {
    size: wp.overload(_write, {"values_in": wp.array2d[bits], "matrix_out": wp.array2d[bits]})
    for size, bits in ((1, wp.uint8), (4, wp.uint32), (8, wp.uint64))
}


class Writer:
    def __init__(
        self, matrix: torch.Tensor, rows: torch.Tensor | None, columns: torch.Tensor | None
    ) -> None:
        kernel = _WRITE_BY_SIZE[matrix.element_size()]
        self._launch = Launcher(kernel, matrix.device, fixed=(rows, columns, matrix))
        self._dim = (
            matrix.shape[0] if rows is None else len(rows),
            matrix.shape[1] if columns is None else len(columns),
        )

    def __call__(
        self,
        values: torch.Tensor,
        mask: torch.Tensor | None,
        source: torch.Tensor | None,
        scope: torch.Tensor | None,
    ) -> None:
        self._launch(self._dim, values, mask, source, scope)


def last_mention(ids: torch.Tensor, num_envs: int, dropped: torch.Tensor) -> torch.Tensor:
    """For each env, the last place in `ids` that names it, or -1. Counts the ids out of range."""
    source = ids.new_full((num_envs,), -1)
    shared_launcher(_last_mention, ids.device)((len(ids),), ids, source, dropped)
    return source
