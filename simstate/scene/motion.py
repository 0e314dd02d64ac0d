"""Restores the motion alone, by name, from a snapshot of any model, engine or task.

An env gets the snapshot's roots, joints and controls, and what the snapshot's engine carried of
them. All else that the physics leaves behind is as in a new env, so nothing of its past remains.
With the episode it also gets the task's fields, the sensors' memory, the counters and the seeds.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.table import Layout, Part, Table
from simstate.buffers.transfer import Recipe, Transfer
from simstate.buffers.view import View
from simstate.scene.labels import Labels
from simstate.scene.provenance import Provenance
from simstate.scene.snapshot import ROWS_HINT, SnapshotData
from simstate.structs.contents import Contents
from simstate.structs.frames import PARTS, STATE_WIDTH
from simstate.structs.layout import ArticulationLayout
from simstate.structs.names import list_briefly

# The folders of the scene's parts that a restore of the motion writes.
MOTION = ("bodies/", "qpos/", "qvel/", "ctrl/", "engine/", "readings/")
# An env's parts that it sets to zero, so that neither a time limit nor an old end cuts a plan off.
_OF_THE_EPISODE = ("env/step", "env/awaits_reset", "env/fault")
# What the episode adds to the motion. Contacts have no names, so those need the same sensors.
_EPISODE = ("fields/", "readings/", "env/", "engine/time")
_CONTACTS = "readings/contact"
ONLY = ("motion", "episode")
_ACTIVATIONS = "engine/act"
# The digests that must agree for a snapshot without labels to count as having the scene's.
_STRUCTURE = (
    *("body_parentid", "body_pos", "jnt_type", "jnt_bodyid", "qpos0"),
    *("actuator_trnid", "actuator_dyntype"),
)


@dataclass(frozen=True)
class Receiver:
    """What a restore of the motion needs to know of the scene that it writes.

    Attributes:
        new_env: A new env's value of each of the parts in `MOTION`, and of the controls' fields.
        restart_controls: Starts the delays and filters of the envs in a mask from their controls.
            It is `None` if no actuator has either.
    """

    contents: Contents
    labels: Labels
    new_env: Mapping[str, Tensor]
    restart_controls: Callable[[Tensor], None] | None


class Motion:
    """Writes snapshots' motion into a table. It plans each layout of snapshot once."""

    def __init__(
        self, table: Table, provenance: Provenance, receiver: Receiver, context: WriteContext
    ) -> None:
        self._table = table
        self._provenance = provenance
        self._receiver = receiver
        self._context = context
        self._views: dict[tuple[Any, ...], View] = {}

    def view_for(self, data: SnapshotData, keep: tuple[str, ...], only: str) -> View:
        """Return the view that takes a snapshot's rows, or raise if they lack part of the scene."""
        more = _EPISODE if only == "episode" else ()
        has_contacts = data.provenance.model.get("contacts") == self._provenance.model["contacts"]
        key = (data.layout, self._labels_of(data), keep, more, has_contacts)
        if (view := self._views.get(key)) is None:
            with torch.inference_mode(False):
                view = self._views[key] = self._plan(*key)
        return view

    def _labels_of(self, data: SnapshotData) -> Labels:
        """Return a snapshot's labels. An older file of the same bodies and joints gets ours."""
        if data.labels is not None:
            return data.labels
        own = self._provenance.model
        is_alike = all(data.provenance.model.get(name) == own[name] for name in _STRUCTURE)
        return self._receiver.labels if is_alike else Labels()

    def _plan(
        self,
        layout: Layout,
        labels: Labels,
        keep: tuple[str, ...],
        more: tuple[str, ...],
        has_contacts: bool,
    ) -> View:
        """Make the view. The parts that start as one of `more` are taken whole, by their names."""
        receiver = self._receiver
        table = self._table
        matcher = _Matcher(receiver, layout, labels)
        taken = matcher.match()
        recipes = {}
        for part in table.layout.parts:
            is_foreign = part.name.startswith(_CONTACTS) and not has_contacts
            is_wanted = part.name.startswith(more) and not is_foreign
            columns = matcher.whole(part, is_wanted) or taken.get(part.name, {})
            default = self._default_of(part)
            if part.name not in keep and (columns or default is not None):
                recipes[part.name] = Recipe(default, columns)
        write: Callable[..., None] = Transfer(table, layout, recipes)
        if receiver.restart_controls is not None:
            activations = taken.get(_ACTIVATIONS, {}) if _ACTIVATIONS in recipes else {}
            write = _with_restart(write, receiver.restart_controls, table, layout, activations)
        return _Rows(self._context, table.num_envs, layout.width, write)

    def _default_of(self, part: Part) -> np.ndarray | None:
        """Return a part's value where a snapshot gives none, or `None` if it then stays."""
        if part.name in _OF_THE_EPISODE:
            return np.zeros(part.shape)
        value = self._receiver.new_env.get(part.name)
        return None if value is None else value.cpu().numpy()


def _with_restart(
    write: Callable[..., None],
    restart: Callable[[Tensor], None],
    table: Table,
    layout: Layout,
    activations: Mapping[int, int],
) -> Callable[..., None]:
    """Follow a write by a restart of the delays and filters, which keeps the `activations`."""
    selected = torch.zeros(table.num_envs, dtype=torch.bool, device=table.device)
    write_again = None
    if activations:
        write_again = Transfer(table, layout, {_ACTIVATIONS: Recipe(None, activations)})

    def write_and_restart(*arguments: Any) -> None:
        write(*arguments, selected)
        restart(selected)
        if write_again is not None:
            write_again(*arguments)

    return write_and_restart


