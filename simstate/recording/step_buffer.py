"""Keeps copies of some envs' steps on the device, hashes them, and brings them to the host."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from simstate.buffers.table import Layout, Table
from simstate.recording.hashes import ObservationHasher, hash_rows, hashed_observations
from simstate.sensors.base import PICTURES
from simstate.storage.files import Arrays
from simstate.vector.agents import AGENT_RESULTS, AGENTS
from simstate.vector.env import TaskVectorEnv
from simstate.vector.results import Transition, named_leaves, without_masks

RESULTS = {
    "reward": torch.float32,
    "terminated": torch.bool,
    "truncated": torch.bool,
    "fault": torch.int32,
    "success": torch.int8,
}
NO_SUCCESS = -1  # in the place of 0 or 1, where a task's info has no "success" for each env
_MOST_BYTES = 64 * 2**20
_UNHASHED = "env/fault"  # it is stored as a result, and the format's hash leaves it out


class Sample(NamedTuple):
    """The copies of one step, as int32 rows of a `Table`, and a hash of its observations."""

    before: Tensor  # the state and the action
    after: Tensor  # the state, `RESULTS`, and those of any agents
    parameters: Tensor  # one row, which all envs share
    observation_hash: Tensor


@dataclass(frozen=True)
class Rows:
    """The int32 words of some steps, of shape `(steps, envs, width)`, with their layout."""

    layout: Layout
    words: Tensor

    def split(self) -> Arrays:
        """Unpack the words, which must have reached the host, into `(steps, envs, ...)` arrays."""
        return self.layout.split(self.words.numpy())


class Hashes(NamedTuple):
    """The int64 hashes of some steps, each of shape `(steps, envs)`."""

    state_before: np.ndarray
    state: np.ndarray
    pictures_before: np.ndarray  # of the state that shows only in pictures, which `state` lacks
    pictures: np.ndarray
    observation: np.ndarray


@dataclass(frozen=True)
class StepBlock:
    """Consecutive steps of the recorded envs, which may still be on their way to the host."""

    before: Rows  # the state and the action
    after: Rows  # the results, and the state if it was asked for
    parameters: Rows  # one row a step, which all envs share
    stacked_hashes: Tensor
    arrival: torch.cuda.Event | None

    @property
    def hashes(self) -> Hashes:
        """The hashes, which must have reached the host."""
        return Hashes(*self.stacked_hashes.numpy())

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
        hashed: The names of the parts that the state's hash covers. By default it covers all,
            but never those that show only in pictures.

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
        self._hash_observations = ObservationHasher(self._envs)
        of_agents = {AGENTS: dict.fromkeys(env.task.possible_agents, AGENT_RESULTS)}
        self._agent_results = named_leaves(of_agents)
        self._results = {  # a table needs tensors that stay in place
            name: torch.zeros(env.num_envs, dtype=dtype, device=device)
            for name, dtype in (RESULTS | self._agent_results).items()
        }
        self._results["success"].fill_(NO_SUCCESS)
        self._before = Table(state | env.runner.episodes.actions.parts, env.num_envs, device)
        self._after = Table(state | self._results, env.num_envs, device)
        self._parameters = Table(env.runner.state.parameters, 1, device)
        # The time of the first sample, and the samples. As one pair, Ctrl-C cannot part them.
        self._held: tuple[int, list[Sample]] = (0, [])

        env_words = self._before.layout.width + self._after.layout.width
        step_bytes = 4 * (len(envs) * env_words + self._parameters.layout.width)
        self.capacity = max(min(most_steps, _MOST_BYTES // step_bytes), 1)

        pictures = {name for name in state if name.startswith(PICTURES)}
        physics = set(hashed or state) - {_UNHASHED, *pictures}
        tables = (self._before, self._after)
        self._hashed_columns = [_columns(x, names) for names in (physics, pictures) for x in tables]
        kept = {*self._results, *(state if states else ())}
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
        _, reward, terminated, truncated, info = transition
        results = {"reward": reward, "terminated": terminated, "truncated": truncated}
        results["fault"] = info["fault"]
        if isinstance(success := info.get("success"), Tensor) and success.numel() == len(reward):
            results["success"] = success.reshape(-1).bool()
        if self._agent_results:
            results |= named_leaves({AGENTS: without_masks(info[AGENTS])})
        for name, result in results.items():
            self._results[name].copy_(result)
        rows, parameters = before
        observation_hash = self._hash_observations(hashed_observations(transition))
        return Sample(rows, self._after.read(self._envs), parameters, observation_hash)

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
        before, after, parameters, observation_hash = map(torch.stack, zip(*steps, strict=True))
        state_hashes = map(hash_rows, (before, after) * 2, self._hashed_columns)
        hashes = torch.stack([*state_hashes, observation_hash])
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
