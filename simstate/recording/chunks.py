"""The tables of a recording. A chunk is a dict of arrays named `table/column`.

- `runs`: consecutive steps of one env in one take. A take is one pass through an episode, named by
  its env and by the recorder's step count when it began.
- `steps`: the steps of all the runs, in their order. The column `starts` is a row of that table,
  or -1 for a step that goes on from the one before. `parameters` is a row of that table.
- `starts`: the whole state before a step. `parameters`: their values before a step.
"""

from collections.abc import Sequence

import numpy as np

from simstate.recording.step_buffer import RESULTS, Stretch
from simstate.storage.files import Arrays, under, with_prefix

_SIDE_TABLES = ("starts", "parameters")
_IDENTITY = ("env/seed", "env/global_id", "env/episode")


class Cutter:
    """Turns one stretch after another into chunks.

    A step gets a start if it begins a take, if its state was written from outside, and if its
    number is a multiple of `period`. Steps that only reset are dropped.
    """

    def __init__(self, envs: list[int], period: int | None) -> None:
        self._envs = np.array(envs)
        self._period = period
        self.time = 0
        self._last: Arrays = {}  # of each env's last step

    def cut(self, stretch: Stretch) -> Arrays:
        stretch.wait()
        layout = stretch.before.layout
        rows = stretch.before.words.numpy()
        before = layout.split(rows, (*_IDENTITY, "env/step", "env/awaits_reset", "action"))
        after = stretch.after.layout.split(stretch.after.words.numpy())
        live = ~before["env/awaits_reset"]
        hashes = stretch.hashes.numpy()
        begins, takes, has_start = self._follow(before, live, hashes)
        env, time = np.nonzero(live.T)

        first = np.flatnonzero(begins[time, env] | (time == 0))
        lengths = np.diff(first, append=len(time))
        heads, tails = ((time[i], env[i]) for i in (first, first + lengths - 1))
        rewards = after["reward"][time, env].astype(np.float64)
        runs = {"env": self._envs[env[first]], "take": takes[heads], "length": lengths}
        runs |= {name: before[f"env/{name}"][heads] for name in ("global_id", "episode", "step")}
        runs |= {name: after[name][tails] for name in ("terminated", "truncated", "fault")}
        runs["reward"] = np.add.reduceat(rewards, first)

        columns = {name: after.pop(name) for name in RESULTS} | with_prefix("state/", after)
        columns |= {"state_hash": hashes[1], "observation_hash": hashes[2]}
        columns["action"] = before.get("action", np.zeros((*live.shape, 0), np.float32))
        steps = {name: column[time, env] for name, column in columns.items()}
        has_start = has_start[time, env]
        steps["starts"] = np.where(has_start, has_start.cumsum() - 1, -1).astype(np.int32)
        starts = layout.split(rows[time[has_start], env[has_start]])
        starts.pop("action", None)
        parameters, index = _parameter_changes(stretch)
        steps["parameters"] = index[time]

        tables = {"runs": runs, "steps": steps, "starts": starts, "parameters": parameters}
        return {f"{name}/{key}": x for name, table in tables.items() for key, x in table.items()}

    def _follow(self, before: Arrays, live: np.ndarray, hashes: np.ndarray) -> list[np.ndarray]:
        """For each step: whether it begins a take, its take, and whether it needs a start."""
        step = before["env/step"]
        begins = step != self._previous("step", np.where(live, step + 1, -1))
        for name in _IDENTITY:
            begins |= before[name] != self._previous(name, before[name])
        times = self.time + np.arange(len(step))[:, None]
        takes = np.maximum.accumulate(np.where(begins, times, self._last.get("take", 0)))
        self.time = self.time + len(step)
        self._last["take"] = takes[-1].copy()
        has_start = begins | (hashes[0] != self._previous("hash", hashes[1]))
        return [begins, takes, has_start | (step % self._period == 0 if self._period else False)]

    def _previous(self, name: str, column: np.ndarray) -> np.ndarray:
        """`column` one step earlier. Before the first step of all it is -1."""
        last = self._last.get(name, np.full_like(column[0], -1))
        self._last[name] = column[-1].copy()
        return np.concatenate([last[None], column[:-1]])


def _parameter_changes(stretch: Stretch) -> tuple[Arrays, np.ndarray]:
    """The values that the parameters took in turn, and which of them each step had."""
    words = stretch.parameters.words.numpy()[:, 0]
    changed = np.append(True, (words[1:] != words[:-1]).any(axis=1))
    return stretch.parameters.layout.split(words[changed]), changed.cumsum(dtype=np.int32) - 1


def select(chunk: Arrays, runs: np.ndarray) -> Arrays:
    """The runs where the mask `runs` is true."""
    rows = {"runs": runs, "steps": np.repeat(runs, chunk["runs/length"])}
    renumbered = {}
    for table in _SIDE_TABLES:
        index = chunk[f"steps/{table}"][rows["steps"]]
        rows[table] = np.unique(index[index >= 0])
        new_index = np.where(index >= 0, np.searchsorted(rows[table], index), -1)
        renumbered[f"steps/{table}"] = new_index.astype(np.int32)
    return {name: x[rows[name.partition("/")[0]]] for name, x in chunk.items()} | renumbered


def join(chunks: Sequence[Arrays]) -> Arrays:
    joined = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
    for table in _SIDE_TABLES:
        sizes = [max(map(len, under(f"{table}/", chunk).values()), default=0) for chunk in chunks]
        counts = [len(chunk[f"steps/{table}"]) for chunk in chunks]
        index = joined[f"steps/{table}"]
        index += np.repeat(np.cumsum([0, *sizes[:-1]], dtype=np.int32), counts) * (index >= 0)
    return joined


def row(chunk: Arrays, table: str, index: int) -> Arrays:
    """Each array keeps its first axis."""
    return {name: x[index : index + 1] for name, x in under(f"{table}/", chunk).items()}
