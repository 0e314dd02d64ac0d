"""The masked write in torch, which gives the same bits as `write_warp`.

Values are expanded to one row per env and merged with `where`. That needs no host sync, and
never reaches the broadcasting `index_put_`, which changes with torch's deterministic flag.
"""

import torch

from simstate.buffers.refusals import Refusals
from simstate.buffers.rows import Rows


class Writer:
    """A callable that writes values into some rows and columns of a matrix.

    Its arguments, and those of a call, are as `write_warp.make_writer` describes.
    """

    def __init__(
        self,
        matrix: torch.Tensor,
        columns: torch.Tensor | None,
        rows: Rows | None = None,
        miscount: tuple[Refusals, int] | None = None,
    ) -> None:
        self._matrix = matrix
        self._rows = rows
        self._miscount = miscount
        self._spread: tuple[torch.Tensor, torch.Tensor] | None = None
        if columns is not None:
            match = columns[:, None] == torch.arange(matrix.shape[1], device=matrix.device)
            # For each column of the matrix: whether it is written, and from which of the values.
            self._spread = match.any(dim=0), match.long().argmax(dim=0)

    def __call__(
        self,
        values: torch.Tensor,
        mask: torch.Tensor | None,
        source: torch.Tensor | None,
        scope: torch.Tensor | None,
    ) -> None:
        if source is not None and self._miscount is not None:
            refusals, code = self._miscount
            is_miscounted = source[-1:] != len(values)
            refusals.post(code, is_miscounted, source[-1:])
            if not len(values):
                return
            source = torch.where(is_miscounted, -1, source - 1)
        if source is not None:
            mask = _both(mask, source >= 0)
            values = values.index_select(0, source.clamp(min=0))
        selected = _both(mask, scope)
        if self._rows is not None and (envs := self._rows.envs) is not None:
            values = values.index_select(0, envs)
            selected = None if selected is None else selected.index_select(0, envs)
        if selected is not None:
            selected = selected[:, None]
        if self._spread is not None:
            written, source_columns = self._spread
            selected = _both(selected, written)
            values = values.index_select(1, source_columns)

        if self._rows is not None:
            rows = self._rows.taken
            if selected is not None:
                values = torch.where(selected, values, self._matrix.index_select(0, rows))
            self._matrix.index_copy_(0, rows, values.contiguous())
        elif selected is not None:
            torch.where(selected, values, self._matrix, out=self._matrix)
        else:
            self._matrix.copy_(values)


make_writer = Writer


def last_occurrence(
    ids: torch.Tensor, num_envs: int, refusals: Refusals, code: int
) -> torch.Tensor:
    """Return each env's last place in `ids`, or -1, and refuse ids that are out of range."""
    outside = (ids < -num_envs) | (ids >= num_envs)
    if ids.is_cuda:  # the host has checked the others
        refusals.post(code, outside, ids)
    slots = torch.where(outside, num_envs, ids % num_envs)  # one spare slot takes the bad ids
    places = torch.arange(len(ids), device=ids.device)
    return ids.new_full((num_envs + 1,), -1).scatter_reduce_(0, slots, places, "amax")[:-1]


def _both(a: torch.Tensor | None, b: torch.Tensor | None) -> torch.Tensor | None:
    return b if a is None else a if b is None else a & b
