"""A copy of all that some envs' future depends on."""

from __future__ import annotations

from dataclasses import asdict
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


class Snapshot:
    """Made by `snapshot()` of an env or a scene, or by `load`. It never changes.

    It has a row for each env. An int, a list, a slice or a bool mask picks some of them.
    """

    def __init__(
        self, rows: Tensor, layout: Layout, parameters: dict[str, Tensor], provenance: Provenance
    ) -> None:
        self._rows = rows
        self._layout = layout
        self._parameters = parameters
        self._provenance = provenance

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Snapshot:
        """Ids on a GPU are checked on the host, so they wait for it."""
        rows = self._rows[pick(index, len(self), self._rows.device)]
        return Snapshot(rows, self._layout, self._parameters, self._provenance)

    def __repr__(self) -> str:
        return f"<Snapshot of {len(self)} envs of {self._provenance.owner}, on {self._rows.device}>"

    def save(self, path: PathLike) -> None:
        """Write it as a safetensors file. If that fails, what was at `path` stays whole."""
        SNAPSHOT.save(path, *self._contents())

    @classmethod
    def load(cls, path: PathLike) -> Snapshot:
        """Onto the CPU. A restore takes it to any device."""
        arrays, about = SNAPSHOT.load(path)
        with SNAPSHOT.reading(Path(path)):
            return cls._from_contents(arrays, about)

    def _contents(self) -> tuple[Arrays, dict[str, Any]]:
        parameters = {name: value.cpu().numpy() for name, value in self._parameters.items()}
        arrays = with_prefix("state/", self._parts()) | with_prefix("parameters/", parameters)
        return arrays, {"origin": asdict(self._provenance), "num_envs": len(self)}

    @classmethod
    def _from_contents(cls, arrays: Arrays, about: dict[str, Any]) -> Snapshot:
        provenance = Provenance(**about["origin"])
        return cls._of(under("state/", arrays), under("parameters/", arrays), provenance)

    @classmethod
    def _of(cls, parts: Arrays, parameters: Arrays, provenance: Provenance) -> Snapshot:
        layout = Layout.of(parts)
        values = {name: as_tensor(value) for name, value in parameters.items()}
        return cls(torch.from_numpy(layout.join(parts)), layout, values, provenance)

    def _parts(self) -> Arrays:
        return self._layout.split(self._rows.cpu().numpy())
