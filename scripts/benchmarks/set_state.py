"""`set_state` on a very large batch, where memory traffic outweighs Python."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

import simstate as ss
from benchmarks.options import Options
from benchmarks.processes import apart, wait_for_turn
from benchmarks.results import Row, Table, microseconds_each
from benchmarks.setters import SELECTED
from benchmarks.timing import check_equal, seconds_over, take_turns, wait

BODIES = (1, 4)  # an env; with several, an actor's rows lie apart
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
        self.packed.copy_(self.states)

    def index(self) -> None:
        self.buffer[self.rows[self.few]] = self.selected

    def set_all(self) -> None:
        self.actor.set_state(self.states, mask=self.all)

    def set_without_mask(self) -> None:
        self.actor.set_state(self.states)

    def set_few(self) -> None:
        self.actor.set_state(self.states, mask=self.few)

    def check(self) -> None:
        check_equal(self._result(_Batch.set_few), self._result(_Batch.index), "a masked write")
        for write in (_Batch.set_all, _Batch.set_without_mask):
            check_equal(self._result(write)[self.rows], self.states, "a write to every env")

    def _result(self, write: Callable[["_Batch"], None]) -> torch.Tensor:
        self.buffer.zero_()
        write(self)
        return self.buffer.clone()


# What is selected, our write, the baseline's name, the baseline, and the target's key.
_CASES = [
    ("all, by a mask", _Batch.set_all, "a copy of the same bytes", _Batch.copy, "set_state all"),
    ("all, without one", _Batch.set_without_mask, "a copy of the same bytes", _Batch.copy, None),
    ("5%", _Batch.set_few, "`buffer[rows[mask]] = state`", _Batch.index, "set_state few"),
]


def measure(options: Options) -> Iterator[Table]:
    return apart([partial(large_writes, bodies, options) for bodies in BODIES])


def large_writes(bodies: int, options: Options) -> Table:
    sets, rounds = GPU_SETS_AND_ROUNDS if options.on_gpu else CPU_SETS_AND_ROUNDS
    generator = torch.Generator(options.device).manual_seed(0)
    batches = [_Batch(options.state_envs, bodies, generator) for _ in range(sets)]
    batches[0].check()
    wait(options.device)
    wait_for_turn()

    writes = [write for _, ours, _, baseline, _ in _CASES for write in (ours, baseline)]
    clocks = {x: partial(seconds_over, x, batches * rounds, options.device) for x in writes}
    seconds = take_turns(clocks, options.repeats)
    times = {write: microseconds_each(sets * rounds, each) for write, each in seconds.items()}

    table = Table(f"`set_state` on {options.state_envs:,} envs, µs")
    for selected, ours, name, baseline, key in _CASES:
        ratio = times[baseline].over(times[ours])
        row: Row = {"bodies an env": str(bodies), "selected": selected, "`set_state`": times[ours]}
        table.rows.append(row | {"baseline": name, "its time": times[baseline], "speed-up": ratio})
        if key and bodies == 1:
            table.measured[key] = ratio
    return table
