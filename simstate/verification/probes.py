"""Runs one torch op again on copies of its arguments, to see whether it treats rows alike."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import Tensor

from simstate.compute.torch_private import tree_leaves, tree_map_only

_MOST_ROWS_ALONE = 41


class Probe:
    """A tensor's first axis of size `num_envs` is taken to be that of the envs."""

    def __init__(self, op: Any, args: Any, kwargs: Any, num_envs: int) -> None:
        self._op = op
        self._arguments = (args, kwargs)
        self._num_envs = num_envs

    def fault(self) -> str | None:
        with suppress(RuntimeError, IndexError, ValueError):  # an op may not take what was changed
            results = self._run(lambda x: x)
            if not all(map(_same, results, self._run(lambda x: x))):
                return "gives other bits when it is run twice"
            inputs = _tensors(self._arguments)
            if all(self._axis(x) is None for x in inputs):
                return None
            if any(self._mixes(results, row) for row in (1, self._num_envs - 1)):
                return "mixes the rows of different envs"
            rows = range(min(self._num_envs, _MOST_ROWS_ALONE))
            has_no_indices = all(x.is_floating_point() for x in inputs)
            if has_no_indices and any(self._differs_alone(results, row) for row in rows):
                return "gives a row other bits in a batch of another size"
        return None

    def _mixes(self, results: list[Tensor], row: int) -> bool:
        """With every env a copy of one, that env's result must stay, as must a result for all."""
        copies = self._run(lambda x: self._row(x, row).expand_as(x))
        return any(
            not _same(self._row(old, row), self._row(new, row))
            for old, new in zip(results, copies, strict=False)
            if old.shape == new.shape and not self._is_folded(old)
        )

    def _differs_alone(self, results: list[Tensor], row: int) -> bool:
        rows = [self._row(result, row) for result in results]
        pairs = zip(rows, self._run(lambda x: self._row(x, row)), strict=False)
        return any(old.shape == new.shape and not _same(old, new) for old, new in pairs)

    def _run(self, change: Callable[[Tensor], Tensor]) -> list[Tensor]:
        args, kwargs = tree_map_only(Tensor, lambda x: change(x).clone(), self._arguments)
        return _tensors(self._op(*args, **kwargs))

    def _axis(self, tensor: Tensor) -> int | None:
        return tensor.shape.index(self._num_envs) if self._num_envs in tensor.shape else None

    def _row(self, tensor: Tensor, row: int) -> Tensor:
        axis = self._axis(tensor)
        return tensor if axis is None else tensor.narrow(axis, row, 1)

    def _is_folded(self, tensor: Tensor) -> bool:
        """Whether the envs share an axis with something else, as after a reshape."""
        return self._axis(tensor) is None and any(x % self._num_envs == 0 for x in tensor.shape)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
