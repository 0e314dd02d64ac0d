"""Copies some envs' steps into buffers on the device, hashes them, and brings them to the host."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import warp as wp
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import create_empty_array
from torch import Tensor

from simstate.buffers.table import Layout, Table
from simstate.compute.launch import MODULE, shared_launcher
from simstate.vector.env import TaskVectorEnv
from simstate.vector.results import Transition, named_leaves

wp.set_module_options(MODULE)


_MULTIPLIER = wp.constant(wp.uint64(0x5851F42D4C957F2D))


@wp.kernel
def _hash(
    rows_in: wp.array2d[wp.uint32], columns_in: wp.array[int], hash_out: wp.array[wp.uint64]
) -> None:
    """Each round is invertible, so rows that differ in one word never collide."""
    row = wp.tid()
    state = wp.uint64(1)
    for i in range(columns_in.shape[0]):
        state = (state ^ wp.uint64(rows_in[row, columns_in[i]])) * _MULTIPLIER
        state = state ^ (state >> wp.uint64(32))
    hash_out[row] = state


def hash_rows(rows: Tensor, columns: Tensor) -> Tensor:
    """int64, of the words `columns` of contiguous int32 `rows`, `(..., width)`."""
    hashes = rows.new_empty(rows.shape[:-1], dtype=torch.int64)
    launch = shared_launcher(_hash, rows.device)
    launch((hashes.numel(),), rows.flatten(0, -2), columns, hashes.view(-1))
    return hashes


Sample = tuple[Tensor, Tensor, Tensor]  # the rows before a step and after it, and the parameters
RESULTS = ("reward", "terminated", "truncated", "fault")
_MOST_BYTES = 64 * 2**20
_UNHASHED = "env/fault"  # it is stored as a result, and the format's hash leaves it out


@dataclass(frozen=True)
class Rows:
    """Words `(steps, envs, width)`, which may be on their way to the host."""

    layout: Layout
    words: Tensor


@dataclass(frozen=True)
class Stretch:
    """Consecutive steps of the taped envs."""

    before: Rows  # the state and the action
    after: Rows  # `RESULTS`, and the state if it was asked for
    parameters: Rows  # as of one env
    hashes: Tensor  # (3, steps, envs): of the state before, the state after, and the observations
    arrival: torch.cuda.Event | None

    def has_arrived(self) -> bool:
        return self.arrival is None or self.arrival.query()

    def wait(self) -> None:
        if self.arrival is not None:
            self.arrival.synchronize()


class StepBuffer:
    """An observer of `env`, which keeps some envs' steps on the device until they are read.

    Attributes:
        capacity: The most steps to read at once: `most_steps`, or fewer to stay within 64 MiB.

    The state's hash covers the parts named in `hashed`, or else all.
    """

    def __init__(
        self,
        env: TaskVectorEnv,
        envs: list[int],
        most_steps: int,
        states: bool,
        hashed: Iterable[str] = (),
    ) -> None:
        state = env.runner.state.table.tensors
        device = env.device
        self._envs = torch.tensor(envs, device=device)
        self._device = device
        self._results = _result_buffers(env)
        self._tables = before, after, shared = (
            Table(state | {"action": env.runner.episodes.actions}, env.num_envs, device),
            Table(state | self._results, env.num_envs, device),
            Table(env.runner.state.parameters, 1, device),
        )
        shapes = [(len(envs), before.layout.width), (len(envs), after.layout.width)]
        shapes.append((1, shared.layout.width))
        step_bytes = 4 * sum(rows * width for rows, width in shapes)
        self.capacity = max(min(most_steps, _MOST_BYTES // step_bytes), 1)
        self._held: tuple[int, list[Sample]] = (0, [])  # the first one's time, and the samples

        def columns(table: Table, names: Any) -> Tensor:
            words = table.layout.columns(lambda name: name in names)
            return torch.tensor(words, dtype=torch.int32, device=device)

        hashed = set(hashed or state) - {_UNHASHED}
        kept = {*RESULTS, *(state if states else ())}
        observed = self._results.keys() - RESULTS
        self._hashed = columns(before, hashed), columns(after, hashed), columns(after, observed)
        self._kept = columns(after, kept)
        self._kept_layout = after.layout.only(kept)

    @property
    def time(self) -> int:
        """How many steps it has seen."""
        first, samples = self._held
        return first + len(samples)

    def before_step(self) -> tuple[Tensor, Tensor]:
        """Copy the state with the actions, and the parameters."""
        return self._tables[0].read(self._envs), self._tables[2].read()

    def after_step(self, before: tuple[Tensor, Tensor], transition: Transition) -> Sample:
        """Copy the state with the step's results."""
        observation, *outcome, info = transition
        results = named_leaves(_observations(observation, info.get("final_obs", {})))
        results |= dict(zip(RESULTS, [*outcome, info["fault"]], strict=True))
        for name, buffer in self._results.items():
            buffer.copy_(results[name])
        return before[0], self._tables[1].read(self._envs), before[1]

    def drain(self, samples: Sequence[Sample]) -> None:
        """Keep the samples of some more steps."""
        self._held[1].extend(samples)

    def discard(self, until: int) -> None:
        """Let go of the steps before the time `until`."""
        first, samples = self._held
        self._held = (until, samples[until - first :])

    def read(self, since: int, until: int) -> Stretch:
        """Copy the steps between two times to the host, without waiting for a GPU."""
        first, samples = self._held
        steps = zip(*samples[since - first : until - first], strict=True)
        before, after, parameters = map(torch.stack, steps)
        hashes = torch.stack(list(map(hash_rows, (before, after, after), self._hashed)))
        before, after, parameters, hashes = (
            tensor.to("cpu", non_blocking=True, copy=True)
            for tensor in (before, after.index_select(2, self._kept), parameters, hashes)
        )
        on_gpu = self._device.type == "cuda"
        return Stretch(
            Rows(self._tables[0].layout, before),
            Rows(self._kept_layout, after),
            Rows(self._tables[2].layout, parameters),
            hashes,
            torch.cuda.current_stream(self._device).record_event() if on_gpu else None,
        )


def _observations(observation: Any, final: Any) -> dict[str, Any]:
    return {"observation": observation, "final_obs": final}


def _result_buffers(env: TaskVectorEnv) -> dict[str, Tensor]:
    """A step returns new tensors, and a table needs ones that stay where they are."""
    observation = create_empty_array(env.single_observation_space, env.num_envs)
    is_same_step = env.autoreset_mode is AutoresetMode.SAME_STEP
    arrays = named_leaves(_observations(observation, observation if is_same_step else {}))
    dtypes = (np.float32, np.bool_, np.bool_, np.int32)
    arrays |= {name: np.zeros(env.num_envs, x) for name, x in zip(RESULTS, dtypes, strict=True)}
    return {
        name: torch.tensor(a if a.itemsize != 2 else a.astype(np.int32), device=env.device)
        for name, a in arrays.items()
    }
