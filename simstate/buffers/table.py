"""Many `(num_envs, ...)` tensors as one matrix of 32-bit words, which one launch reads or writes.

Kernels find each word through a table of addresses, so the tensors must never be rebound.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import warp as wp
from torch import Tensor

from simstate.compute import lanes
from simstate.compute.launch import MODULE, Launcher

wp.set_module_options(MODULE)


class Part(NamedTuple):
    """One tensor's share of a row. An element of 8 bytes takes two words, and any other one."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]  # of one row

    @property
    def width(self) -> int:
        """The number of words that the part takes in a row."""
        return math.prod(self.shape) * (2 if self.dtype.itemsize == 8 else 1)

    @property
    def stored_as(self) -> np.dtype:
        """The dtype of its elements in a row, where narrow ones are widened to int32."""
        return self.dtype if self.dtype.itemsize >= 4 else np.dtype(np.int32)


@dataclass(frozen=True)
class Layout:
    """The parts of a row, sorted by name so that the same parts always have the same layout."""

    parts: tuple[Part, ...]

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray]) -> Layout:
        """Return the layout of some named `(n, ...)` arrays."""
        return cls(tuple(Part(k, arrays[k].dtype, arrays[k].shape[1:]) for k in sorted(arrays)))

    @cached_property
    def width(self) -> int:
        """The number of words in a row."""
        return sum(part.width for part in self.parts)

    @cached_property
    def spans(self) -> dict[str, range]:
        """The columns of each part, by its name."""
        spans = {}
        start = 0
        for part in self.parts:
            spans[part.name] = range(start, start + part.width)
            start += part.width
        return spans

    def columns(self, keep: Callable[[str], bool]) -> list[int]:
        """Return the columns of the parts whose names pass `keep`."""
        return [word for name, span in self.spans.items() if keep(name) for word in span]

    def only(self, names: Container[str]) -> Layout:
        """Return the layout of just the parts `names`."""
        return Layout(tuple(part for part in self.parts if part.name in names))

    def split(self, rows: np.ndarray, names: Container[str] | None = None) -> dict[str, np.ndarray]:
        """Unpack copies of the parts `names`, or of all, from int32 `rows` of `(..., width)`."""
        arrays = {}
        for part in self.parts if names is None else self.only(names).parts:
            span = self.spans[part.name]
            words = rows[..., span.start : span.stop].copy()
            values = words.view(part.stored_as).astype(part.dtype, copy=False)
            arrays[part.name] = values.reshape(*rows.shape[:-1], *part.shape)
        return arrays

    def join(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """Pack an `(n, ...)` array for each part into int32 rows of shape `(n, width)`."""
        blocks = []
        for part in self.parts:
            values = np.ascontiguousarray(arrays[part.name], part.stored_as)
            blocks.append(values.reshape(len(values), math.prod(part.shape)).view(np.int32))
        return np.concatenate(blocks, axis=1)

    def differences(self, other: Layout) -> list[str]:
        """Return the names of the parts that only one layout has, or that differ in form."""
        return sorted({part.name for part in set(self.parts) ^ set(other.parts)})


# What is known of a word: where env 0 has it, the bytes to the next env's, whether it is one byte
# in memory, and its column in a row.
ADDRESS, STRIDE, IS_BYTE, COLUMN = range(4)
VALUE = COLUMN  # which takes the column's place in the rows that `fill` reads


@wp.func
def _address(word: wp.array[wp.int64], env: int) -> wp.uint64:
    return wp.uint64(word[ADDRESS] + wp.int64(env) * word[STRIDE])


@wp.func
def load_whole(word: wp.array[wp.int64], env: int) -> int:
    """Return an env's value of a word that is known not to be a byte."""
    return wp.array(ptr=_address(word, env), shape=(1,), dtype=int)[0]


@wp.func
def load(word: wp.array[wp.int64], env: int) -> int:
    """Return an env's value of a word, which is described by a row of `Table.words`."""
    if word[IS_BYTE] != wp.int64(0):
        return int(wp.array(ptr=_address(word, env), shape=(1,), dtype=wp.uint8)[0])
    return load_whole(word, env)


@wp.func
def put(word: wp.array[wp.int64], env: int, value: int) -> None:
    """Store an env's value of a word, which is described by a row of `Table.words`."""
    if word[IS_BYTE] != wp.int64(0):
        byte = wp.array(ptr=_address(word, env), shape=(1,), dtype=wp.uint8)
        byte[0] = wp.uint8(value)
    else:
        whole = wp.array(ptr=_address(word, env), shape=(1,), dtype=int)
        whole[0] = value


@wp.func
def fill(words: wp.array2d[wp.int64], env: int, lane: int) -> None:
    """Store this lane's share of the values of `Table.filling` in an env."""
    for word in range(lane, words.shape[0], lanes.count()):
        put(words[word], env, int(words[word, VALUE]))


@wp.func
def scan(words: wp.array2d[wp.int64], limits: wp.array2d[int], env: int, lane: int) -> int:
    """Return the OR of the flags of this lane's floats whose size reaches their limit.

    A row of `limits` is the `bits_of` a limit, and a flag. Without its sign, a float orders as its
    bits do, and NaN lies above infinity.
    """
    found = wp.int32(0)
    for word in range(lane, words.shape[0], lanes.count()):
        is_bad = load_whole(words[word], env) & 0x7FFFFFFF >= limits[word, 0]
        found = found | wp.where(is_bad, limits[word, 1], 0)
    return found


@wp.func
def any_outside(
    words: wp.array2d[wp.int64], ends: wp.array2d[wp.int64], env: int, lane: int
) -> bool:
    """Tell whether one of this lane's int64s lies outside its half-open range.

    `words` has the first word of each, and a row of `ends` has its range.
    """
    found = wp.bool(False)
    for i in range(lane, words.shape[0], lanes.count()):
        value = wp.array(ptr=_address(words[i], env), shape=(1,), dtype=wp.int64)[0]
        found = found or value < ends[i, 0] or value >= ends[i, 1]
    return found


def bits_of(number: float) -> int:
    """Return the bits of a float32, as the int32 that a table holds."""
    return int(np.float32(number).view(np.int32))


@wp.kernel
def _gather(
    rows_out: wp.array2d[int], envs_in: wp.array[wp.int64], words_in: wp.array2d[wp.int64]
) -> None:
    row, word = wp.tid()
    env = row
    if envs_in:
        env = int(envs_in[row])
    rows_out[row, word] = load(words_in[word], env)


@wp.kernel
def _scatter(rows_in: wp.array2d[int], words_in: wp.array2d[wp.int64]) -> None:
    env, word = wp.tid()
    put(words_in[word], env, rows_in[env, int(words_in[word, COLUMN])])


class Table:
    """Named `(num_envs, ...)` tensors, seen as one row of 32-bit words for each env.

    They may have any strides, and elements of 1, 4 or 8 bytes. Empty ones are left out.
    """

    def __init__(self, tensors: Mapping[str, Tensor], num_envs: int, device: torch.device) -> None:
        self.tensors = {name: tensor for name, tensor in tensors.items() if tensor.numel()}
        self.num_envs = num_envs
        self.device = device
        parts = (_part(name, self.tensors[name]) for name in sorted(self.tensors))
        self.layout = Layout(tuple(parts))
        self._words = np.zeros((self.layout.width, 4), np.int64)
        for name, span in self.layout.spans.items():
            self._words[span, :COLUMN] = _locate(self.tensors[name])
        self._words[:, COLUMN] = range(self.layout.width)
        self._gather = Launcher(_gather, device, fixed=(self.words(),))

    def words(self, keep: Callable[[str], bool] = lambda name: True) -> Tensor:
        """Describe each word of the parts whose names pass `keep`, for `load` and `put`."""
        return torch.from_numpy(self._words[self.layout.columns(keep)]).to(self.device)

    def read(self, envs: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """Return the int32 rows of all envs, or of those at the valid int64 positions `envs`."""
        shape = (self.num_envs if envs is None else len(envs), self.layout.width)
        if out is None:
            out = torch.empty(shape, dtype=torch.int32, device=self.device)
        self._gather(shape, out, envs)
        return out

    def filling(self) -> Tensor:
        """Describe every word together with the value that env 0 has now, for `fill`."""
        words = self.words()
        words[:, VALUE] = self.read(words.new_zeros(1))[0]
        return words

    def writer(self, keep: Callable[[str], bool]) -> Callable[[Tensor], None]:
        """Make a function that takes every env's row, and writes the parts that pass `keep`."""
        words = self.words(keep)
        launch = Launcher(_scatter, self.device, fixed=(words,))
        return lambda rows: launch((self.num_envs, len(words)), rows)


def _part(name: str, tensor: Tensor) -> Part:
    dtype = torch.empty(0, dtype=tensor.dtype, device="cpu").numpy().dtype
    return Part(name, dtype, tuple(tensor.shape[1:]))


def _locate(tensor: Tensor) -> np.ndarray:
    """Return the `ADDRESS`, `STRIDE` and `IS_BYTE` of each word of a tensor's row."""
    size = tensor.element_size()
    addresses = np.array(tensor.data_ptr(), np.int64)
    for length, stride in zip(tensor.shape[1:], tensor.stride()[1:], strict=True):
        addresses = np.add.outer(addresses, size * stride * np.arange(length))
    addresses = np.add.outer(addresses, np.arange(0, size, 4)).ravel()
    return np.stack(np.broadcast_arrays(addresses, size * tensor.stride(0), size == 1), axis=1)
