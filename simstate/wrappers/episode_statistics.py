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

_RETURN, _LENGTH, _TIME = range(3)


class RecordEpisodeStatistics(TensorWrapper):
    """Adds `info[stats_key]`, with the return "r", length "l" and seconds "t" of each env.

    They count where the mask `info["_" + stats_key]` is true, and are zero elsewhere. Gymnasium
    adds both keys only when an episode has ended. Here every step has them, because asking would
    wait for the device. Reading a queue or `episode_count` does wait.

    Args:
        env: A simstate vector env that gives tensors.
        buffer_length: How many of the latest episodes the queues hold.
        stats_key: The key in `info`.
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
        self._latest = self.episode_returns.new_zeros(3, size)  # newest last
        self._places = torch.arange(size, device=self.device)
        self._count = self._places.new_zeros(())

    @property
    def episode_count(self) -> int:
        """How many episodes have ended."""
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
        result = self.env.reset(seed=seed, options=options)
        self._start(self._reset_mask(options), self._zeros(torch.bool))
        return result

    def step(self, actions: Any) -> Transition:
        if self._core.runner.is_in_rollout:
            raise RuntimeError(
                "RecordEpisodeStatistics reads the host's clock, so it cannot be part of a "
                "function given to env.capture; sum the rewards in that function instead"
            )
        observation, reward, terminated, truncated, info = self.env.step(actions)
        if self._key in info:
            raise ValueError(f"info already has the key {self._key!r}; pass another stats_key")
        done = terminated | truncated
        self.episode_returns = self.episode_returns + reward
        self.episode_lengths = self.episode_lengths + 1
        if not self._resets_at_once:
            self._restart(self._awaits_reset)
            self._awaits_reset = done
        seconds = time.perf_counter() - self._start_times
        figures = torch.stack([self.episode_returns, self.episode_lengths, seconds])
        figures = torch.where(done, figures, 0)
        self._enqueue(figures, done)
        if self._resets_at_once:
            self._restart(done)
        ended = {"r": figures[_RETURN], "l": figures[_LENGTH].long(), "t": figures[_TIME]}
        info = info | {self._key: ended, f"_{self._key}": done.clone()}
        return observation, reward, terminated, truncated, info

    def _start(self, mask: Tensor, awaits_reset: Tensor) -> None:
        self._restart(mask)
        self._awaits_reset = torch.where(mask, awaits_reset, self._awaits_reset)

    def _restart(self, mask: Tensor) -> None:
        self.episode_returns = self.episode_returns.masked_fill(mask, 0)
        self.episode_lengths = self.episode_lengths.masked_fill(mask, 0)
        self._start_times = self._start_times.masked_fill(mask, time.perf_counter())

    def _enqueue(self, figures: Tensor, done: Tensor) -> None:
        """Moves the queues up by the number of ended episodes, which the host never learns."""
        ranks = done.cumsum(0)
        size = len(self._places)
        shifted = self._places + ranks[-1]
        newcomers = size + torch.searchsorted(ranks, shifted - size + 1)
        sources = torch.where(shifted < size, shifted, newcomers)
        self._latest = torch.cat([self._latest, figures], dim=1).index_select(1, sources)
        self._count = self._count + ranks[-1]

    def _queue(self, values: Tensor) -> deque[Any]:
        size = len(values)
        return deque(values[max(size - self.episode_count, 0) :].tolist(), maxlen=size)
