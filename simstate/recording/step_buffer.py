"""Keeps copies of some envs' steps on the device, hashes them, and brings them to the host."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import warp as wp
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import create_empty_array
from torch import Tensor

from simstate.buffers.table import Layout, Table
from simstate.compute.launch import MODULE, shared_launcher
from simstate.storage.files import Arrays
from simstate.vector.env import TaskVectorEnv
from simstate.vector.results import Transition, named_leaves

wp.set_module_options(MODULE)

RESULTS = ("reward", "terminated", "truncated", "fault")
_MOST_BYTES = 64 * 2**20
_UNHASHED = "env/fault"  # it is stored as a result, and the format's hash leaves it out
_MULTIPLIER = wp.constant(wp.uint64(0x5851F42D4C957F2D))


@wp.kernel
def _hash(
    rows_in: wp.array2d[wp.uint32], columns_in: wp.array[int], hash_out: wp.array[wp.uint64]
) -> None:
    """Hash some columns of each row.

    Each round is invertible, so rows that differ in one word never collide.
    """
    row = wp.tid()
    state = wp.uint64(1)
    for i in range(columns_in.shape[0]):
        state = (state ^ wp.uint64(rows_in[row, columns_in[i]])) * _MULTIPLIER
        state = state ^ (state >> wp.uint64(32))
    hash_out[row] = state


def hash_rows(rows: Tensor, columns: Tensor) -> Tensor:
    """Return an int64 hash of the `columns` of each of the contiguous int32 rows `(..., width)`."""
    hashes = rows.new_empty(rows.shape[:-1], dtype=torch.int64)
    launch = shared_launcher(_hash, rows.device)
    launch((hashes.numel(),), rows.flatten(0, -2), columns, hashes.view(-1))
    return hashes


class Sample(NamedTuple):
    """The copies of one step, each as int32 rows of a `Table`."""

    before: Tensor  # the state and the action
    after: Tensor  # the state, the observations and `RESULTS`
    parameters: Tensor  # one row, which all envs share


@dataclass(frozen=True)
class Rows:
    """The int32 words of some steps, of shape `(steps, envs, width)`, with their layout."""

    layout: Layout
    words: Tensor

    def split(self) -> Arrays:
        """Unpack the words, which must have reached the host, into `(steps, envs, ...)` arrays."""
        return self.layout.split(self.words.numpy())


@dataclass(frozen=True)
class StepBlock:
    """Consecutive steps of the recorded envs, which may still be on their way to the host."""

    before: Rows  # the state and the action
    after: Rows  # `RESULTS`, and the state if it was asked for
    parameters: Rows  # one row a step, which all envs share
    hashes: Tensor  # (3, steps, envs): of the state before, the state after, and the observations
    arrival: torch.cuda.Event | None

    def has_arrived(self) -> bool:
        """Return whether the copy to the host is complete."""
        return self.arrival is None or self.arrival.query()

    def wait(self) -> None:
        """Wait until the copy to the host is complete."""
        if self.arrival is not None:
            self.arrival.synchronize()


class StepBuffer:
    """An `Observer` that keeps some envs' steps on the device until they are discarded.

    Args:
        env: The env whose steps it will see.
        envs: The positions of the envs to copy.
        most_steps: The largest `capacity` that is wanted.
        states: Whether a block has the state after each step, beside its hash.
        hashed: The names of the parts that the state's hash covers. By default it covers all.

    Attributes:
        capacity: The most steps to read at once: `most_steps`, or fewer to stay within 64 MiB.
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
        self._device = device = env.device
        self._envs = torch.tensor(envs, device=device)
        self._results = _result_buffers(env)
        self._before = Table(state | {"action": env.runner.episodes.actions}, env.num_envs, device)
        self._after = Table(state | self._results, env.num_envs, device)
        self._parameters = Table(env.runner.state.parameters, 1, device)
        # The time of the first sample, and the samples. As one pair, Ctrl-C cannot part them.
        self._held: tuple[int, list[Sample]] = (0, [])

        env_words = self._before.layout.width + self._after.layout.width
        step_bytes = 4 * (len(envs) * env_words + self._parameters.layout.width)
        self.capacity = max(min(most_steps, _MOST_BYTES // step_bytes), 1)

        hashed = set(hashed or state) - {_UNHASHED}
        self._hashed_columns = (
            _columns(self._before, hashed),
            _columns(self._after, hashed),
            _columns(self._after, self._results.keys() - RESULTS),  # the observations
        )
        kept = {*RESULTS, *(state if states else ())}
        self._kept_columns = _columns(self._after, kept)
        self._kept_layout = self._after.layout.only(kept)

    @property
    def time(self) -> int:
        """The number of steps that it has seen."""
        first, samples = self._held
        return first + len(samples)

    def before_step(self) -> tuple[Tensor, Tensor]:
        """Copy the state with the actions, and the parameters."""
        return self._before.read(self._envs), self._parameters.read()

    def after_step(self, before: tuple[Tensor, Tensor], transition: Transition) -> Sample:
        """Copy the state with the step's results, and return the whole sample."""
        observation, *outcome, info = transition
        results = _named_observations(observation, info.get("final_obs", {}))
        results |= dict(zip(RESULTS, [*outcome, info["fault"]], strict=True))
        for name, buffer in self._results.items():
            buffer.copy_(results[name])
        rows, parameters = before
        return Sample(rows, self._after.read(self._envs), parameters)

    def drain(self, samples: Sequence[Sample]) -> None:
        """Keep the samples of some more steps."""
        _, held = self._held
        held.extend(samples)

    def discard(self, until: int) -> None:
        """Let go of the steps before the time `until`."""
        first, samples = self._held
        self._held = (until, samples[until - first :])

    def read(self, since: int, until: int) -> StepBlock:
        """Hash the steps between two times and copy them to the host, without waiting for a GPU."""
        first, samples = self._held
        steps = samples[since - first : until - first]
        before, after, parameters = map(torch.stack, zip(*steps, strict=True))
        hashes = torch.stack(list(map(hash_rows, (before, after, after), self._hashed_columns)))
        on_gpu = self._device.type == "cuda"
        return StepBlock(
            Rows(self._before.layout, _to_host(before)),
            Rows(self._kept_layout, _to_host(after.index_select(2, self._kept_columns))),
            Rows(self._parameters.layout, _to_host(parameters)),
            _to_host(hashes),
            torch.cuda.current_stream(self._device).record_event() if on_gpu else None,
        )


def _columns(table: Table, names: Container[str]) -> Tensor:
    """Return the columns of a table's rows that hold the parts `names`."""
    columns = table.layout.columns(lambda name: name in names)
    return torch.tensor(columns, dtype=torch.int32, device=table.device)


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True, copy=True)


def _named_observations(observation: Any, final: Any) -> dict[str, Any]:
    return named_leaves({"observation": observation, "final_obs": final})


def _result_buffers(env: TaskVectorEnv) -> dict[str, Tensor]:
    """Make a tensor for each result of a step, since a `Table` needs ones that stay in place.

    A table has no elements of 2 bytes, so those become int32.
    """
    observation = create_empty_array(env.single_observation_space, env.num_envs)
    is_same_step = env.autoreset_mode is AutoresetMode.SAME_STEP
    arrays = _named_observations(observation, observation if is_same_step else {})
    dtypes = (np.float32, np.bool_, np.bool_, np.int32)
    arrays |= {name: np.zeros(env.num_envs, x) for name, x in zip(RESULTS, dtypes, strict=True)}
    return {
        name: torch.tensor(a if a.itemsize != 2 else a.astype(np.int32), device=env.device)
        for name, a in arrays.items()
    }
