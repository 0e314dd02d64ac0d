"""How named arrays lie side by side in rows of 32-bit words."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np


class Part(NamedTuple):
    """An element of 8 bytes takes two words, and any other one."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]  # of one row

    @property
    def width(self) -> int:
        return math.prod(self.shape) * (2 if self.dtype.itemsize == 8 else 1)

    @property
    def stored_as(self) -> np.dtype:
        return self.dtype if self.dtype.itemsize >= 4 else np.dtype(np.int32)


@dataclass(frozen=True)
class Layout:
    """The parts are sorted by name, so the same parts always have the same layout."""

    parts: tuple[Part, ...]

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray]) -> Layout:
        return cls(tuple(Part(k, arrays[k].dtype, arrays[k].shape[1:]) for k in sorted(arrays)))

    @cached_property
    def width(self) -> int:
        return sum(part.width for part in self.parts)

    @cached_property
    def spans(self) -> dict[str, range]:
        spans, start = {}, 0
        for part in self.parts:
            spans[part.name] = range(start, start + part.width)
            start += part.width
        return spans

    def columns(self, keep: Callable[[str], bool]) -> list[int]:
        """The words of the parts whose names pass `keep`."""
        return [word for name, span in self.spans.items() if keep(name) for word in span]

    def only(self, names: Container[str]) -> Layout:
        return Layout(tuple(part for part in self.parts if part.name in names))

    def split(self, rows: np.ndarray, names: Container[str] | None = None) -> dict[str, np.ndarray]:
        """Copies of the parts `names`, or of all, from int32 `rows`, `(..., width)`."""
        arrays = {}
        for part in self.parts if names is None else self.only(names).parts:
            span = self.spans[part.name]
            words = rows[..., span.start : span.stop].copy()
            values = words.view(part.stored_as).astype(part.dtype, copy=False)
            arrays[part.name] = values.reshape(*rows.shape[:-1], *part.shape)
        return arrays

    def join(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """int32 rows, `(n, width)`."""
        blocks = []
        for part in self.parts:
            values = np.ascontiguousarray(arrays[part.name], part.stored_as)
            blocks.append(values.reshape(len(values), math.prod(part.shape)).view(np.int32))
        return np.concatenate(blocks, axis=1)

    def differences(self, other: Layout) -> list[str]:
        """The names of the parts that only one of the two has, or that differ in form."""
        return sorted({part.name for part in set(self.parts) ^ set(other.parts)})
