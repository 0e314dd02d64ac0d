"""The tables of a recording, and how steps become them.

A chunk is a dict of arrays named `table/column`. It has four tables:

- `runs` has a row for each run: consecutive steps of one env, within one trajectory.
- `steps` has the steps of all the runs, in their order. Its columns `starts` and `parameters` are
  rows of those tables. `starts` is -1 for a step that goes on from the one before. A
  `Dict` action has a column for each tensor, as `action/arm`, and each agent has its own results,
  as `agents/left/reward`.
- `starts` has the whole state before a step.
- `parameters` has the values of the scene's parameters before a step.

A trajectory is one pass through an episode, of which a seeded reset or a restore can make several.
A time is a count of the steps that the recorder has seen. A trajectory is known by its env and by
the time at which it began, which is stored as `runs/take`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from simstate.recording.step_buffer import RESULTS, Rows, StepBlock
from simstate.storage.files import Arrays, under, with_prefix
from simstate.vector.actions import ACTION
from simstate.vector.agents import AGENTS
from simstate.vector.results import nested

T = TypeVar("T")

_SIDE_TABLES = ("starts", "parameters")  # which `steps` points into
_EPISODE_KEY = ("env/seed", "env/global_id", "env/episode")


class ChunkBuilder:
    """A builder of chunks from consecutive blocks of steps.

    A step gets a start if it begins a trajectory, if its state was written from outside, or if its
    number in its episode is a multiple of `period`. Steps that only reset an env are dropped.

    Attributes:
        time: The number of steps in the blocks so far.
    """

    def __init__(self, envs: list[int], period: int | None) -> None:
        self._envs = np.array(envs)
        self._period = period
        self.time = 0
        self._last: Arrays = {}  # what is needed of each env's last step

    def build(self, block: StepBlock) -> Arrays:
        """Wait for the next block to reach the host, and return its chunk."""
        block.wait()
        layout = block.before.layout
        rows = block.before.words.numpy()
        before = layout.split(rows, (*_EPISODE_KEY, "env/step", "env/awaits_reset"))
        after = outcomes(block)
        live = ~before["env/awaits_reset"]
        hashes = block.hashes
        begins, began_at = self._follow_trajectories(before, live)
        has_start = begins | (hashes.state_before != self._previous("state", hashes.state))
        has_start |= hashes.pictures_before != self._previous("pictures", hashes.pictures)
        if self._period:
            has_start |= before["env/step"] % self._period == 0
        env, time = np.nonzero(live.T)  # the steps to store, ordered by env and then by time

        first = np.flatnonzero(begins[time, env] | (time == 0))
        lengths = np.diff(first, append=len(time))
        last = first + lengths - 1
        heads = (time[first], env[first])
        tails = (time[last], env[last])
        runs = {"env": self._envs[env[first]], "take": began_at[heads], "length": lengths}
        runs |= {name: before[f"env/{name}"][heads] for name in ("global_id", "episode", "step")}
        runs |= {name: after[name][tails] for name in RESULTS if name != "reward"}
        runs["reward"] = np.add.reduceat(after["reward"][time, env].astype(np.float64), first)

        actions = layout.split(rows, columns_of(ACTION, layout.spans))
        columns = after | (actions or {ACTION: np.zeros((*live.shape, 0), np.float32)})
        steps = {name: column[time, env] for name, column in columns.items()}

        has_start = has_start[time, env]
        steps["starts"] = np.where(has_start, has_start.cumsum() - 1, -1).astype(np.int32)
        starts = layout.split(rows[time[has_start], env[has_start]], layout.spans.keys() - actions)
        parameters, index = _parameter_changes(block.parameters)
        steps["parameters"] = index[time]

        tables = {"runs": runs, "steps": steps, "starts": starts, "parameters": parameters}
        return {f"{name}/{key}": x for name, table in tables.items() for key, x in table.items()}

    def _follow_trajectories(
        self, before: Arrays, live: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each step begins a trajectory, and the time at which its own began."""
        step = before["env/step"]
        begins = step != self._previous("step", np.where(live, step + 1, -1))
        for name in _EPISODE_KEY:
            begins |= before[name] != self._previous(name, before[name])
        times = self.time + np.arange(len(step))[:, None]
        began_at = np.maximum.accumulate(np.where(begins, times, self._last.get("began_at", 0)))
        self.time += len(step)
        self._last["began_at"] = began_at[-1].copy()
        return begins, began_at

    def _previous(self, name: str, column: np.ndarray) -> np.ndarray:
        """Return a `(steps, envs)` column as it was one step earlier, or -1 before any step."""
        last = self._last.get(name, np.full_like(column[0], -1))
        self._last[name] = column[-1].copy()
        return np.concatenate([last[None], column[:-1]])


