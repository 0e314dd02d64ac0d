"""A copy of all that some envs' future depends on."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from simstate.buffers.selection import pick
from simstate.buffers.table import Layout
from simstate.compute.tensors import as_tensor
from simstate.scene.labels import Labels
from simstate.scene.provenance import Provenance
from simstate.storage.files import Arrays, PathLike, under, with_prefix
from simstate.storage.formats import SNAPSHOT
from simstate.structs.names import list_briefly

ROWS_HINT = ". A snapshot has a row per env: pick some, as in snapshot[env_ids]"


@dataclass(frozen=True, eq=False)
class SnapshotData:
    """What a `Snapshot` holds: an int32 row for each env, laid out as `layout` says.

    Older files have no `labels`, and neither have the states in recordings and checkpoints.
    """

    rows: Tensor
    layout: Layout
    parameters: dict[str, Tensor]
    provenance: Provenance
    labels: Labels | None = None

    @classmethod
    def from_parts(cls, parts: Arrays, parameters: Arrays, provenance: Provenance) -> SnapshotData:
        """Pack named `(num_envs, ...)` arrays into rows on the CPU."""
        layout = Layout.of(parts)
        values = {name: as_tensor(value) for name, value in parameters.items()}
        return cls(torch.from_numpy(layout.join(parts)), layout, values, provenance)

    @classmethod
    def from_stored(cls, arrays: Arrays, metadata: dict[str, Any]) -> SnapshotData:
        """Undo `to_stored`."""
        provenance = Provenance(**metadata["origin"])
        return cls.from_parts(under("state/", arrays), under("parameters/", arrays), provenance)

    def parts(self) -> Arrays:
        """Unpack the rows into named `(num_envs, ...)` arrays, which waits for the device."""
        return self.layout.split(self.rows.cpu().numpy())

    def parameter_arrays(self) -> Arrays:
        """Return the parameters as arrays on the host."""
        return {name: value.cpu().numpy() for name, value in self.parameters.items()}

    def to_stored(self) -> tuple[Arrays, dict[str, Any]]:
        """Return the arrays and the description that a file holds."""
        arrays = with_prefix("state/", self.parts())
        arrays |= with_prefix("parameters/", self.parameter_arrays())
        return arrays, {"origin": asdict(self.provenance), "num_envs": len(self.rows)}


class Snapshot:
    """A copy of all that some envs' future depends on, which never changes.

    The `snapshot` method of an env or a scene returns one, and so does `load`. It has a row for
    each env, and indexing it with an int, a list, a slice or a bool mask picks some of them.
    """

    def __init__(self, data: SnapshotData) -> None:
        self.data = data  # for the rest of simstate, and not for users

    def __len__(self) -> int:
        return len(self.data.rows)

    def __getitem__(self, index: Any) -> Snapshot:
        """Pick some rows. Ids on a GPU are checked on the host, so they wait for it."""
        rows = self.data.rows
        return Snapshot(replace(self.data, rows=rows[pick(index, len(self), rows.device)]))

    def __repr__(self) -> str:
        owner = self.data.provenance.owner
        return f"<Snapshot of {len(self)} envs of {owner}, on {self.data.rows.device}>"

    @classmethod
    def cat(cls, snapshots: Iterable[Snapshot]) -> Snapshot:
        """Join snapshots of one task or scene, such as those of several steps.

        It compares their parameters on the host, so it waits for the GPU if there are any.

        Args:
            snapshots: One or more, with the same model, engine and values of the parameters.

        Returns:
            A snapshot with the rows of all in their order, on the device of the first.
        """
        if isinstance(snapshots, Snapshot) or not isinstance(snapshots, Iterable):
            raise TypeError(
                f"Snapshot.cat takes a list of snapshots, got {type(snapshots).__name__}"
            )
        items = list(snapshots)
        if not items:
            raise ValueError("Snapshot.cat needs at least one snapshot, and got none")
        for i, item in enumerate(items):
            if not isinstance(item, Snapshot):
                raise TypeError(f"Snapshot.cat takes snapshots, but item {i} is {item!r:.60}")
        first = items[0].data
        labels = next((x.data.labels for x in items if x.data.labels is not None), None)
        first = replace(first, labels=labels)
        for i, item in enumerate(items[1:], 1):
            if problem := _misfit(item.data, first):
                raise ValueError(f"snapshot {i} cannot be joined to the first: {problem}")
        rows = torch.cat([item.data.rows.to(first.rows.device) for item in items])
        return cls(replace(first, rows=rows))

    def save(self, path: PathLike) -> None:
        """Write it as a safetensors file. If that fails, what was at `path` stays whole."""
        arrays, metadata = self.data.to_stored()
        if self.data.labels is not None:
            metadata["labels"] = self.data.labels.to_stored()
        SNAPSHOT.save(path, arrays, metadata)

    @classmethod
    def load(cls, path: PathLike) -> Snapshot:
        """Read a file that `save` wrote onto the CPU. A restore takes it to any device."""
        arrays, metadata = SNAPSHOT.load(path)
        with SNAPSHOT.reading(Path(path)):
            labels = Labels.from_stored(metadata["labels"]) if "labels" in metadata else None
            return cls(replace(SnapshotData.from_stored(arrays, metadata), labels=labels))


def _misfit(data: SnapshotData, first: SnapshotData) -> str | None:
    """Say why the rows of `data` cannot stand under the description of `first`, if they cannot."""
    own, wanted = data.provenance, first.provenance
    if not wanted.has_task_of(own):
        return f"it is of {own.owner}, and the first is of {wanted.owner}"
    if own.engine != wanted.engine:
        return f"it is of the engine {own.engine!r}, and the first is of {wanted.engine!r}"
    if set(own.corrections) != set(wanted.corrections):
        return "another release made it; restore the older one, and take a new snapshot of that"
    if changed := wanted.changes_since(own):
        return f"its model differs in {list_briefly(changed)}"
    if changed := data.layout.differences(first.layout):
        return f"its scene differs in {list_briefly(changed)}"
    if data.labels not in (None, first.labels):
        return "its joints or actuators have other names"
    if data.parameters is first.parameters:  # as those of two picks from one snapshot are
        return None
    if changed := sorted({name for name, *_ in _contents(data) ^ _contents(first)}):
        return f"it differs in the parameter {list_briefly(changed)}, which all rows must share"
    return None


def _contents(data: SnapshotData) -> set[tuple[Any, ...]]:
    """Return each parameter's name together with all that tells its value from another."""
    return {(name, x.dtype, x.shape, x.tobytes()) for name, x in data.parameter_arrays().items()}
