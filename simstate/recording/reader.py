"""Reads the takes of a recording, around any chunks that are lost."""

import warnings
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from simstate.recording import chunks
from simstate.recording.folder import count_chunks, read_chunk, read_manifest
from simstate.storage.files import Arrays, PathLike, under

_KEY = ("env", "take", "piece")


@dataclass(frozen=True)
class _Chunk:
    runs: Arrays
    times: range | None


class Recording:
    """Opening it reads the manifest, and checks each chunk. It imports and runs nothing.

    A chunk that is missing or damaged gives a warning, which `losses` keeps. Such gaps divide the
    recording into pieces, numbered from 0, and a take that spans a gap counts once in each piece.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.manifest = read_manifest(self.path)
        self.losses: list[str] = []
        found = [self._open(i) for i in range(count_chunks(self.path, self.manifest))]
        self._chunks = {i: each for i, each in enumerate(found) if isinstance(each, _Chunk)}
        groups = groupby(range(len(found)), self._chunks.__contains__)
        for gap in [list(group) for is_whole, group in groups if not is_whole]:
            self._mark(gap)
            more = f", and the {len(gap) - 1} after it cannot be read either" if gap[1:] else ""
            self.losses.append(f"{found[gap[0]]}{more}. {self._describe(gap)}")
            warnings.warn(self.losses[-1], stacklevel=2)

    def takes(self) -> Arrays:
        """Return the columns of `runs`, with one row for each take, ordered by env and time.

        `cut` is true where a gap may have held more of the take. What follows a gap is left out
        if it has no stored state to replay it from.
        """
        takes = _merge([chunk.runs for chunk in self._chunks.values()])
        return {name: column[takes["has_start"]] for name, column in takes.items()}

    def read(self, env: int, take: int, piece: int) -> Arrays:
        """Return one take as a chunk."""
        found = []
        for index, chunk in self._chunks.items():
            runs = chunk.runs
            mask = (runs["env"] == env) & (runs["take"] == take) & (runs["piece"] == piece)
            if mask.any():
                found.append(chunks.select(read_chunk(self.path, self.manifest, index)[0], mask))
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

    def _mark(self, gap: list[int]) -> None:
        """Begin a new piece after the gap, and mark the runs that it cuts off on either side."""
        for index, chunk in self._chunks.items():
            chunk.runs["piece"] += index > gap[-1]
        if before := self._chunks.get(gap[0] - 1):
            runs = before.runs
            runs["cut"] |= _outermost(runs, 1) & ~(runs["terminated"] | runs["truncated"])
        if after := self._chunks.get(gap[-1] + 1):
            after.runs["cut"] |= _outermost(after.runs, -1) & (after.runs["step"] > 0)

    def _describe(self, gap: list[int]) -> str:
        """Say which of the recorder's steps a gap held, counted from 1."""
        before = self._chunks.get(gap[0] - 1)
        after = self._chunks.get(gap[-1] + 1)
        if before is None:
            first = 1
        elif before.times is not None:
            first = before.times.stop + 1
        else:  # a take is named by the time at which it began
            takes = _merge([chunk.runs for i, chunk in self._chunks.items() if i < gap[0]])
            first = (takes["take"] + takes["length"]).max() + 1
        if after is None:
            last = self.manifest.steps or "the end"
        else:
            last = "the next whole chunk" if after.times is None else after.times.start
        what = "The faults in steps" if self.manifest.faults_only else "Steps"
        rest = (
            ", with the rest of their episodes" if after and not self.manifest.faults_only else ""
        )
        return f"{what} {first} to {last} of the recording are lost{rest}"


def _outermost(runs: Arrays, sign: int) -> np.ndarray:
    """Return a mask of the runs of each env's last take, or of its first if `sign` is -1."""
    times = sign * runs["take"]
    latest = np.full(runs["env"].max() + 1, times.min())
    np.maximum.at(latest, runs["env"], times)
    return times == latest[runs["env"]]


def _merge(tables: list[Arrays]) -> Arrays:
    """Return one row for each take in some tables of runs."""
    if not tables:
        return {}
    runs = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    order = np.lexsort([runs[name] for name in reversed(_KEY)])
    runs = {name: column[order] for name, column in runs.items()}
    first = np.flatnonzero(np.any([np.diff(runs[name], prepend=-1) for name in _KEY], axis=0))
    last = np.append(first[1:], len(order)) - 1
    takes = {name: column[last] for name, column in runs.items()}
    takes |= {name: np.add.reduceat(runs[name], first) for name in ("length", "reward")}
    takes |= {name: np.logical_or.reduceat(runs[name], first) for name in ("has_start", "cut")}
    return takes | {"step": runs["step"][first]}
