"""A view of per-env physics, which refuses what the engine could not use."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import warp as wp
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.view import View
from simstate.compute.launch import shared_launcher
from simstate.compute.tensors import as_tensor

_LARGEST = torch.finfo(torch.float32).max

wp.set_module_options({"enable_backward": False})


@wp.kernel
def _find_good_rows(
    before_in: wp.array2d[float],
    after_in: wp.array2d[float],
    bounds_in: wp.array[float],
    good_out: wp.array[wp.bool],
    dropped_out: wp.array[wp.int64],
) -> None:
    """A value that did not change is good, such as the zero mass of a mere frame."""
    env = wp.tid()
    good_out[env] = True
    for i in range(after_in.shape[1]):
        value = after_in[env, i]
        if value != before_in[env, i] and not (value >= bounds_in[0] and value <= bounds_in[1]):
            good_out[env] = False
            wp.atomic_add(dropped_out, 0, wp.int64(1))
            return


@dataclass(frozen=True)
class Rule:
    """What a quantity may be."""

    least: float = -_LARGEST
    wanted: str | None = "finite"  # `None` checks nothing
    changes_inertia: bool = False

    def is_broken_by(self, values: Tensor) -> Tensor:
        return values.clamp(self.least, _LARGEST) != values


class Setting(View):
    """`refusals` has, for each column, why it cannot be written, or `None`."""

    def __init__(
        self,
        context: WriteContext,
        name: str,
        matrix: Tensor,
        columns: Sequence[int],
        rule: Rule,
        refusals: Sequence[str | None],
        row_shape: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__(context, name, matrix, columns=columns, row_shape=row_shape)
        self._places, self._rule, self._refusals = columns, rule, refusals
        self._refusal = next(filter(None, refusals), None)

    def subset(self, columns: Sequence[int]) -> "Setting":
        places, refusals = [self._places[i] for i in columns], [self._refusals[i] for i in columns]
        return Setting(self.context, self.name, self.matrix, places, self._rule, refusals)

    def write(self, value: Any, mask: Any = None, env_ids: Any = None) -> None:
        if self._refusal is not None:
            raise ValueError(self._refusal)
        if self._rule.wanted is not None:
            value, mask = self._screen(value, mask, env_ids)
            env_ids = None
        super().write(value, mask, env_ids)
        if self._rule.changes_inertia:
            self.context.inertia_is_unchanged = False

    def _screen(self, value: Any, mask: Any, env_ids: Any) -> tuple[Tensor, Tensor]:
        """Every env's row after the write, and which of them are good.

        It writes into a copy, so that only the values of the selected envs count.
        """
        given, before = as_tensor(value, dtype=torch.float32, what=self.name), self.read()
        rows, view = self._trial
        rows.copy_(before)
        view.write(given, mask, env_ids)
        if rows.is_cpu or (given.is_cpu and self._rule.is_broken_by(given).any()):
            self._refuse(rows, self._rule.is_broken_by(rows) & (rows != before))
        good = torch.empty(self.num_envs, dtype=torch.bool, device=rows.device)
        matrices = (x.view(self.num_envs, self._width) for x in (before, rows))
        bounds = as_tensor([self._rule.least, _LARGEST], rows.device, torch.float32)
        launch = shared_launcher(_find_good_rows, rows.device)
        launch((self.num_envs,), *matrices, bounds, good, self.context.dropped_physics)
        return rows, good

    def _refuse(self, rows: Tensor, broken: Tensor) -> None:
        if broken.any():
            raise ValueError(
                f"{self.name} must be {self._rule.wanted}, got {float(rows[broken][0]):g} "
                f"for env {int(broken.nonzero()[0, 0])}"
            )

    @cached_property
    def _trial(self) -> tuple[Tensor, View]:
        with torch.inference_mode(False):
            rows = self.matrix.new_zeros((self.num_envs, *self.row_shape))
            return rows, View.over(self.context, self.name, rows)
