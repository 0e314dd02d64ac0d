"""Keeps only the takes that have a fault."""

import copy
from collections import deque

import numpy as np

from simstate.recording import chunks
from simstate.storage.files import Arrays


class FaultFilter:
    """It holds the last `window` steps in host memory, since a fault shows only at the end."""

    def __init__(self, num_envs: int, window: int) -> None:
        self._window = window
        self._held: deque[tuple[int, Arrays]] = deque()  # each with the step count at its end
        self._kept_take = np.full(num_envs, -1)

    def copy(self) -> "FaultFilter":
        """Return a sieve that goes on from here alone. The two share the chunks that they hold."""
        other = copy.copy(self)
        other._held = self._held.copy()
        other._kept_take = self._kept_take.copy()
        return other

    def sift(self, chunk: Arrays, time: int) -> Arrays:
        """The faulty runs of a chunk that ends at `time`, after the earlier runs of their takes."""
        faulty = chunk["runs/fault"] != 0
        envs = chunk["runs/env"][faulty]
        takes = chunk["runs/take"][faulty]
        wanted = self._keys(chunk)[faulty][takes != self._kept_take[envs]]
        np.maximum.at(self._kept_take, envs, takes)
        found = [
            chunks.select(held, np.isin(self._keys(held), wanted))
            for _, held in (self._held if len(wanted) else ())
        ]
        self._held.append((time, chunk))
        while self._held[0][0] <= time - self._window:
            self._held.popleft()
        return chunks.join([*found, chunks.select(chunk, faulty)])

    def _keys(self, chunk: Arrays) -> np.ndarray:
        return chunk["runs/take"] * len(self._kept_take) + chunk["runs/env"]
