"""Adds each finished episode's return, length and duration to `info`."""

import time
from collections import deque
from typing import Any

import torch
from gymnasium.vector import VectorEnv
from torch import Tensor

from simstate.compute.options import whole_number
from simstate.vector.results import Info, Transition
from simstate.wrappers.base import TensorWrapper

_RETURN, _LENGTH, _TIME = range(3)  # the rows of a tensor of statistics


class RecordEpisodeStatistics(TensorWrapper):
    """A wrapper that reports the return, length and duration of each episode that ends.

    It adds `info[stats_key]`, with the return "r", length "l" and seconds "t", each of shape
    `(num_envs,)`. They count where the mask `info["_" + stats_key]` is true, and are zero
    elsewhere. Gymnasium adds both keys only when an episode has ended. Here every step has them,
    because asking would wait for the device. Reading a queue or `episode_count` does wait.

    It reads the host's clock, so it cannot be part of a function that `env.capture` captures.

    Args:
        env: A simstate vector env that gives tensors.
        buffer_length: How many of the latest episodes the queues hold.
        stats_key: The key in `info`.

    Attributes:
        episode_returns: The return of each env's episode so far, as float64 of shape `(num_envs,)`.
        episode_lengths: Its number of steps so far, as int64 of shape `(num_envs,)`.
    """

    def __init__(
        self, env: VectorEnv[Any, Any, Any], buffer_length: int = 100, stats_key: str = "episode"
    ) -> None:
        super().__init__(env)
        self._key = stats_key
        size = whole_number("buffer_length", buffer_length)
        self.episode_returns = self._zeros()
        self.episode_lengths = self._zeros(torch.int64)
        self._start_times = self._zeros() + time.perf_counter()
        self._awaits_reset = self._zeros(torch.bool)
        self._latest = self.episode_returns.new_zeros(3, size)  # the queues, newest last
        self._slots = torch.arange(size, device=self.device)
        self._count = self._slots.new_zeros(())

    @property
    def episode_count(self) -> int:
        """The number of episodes that have ended."""
        return int(self._count)

    @property
    def return_queue(self) -> deque[float]:
        """A copy of the latest episodes' returns, oldest first."""
        return self._queue(self._latest[_RETURN])

    @property
    def length_queue(self) -> deque[int]:
        """A copy of the latest episodes' lengths, oldest first."""
        return self._queue(self._latest[_LENGTH].long())

    @property
    def time_queue(self) -> deque[float]:
        """A copy of the seconds that the latest episodes took on the host, oldest first."""
        return self._queue(self._latest[_TIME])

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        """Reset the env, and clear the sums of the episodes that this restarts."""
        result = self.env.reset(seed=seed, options=options)
        self._forget_episodes(self._reset_mask(options), self._zeros(torch.bool))
        return result

    def step(self, actions: Any) -> Transition:
        """Step the env, and add the statistics of the episodes that end to its info."""
        self._core.runner.refuse_in_rollout(
            "RecordEpisodeStatistics, which reads the host's clock,", "sum the rewards yourself"
        )
        observation, reward, terminated, truncated, info = self.env.step(actions)
        if self._key in info:
            raise ValueError(f"info already has the key {self._key!r}; pass another stats_key")
        done = terminated | truncated
        self.episode_returns = self.episode_returns + reward
        self.episode_lengths = self.episode_lengths + 1
        if not self._resets_in_same_step:
            self._clear_sums(self._awaits_reset)
            self._awaits_reset = done
        seconds = time.perf_counter() - self._start_times
        statistics = torch.stack([self.episode_returns, self.episode_lengths, seconds])
        statistics = torch.where(done, statistics, 0)
        self._enqueue(statistics, done)
        if self._resets_in_same_step:
            self._clear_sums(done)
        ended = {"r": statistics[_RETURN], "l": statistics[_LENGTH].long(), "t": statistics[_TIME]}
        info = info | {self._key: ended, f"_{self._key}": done.clone()}
        return observation, reward, terminated, truncated, info

    def _forget_episodes(self, mask: Tensor, awaits_reset: Tensor) -> None:
        self._clear_sums(mask)
        self._awaits_reset = torch.where(mask, awaits_reset, self._awaits_reset)

    def _clear_sums(self, mask: Tensor) -> None:
        self.episode_returns = self.episode_returns.masked_fill(mask, 0)
        self.episode_lengths = self.episode_lengths.masked_fill(mask, 0)
        self._start_times = self._start_times.masked_fill(mask, time.perf_counter())

    def _enqueue(self, statistics: Tensor, done: Tensor) -> None:
        """Append the columns of `statistics` that are `done` to the queues, and drop the oldest.

        It is one gather of a fixed size, so the host never needs the number of ended episodes.
        """
        ended_so_far = done.cumsum(0)
        size = len(self._slots)
        shifted = self._slots + ended_so_far[-1]
        from_new = size + torch.searchsorted(ended_so_far, shifted - size + 1)
        sources = torch.where(shifted < size, shifted, from_new)
        self._latest = torch.cat([self._latest, statistics], dim=1).index_select(1, sources)
        self._count = self._count + ended_so_far[-1]

    def _queue(self, values: Tensor) -> deque[Any]:
        size = len(values)
        return deque(values[max(size - self.episode_count, 0) :].tolist(), maxlen=size)
