"""The masked write as a Warp kernel, which gives the same bits as `write_torch`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import warp as wp

from simstate.buffers.refusals import Refusals, refuse
from simstate.buffers.rows import Rows
from simstate.compute import lanes
from simstate.compute.launch import MODULE, Launcher, shared_launcher

wp.set_module_options(MODULE)

_MANY_ENVS = 2**16  # envs, from which a GPU is better off with fewer threads than elements
_UNROLL = 2  # elements that a lane loads before it stores any; more leave room for fewer threads
_APART = 48  # bytes between two rows, from which a GPU is better off loading before it stores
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


@wp.func
def _is_miscounted(
    rows: int, ranks: wp.array[wp.int64], code: int, mailbox_out: wp.array[wp.int64], reports: bool
) -> bool:
    """Tell whether a compact value has the wrong number of rows. Code 0 means another value."""
    if code == 0:
        return False
    count = ranks[ranks.shape[0] - 1]
    if reports and count != wp.int64(rows):
        refuse(mailbox_out, code, count)
    return count != wp.int64(rows)


@wp.kernel
def _write(
    values_in: wp.array2d[Any],
    mask_in: wp.array[wp.bool],
    source_in: wp.array[wp.int64],
    scope_in: wp.array[wp.bool],
    rows_in: wp.array[wp.int64],
    columns_in: wp.array[wp.int64],
    matrix_out: wp.array2d[Any],
    code: int,
    mailbox_out: wp.array[wp.int64],
) -> None:
    """Write one element in each thread, so that neighbouring threads touch neighbouring memory."""
    env, element = wp.tid()
    row = look_up(rows_in, env)
    column = look_up(columns_in, element)
    source = source_of(env, mask_in, source_in, scope_in) - int(code != 0)
    if _is_miscounted(values_in.shape[0], source_in, code, mailbox_out, env + element == 0):
        return
    if source >= 0 and row >= 0:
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
    code: int,
    mailbox_out: wp.array[wp.int64],
    num_envs: int,
    is_apart: int,
    zero: int,
) -> None:
    """Write a group of envs with each set of lanes, at a cost that follows the number selected.

    Each lane reads one env's selection, and then all share the elements of the selected envs. A
    lane loads several before it stores any, which keeps the memory busy.

    Rows that lie apart end in the middle of the memory's 32-byte sectors, whose rest must be read
    before they can be written. That is faster as a load of ours than as the cache evicts them. So
    with `is_apart` each store waits for a load of the old word, which `zero` then masks out.
    """
    group, lane = wp.tid()
    env = group * lanes.count() + lane
    source = -1
    row = -1
    if env < num_envs:
        source = source_of(env, mask_in, source_in, scope_in) - int(code != 0)
    if _is_miscounted(values_in.shape[0], source_in, code, mailbox_out, group + lane == 0):
        return
    if source >= 0:
        row = look_up(rows_in, env)
    count = lanes.rank(row >= 0)[1]
    if count == 0:
        return
    selected = lanes.with_rank(row >= 0, lane)  # from here on, lane k has the k-th selected env
    source = lanes.read(source, selected)
    row = lanes.read(row, selected)

    width = values_in.shape[1]
    k = lane // width
    element = lane % width
    k_stride = lanes.count() // width  # stepping by these two spares more divisions
    element_stride = lanes.count() % width
    for start in range(0, count * width, _UNROLL * lanes.count()):
        rows = _Unrolled(-1)
        columns = _Unrolled()
        words = _Unrolled()
        olds = _Unrolled()
        for i in range(_UNROLL):
            if start + i * lanes.count() < count * width:
                its_row = lanes.read(row, k)
                its_source = lanes.read(source, k)
                if k < count:
                    rows[i] = its_row
                    columns[i] = look_up(columns_in, element)
                    words[i] = values_in[its_source, element]
                    if is_apart != 0:
                        olds[i] = matrix_out[rows[i], columns[i]]
                carry = int(element + element_stride >= width)
                k += k_stride + carry
                element += element_stride - carry * width
        for i in range(_UNROLL):
            if rows[i] >= 0:
                matrix_out[rows[i], columns[i]] = words[i] | (olds[i] & zero)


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
    matrix: torch.Tensor,
    columns: torch.Tensor | None,
    rows: Rows | None = None,
    miscount: tuple[Refusals, int] | None = None,
) -> Callable[..., None]:
    """Make a function that writes values into these rows and columns of `matrix`.

    It takes the values, and a mask, source and scope that may each be `None`. The source has each
    env's row of the values, or -1.

    With `miscount` the values are compact, and the source is the running count of the envs that
    they are for. If they have another number of rows, that refusal is posted and nothing written.
    """
    num_envs = matrix.shape[0] if rows is None else len(rows)
    width = matrix.shape[1] if columns is None else len(columns)
    size = matrix.element_size()
    refusal = (0, None) if miscount is None else (miscount[1], miscount[0].mailbox)
    fixed = (None if rows is None else rows.numbers, columns, matrix, *refusal)
    if size != 4 or (matrix.is_cuda and num_envs < _MANY_ENVS):
        return partial(Launcher(_WRITE_BY_SIZE[size], matrix.device, fixed), (num_envs, width))
    gap = (matrix.stride(0) - width) * size
    is_apart = matrix.is_cuda and (rows is not None or gap >= _APART)
    count = lanes.lanes(matrix.device)
    launch = Launcher(_write_many, matrix.device, (*fixed, num_envs, int(is_apart), 0))
    return partial(launch, (-(-num_envs // count), count))


def last_occurrence(
    ids: torch.Tensor, num_envs: int, refusals: Refusals, code: int
) -> torch.Tensor:
    """Return each env's last place in `ids`, or -1, and refuse ids that are out of range."""
    source = ids.new_full((num_envs,), -1)
    shared_launcher(_last_occurrence, ids.device)((len(ids),), ids, source, code, refusals.mailbox)
    return source
