"""A view of a per-env quantity, which refuses values that the engine could not use."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import warp as wp
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.refusals import refuse
from simstate.buffers.view import View
from simstate.buffers.write_warp import source_of
from simstate.compute.launch import MODULE, Launcher
from simstate.compute.tensors import CPU, as_tensor
from simstate.compute.unfused import Access, unfused

_LARGEST = torch.finfo(torch.float32).max

wp.set_module_options(MODULE)


@wp.kernel
def _validate(
    values_in: wp.array2d[float],
    mask_in: wp.array[wp.bool],
    source_in: wp.array[wp.int64],
    scope_in: wp.array[wp.bool],
    valid_out: wp.array[wp.bool],
    matrix_in: wp.array2d[float],
    columns_in: wp.array[wp.int64],
    least: float,
    most: float,
    is_whole: int,
    in_pairs: int,
    code: int,
    mailbox_out: wp.array[wp.int64],
) -> None:
    """Mark the selected envs whose row is valid, and refuse the other selected ones.

    A value that does not change is valid, such as the zero mass of a mere frame.
    """
    env = wp.tid()
    source = source_of(env, mask_in, source_in, scope_in)
    valid_out[env] = source >= 0
    if source < 0:
        return
    for i in range(columns_in.shape[0]):
        value = values_in[source, i]
        before = matrix_in[env, int(columns_in[i])]
        is_good = value >= least and value <= most and (is_whole == 0 or value == wp.floor(value))
        is_reversed = in_pairs != 0 and value < values_in[source, i & ~1]
        if is_reversed or (value != before and not is_good):
            valid_out[env] = False
            refuse(mailbox_out, code, wp.int64(env))
            return


@dataclass(frozen=True)
class Rule:
    """The values that a quantity may take.

    Attributes:
        least: The smallest value. All must also be finite.
        wanted: The rule as an error words it. `None` checks nothing.
        most: The largest value.
        is_whole: Whether only whole numbers will do.
        in_pairs: Whether the values come as pairs, of which the second must not be the smaller.
        changes_inertia: Whether the engine must derive its constants again after a write.
        around: Returns a block that each write runs inside of, to change what follows from it.
    """

    least: float = -_LARGEST
    wanted: str | None = "finite"  # `None` checks nothing
    most: float = _LARGEST
    is_whole: bool = False
    in_pairs: bool = False
    changes_inertia: bool = False
    around: Callable[[], AbstractContextManager[None]] = nullcontext

    def is_broken_by(self, values: Tensor) -> Tensor:
        """Return a mask of the values that are out of range or NaN, or that should be whole."""
        allowed = values.clamp(self.least, self.most)
        return (allowed.floor() if self.is_whole else allowed) != values

    def is_reversed_in(self, values: Tensor) -> Tensor:
        """Return a mask of the values that are smaller than the first of their pair."""
        if self.in_pairs and values.shape[-1:] == (2,):
            return values < values[..., :1]
        return torch.zeros_like(values, dtype=torch.bool)


class CheckedView(View):
    """A view whose written values must keep to a `Rule`.

    `read_only_reasons` has, for each column, why it cannot be written, or `None`.
    """

    def __init__(
        self,
        context: WriteContext,
        name: str,
        matrix: Tensor,
        columns: Sequence[int],
        rule: Rule,
        read_only_reasons: Sequence[str | None],
        row_shape: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__(context, name, matrix, columns=columns, row_shape=row_shape)
        self._column_list = columns
        self._rule = rule
        self._read_only_reasons = read_only_reasons
        self._read_only_reason = next(filter(None, read_only_reasons), None)

    def subset(self, columns: Sequence[int]) -> "CheckedView":
        """Make a view of some entries along the first axis of a row, in that order."""
        width = math.prod(self.row_shape[1:])
        places = [width * i + k for i in columns for k in range(width)]
        chosen = [self._column_list[i] for i in places]
        reasons = [self._read_only_reasons[i] for i in places]
        shape = (len(columns), *self.row_shape[1:])
        return CheckedView(self.context, self.name, self.matrix, chosen, self._rule, reasons, shape)

    @unfused(Access.WRITES_VIEW)
    def write(self, value: Any, mask: Any = None, env_ids: Any = None) -> None:
        if self._read_only_reason is not None:
            raise ValueError(self._read_only_reason)
        if self._rule.wanted is not None:
            on_host = CPU if self.matrix.is_cpu else None
            value = as_tensor(value, on_host, torch.float32, what=self.name)
            self.check(value, mask, env_ids)
        super().write(value, mask, env_ids)
        if self._rule.changes_inertia and self.context.stepper is not None:
            self.context.stepper.note_inertia_write()

    def check(self, value: Tensor, mask: Any, env_ids: Any) -> None:
        rule = self._rule
        if not value.is_cpu:
            return
        is_reversed = rule.in_pairs and rule.is_reversed_in(value).any()
        if not (is_reversed or rule.is_broken_by(value).any()):
            return
        rows = self.preview(value, mask, env_ids)
        broken = (rule.is_broken_by(rows) & (rows != self.read())) | rule.is_reversed_in(rows)
        if broken.any():
            raise ValueError(
                f"{self.name} must be {self._rule.wanted}, got {float(rows[broken][0]):g} "
                f"for env {int(broken.nonzero()[0, 0])}"
            )

    def _make_writer(self) -> Callable[..., None]:
        """Make a writer that drops and reports bad rows, which the host may not have seen."""
        write = super()._make_writer()
        device = self.matrix.device
        if self._rule.wanted is None:
            return write
        refusals = self.context.refusals
        code = refusals.code(
            ValueError, f"{self.name} must be {self._rule.wanted}, and is not for env "
        )
        rule = self._rule
        bounds = (rule.least, rule.most, int(rule.is_whole), int(rule.in_pairs))
        fixed = (self.matrix, self._columns, *bounds, code, refusals.mailbox)
        validate = Launcher(_validate, device, fixed)
        num_envs = self.num_envs

        def validate_and_write(values: Tensor, mask: Any, source: Any, scope: Any) -> None:
            valid = torch.empty(num_envs, dtype=torch.bool, device=device)
            validate((num_envs,), values, mask, source, scope, valid)
            with rule.around():
                write(values, None, source, valid)

        return validate_and_write