def outcomes(block: StepBlock) -> Arrays:
    """Return the columns of `steps` that say what each step led to, as `(steps, envs, ...)`."""
    after = block.after.split()
    results = {name: after.pop(name) for name in (*RESULTS, *columns_of(AGENTS, after))}
    hashes = {"state_hash": block.hashes.state, "observation_hash": block.hashes.observation}
    return results | with_prefix("state/", after) | hashes


def columns_of(folder: str, columns: Mapping[str, T]) -> dict[str, T]:
    """Return the column that is named `folder`, or those within it, under their whole names."""
    return {name: x for name, x in columns.items() if name.partition("/")[0] == folder}


def tree_of(folder: str, steps: Arrays) -> Any:
    """Return the column `folder` of `steps`, or else the columns within it as nested dicts."""
    return nested(columns_of(folder, steps)).get(folder, {})


def _parameter_changes(parameters: Rows) -> tuple[Arrays, np.ndarray]:
    """Return the values that the parameters had in turn, and which of them each step had."""
    words = parameters.words.numpy()[:, 0]
    changed = np.append(True, (words[1:] != words[:-1]).any(axis=1))
    return parameters.layout.split(words[changed]), changed.cumsum(dtype=np.int32) - 1


@dataclass(frozen=True)
class FaultFilter:
    """A filter that lets through only the trajectories that have a fault. It never changes.

    Attributes:
        window: How many steps it holds in host memory, since a fault shows only at the end.
        last_kept: For each env of the batch, when its last faulty trajectory began, or -1.
        recent: The chunks within the window, each after the time at its end.
    """

    window: int
    last_kept: np.ndarray
    recent: tuple[tuple[int, Arrays], ...] = ()

    def apply(self, chunk: Arrays, time: int) -> tuple[Arrays, FaultFilter]:
        """Return what to keep of a chunk that ends at `time`, and the filter for the next chunk.

        It keeps the faulty runs, and puts the earlier runs of their trajectories before them.
        """
        faulty = chunk["runs/fault"] != 0
        envs = chunk["runs/env"][faulty]
        began_at = chunk["runs/take"][faulty]
        wanted = self._keys(chunk)[faulty][began_at != self.last_kept[envs]]
        earlier = []
        if len(wanted):
            earlier = [select(old, np.isin(self._keys(old), wanted)) for _, old in self.recent]
        kept = join([*earlier, select(chunk, faulty)])

        last_kept = self.last_kept.copy()
        np.maximum.at(last_kept, envs, began_at)
        recent = [(end, old) for end, old in self.recent if end > time - self.window]
        return kept, replace(self, last_kept=last_kept, recent=(*recent, (time, chunk)))

    def _keys(self, chunk: Arrays) -> np.ndarray:
        """Return a number for each run, which only the runs of one trajectory share."""
        return chunk["runs/take"] * len(self.last_kept) + chunk["runs/env"]


def select(chunk: Arrays, runs: np.ndarray) -> Arrays:
    """Return a chunk of the runs where the mask `runs` is true."""
    rows = {"runs": runs, "steps": np.repeat(runs, chunk["runs/length"])}
    renumbered = {}
    for table in _SIDE_TABLES:
        index = chunk[f"steps/{table}"][rows["steps"]]
        rows[table] = np.unique(index[index >= 0])
        new_index = np.where(index >= 0, np.searchsorted(rows[table], index), -1)
        renumbered[f"steps/{table}"] = new_index.astype(np.int32)
    return {name: x[rows[name.partition("/")[0]]] for name, x in chunk.items()} | renumbered


def join(chunks: Sequence[Arrays]) -> Arrays:
    """Return one chunk with the runs of several, in their order."""
    joined = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
    for table in _SIDE_TABLES:
        sizes = [max(map(len, under(f"{table}/", chunk).values()), default=0) for chunk in chunks]
        counts = [len(chunk[f"steps/{table}"]) for chunk in chunks]
        index = joined[f"steps/{table}"]
        index += np.repeat(np.cumsum([0, *sizes[:-1]], dtype=np.int32), counts) * (index >= 0)
    return joined


def row(chunk: Arrays, table: str, index: int) -> Arrays:
    """Return one row of a table, as arrays whose first axis has length 1."""
    return {name: x[index : index + 1] for name, x in under(f"{table}/", chunk).items()}
