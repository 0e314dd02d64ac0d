"""A copy of all that some envs' future depends on."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from simstate.buffers.selection import pick
from simstate.buffers.table import Layout
from simstate.compute.tensors import as_tensor
from simstate.scene.provenance import Provenance
from simstate.storage.files import Arrays, PathLike, under, with_prefix
from simstate.storage.formats import SNAPSHOT


@dataclass(frozen=True, eq=False)
class SnapshotData:
    """What a `Snapshot` holds: an int32 row for each env, laid out as `layout` says."""

    rows: Tensor
    layout: Layout
    parameters: dict[str, Tensor]
    provenance: Provenance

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

    def save(self, path: PathLike) -> None:
        """Write it as a safetensors file. If that fails, what was at `path` stays whole."""
        SNAPSHOT.save(path, *self.data.to_stored())

    @classmethod
    def load(cls, path: PathLike) -> Snapshot:
        """Read a file that `save` wrote onto the CPU. A restore takes it to any device."""
        arrays, metadata = SNAPSHOT.load(path)
        with SNAPSHOT.reading(Path(path)):
            return cls(SnapshotData.from_stored(arrays, metadata))
