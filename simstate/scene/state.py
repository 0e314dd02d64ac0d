"""Takes and restores snapshots of the tensors that a batch's future depends on."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.table import Table
from simstate.buffers.view import View
from simstate.compute.options import one_of
from simstate.scene.migrations.corrector import Corrector
from simstate.scene.motion import ONLY, Motion, Receiver
from simstate.scene.provenance import Provenance
from simstate.scene.snapshot import ROWS_HINT, Snapshot, SnapshotData
from simstate.sensors.base import PICTURES
from simstate.structs.names import list_briefly


class State:
    """The whole state of a scene or an env.

    Attributes:
        table: The live tensors, whose names and meanings are part of the stored formats.
        parameters: The live value of each parameter, of shape `(1, *shape)`.
        corrector: Fits the state of an older release's file to this scene.
    """

    def __init__(
        self,
        table: Table,
        receiver: Receiver,
        provenance: Provenance,
        corrector: Corrector,
        context: WriteContext,
        new_pictures: Mapping[str, Tensor],
    ) -> None:
        contents = receiver.contents
        self._labels = receiver.labels
        self._motion = Motion(table, provenance, receiver, context)
        self._new_pictures = new_pictures  # a new env's row of each part that only pictures show
        self.table = table
        self.provenance = provenance
        self.corrector = corrector
        self.parameters = {
            name: contents.bindings[each]["value"].matrix.view(1, *each.shape)
            for name, each in contents.parameters.items()
        }
        self._handles = contents.parameters
        self._context = context
        self._writers: dict[tuple[str, ...], Callable[[Tensor], None]] = {}

    def snapshot(self) -> Snapshot:
        """Copy the state, without waiting for the device."""
        values = {name: parameter.value for name, parameter in self._handles.items()}
        rows = self.table.read()
        data = SnapshotData(rows, self.table.layout, values, self.provenance, self._labels)
        return Snapshot(data)

    def restore(
        self,
        snapshot: Any,
        mask: Any,
        env_ids: Any,
        keep: tuple[str, ...] = (),
        only: str | None = None,
    ) -> None:
        """Write a snapshot into the selected envs, but for the parts in `keep`.

        All is checked before anything is written. Every env shares the parameters, so they follow
        only if there is no selection. With `only`, the snapshot may be of another scene.
        """
        if only is not None:
            one_of("only", only, ONLY)
            data = self.corrector.motion(as_snapshot(snapshot).data)
            self._motion.view_for(data, keep, only).write(data.rows, mask, env_ids)
            return
        try:
            data = self.fit(snapshot).data
        except ValueError as error:
            error.add_note('To take the state from another model, pass only="motion" or "episode".')
            raise
        rows, view = self._draft
        self.table.read(out=rows)
        view.write(data.rows, mask, env_ids)
        if keep not in self._writers:
            self._writers[keep] = self.table.writer(lambda name: name not in keep)
        self._writers[keep](rows)
        if mask is None and env_ids is None and self._context.scope is None:
            for name, value in data.parameters.items():
                self._handles[name].set(value)

    def fit(self, snapshot: Any, what: str = "the snapshot") -> Snapshot:
        """Raise unless a snapshot is of this scene, and migrate one of an older release."""
        if (saved := as_snapshot(snapshot).data.provenance) != self.provenance:
            self.provenance.check_task(saved, what)
            self.provenance.check_engine(saved, what)
            self.corrector.check_model(self.provenance, saved, what)
            snapshot = self.corrector.snapshot(snapshot, self.provenance, what)
        layout = self.table.layout
        if snapshot.data.layout != layout:
            snapshot = Snapshot(self._with_own_pictures(snapshot.data))
        data = snapshot.data
        changed = [] if data.layout == layout else layout.differences(data.layout)
        parameters = _forms(self._handles) ^ _forms(data.parameters)
        if changed := changed + sorted({f"parameters/{name}" for name, *_ in parameters}):
            raise ValueError(
                f"the scene has changed since {what} was made: "
                f"it differs in {list_briefly(changed)}"
            )
        return snapshot

    def _with_own_pictures(self, data: SnapshotData) -> SnapshotData:
        """Drop the cameras, lights and colours that this scene lacks, and add its others as new."""
        saved = data.parts()
        parts = {name: part for name, part in saved.items() if not name.startswith(PICTURES)}
        for name, row in self._new_pictures.items():
            parts[name] = saved.get(name, row.expand(len(data.rows), -1).cpu().numpy())
        return SnapshotData.from_parts(parts, data.parameter_arrays(), data.provenance)

    @cached_property
    def _draft(self) -> tuple[Tensor, View]:
        """Rows that a setter's write goes into, so that a restore follows the same rules."""
        with torch.inference_mode(False):
            rows = self.table.read()
        view = View(self._context, "restore", rows)
        view.shape_hint = ROWS_HINT
        return rows, view


def as_snapshot(snapshot: Any, method: str = "restore") -> Snapshot:
    """Return the first argument of `method`, and raise unless it is a `Snapshot`."""
    if not isinstance(snapshot, Snapshot):
        raise TypeError(
            f"{method} takes a simstate.Snapshot, got {type(snapshot).__name__}; "
            "Snapshot.load reads a file"
        )
    return snapshot


def _forms(values: Mapping[str, Any]) -> set[tuple[Any, ...]]:
    return {(name, value.dtype, tuple(value.shape)) for name, value in values.items()}
