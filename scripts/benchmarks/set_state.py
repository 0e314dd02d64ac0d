"""Times `set_state` on a very large batch, where memory traffic outweighs Python."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

import simstate as ss
from benchmarks.options import Options
from benchmarks.processes import run_isolated, wait_for_turn
from benchmarks.results import Row, Table, microseconds_each
from benchmarks.setters import SELECTED
from benchmarks.timing import check_equal, seconds_over, take_turns, wait

BODIES = (1, 4)  # in an env; with several, an actor's rows lie apart
# Sets of tensors, and calls on each in a turn. Together they are far larger than any cache.
GPU_SETS_AND_ROUNDS = (16, 8)
CPU_SETS_AND_ROUNDS = (2, 1)


class _Batch:
    """A buffer with inputs of its own, and each way to write them."""

    def __init__(self, num_envs: int, bodies: int, generator: torch.Generator) -> None:
        device = generator.device
        self.buffer = torch.zeros(num_envs * bodies, 13, device=device)
        self.rows = torch.arange(num_envs, device=device) * bodies
        self.actor = ss.RigidBodyBuffer(self.buffer).actor(self.rows)
        self.states = torch.rand(num_envs, 13, device=device, generator=generator)
        self.few = torch.rand(num_envs, device=device, generator=generator) < SELECTED
        self.all = torch.ones_like(self.few)
        self.selected = self.states[self.few]
        self.packed = self.buffer[:num_envs]

    def copy(self) -> None:
        """Copy as many bytes as a write to every env does."""
        self.packed.copy_(self.states)

    def index(self) -> None:
        """Write a few envs by indexing."""
        self.buffer[self.rows[self.few]] = self.selected

    def set_all(self) -> None:
        """Write every env through a mask."""
        self.actor.set_state(self.states, mask=self.all)

    def set_without_mask(self) -> None:
        """Write every env without a mask."""
        self.actor.set_state(self.states)

    def set_few(self) -> None:
        """Write a few envs through a mask."""
        self.actor.set_state(self.states, mask=self.few)

    def check(self) -> None:
        """Raise unless each of our writes gives the result of its baseline."""
        check_equal(self._result(_Batch.set_few), self._result(_Batch.index), "a masked write")
        for write in (_Batch.set_all, _Batch.set_without_mask):
            check_equal(self._result(write)[self.rows], self.states, "a write to every env")

    def _result(self, write: Callable[["_Batch"], None]) -> torch.Tensor:
        self.buffer.zero_()
        write(self)
        return self.buffer.clone()


class _Case(NamedTuple):
    """A write of ours and its baseline, which make one row of the table."""

    selected: str
    ours: Callable[[_Batch], None]
    baseline_name: str
    baseline: Callable[[_Batch], None]
    target: str | None  # its key


_COPY = "a copy of the same bytes"
_CASES = [
    _Case("all, by a mask", _Batch.set_all, _COPY, _Batch.copy, "set_state all"),
    _Case("all, without one", _Batch.set_without_mask, _COPY, _Batch.copy, None),
    _Case("5%", _Batch.set_few, "`buffer[rows[mask]] = state`", _Batch.index, "set_state few"),
]


def measure(options: Options) -> Iterator[Table]:
    """Time the large writes for each number of bodies in an env."""
    return run_isolated([partial(large_writes, bodies, options) for bodies in BODIES])


def large_writes(bodies: int, options: Options) -> Table:
    """Time each of `_CASES` in turns, on a buffer with `bodies` bodies in each env."""
    sets, rounds = GPU_SETS_AND_ROUNDS if options.on_gpu else CPU_SETS_AND_ROUNDS
    generator = torch.Generator(options.device).manual_seed(0)
    batches = [_Batch(options.state_envs, bodies, generator) for _ in range(sets)]
    batches[0].check()
    wait(options.device)
    wait_for_turn()

    writes = [write for case in _CASES for write in (case.ours, case.baseline)]
    clocks = {x: partial(seconds_over, x, batches * rounds, options.device) for x in writes}
    seconds = take_turns(clocks, options.repeats)
    times = {write: microseconds_each(sets * rounds, each) for write, each in seconds.items()}

    table = Table(f"`set_state` on {options.state_envs:,} envs, µs")
    for case in _CASES:
        ratio = times[case.baseline].over(times[case.ours])
        row: Row = {
            "bodies an env": str(bodies),
            "selected": case.selected,
            "`set_state`": times[case.ours],
            "baseline": case.baseline_name,
            "its time": times[case.baseline],
            "speed-up": ratio,
        }
        table.rows.append(row)
        if case.target:
            table.measured[f"{case.target}, {bodies}"] = ratio
    return table
