"""The tensors that a batch's future depends on, and their snapshots.

Their names and meanings are part of the formats of snapshots and recordings.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.table import Table
from simstate.buffers.view import View
from simstate.engines.protocol import Buffers
from simstate.scene.contents import Contents
from simstate.scene.migrations.corrections import Corrector
from simstate.scene.provenance import Provenance
from simstate.scene.snapshot import Snapshot
from simstate.structs.fields import Parameter
from simstate.structs.names import list_briefly


def buffer_parts(buffers: Buffers, contents: Contents) -> dict[str, Tensor]:
    """All but the engine's own. Link rows and current sensors follow from these."""
    physics = buffers.physics
    readings = buffers.readings
    robots = contents.articulations
    roots = {**robots, **contents.actors}
    parts = {f"fields/{name}": field._storage for name, field in contents.fields.items()}
    parts |= {f"physics/{name}": physics.blocks[name] for name in physics.starts}
    for key in ("ctrl", "qpos", "qvel"):
        parts |= {f"{key}/{name}": robot._views[key].matrix for name, robot in robots.items()}
    parts |= {f"bodies/{name}": root._views["state"].matrix for name, root in roots.items()}
    for name in ("actuator_forces", "sensors", "contacts"):
        parts[f"readings/{name}"] = getattr(readings, name)
    return parts


class State:
    def __init__(
        self,
        table: Table,
        parameters: Mapping[str, Parameter],
        provenance: Provenance,
        corrector: Corrector,
        context: WriteContext,
    ) -> None:
        self.table = table
        self.provenance = provenance
        self.corrector = corrector
        self._parameters = parameters
        self._context = context
        self._writers: dict[tuple[str, ...], Callable[[Tensor], None]] = {}

    def snapshot(self) -> Snapshot:
        parameters = {name: parameter.value for name, parameter in self._parameters.items()}
        return Snapshot(self.table.read(), self.table.layout, parameters, self.provenance)

    def restore(self, snapshot: Any, mask: Any, env_ids: Any, keep: tuple[str, ...] = ()) -> None:
        """Leaves the parts in `keep` as they are. All is checked before anything is written.

        Every env shares the parameters, so they follow only if there is no selection.
        """
        snapshot = self.fit(snapshot)
        rows, view = self._draft
        self.table.read(out=rows)
        view.write(snapshot._rows, mask, env_ids)
        if keep not in self._writers:
            self._writers[keep] = self.table.writer(lambda name: name not in keep)
        self._writers[keep](rows)
        if mask is None and env_ids is None and self._context.scope is None:
            for name, value in snapshot._parameters.items():
                self._parameters[name].set(value)

    def fit(self, snapshot: Any, what: str = "the snapshot") -> Snapshot:
        """Raises unless the snapshot is of this scene. One of an older release is migrated."""
        if not isinstance(snapshot, Snapshot):
            raise TypeError(
                f"restore takes a simstate.Snapshot, got {type(snapshot).__name__}; "
                "Snapshot.load reads a file"
            )
        if (saved := snapshot._provenance) != self.provenance:
            self.provenance.check_task(saved, what)
            self.provenance.check_engine(saved, what)
            self.corrector.check_model(self.provenance, saved, what)
            snapshot = self.corrector.snapshot(snapshot, self.provenance, what)
        layout = self.table.layout
        changed = [] if snapshot._layout == layout else layout.differences(snapshot._layout)
        parameters = _forms(self._parameters) ^ _forms(snapshot._parameters)
        if changed := changed + sorted({f"parameters/{name}" for name, *_ in parameters}):
            raise ValueError(
                f"the scene has changed since {what} was made: "
                f"it differs in {list_briefly(changed)}"
            )
        return snapshot

    @cached_property
    def _draft(self) -> tuple[Tensor, View]:
        """Rows that a setter's write goes into, so that a restore follows the same rules."""
        with torch.inference_mode(False):
            rows = self.table.read()
        view = View(self._context, "restore", rows)
        view.shape_hint = ". A snapshot has a row per env: pick some, as in snapshot[env_ids]"
        return rows, view


def _forms(values: Mapping[str, Parameter] | Mapping[str, Tensor]) -> set[tuple[Any, ...]]:
    return {(name, value.dtype, tuple(value.shape)) for name, value in values.items()}
