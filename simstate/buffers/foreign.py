"""Views of another simulator's memory, and the scopes in which they take compact values.

They use the writers that a scene's views use. They differ in where an env's value lies: in any row
or in none, and maybe in several tensors.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
import warp as wp
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.refusals import Refusals
from simstate.buffers.rows import Rows
from simstate.buffers.selection import as_mask
from simstate.buffers.view import View
from simstate.compute.locking import LOCK
from simstate.compute.tensors import addresses_of, as_tensor, from_warp

_serials = itertools.count()


class Order(NamedTuple):
    """The envs that the rows of a compact value are for.

    Attributes:
        ranks: The running count of those envs, whose last entry is therefore their number.
        count_on_host: That number, if the host knows it without waiting for the device.
        serial: A number that grows with each new order, so that the innermost has the largest.
    """

    ranks: Tensor
    count_on_host: int | None
    serial: int

    @classmethod
    def of(cls, mask: Tensor, as_given: Tensor) -> Order:
        """Return the order of a mask on the device, which may have been given on the host."""
        count = int(as_given.count_nonzero()) if as_given.is_cpu else None
        return cls(mask.cumsum(0), count, next(_serials))


class ForeignContext(WriteContext):
    """What the views of another simulator's buffer share.

    Attributes:
        order: The envs that the rows of a value are for, while values are compact.
        selected: What errors call one of those envs.
    """

    def __init__(
        self, device: torch.device, backend: str, selected: str = "true entry of only()'s mask"
    ) -> None:
        super().__init__(device, backend)
        self.selected = selected
        self.order: Order | None = None

    @contextmanager
    def compact(self, mask: Any) -> Iterator[None]:
        """Do what `only` does, and take values with one row for each true entry of `mask`."""
        given = as_tensor(mask, what="mask")
        mask = as_mask(given, self.batch_sizes, self.device)
        with self.confined(mask.clone(), Order.of(mask, given)):
            yield

    @contextmanager
    def confined(self, scope: Tensor, order: Order | None) -> Iterator[None]:
        """Narrow the scope to a mask, which is not copied, and keep the innermost order."""
        with LOCK:
            outer_scope = self.scope
            outer_order = self.order
            if outer_scope is not None and len(scope) != len(outer_scope):
                raise ValueError(
                    f"only() was given masks of {len(outer_scope)} and of {len(scope)} envs; "
                    "give each one entry per env"
                )
            self.scope = scope if outer_scope is None else scope & outer_scope
            if order and not (outer_order and outer_order.serial > order.serial):
                self.order = order
            try:
                yield
            finally:
                self.scope = outer_scope
                self.order = outer_order


class Piece(NamedTuple):
    """Some columns of a `(rows, k)` tensor, in the order that a value has them, or else all."""

    matrix: Tensor
    columns: Sequence[int] | None = None


class ForeignView(View):
    """A view whose value for env `i` is row `rows[i]` of each of its pieces, side by side.

    `also_within` is a second context whose scope confines the writes, as that of an articulation's
    joints does for its root.
    """

    context: ForeignContext

    def __init__(
        self,
        context: ForeignContext,
        name: str,
        pieces: Sequence[Piece],
        rows: Rows,
        also_within: ForeignContext | None = None,
    ) -> None:
        widths = [x.matrix.shape[1] if x.columns is None else len(x.columns) for x in pieces]
        shape = (sum(widths),)
        super().__init__(context, name, pieces[0].matrix, row_shape=shape, num_envs=len(rows))
        self._rows = rows
        self._also_within = also_within
        starts = itertools.accumulate(widths, initial=0)
        self._spans = [slice(*edges) for edges in itertools.pairwise(starts)]
        self._storages = {addresses_of(piece.matrix) for piece in pieces}
        self._scattered = rows if rows.span is None else None
        with torch.inference_mode(False):
            self._blocks = [self._block_of(piece) for piece in pieces]

    def subset(self, columns: Sequence[int]) -> ForeignView:
        pieces = [Piece(self.matrix, columns)]
        return ForeignView(self.context, self.name, pieces, self._rows, self._also_within)

    def peek(self) -> Tensor:
        return self.read()

    def read(self) -> Tensor:
        parts = []
        with LOCK:
            for matrix, columns in self._blocks:
                part = matrix if self._scattered is None else self._scattered.read(matrix)
                parts.append(part if columns is None else part.index_select(1, columns))
            if len(parts) > 1:
                return torch.cat(parts, dim=1)
            if parts[0] is matrix:
                return matrix.clone(memory_format=torch.contiguous_format)
        return parts[0]

    def write(self, value: Any, mask: Any = None, env_ids: Any = None) -> None:
        with LOCK:
            if (other := self._also_within) is None or other.scope is None:
                self._write(value, mask, env_ids)
            else:
                with self.context.confined(other.scope, other.order):
                    self._write(value, mask, env_ids)

    def _place(self, value: Any, mask: Tensor | None, env_ids: Any) -> None:
        context = self.context
        if (order := context.order) is None or env_ids is not None:
            super()._place(value, mask, env_ids)
            return
        value = as_tensor(value, context.device, self._dtype, what=self.name)
        shape = value.shape
        if shape in (self.row_shape, (1, self._width)):
            super()._place(value, mask, None)
            return
        meaning = f"one per {context.selected}"
        if (count := order.count_on_host) is None:
            if shape[1:] != self.row_shape and shape != (0,):
                raise ValueError(
                    f"{self.name} takes one row of shape {self.row_shape}, or {meaning}, "
                    f"got {tuple(shape)}"
                )
            count = shape[0]  # for the kernel to check
        value = self._as_rows(value, count, meaning)
        if self._width:
            self._compact_writer(value, mask, order.ranks, context.scope)

    def _overlaps(self, value: Tensor) -> bool:
        """Compare whole storages, since two tensors over foreign memory need not share one."""
        storage = value.untyped_storage()
        start = storage.data_ptr()
        for each in self._storages:  # any() would add a twentieth to the time of a write
            if start < each.stop and each.start < start + storage.nbytes():
                return True
        return False

    @cached_property
    def _compact_writer(self) -> Callable[..., None]:
        refusals = self.context.refusals
        before = f"{self.name} takes one row, or one per {self.context.selected}, which made "
        code = refusals.code(ValueError, before, " rows; it got another number", "all its rows")
        return self._make_writer((refusals, code))

    def _make_writer(self, miscount: tuple[Refusals, int] | None = None) -> Callable[..., None]:
        make = self._backend.make_writer
        writers = [make(*block, self._scattered, miscount) for block in self._blocks]
        if len(writers) == 1:
            return writers[0]
        spans = self._spans

        def write_each(values: Tensor, mask: Any, source: Any, scope: Any) -> None:
            for writer, span in zip(writers, spans, strict=True):
                writer(values[:, span], mask, source, scope)

        return write_each

    def _block_of(self, piece: Piece) -> tuple[Tensor, Tensor | None]:
        """Return a piece's matrix and columns as a writer takes them."""
        matrix = piece.matrix if self._rows.span is None else piece.matrix[self._rows.span]
        if piece.columns is None:
            return matrix, None
        return matrix, as_tensor(piece.columns, matrix.device, torch.int64)


def adopt(memory: Any, what: str) -> Tensor:
    """Return a float32 tensor or Warp array as a tensor that can be written, without a copy."""
    tensor = from_warp(memory) if isinstance(memory, wp.array) else memory
    if not isinstance(tensor, Tensor) or tensor.dtype != torch.float32:
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{what} must be a float32 torch tensor or Warp array, got {found}")
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    if tensor.numel() and any(size > 1 and stride == 0 for size, stride in steps):
        raise ValueError(f"{what} is expanded, so its entries share memory; pass a real one")
    if not tensor.is_inference():
        return tensor.detach()
    with torch.inference_mode(False):  # outside which torch would refuse to write the tensor
        return torch.from_dlpack(tensor)
