"""Reads the trajectories of a recording, around any chunks that are lost."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from simstate.recording import chunks
from simstate.recording.folder import count_chunks, read_chunk, read_manifest
from simstate.storage.files import Arrays, PathLike, under

Key = tuple[int, int, int]
_KEY = ("env", "take", "piece")  # the columns that tell one trajectory from another
_CACHED_CHUNKS = 4
_NEVER = np.iinfo(np.int64).max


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

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_read_chunk"}

    @cached_property
    def _read_chunk(self) -> Callable[[int], Any]:
        return lru_cache(_CACHED_CHUNKS)(partial(read_chunk, self.path, self.manifest))

    def trajectories(self) -> Arrays:
        """Return the columns of `runs`, with a row for each trajectory, ordered by env and time.

        The added column `piece` has its piece, and `cut` is true where a gap may have held more of
        it. `first_start` is the `step` before which its first state is stored. What follows a gap
        is left out if it has no stored state to replay it from.
        """
        merged = _merge_runs([chunk.runs for chunk in self._chunks.values()])
        return {name: column[merged["first_start"] < _NEVER] for name, column in merged.items()}

    def read(self, keys: Sequence[Key]) -> list[Arrays]:
        """Return each of some trajectories as a chunk. It reads no file twice."""
        found: dict[Key, list[Arrays]] = {key: [] for key in keys}
        envs, takes, _ = np.array(keys).T
        for index, chunk in self._chunks.items():
            runs = chunk.runs
            near = np.flatnonzero(np.isin(runs["take"], takes) & np.isin(runs["env"], envs))
            wanted = [i for i in near.tolist() if key_of(runs, i) in found]
            if wanted:
                arrays = chunks.select(self._read_chunk(index)[0], _mask(wanted, len(runs["env"])))
                for place, i in enumerate(wanted):
                    found[key_of(runs, i)].append(chunks.select(arrays, _mask(place, len(wanted))))
        return [chunks.join(found[key]) for key in keys]

    def _open(self, index: int) -> _Chunk | str:
        """Return a chunk's runs, or else why it cannot be read."""
        try:
            arrays, times = read_chunk(self.path, self.manifest, index)
        except (ValueError, OSError) as error:
            return str(error)
        runs = under("runs/", arrays)
        first_steps = runs["length"].cumsum() - runs["length"]
        steps = np.repeat(runs["step"] - first_steps, runs["length"])
        steps += np.arange(len(steps))
        started = np.where(arrays["steps/starts"] >= 0, steps, _NEVER)
        runs["first_start"] = np.minimum.reduceat(started, first_steps)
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


def key_of(table: Arrays, row: int) -> Key:
    """Return what tells the trajectory in a row of a table from all others."""
    env, take, piece = (int(table[name][row]) for name in _KEY)
    return env, take, piece


def _mask(index: int | list[int], size: int) -> np.ndarray:
    mask = np.zeros(size, bool)
    mask[index] = True
    return mask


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
    merged["cut"] = np.logical_or.reduceat(runs["cut"], first)
    merged["first_start"] = np.minimum.reduceat(runs["first_start"], first)
    return merged | {"step": runs["step"][first]}