class _Rows(View):
    """The view whose value is a snapshot's rows, which are selected as any setter's value is."""

    def __init__(
        self, context: WriteContext, num_envs: int, width: int, write: Callable[..., None]
    ) -> None:
        nothing = torch.empty((num_envs, 0), dtype=torch.int32, device=context.device)
        super().__init__(context, "restore", nothing, row_shape=(width,))
        self.shape_hint = ROWS_HINT
        self._write_rows = write

    def _make_writer(self) -> Callable[..., None]:
        return self._write_rows


class _Matcher:
    """Finds the elements of a scene's parts in a snapshot's `layout`, which has the `labels`."""

    def __init__(self, receiver: Receiver, layout: Layout, labels: Labels) -> None:
        self._contents = receiver.contents
        self._own = receiver.labels
        self._labels = labels
        self._parts = {part.name: part for part in layout.parts}
        self._sizes = {part.name: math.prod(part.shape) for part in layout.parts}

    def match(self) -> dict[str, dict[int, int]]:
        """Return, for each part, the snapshot's index of each element that is taken from it."""
        taken = self._roots()
        for robot in self._contents.articulations:
            self._check_joints(robot)
        taken |= {name: self._columns(name) for name, _ in self._own.parts}
        self._warn_of_controls(taken)
        if self._sizes.get("env/fault") == 1:  # such an env holds a new one's motion, not its own
            taken["env/fault"] = {0: 0}
        return taken

    def whole(self, part: Part, is_wanted: bool) -> dict[int, int]:
        """Match all of a part that `is_wanted` or is a field of the controls, if its form agrees.

        Any other field of another form is an error.
        """
        field = part.name.removeprefix("fields/") if part.name.startswith("fields/") else None
        is_control = field in self._contents.control_fields
        if not (is_wanted or is_control) or (theirs := self._parts.get(part.name)) is None:
            return {}
        is_alike = part.dtype == theirs.dtype or part.dtype.kind == theirs.dtype.kind == "f"
        if is_alike and part.shape == theirs.shape:
            return {i: i for i in range(self._sizes[part.name])}
        if field is not None and not is_control:
            raise ValueError(
                f"the snapshot's field {field!r} is {theirs.dtype} of shape {theirs.shape}, and "
                f"this scene's is {part.dtype} of shape {part.shape}; rename one, or take "
                "only='motion'"
            )
        return {}

    def _roots(self) -> dict[str, dict[int, int]]:
        contents = self._contents
        roots = {**contents.articulations, **contents.actors}
        held = [x for x in self._sizes if x.startswith("bodies/") and self._sizes[x] == STATE_WIDTH]
        if lacking := [repr(root) for name, root in roots.items() if f"bodies/{name}" not in held]:
            names = [name.removeprefix("bodies/") for name in held]
            raise ValueError(
                f"the snapshot lacks {list_briefly(lacking)} of this scene, and the motion goes by "
                f"name; its robots and actors are: {list_briefly(names, 12) or 'none'}"
            )
        widths = dict.fromkeys(roots, PARTS["pose"].stop)  # a kinematic body takes no velocity
        widths |= {root.name: STATE_WIDTH for root in contents.free_roots}
        widths |= {name: 0 for name, layout in contents.layouts.items() if _is_pinned(layout)}
        return {f"bodies/{name}": {i: i for i in range(n)} for name, n in widths.items()}

    def _check_joints(self, robot: str) -> None:
        problem = f"the snapshot's {robot!r} has other joints than this scene's"
        own = self._own.spans(f"qpos/{robot}")
        theirs = self._labels.spans(f"qpos/{robot}")
        if theirs and theirs.keys() != own.keys():
            sides = {"lacks": (own, theirs), "has": (theirs, own)}
            found = {verb: [x for x in a if x not in b] for verb, (a, b) in sides.items()}
            listed = (f"{verb} {list_briefly(names)}" for verb, names in found.items() if names)
            raise ValueError(f"{problem}: it {', and '.join(listed)}")
        for part in ("qpos", "qvel"):
            size = self._sizes.get(f"{part}/{robot}", 0)
            if size != (wanted := _width(self._own.spans(f"{part}/{robot}"))):
                raise ValueError(f"{problem}: its {part} has {size} numbers, and not {wanted}")

    def _columns(self, part: str) -> dict[int, int]:
        """Match a part's columns by label. An articulation's go in order if they have none."""
        own = self._own.spans(part)
        theirs = self._labels.spans(part)
        if not theirs and not part.startswith("engine/"):
            theirs = own
        if _width(theirs) != self._sizes.get(part):
            return {}
        pairs = ((span, theirs.get(label, ())) for label, span in own.items())
        return {i: k for a, b in pairs if len(a) == len(b) for i, k in zip(a, b, strict=True)}

    def _warn_of_controls(self, taken: Mapping[str, Mapping[int, int]]) -> None:
        lacking = [
            f"{robot}/{label}"
            for robot in self._contents.articulations
            for label, span in self._own.spans(f"ctrl/{robot}").items()
            if span and span.start not in taken[f"ctrl/{robot}"]
        ]
        if lacking:
            warnings.warn(
                f"the snapshot has no control for {list_briefly(lacking)}, so that is as in a new "
                "env; set it before the next step",
                stacklevel=7,
            )


def _is_pinned(layout: ArticulationLayout) -> bool:
    """Tell whether an articulation cannot be moved, since its file fixes things to the world."""
    return layout.fixed_base and bool(layout.on_the_world)


def _width(spans: Mapping[str, range]) -> int:
    return sum(map(len, spans.values()))
