"""What the buffers of rigid bodies and of joints share."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from itertools import combinations
from typing import Any

from torch import Tensor

from simstate.buffers.foreign import ForeignContext
from simstate.buffers.rows import Rows
from simstate.compute.options import flag, resolve_backend, resolve_device


class ForeignBuffer:
    """Tensors of another simulator, by the quantity that each holds, with their rows in step."""

    def __init__(self, parts: Mapping[str, Tensor], backend: str | None) -> None:
        _check_parts(parts)
        first = next(iter(parts.values()))
        self._total = len(first)
        self._context = ForeignContext(resolve_device(first.device), resolve_backend(backend))
        self._checked = {self._context: None}  # an ordered set

    def only(self, mask: Any, *, compact: bool = False) -> AbstractContextManager[None]:
        """Confine the writes inside a `with` block to some envs.

        Args:
            mask: A bool for each env, of shape `(num_envs,)`, true where writes may land.
            compact: Whether a value has one row for each true entry of `mask`, in the order of the
                envs, in place of one for each env. One row still goes to them all. A value of
                another length writes nothing. If `mask` is on a GPU only the GPU sees that, so the
                error comes from `check` or from a later write.
        """
        return self._context.compact(mask) if flag("compact", compact) else self._context.only(mask)

    def check(self) -> None:
        """Wait for the device, and raise for a bad id or length that only it has seen.

        A later write raises the same error, once the device has run the bad one.
        """
        for context in self._checked:
            context.refusals.poll(wait=True)

    def _rows(self, rows: Any) -> Rows:
        return Rows(rows, self._total, self._context.device)


def shape_hint(tensor: Tensor) -> str:
    """Say how to get a matrix from Newton's array with an axis for a world's articulations."""
    return "; of each world's articulations, pick one with array[:, i]" * (tensor.ndim == 3)


def _check_parts(parts: Mapping[str, Tensor]) -> None:
    for (name, part), (other_name, other) in combinations(parts.items(), 2):
        both = f"{name} and {other_name}"
        if part.device != other.device:
            raise ValueError(f"{both} must be on one device, got {part.device} and {other.device}")
        if len(part) != len(other):
            raise ValueError(f"{both} must have the same rows, got {len(part)} and {len(other)}")
        if part.numel() and not _first_row(part).isdisjoint(_first_row(other)):
            raise ValueError(f"{both} share memory; give each its own tensor or columns")


def _first_row(part: Tensor) -> set[int]:
    """Return the address of each entry in a part's first row."""
    step = part.stride(1) * part.element_size()
    return {part.data_ptr() + column * step for column in range(part.shape[1])}
