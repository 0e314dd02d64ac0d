"""The hashes that a recording holds of states and of observations. Both are part of its format."""

from collections.abc import Mapping
from typing import Any

import torch
import warp as wp
from torch import Tensor

from simstate.compute.launch import MODULE, Launcher, shared_launcher
from simstate.vector.results import Transition, named_leaves

wp.set_module_options(MODULE)

_MULTIPLIER = wp.constant(wp.uint64(0x5851F42D4C957F2D))
_UNITS_PER_THREAD = 64
_LANES = 32


@wp.func
def _mix(state: wp.uint64) -> wp.uint64:
    """Scramble 64 bits, in a way that could be undone."""
    product = state * _MULTIPLIER
    return product ^ (product >> wp.uint64(32))


@wp.kernel
def _chain(
    rows_in: wp.array2d[wp.uint32], columns_in: wp.array[int], hash_out: wp.array[wp.uint64]
) -> None:
    """Hash some columns of each row.

    Each round is invertible, so rows that differ in one word never collide.
    """
    row = wp.tid()
    state = wp.uint64(1)
    for i in range(columns_in.shape[0]):
        state = _mix(state ^ wp.uint64(rows_in[row, columns_in[i]]))
    hash_out[row] = state


def hash_rows(rows: Tensor, columns: Tensor) -> Tensor:
    """Return an int64 hash of the `columns` of each of the contiguous int32 rows `(..., width)`."""
    hashes = rows.new_empty(rows.shape[:-1], dtype=torch.int64)
    launch = shared_launcher(_chain, rows.device)
    launch((hashes.numel(),), rows.flatten(0, -2), columns, hashes.view(-1))
    return hashes


@wp.kernel
def _add_terms(
    words_in: wp.array2d[wp.uint32],
    bytes_in: wp.array2d[wp.uint8],
    units: int,
    first_position: int,
    threads: int,
    hash_out: wp.array[wp.int64],
    envs_in: wp.array[wp.int64],
) -> None:
    """Add the terms of one thread's units to its env's hash. One of the two inputs is null."""
    row, thread = wp.tid()
    env = int(envs_in[row])
    total = wp.uint64(0)
    for i in range(thread, units, threads):
        term = wp.uint64(first_position + i) << wp.uint64(32)
        if words_in:
            term = term | wp.uint64(words_in[env, i])
        else:
            term = term | wp.uint64(bytes_in[env, i])
        total = total + _mix(_mix(_mix(term)))
    wp.atomic_add(hash_out, row, wp.int64(total))


class ObservationHasher:
    """A callable that hashes the rows `envs` of some tensors where they lie, and copies nothing.

    An env's units are the 32-bit words of its row of each tensor, in the order of their names, or
    the bytes of a row that is no whole number of words. Each unit is mixed with its position, from
    1, and the hash is the sum of those terms modulo 2**64. So threads may add them in any order,
    and rows that differ in one unit never collide.
    """

    def __init__(self, envs: Tensor) -> None:
        self._envs = envs
        self._launch = Launcher(_add_terms, envs.device, fixed=(envs,))

    def __call__(self, tensors: Mapping[str, Tensor]) -> Tensor:
        hashes = torch.zeros_like(self._envs)
        position = 1
        for name in sorted(tensors):
            tensor = tensors[name]
            if not tensor.numel():
                continue
            rows = tensor.contiguous().view(-1).view(torch.uint8).view(len(tensor), -1)
            is_whole = rows.shape[1] % 4 == 0
            if is_whole:
                rows = rows.view(torch.int32)
            units = rows.shape[1]
            threads = _LANES * (1 + units // (_LANES * _UNITS_PER_THREAD)) if rows.is_cuda else 1
            inputs = (rows, None) if is_whole else (None, rows)
            self._launch((len(hashes), threads), *inputs, units, position, threads, hashes)
            position += units
        return hashes


def hashed_observations(transition: Transition) -> dict[str, Any]:
    """Return the tensors of a step that the observation's hash covers, by name."""
    observation, *_, info = transition
    return named_leaves({"observation": observation, "final_obs": info.get("final_obs", {})})
