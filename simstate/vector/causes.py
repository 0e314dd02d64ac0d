"""Numbers the places where a task can give a NaN, so that a kernel can say which one it found."""

import math
from collections.abc import Mapping

import numpy as np
import warp as wp

REWARD = 0  # Writes have the odd numbers, and the columns of an observation the other even ones.


@wp.func
def of_column(column: int) -> int:
    """The number of a column of an observation whose float tensors lie side by side."""
    return 2 + 2 * column


class Causes:
    """Turns a cause of `Fault.TASK` into a number, and that back into words.

    `shapes` has the shape of one env's row of each float tensor of the observation, by its path.
    """

    def __init__(self) -> None:
        self.shapes: Mapping[str, tuple[int, ...]] = {}
        self._writes: dict[tuple[str | None, str], int] = {}

    def of_write(self, hook: str | None, field: str) -> int:
        """The number of a write to `field` by `hook`, which is `None` outside the hooks."""
        return 1 + 2 * self._writes.setdefault((hook, field), len(self._writes))

    def describe(self, number: int) -> tuple[str, str]:
        """Says what happened, and at which index of an observation's tensor, if it has any."""
        if number == REWARD:
            return "evaluate() returned a reward that is not finite", ""
        if number % 2:
            hook, field = list(self._writes)[number // 2]
            writer = "code outside the hooks" if hook is None else f"{hook.partition('[')[0]}()"
            return f"{writer} wrote NaN to the field {field!r}", ""
        column = number // 2 - 1
        for path, shape in self.shapes.items():
            if column < math.prod(shape):
                index = ", ".join(map(str, np.unravel_index(column, shape) if shape else ()))
                return f"observe() returned NaN as {path}", index and f" at index {index}"
            column -= math.prod(shape)
        return "observe() returned NaN", ""
