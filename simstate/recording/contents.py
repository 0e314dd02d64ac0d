"""The table of a recording's episodes, and the ways to read or replay one of its rows."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from simstate.recording.batches import as_success, replayable_steps
from simstate.recording.reader import Key, Reader, key_of
from simstate.recording.remake import find_recorded_task
from simstate.recording.replayer import Replayer
from simstate.storage.encoding import encode
from simstate.storage.files import Arrays, PathLike

_SUCCESSES_AT_ONCE = 256


class Contents:
    """What a recording's episodes share: its files, their table, and the env that replays them.

    Attributes:
        table: The columns of `Reader.trajectories`, in the order in which they began.
        lengths: The number of steps of each from its first stored state on.
    """

    def __init__(self, path: PathLike, task: str | None) -> None:
        self.reader = Reader(path)
        table = self.reader.trajectories()
        self.table: Arrays = {}
        self.lengths = np.zeros(0, int)
        if table:
            order = np.lexsort([table[name] for name in ("piece", "env", "take")])
            self.table = {name: column[order] for name, column in table.items()}
            self.lengths = (table["step"] + table["length"] - table["first_start"])[order]
        self._task = task
        self._successes: dict[int, bool | None] = {}  # by row, as replays have found them
        self._latest: tuple[object, Replayer] | None = None  # with the options that it has

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None}

    def keys(self, rows: Sequence[int]) -> list[Key]:
        """Return the keys by which the reader knows some rows."""
        return [key_of(self.table, row) for row in rows]

    def replayer(self, options: Mapping[str, Any], rows: Sequence[int]) -> Replayer:
        """Make a replayer whose batch suits the episodes in `rows`."""
        task_id = find_recorded_task(self.reader.manifest, self._task)
        replayer = Replayer(self.reader, task_id, options)
        replayer.fit_batch(len(rows), int(self.lengths[rows].max()))
        return replayer

    def steps(self, row: int) -> Arrays:
        """Read an episode's columns of `steps`."""
        return replayable_steps(*self.reader.read(self.keys([row])))

    def success(self, row: int) -> bool | None:
        """Return an episode's success. If none is stored, replay it among its neighbours."""
        if self.reader.manifest.holds_success:
            return as_success(self.table["success"][row])
        if row not in self._successes:
            first = row - row % _SUCCESSES_AT_ONCE
            rows = range(len(self.lengths))[first : first + _SUCCESSES_AT_ONCE]
            with closing(self.replayer({}, rows)) as replayer:
                found = [rerun.success for rerun in replayer.rerun(self.keys(rows))]
            self._successes.update(zip(rows, found, strict=True))
        return self._successes[row]

    def observations(self, row: int, options: dict[str, Any]) -> Any:
        """Replay an episode alone, in the env of the last call if that had the same options."""
        try:
            encoded: object = (os.getpid(), encode(options))  # a fork cannot step its parent's env
        except TypeError:
            encoded = object()  # which equals no other
        if self._latest is None or self._latest[0] != encoded:
            self._latest = (encoded, self.replayer(options, [row]))
        (rerun,) = self._latest[1].rerun(self.keys([row]))
        return rerun.observations
