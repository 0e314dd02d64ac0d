"""The masked write as a Warp kernel, which gives the same bits as `write_torch`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import warp as wp

from simstate.buffers.refusals import Refusals, refuse
from simstate.compute import lanes
from simstate.compute.launch import MODULE, Launcher, shared_launcher

wp.set_module_options(MODULE)

_MANY_ENVS = 2**16  # envs, from which a GPU is better off with fewer threads than elements
_UNROLL = 7  # elements that a lane loads before it stores any
_Unrolled = wp.types.vector(length=_UNROLL, dtype=int)


@wp.func
def look_up(indices: wp.array[wp.int64], i: int) -> int:
    """Return `indices[i]`, or `i` itself if the array is null."""
    if indices:
        return int(indices[i])
    return i


@wp.func
def source_of(
    env: int, mask: wp.array[wp.bool], source: wp.array[wp.int64], scope: wp.array[wp.bool]
) -> int:
    """Return the row of the values that an env gets, or a negative number if it gets none."""
    row = look_up(source, env)
    if mask:
        row = wp.where(mask[env], row, -1)
    if scope:
        row = wp.where(scope[env], row, -1)
    return row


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
    """Write one element in each thread, so that neighbouring threads touch neighbouring memory."""
    env, element = wp.tid()
    row = look_up(rows_in, env)
    column = look_up(columns_in, element)
    source = source_of(env, mask_in, source_in, scope_in)
    if source >= 0:
        matrix_out[row, column] = values_in[source, element]


@wp.kernel
def _write_many(
    values_in: wp.array2d[int],
    mask_in: wp.array[wp.bool],
    source_in: wp.array[wp.int64],
    scope_in: wp.array[wp.bool],
    rows_in: wp.array[wp.int64],
    columns_in: wp.array[wp.int64],
    matrix_out: wp.array2d[int],
    num_envs: int,
) -> None:
    """Write a group of envs with each set of lanes, which skips a group with none selected.

    Each lane reads one env's selection, and then all share the elements of those envs. A lane loads
    several before it stores any, which keeps the memory busy.
    """
    group, lane = wp.tid()
    first = group * lanes.count()
    width = values_in.shape[1]
    is_selected = (
        first + lane < num_envs and source_of(first + lane, mask_in, source_in, scope_in) >= 0
    )
    selected = lanes.bitwise_or(int(is_selected) << lane)
    if selected == 0:
        return
    env = lane // width
    element = lane % width
    env_stride = lanes.count() // width  # stepping by these two spares more divisions
    element_stride = lanes.count() % width
    for start in range(0, width, _UNROLL):
        rows = _Unrolled(-1)
        columns = _Unrolled()
        words = _Unrolled()
        for i in range(_UNROLL):
            if start + i < width and (selected >> env) & 1 != 0:
                rows[i] = look_up(rows_in, first + env)
                columns[i] = look_up(columns_in, element)
                words[i] = values_in[look_up(source_in, first + env), element]
            carry = int(element + element_stride >= width)
            env += env_stride + carry
            element += element_stride - carry * width
        for i in range(_UNROLL):
            if rows[i] >= 0:
                matrix_out[rows[i], columns[i]] = words[i]


@wp.kernel
def _last_occurrence(
    ids_in: wp.array[wp.int64],
    source_out: wp.array[wp.int64],
    code: int,
    mailbox_out: wp.array[wp.int64],
) -> None:
    index = wp.tid()
    num_envs = wp.int64(source_out.shape[0])
    env = ids_in[index]
    if env < wp.int64(0):
        env += num_envs
    if env < wp.int64(0) or env >= num_envs:
        refuse(mailbox_out, code, ids_in[index])
    else:
        wp.atomic_max(source_out, int(env), wp.int64(index))


# Elements move as integers of their size, which keeps every bit, those of a NaN too.
_WRITE_BY_SIZE = {
    size: wp.overload(_write, {"values_in": wp.array2d[bits], "matrix_out": wp.array2d[bits]})
    for size, bits in ((1, wp.uint8), (4, wp.uint32), (8, wp.uint64))
}


def make_writer(
    matrix: torch.Tensor, rows: torch.Tensor | None, columns: torch.Tensor | None
) -> Callable[..., None]:
    """Make a function that writes values into these rows and columns of `matrix`.

    It takes the values, and a mask, source and scope that may each be `None`. The source has each
    env's row of the values, or -1.
    """
    num_envs = matrix.shape[0] if rows is None else len(rows)
    width = matrix.shape[1] if columns is None else len(columns)
    size = matrix.element_size()
    fixed = (rows, columns, matrix)
    if size != 4 or (matrix.is_cuda and num_envs < _MANY_ENVS):
        return partial(Launcher(_WRITE_BY_SIZE[size], matrix.device, fixed), (num_envs, width))
    count = lanes.lanes(matrix.device)
    launch = Launcher(_write_many, matrix.device, (*fixed, num_envs))
    return partial(launch, (-(-num_envs // count), count))


def last_occurrence(
    ids: torch.Tensor, num_envs: int, refusals: Refusals, code: int
) -> torch.Tensor:
    """Return each env's last place in `ids`, or -1, and refuse ids that are out of range."""
    source = ids.new_full((num_envs,), -1)
    shared_launcher(_last_occurrence, ids.device)((len(ids),), ids, source, code, refusals.mailbox)
    return source
