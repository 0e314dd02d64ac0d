"""Puts tensors back as they once were, for some envs."""

from collections.abc import Iterable

from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.view import View


class Defaults:
    """Remembers env 0 of each `(num_envs, ...)` tensor, as it is now."""

    def __init__(self, context: WriteContext, tensors: Iterable[Tensor]) -> None:
        self._rows = [
            (View.over(context, "default", tensor), tensor[0].clone())
            for tensor in tensors
            if tensor.numel()
        ]

    def restore(self, mask: Tensor) -> None:
        for view, row in self._rows:
            view.write(row, mask)
