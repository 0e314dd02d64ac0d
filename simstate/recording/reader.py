"""Reads the trajectories of a recording, around any chunks that are lost."""

import warnings
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from simstate.recording import chunks
from simstate.recording.folder import count_chunks, read_chunk, read_manifest
from simstate.storage.files import Arrays, PathLike, under

_KEY = ("env", "take", "piece")  # the columns that tell one trajectory from another


@dataclass(frozen=True)
class _Chunk:
    """What stays in memory of a whole chunk: its runs, and its times if the file has them."""

    runs: Arrays
    times: range | None


class Reader:
    """The chunks of a recording that is open for reading.

    Opening it reads the manifest, and checks each chunk. It imports and runs nothing. A chunk that
    is missing or damaged gives a warning. Such gaps divide the recording into pieces, numbered
    from 0, and a trajectory that spans a gap counts once in each piece.

    Attributes:
        path: Its folder.
        manifest: What it says of itself.
        losses: The warning for each gap.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.manifest = read_manifest(self.path)
        self.losses: list[str] = []
        found = [self._open(i) for i in range(count_chunks(self.path, self.manifest))]
        self._chunks = {i: each for i, each in enumerate(found) if isinstance(each, _Chunk)}
        groups = groupby(range(len(found)), self._chunks.__contains__)
        for gap in [list(group) for is_whole, group in groups if not is_whole]:
            self._mark_gap(gap)
            more = f", and the {len(gap) - 1} after it cannot be read either" if gap[1:] else ""
            self.losses.append(f"{found[gap[0]]}{more}. {self._describe_gap(gap)}")
            warnings.warn(self.losses[-1], stacklevel=2)

    def trajectories(self) -> Arrays:
        """Return the columns of `runs`, with a row for each trajectory, ordered by env and time.

        The added column `piece` has its piece, and `cut` is true where a gap may have held more of
        it. What follows a gap is left out if it has no stored state to replay it from.
        """
        merged = _merge_runs([chunk.runs for chunk in self._chunks.values()])
        return {name: column[merged["has_start"]] for name, column in merged.items()}

    def read(self, env: int, began_at: int, piece: int) -> Arrays:
        """Return the trajectory that has these values in `env`, `take` and `piece`, as a chunk."""
        found = []
        for index, chunk in self._chunks.items():
            runs = chunk.runs
            mask = (runs["env"] == env) & (runs["take"] == began_at) & (runs["piece"] == piece)
            if mask.any():
                arrays, _ = read_chunk(self.path, self.manifest, index)
                found.append(chunks.select(arrays, mask))
        return chunks.join(found)

    def _open(self, index: int) -> _Chunk | str:
        """Return a chunk's runs, or else why it cannot be read."""
        try:
            arrays, times = read_chunk(self.path, self.manifest, index)
        except (ValueError, OSError) as error:
            return str(error)
        runs = under("runs/", arrays)
        first_steps = runs["length"].cumsum() - runs["length"]
        runs["has_start"] = np.logical_or.reduceat(arrays["steps/starts"] >= 0, first_steps)
        runs["piece"] = np.zeros_like(first_steps)
        runs["cut"] = np.zeros(len(first_steps), bool)
        return _Chunk(runs, times)

    def _mark_gap(self, gap: list[int]) -> None:
        """Begin a new piece after the gap, and mark the runs that it cuts off on either side."""
        for index, chunk in self._chunks.items():
            chunk.runs["piece"] += index > gap[-1]
        if before := self._chunks.get(gap[0] - 1):
            runs = before.runs
            runs["cut"] |= _outermost(runs, 1) & ~(runs["terminated"] | runs["truncated"])
        if after := self._chunks.get(gap[-1] + 1):
            after.runs["cut"] |= _outermost(after.runs, -1) & (after.runs["step"] > 0)

    def _describe_gap(self, gap: list[int]) -> str:
        """Say which of the recorder's steps a gap held, counted from 1."""
        before = self._chunks.get(gap[0] - 1)
        after = self._chunks.get(gap[-1] + 1)
        if before is None:
            first = 1
        elif before.times is not None:
            first = before.times.stop + 1
        else:  # the file has no times, but each trajectory says when it began
            earlier = _merge_runs([chunk.runs for i, chunk in self._chunks.items() if i < gap[0]])
            first = (earlier["take"] + earlier["length"]).max() + 1
        if after is None:
            last = self.manifest.steps or "the end"
        else:
            last = "the next whole chunk" if after.times is None else after.times.start
        lost = f"{first} to {last} of the recording are lost"
        if self.manifest.faults_only:
            return f"The faults in steps {lost}"
        return f"Steps {lost}, with the rest of their episodes" if after else f"Steps {lost}"


def _outermost(runs: Arrays, sign: int) -> np.ndarray:
    """Return a mask of the runs of each env's last trajectory, or its first if `sign` is -1."""
    times = sign * runs["take"]
    latest = np.full(runs["env"].max() + 1, times.min())
    np.maximum.at(latest, runs["env"], times)
    return times == latest[runs["env"]]


def _merge_runs(tables: list[Arrays]) -> Arrays:
    """Return one row for each trajectory in some tables of runs."""
    if not tables:
        return {}
    runs = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    order = np.lexsort([runs[name] for name in reversed(_KEY)])
    runs = {name: column[order] for name, column in runs.items()}
    first = np.flatnonzero(np.any([np.diff(runs[name], prepend=-1) for name in _KEY], axis=0))
    last = np.append(first[1:], len(order)) - 1
    merged = {name: column[last] for name, column in runs.items()}
    merged |= {name: np.add.reduceat(runs[name], first) for name in ("length", "reward")}
    merged |= {name: np.logical_or.reduceat(runs[name], first) for name in ("has_start", "cut")}
    return merged | {"step": runs["step"][first]}
