"""The row that each env has in another simulator's buffer, if it has one."""

from typing import Any

import torch

from simstate.compute.tensors import CPU, as_tensor, is_integer

ABSENT = -1


class Rows:
    """Each env's row among the `total` rows of a buffer, checked and brought to its device.

    Attributes:
        numbers: Each env's row, or `ABSENT`, of shape `(num_envs,)`.
        present: A mask of the envs that have a row.
        envs: The positions of those envs, or `None` if that is all of them.
        taken: The rows of those envs.
        span: The rows as a slice, if they are evenly spaced. A write then need not load them.
    """

    def __init__(self, rows: Any, total: int, device: torch.device) -> None:
        self.total = total
        with torch.inference_mode(False):
            numbers = _checked(as_tensor(rows, CPU, what="rows"), total)
            present = numbers != ABSENT
            self.numbers = numbers.to(device, copy=True)
            self.present = present.to(device)
            self.envs = None if present.all() else present.nonzero()[:, 0].to(device)
            self.taken = self.numbers if self.envs is None else numbers[present].to(device)
        self.span = _as_slice(numbers) if self.envs is None else None

    def __len__(self) -> int:
        return len(self.numbers)

    def read(self, matrix: torch.Tensor) -> torch.Tensor:
        """Return a copy of each env's row of `matrix`, with zeros for an env that has none."""
        if self.envs is None:
            return matrix.index_select(0, self.numbers)
        rows = matrix.index_select(0, self.numbers.clamp(min=0))
        return rows.masked_fill_(~self.present[:, None], 0)


def _checked(rows: torch.Tensor, total: int) -> torch.Tensor:
    if rows.ndim != 1 or len(rows) == 0:
        raise ValueError(f"rows must list one row per env, got shape {tuple(rows.shape)}")
    if not is_integer(rows):
        raise TypeError(f"rows must be integers, got {rows.dtype}")
    if total == 0:
        raise IndexError("the buffer has no rows")
    rows = rows.long()
    outside = rows[(rows < ABSENT) | (rows >= total)]
    if len(outside):
        raise IndexError(
            f"row {int(outside[0])} is out of range; use rows 0 to {total - 1}, "
            f"or {ABSENT} for an env that has none"
        )
    distinct, counts = rows[rows != ABSENT].unique(return_counts=True)
    if (counts > 1).any():
        repeated = int(distinct[counts > 1][0])
        raise ValueError(f"row {repeated} is repeated; give each env a distinct row")
    return rows


def _as_slice(rows: torch.Tensor) -> slice | None:
    step = int(rows[1] - rows[0]) if len(rows) > 1 else 1
    is_even = step > 0 and bool((rows.diff() == step).all())
    return slice(int(rows[0]), int(rows[-1]) + 1, step) if is_even else None
