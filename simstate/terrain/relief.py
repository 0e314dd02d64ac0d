"""Ground as a height field with boxes on it, which is how a terrain is made."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class Box(NamedTuple):
    """A block that covers the cells `[i0:i1, j0:j1]`, from below the ground up to `top` metres."""

    i0: int
    i1: int
    j0: int
    j1: int
    top: float


@dataclass
class Relief:
    """A height field, and the boxes that stand on it.

    A box is at least as high as the field beneath it. It meets the field only where that is level
    or hidden by the box, so that every wall stands between two level cells.

    Attributes:
        heights: The field's heights in metres at the corners of the cells, by x and then y.
        boxes: The boxes, which may overlap.
    """

    heights: np.ndarray
    boxes: list[Box] = field(default_factory=list)

    @classmethod
    def level(cls, along_x: int, along_y: int) -> "Relief":
        """Return level ground at zero, with so many cells."""
        return cls(np.zeros((along_x + 1, along_y + 1)))

    def place(self, part: "Relief", i: int, j: int) -> None:
        """Copy in a smaller relief, with its first cell at `[i, j]`."""
        along_x, along_y = part.heights.shape
        self.heights[i : i + along_x, j : j + along_y] = part.heights
        self.boxes += [Box(x.i0 + i, x.i1 + i, x.j0 + j, x.j1 + j, x.top) for x in part.boxes]

    def to_cells(self) -> np.ndarray:
        """Return each cell's four corner heights, as a `Surface` has them."""
        z = self.heights.astype(np.float32)
        cells = np.stack([z[:-1, :-1], z[1:, :-1], z[1:, 1:], z[:-1, 1:]], axis=-1)
        for box in sorted(self.boxes, key=lambda box: box.top):
            cells[box.i0 : box.i1, box.j0 : box.j1] = box.top
        return np.ascontiguousarray(cells)
