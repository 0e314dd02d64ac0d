"""A view whose rows hold quaternions, which it scales to unit length as they are written."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import warp as wp
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.refusals import refuse
from simstate.buffers.view import View
from simstate.buffers.write_warp import look_up, source_of
from simstate.compute.launch import EXACT_MODULE, Launcher
from simstate.compute.tensors import as_tensor
from simstate.compute.unfused import Access, unfused
from simstate.geometry.fused import length_to_remove, quaternion_at
from simstate.geometry.pose import Pose

wp.set_module_options(EXACT_MODULE)

# What a quaternion is, from best to worst.
_UNIT = 0
_SCALED = 1
_ZERO = 2


@wp.func
def _kind_of(q: wp.vec4) -> int:
    """Tell whether a quaternion can be stored as it is, must be scaled, or is zero."""
    kind = wp.where(length_to_remove(q) == 1.0, _UNIT, _SCALED)
    return wp.where(wp.dot(q, q) == 0.0, _ZERO, kind)


@wp.func
def _worst_kind(row: wp.array[float], start: int, starts: wp.array[int]) -> int:
    """Return the worst kind among a row's quaternions.

    `start` repeats the first of `starts`, so that a pose need not wait for that load.
    """
    kind = _kind_of(quaternion_at(row, start))
    for i in range(1, starts.shape[0]):
        kind = wp.max(kind, _kind_of(quaternion_at(row, starts[i])))
    return kind


@wp.func
def _scaled(row: wp.array[float], column: int, starts: wp.array[int]) -> float:
    """Return one element of a row, normalised if it is part of a quaternion."""
    for i in range(starts.shape[0]):
        if column >= starts[i] and column < starts[i] + 4:
            return row[column] / length_to_remove(quaternion_at(row, starts[i]))
    return row[column]


@wp.kernel
def _write_elements(
    values_in: wp.array2d[float],
    mask_in: wp.array[wp.bool],
    source_in: wp.array[wp.int64],
    scope_in: wp.array[wp.bool],
    matrix_out: wp.array2d[float],
    start: int,
    starts_in: wp.array[int],
    columns_in: wp.array[wp.int64],
    code: int,
    mailbox_out: wp.array[wp.int64],
) -> None:
    """Write the selected rows with unit quaternions, and refuse those with a zero one.

    It has a thread for each element, which on a GPU is faster than a loop over the columns.
    """
    env, column = wp.tid()
    source = source_of(env, mask_in, source_in, scope_in)
    if source < 0:
        return
    value = wp.float32(values_in[source, column])
    kind = _worst_kind(values_in[source], start, starts_in)
    if kind != _UNIT:
        if kind == _ZERO:
            refuse(mailbox_out, code, wp.int64(env))
            return
        value = _scaled(values_in[source], column, starts_in)
    matrix_out[env, look_up(columns_in, column)] = value


@wp.kernel
def _write_rows(
    values_in: wp.array2d[float],
    mask_in: wp.array[wp.bool],
    source_in: wp.array[wp.int64],
    scope_in: wp.array[wp.bool],
    matrix_out: wp.array2d[float],
    is_unit_out: wp.array[wp.bool],
    start: int,
    starts_in: wp.array[int],
    columns_in: wp.array[wp.int64],
    code: int,
    mailbox_out: wp.array[wp.int64],
) -> None:
    """Do what `_write_elements` does, with a thread for each env.

    Without `matrix_out` it only refuses zero quaternions. With `is_unit_out`, it marks there the
    rows that need no scaling, and leaves them to the caller.
    """
    env = wp.tid()
    source = source_of(env, mask_in, source_in, scope_in)
    if is_unit_out:
        is_unit_out[env] = False
    if source < 0:
        return
    row = values_in[source]
    kind = _worst_kind(row, start, starts_in)
    if kind == _ZERO:
        refuse(mailbox_out, code, wp.int64(env))
    elif is_unit_out and kind == _UNIT:
        is_unit_out[env] = True
    elif matrix_out:
        for column in range(row.shape[0]):
            value = wp.float32(row[column])
            if kind == _SCALED:
                value = _scaled(row, column, starts_in)
            matrix_out[env, look_up(columns_in, column)] = value


class QuaternionView(View):
    """A view that normalises the quaternions in a written value, and refuses zero ones.

    `starts` has the first column of each quaternion in a value. A unit one keeps its bits.
    """

    def __init__(
        self,
        context: WriteContext,
        name: str,
        matrix: Tensor,
        starts: Sequence[int],
        columns: Sequence[int] | None = None,
    ) -> None:
        super().__init__(context, name, matrix, columns=columns)
        self._starts = starts
        self._is_on_gpu = matrix.is_cuda
        self._problem = f"{name} needs a quaternion that is not zero, and got zeros for env "

    def subset(self, columns: Sequence[int]) -> View:
        if not (starts := [i for i, column in enumerate(columns) if column in self._starts]):
            return super().subset(columns)
        return QuaternionView(self.context, self.name, self.matrix, starts, columns)

    @unfused(Access.WRITES_VIEW)
    def write(self, value: Any, mask: Any = None, env_ids: Any = None) -> None:
        value = value.raw_pose if isinstance(value, Pose) else value
        if self._is_on_gpu and not (isinstance(value, Tensor) and value.is_cuda):
            value = as_tensor(value, None, torch.float32, what=self.name)
            self.check(value, mask, env_ids)  # on a CPU the writer does it, and sooner
        super().write(value, mask, env_ids)

    def check(self, value: Tensor, mask: Any, env_ids: Any) -> None:
        if value.is_cpu and value.shape[-1:] == self.row_shape and self._zeros(value).any():
            zeros = self._zeros(self.preview(value, mask, env_ids)) & ~self._zeros(self.read())
            if zeros.any():
                raise ValueError(f"{self._problem}{int(zeros.nonzero()[0, 0])}")

    def _zeros(self, rows: Tensor) -> Tensor:
        """Return a mask of the rows that hold a zero quaternion."""
        zeros = [~rows[..., start : start + 4].any(dim=-1) for start in self._starts]
        return torch.stack(zeros).any(dim=0)

    def _make_writer(self) -> Callable[..., None]:
        """Make a writer that checks and normalises in a kernel.

        With the torch backend, the kernel leaves to torch the rows that it would only copy.
        """
        matrix = self.matrix
        refusals = self.context.refusals
        on_host = not self._is_on_gpu
        is_warp = self.context.backend == "warp"
        with torch.inference_mode(False):
            is_unit = None if is_warp else matrix.new_empty(self.num_envs, dtype=torch.bool)
            starts = as_tensor(self._starts, matrix.device, torch.int32)
        code = refusals.code(ValueError, self._problem)
        fixed = (self._starts[0], starts, self._columns, code, refusals.mailbox)
        if is_warp and not on_host:
            elements = Launcher(_write_elements, matrix.device, (matrix, *fixed))
            return partial(elements, (self.num_envs, self._width))
        launch = partial(Launcher(_write_rows, matrix.device, (is_unit, *fixed)), (self.num_envs,))
        copy = None if is_warp else super()._make_writer()

        def write(values: Tensor, mask: Any, source: Any, scope: Any) -> None:
            if on_host:  # where all is checked before anything is written
                launch(values, mask, source, scope, None)
                refusals.poll()
            launch(values, mask, source, scope, matrix)
            if copy is not None:
                copy(values, None, source, is_unit)

        return write
