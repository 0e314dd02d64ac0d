"""Copies of a fixed list of tensors in one launch, where `clone` takes a launch for each."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
import warp as wp
from torch import Tensor

from simstate.compute.launch import MODULE, Launcher

wp.set_module_options(MODULE)

_PER_LAUNCH = 32
_THREADS = 256  # for a piece of a tensor. Each copies 8 bytes
_Addresses: TypeAlias = wp.types.vector(_PER_LAUNCH, wp.int64)  # type: ignore[valid-type]


@wp.func
def _bytes_at(address: wp.int64) -> wp.array[wp.uint8]:
    return wp.array(ptr=wp.uint64(address), shape=(8,), dtype=wp.uint8)


@wp.kernel
def _copy(targets: _Addresses, pieces_in: wp.array2d[wp.int64]) -> None:
    """Copy one piece of a tensor with each row of threads.

    A piece is its tensor's index, address and size in bytes, and the byte at which it starts.
    """
    index, thread = wp.tid()
    piece = pieces_in[index]
    offset = piece[3] + wp.int64(8 * thread)
    source = piece[1] + offset
    target = targets[int(piece[0])] + offset
    left = piece[2] - offset
    if left >= wp.int64(8):
        word = wp.array(ptr=wp.uint64(target), shape=(1,), dtype=wp.int64)
        word[0] = wp.array(ptr=wp.uint64(source), shape=(1,), dtype=wp.int64)[0]
    else:
        tail = _bytes_at(target)
        for i in range(int(left)):
            tail[i] = _bytes_at(source)[i]


class Copier:
    """A callable that returns new copies of some tensors, with one launch for every 32 of them.

    The tensors must be contiguous, on one device, and each at the start of its memory.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        self._launches = []
        for first in range(0, len(tensors), _PER_LAUNCH):
            group = slice(first, first + _PER_LAUNCH)
            pieces = [
                (index, tensor.data_ptr(), tensor.nbytes, start)
                for index, tensor in enumerate(tensors[group])
                for start in range(0, tensor.nbytes, 8 * _THREADS)
            ]
            table = torch.tensor(pieces, dtype=torch.int64, device=tensors[0].device).view(-1, 4)
            self._launches.append((Launcher(_copy, table.device, (table,)), len(pieces), group))

    def __call__(self) -> list[Tensor]:
        copies = [torch.empty_like(tensor) for tensor in self._tensors]
        for launch, pieces, group in self._launches:
            launch((pieces, _THREADS), [copy.data_ptr() for copy in copies[group]])
        return copies
