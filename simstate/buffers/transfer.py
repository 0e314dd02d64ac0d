"""A write from rows of another layout into a table, which converts floats as it moves them."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
import warp as wp
from torch import Tensor

from simstate.buffers.table import COLUMN, Layout, Part, Table, put
from simstate.buffers.write_warp import source_of
from simstate.compute.launch import MODULE, Launcher

wp.set_module_options(MODULE)

# How a word is made. It is a constant, a copy, a float64 rounded, or half of a float32 widened.
_FILL, _COPY, _NARROW, _LOW_HALF, _HIGH_HALF = range(5)
_LEAVE = -1
# By the words of an element in the rows and in the table: each word's way, and which one it reads.
_WAYS = {
    (1, 1): [(_COPY, 0)],
    (2, 2): [(_COPY, 0), (_COPY, 1)],
    (2, 1): [(_NARROW, 0)],
    (1, 2): [(_LOW_HALF, 0), (_HIGH_HALF, 0)],
}


@wp.kernel
def _transfer(
    rows_in: wp.array2d[int],
    mask_in: wp.array[wp.bool],
    source_in: wp.array[wp.int64],
    scope_in: wp.array[wp.bool],
    selected_out: wp.array[wp.bool],
    words_in: wp.array2d[wp.int64],
    ways_in: wp.array[int],
) -> None:
    """Write one word in each thread. Its `COLUMN` is one of `rows_in`, or else the constant."""
    env, word = wp.tid()
    row = source_of(env, mask_in, source_in, scope_in)
    if selected_out and word == 0:
        selected_out[env] = row >= 0
    if row < 0:
        return
    way = ways_in[word]
    column = int(words_in[word, COLUMN])
    value = column
    if way != _FILL:
        value = rows_in[row, column]
    if way == _NARROW:
        low = wp.int64(wp.cast(value, wp.uint32))
        double = wp.cast(wp.int64(rows_in[row, column + 1]) << wp.int64(32) | low, wp.float64)
        value = wp.cast(wp.float32(double), wp.int32)
    elif way >= _LOW_HALF:
        bits = wp.cast(wp.float64(wp.cast(value, wp.float32)), wp.int64)
        value = wp.int32(bits >> wp.int64(32 * (way - _LOW_HALF)))
    put(words_in[word], env, value)


class Recipe(NamedTuple):
    """Where the elements of one part of a table come from.

    Attributes:
        default: One env's value, for the elements that `taken` lacks. `None` leaves those alone.
        taken: By an element's flat index, its index in the rows' part of the same name.
    """

    default: np.ndarray | None
    taken: Mapping[int, int]


class Transfer:
    """One launch that writes the parts of `table` that have a recipe, from rows of a `layout`.

    A part that is taken has the same dtype on both sides, or is float32 on one and float64 on the
    other.
    """

    def __init__(self, table: Table, layout: Layout, recipes: Mapping[str, Recipe]) -> None:
        written = table.layout.only(recipes)
        theirs = {part.name: part for part in layout.parts}
        columns = np.zeros(written.width, np.int32)
        ways = np.full(written.width, _LEAVE, np.int32)
        for part in written.parts:
            default, taken = recipes[part.name]
            span = written.spans[part.name]
            if default is not None:
                ways[span] = _FILL
                columns[span] = Layout((part,)).join({part.name: default[None]})[0]
            for index, their_index in taken.items():
                other = theirs[part.name]
                first = layout.spans[part.name].start + their_index * _words(other)
                place = span.start + index * _words(part)
                for i, (way, offset) in enumerate(_WAYS[_words(other), _words(part)]):
                    ways[place + i] = way
                    columns[place + i] = first + offset
        words = table.words(recipes.__contains__)
        words[:, COLUMN] = torch.from_numpy(columns).to(table.device)
        used = torch.from_numpy(ways != _LEAVE).to(table.device)
        fixed = (words[used], torch.from_numpy(ways).to(table.device)[used])
        self._launch = Launcher(_transfer, table.device, fixed)
        self._dim = (table.num_envs, len(fixed[0]))

    def __call__(
        self,
        rows: Tensor,
        mask: Tensor | None,
        source: Tensor | None,
        scope: Tensor | None,
        selected_out: Tensor | None = None,
    ) -> None:
        """Write as a `View`'s writer does, and mark the envs written in the bool `selected_out`."""
        self._launch(self._dim, rows, mask, source, scope, selected_out)


def _words(part: Part) -> int:
    return part.stored_as.itemsize // 4
