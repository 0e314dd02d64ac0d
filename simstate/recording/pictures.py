"""Decides which of a recording's cameras, colours and lights a replay takes over."""

from collections.abc import Mapping

from simstate.scene.provenance import digest
from simstate.scene.snapshot import Snapshot, SnapshotData
from simstate.sensors.base import PICTURES
from simstate.storage.files import Arrays
from simstate.vector.env import TaskVectorEnv


def built_pictures(env: TaskVectorEnv) -> dict[str, str]:
    """Return a hash of what each part that only pictures show was built as."""
    state = env.runner.state
    names = [name for name in state.table.tensors if name.startswith(PICTURES)]
    if not names:
        return {}
    data = state.snapshot()[:1].data
    physics = {name: part for name, part in data.parts().items() if name not in names}
    bare = SnapshotData.from_parts(physics, data.parameter_arrays(), data.provenance)
    parts = state.fit(Snapshot(bare)).data.parts()  # which fills in what the snapshot lacks
    return {name: digest(parts[name]) for name in names}


def without_rebuilt_pictures(
    trajectory: Arrays, then: Mapping[str, str], now: Mapping[str, str]
) -> Arrays:
    """Return a trajectory without the parts whose `built_pictures` differ.

    Otherwise the recorded pose of a camera would undo an option that puts it somewhere else.
    """
    rebuilt = [name for name, built in then.items() if now.get(name) != built]
    dropped = {f"{table}/{name}" for table in ("starts", "steps/state") for name in rebuilt}
    return {name: column for name, column in trajectory.items() if name not in dropped}
