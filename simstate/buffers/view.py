"""One row per env in a flat buffer, and the one masked write that every setter goes through."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import torch

from simstate.buffers import write_torch, write_warp
from simstate.buffers.context import WriteContext
from simstate.buffers.selection import as_ids, as_mask
from simstate.compute.locking import LOCK
from simstate.compute.tensors import addresses_of, as_tensor, is_ready
from simstate.compute.unfused import Access, unfused
from simstate.geometry.pose import Pose


class View:
    """One value for each env in a flat buffer, which can be read and written under a mask.

    Env `i`'s value is `matrix[i, columns]`, shaped as `row_shape`. `columns` defaults to all of
    them, in order. `name` appears in error messages. A subclass that finds the values in another
    way gives `num_envs` and `row_shape`.
    """

    def __init__(
        self,
        context: WriteContext,
        name: str,
        matrix: torch.Tensor,
        *,
        columns: Sequence[int] | None = None,
        row_shape: tuple[int, ...] | None = None,
        num_envs: int | None = None,
    ) -> None:
        self.context = context
        self.name = name
        self.shape_hint = ""  # ends the error for a value of the wrong shape
        self.matrix = matrix
        self._dtype = matrix.dtype
        self._columns = None if columns is None else as_tensor(columns, matrix.device, torch.int64)
        self.num_envs = len(matrix) if num_envs is None else num_envs
        width = matrix.shape[1] if columns is None else len(columns)
        self.row_shape = (width,) if row_shape is None else row_shape
        self._width = math.prod(self.row_shape)
        self._mask_shape = (self.num_envs,)
        is_matrix = len(self.row_shape) == 1 and self._width
        self._usual_shape = (self.num_envs, self._width) if is_matrix else None
        self._backend: Any = write_warp if context.backend == "warp" else write_torch
        self._addresses = addresses_of(matrix)

    @classmethod
    def over(cls, context: WriteContext, name: str, tensor: torch.Tensor) -> View:
        """Make a view of all of a `(num_envs, ...)` tensor."""
        matrix = tensor.view(len(tensor), math.prod(tensor.shape[1:]))
        return cls(context, name, matrix, row_shape=tuple(tensor.shape[1:]))

    def subset(self, columns: Sequence[int]) -> View:
        """Make a view of some `columns`, in that order. This view must have them all."""
        return View(self.context, self.name, self.matrix, columns=columns)

    def refresh(self) -> None:
        """Bring `matrix` up to date with every write so far. A plain view always is."""

    def peek(self) -> torch.Tensor:
        """Return what `read` would, but maybe the live matrix: use it at once, and only read it."""
        is_whole = self._columns is None and len(self.row_shape) == 1
        return self.matrix if is_whole else self.read()

    def read(self) -> torch.Tensor:
        """Return a contiguous copy of the values, of shape `(num_envs, *row_shape)`."""
        with LOCK:
            if self._columns is None:
                values = self.matrix.clone(memory_format=torch.contiguous_format)
            else:
                values = self.matrix.index_select(1, self._columns)
        return values if len(self.row_shape) == 1 else values.view(self.num_envs, *self.row_shape)

    @unfused(Access.WRITES_VIEW)
    def write(self, value: Any, mask: Any = None, env_ids: Any = None) -> None:
        """Copy `value` into the selected envs. All is checked before anything is written."""
        with LOCK:
            self._write(value, mask, env_ids)

    def _write(self, value: Any, mask: Any, env_ids: Any) -> None:
        context = self.context
        if context.hook == "observe":
            raise RuntimeError(
                f"observe() wrote {self.name}, but it may run any number of times in a step; "
                "write in act(), evaluate() or reset() instead"
            )
        if context.stepper is None:
            context.refusals.poll()
        if mask is not None and env_ids is not None:
            raise ValueError(f"{self.name}: pass mask or env_ids, not both")
        scope = context.scope
        if scope is not None and scope.shape[0] != self.num_envs:
            raise ValueError(
                f"{self.name} has {self.num_envs} envs, but only() was given a mask of "
                f"{len(scope)}; give it one entry per env"
            )
        if isinstance(value, Pose):
            value = value.raw_pose
        if mask is not None and not is_ready(mask, context.device, torch.bool, self._mask_shape):
            mask = as_mask(mask, self._mask_shape, context.device)
        self._place(value, mask, env_ids)

    def _place(self, value: Any, mask: torch.Tensor | None, env_ids: Any) -> None:
        """Match the value's rows with the envs, and write them."""
        context = self.context
        source = None
        usual_shape = self._usual_shape if env_ids is None else None
        if not is_ready(value, context.device, self._dtype, usual_shape) or self._overlaps(value):
            value, mask, source = self._arrange(value, mask, env_ids)
            if not value.numel():
                return
        if context.stepper is not None:
            context.stepper.note_write()
        self._writer(value, mask, source, context.scope)

    def _overlaps(self, value: torch.Tensor) -> bool:
        """Tell whether a value may lie in the memory that is written."""
        return value.data_ptr() in self._addresses

    def check(self, value: torch.Tensor, mask: Any, env_ids: Any) -> None:
        """Raise if the host can see a bad value in a selected row. A plain view takes any."""

    def preview(self, value: Any, mask: Any, env_ids: Any) -> torch.Tensor:
        """Return what `read` would if the selected rows of `value` were copied in as they are."""
        rows = self.read()
        copy = View.over(self.context, self.name, rows)
        copy.shape_hint = self.shape_hint
        copy.write(value, mask, env_ids)
        return rows

    def _arrange(
        self, value: Any, mask: torch.Tensor | None, env_ids: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """Return the values as a matrix, the mask if one is still needed, and each env's row."""
        context = self.context
        value = as_tensor(value, context.device, self._dtype, what=self.name)
        source = None  # each env's row of the value, or -1, where that is not simply its own
        count = self.num_envs
        if env_ids is not None:
            ids = as_ids(env_ids, self.num_envs, context.device)
            count = len(ids)
            values = self._as_rows(value, count, "one per entry of env_ids")
            source = self._backend.last_occurrence(
                ids, self.num_envs, context.refusals, self._bad_id
            )
        elif mask is not None and self._has_other_row_count(value):
            count = int(mask.sum())  # the one form that waits for the device
            meaning = f"one per true entry of the mask, or {self.num_envs} for one per env"
            values = self._as_rows(value, count, meaning)
            source = torch.where(mask, mask.cumsum(0) - 1, -1)
            mask = None
        else:
            values = self._as_rows(value, count, "one per env")
        return values, mask, source

    @cached_property
    def _bad_id(self) -> int:
        """The code of the refusal of an env id that is out of range."""
        after = f", out of range for {self.num_envs} envs"
        return self.context.refusals.code(IndexError, f"env_ids of {self.name} holds ", after)

    @cached_property
    def _writer(self) -> Callable[..., None]:
        return self._make_writer()

    def _make_writer(self) -> Callable[..., None]:
        return self._backend.make_writer(self.matrix, self._columns)

    def _has_other_row_count(self, value: torch.Tensor) -> bool:
        """Tell whether `value` is neither one row nor one row per env."""
        shape = value.shape
        if len(shape) <= len(self.row_shape):
            return shape == (0,) and self._width > 0  # an empty list
        return shape[0] not in (1, self.num_envs)

    def _as_rows(self, value: torch.Tensor, count: int, meaning: str) -> torch.Tensor:
        """Return `value` as `(count, width)`, in memory that the write does not change."""
        if self._overlaps(value):
            value = value.clone()
        shape = value.shape
        row = self.row_shape
        if shape == (count, *row):
            return value if len(row) == 1 else value.reshape(count, self._width)
        if shape in (row, (1, *row)):
            return value.reshape(1, self._width).expand(count, -1)
        if count == 0 and shape == (0,):
            return value.reshape(0, self._width)
        raise ValueError(
            f"{self.name} takes one row of shape {row}, or rows of shape {(count, *row)} "
            f"({meaning}), got {tuple(shape)}{self.shape_hint}"
        )


class DerivedView(View):
    """A view of values that follow from the state, such as a link's pose or a sensor's reading.

    Every read first has the scene's stepper make `source` current.
    """

    def __init__(
        self, context: WriteContext, name: str, matrix: torch.Tensor, source: Hashable, **more: Any
    ) -> None:
        super().__init__(context, name, matrix, **more)
        assert context.stepper is not None
        self._stepper = context.stepper
        self._source = source

    def refresh(self) -> None:
        with self.context.lock:
            self._stepper.make_current(self._source)

    def peek(self) -> torch.Tensor:
        self.refresh()
        return super().peek()

    def read(self) -> torch.Tensor:
        with self.context.lock:
            self._stepper.make_current(self._source)
            return super().read()
