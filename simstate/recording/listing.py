"""Finds, orders and describes the trajectories of a recording, for a user to choose from.

A `table` is what `Reader.trajectories` returns.
"""

from collections.abc import Callable

import numpy as np

from simstate.recording.reader import Reader
from simstate.storage.files import Arrays
from simstate.structs.names import list_briefly
from simstate.vector.faults import Fault

# The key by which each order sorts. Ties go by the time at which they began.
ORDERS: dict[str, Callable[[Arrays], np.ndarray]] = {
    "faults first": lambda table: table["fault"] == 0,
    "lowest return": lambda table: table["reward"],
    "highest return": lambda table: -table["reward"],
    "shortest": lambda table: table["length"],
    "latest": lambda table: -table["take"],
}


def find_rows(recording: Reader, table: Arrays, env: int | None, episode: int | None) -> np.ndarray:
    """Return the rows that are of an env and episode, of an env, or all. Raise if one has none.

    `env` is a position in the batch, or else a global id.
    """
    positions = table.get("env", np.zeros(0, int))
    if env is None:
        return np.arange(len(positions))
    global_ids = table.get("global_id", np.zeros(0, int))
    mask = positions == env if env in recording.manifest.envs else global_ids == env
    if not mask.any():
        known = list_briefly([str(x) for x in np.unique(positions)], 12) or "none"
        raise ValueError(f"{recording.path} holds no episode of env {env}; its envs are: {known}")
    if episode is not None:
        known = list_briefly([str(x) for x in np.unique(table["episode"][mask])], 12)
        mask &= table["episode"] == episode
        if not mask.any():
            raise ValueError(f"env {env} has no recorded episode {episode}; it has: {known}")
    return np.flatnonzero(mask)


def sort_rows(table: Arrays, rows: np.ndarray, order: str) -> np.ndarray:
    """Return some rows in one of the `ORDERS`."""
    if not len(rows):
        return rows
    return rows[np.lexsort([table["take"][rows], ORDERS[order](table)[rows]])]


def describe_recording(recording: Reader) -> str:
    """Say what a recording is of, and what it holds or lacks."""
    manifest = recording.manifest
    notes = {
        "only episodes with a fault": manifest.faults_only,
        "with states for --playback": manifest.states,
        "not closed, so it ends at its last whole chunk": manifest.chunks is None,
        "damaged, so some steps are lost": bool(recording.losses),
    }
    held = [f"{len(manifest.envs)} of {manifest.setup.num_envs} envs", *filter(notes.get, notes)]
    return f"{recording.path}: {manifest.provenance.owner}; {'; '.join(held)}"


def describe_end(table: Arrays, row: int) -> str:
    """Say how a trajectory ended."""
    end = next((name for name in ("terminated", "truncated") if table[name][row]), "unfinished")
    if fault := Fault(int(table["fault"][row])):
        end += f", fault {fault.name}"
    return f"{end}, partly lost" if table["cut"][row] else end
