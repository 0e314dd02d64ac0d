"""Fits the state in an older file to a scene whose model is now read more correctly.

A file lists the corrections that its release had. Undoing the others gives the model that this
scene's code would have had then. That model is never simulated: the file's digests are compared
with it, so that a change by the user is still refused, and its names say where each value goes.
"""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import mujoco
import numpy as np

from simstate.assets.urdf import Urdf
from simstate.engines.quantities import QUANTITIES
from simstate.geometry.pose import Pose
from simstate.scene.blueprint import Blueprint, Robot
from simstate.scene.migrations import urdf
from simstate.scene.migrations.corrections import CORRECTIONS
from simstate.scene.provenance import Provenance, model_digests
from simstate.scene.snapshot import Snapshot, SnapshotData
from simstate.sensors.mjcf import MjcfSensors
from simstate.storage.files import Arrays
from simstate.structs.names import list_briefly

_OF_BODIES = [name for name, quantity in QUANTITIES.items() if quantity.per == "body"]
# These alone do not show that a run may differ: `_loads_frames` decides.
_OF_FRAMES = ("body_ipos", "body_iquat")


@dataclass(frozen=True)
class _Reading:
    """A scene's code, as a release with only some of the corrections read it."""

    blueprint: Blueprint
    model: mujoco.MjModel
    digests: dict[str, str]
    undone: tuple[str, ...]  # the corrections that made a difference


class Corrector:
    """It compiles nothing until it meets a file that lacks a correction."""

    def __init__(self, blueprint: Blueprint, engine: str) -> None:
        self._blueprint = blueprint
        self._engine = engine
        self._readings: dict[Hashable, _Reading] = {}

    def check_model(self, provenance: Provenance, saved: Provenance, what: str) -> None:
        """Raises if the user has changed the model. `provenance` is the scene's."""
        if _lacking(saved):
            provenance = replace(provenance, model=self._compared(self._then(saved), saved))
        provenance.check_model(saved, what)

    def causes(self, saved: Provenance, parts: Arrays) -> list[str]:
        """The corrections that may keep a run from repeating. `parts` are some of its states."""
        return [
            f"simstate was corrected since: {CORRECTIONS[name].description}"
            for name in _lacking(saved)
            if name in self._then(saved).undone
            or CORRECTIONS[name].may_show(self._blueprint, parts)
        ]

    def snapshot(self, snapshot: Snapshot, provenance: Provenance, what: str) -> Snapshot:
        """With today's parts and `provenance`. Its model must have passed `check_model`."""
        saved = snapshot.data.provenance
        if not _lacking(saved):
            return snapshot
        parts = self.parts(saved, snapshot.data.parts())
        parameters = snapshot.data.parameter_arrays()
        if not saved.corrections:
            self._add_former_attributes(parts, parameters, len(snapshot), what)
        return Snapshot(SnapshotData.from_parts(parts, parameters, provenance))

    def parts(self, saved: Provenance, parts: Arrays) -> Arrays:
        """Moves each value to where today's model has it."""
        if not _lacking(saved):
            return parts
        then = self._then(saved)
        now = self._now
        parts = dict(parts)
        # A held joint is a new equality. The C engine stores which are active, which never changes.
        if then.model.neq != now.model.neq and saved.engine == "mujoco" and "engine/qpos" in parts:
            active = now.model.eq_active0.astype(np.float64)
            parts["engine/eq_active"] = np.tile(active, (len(parts["engine/qpos"]), 1))
        # After the model's own sensors, the C engine has some for each pair of a contact's bodies.
        if then.model.nsensordata != now.model.nsensordata and "engine/qpos" in parts:
            own = now.model.sensor_dim[: len(now.blueprint.sensors.handles(MjcfSensors))].sum()
            sensors = np.zeros((len(parts["engine/qpos"]), now.model.nsensordata), np.float32)
            sensors[:, :own] = parts.pop("readings/sensors", sensors)[:, :own]
            parts |= {"readings/sensors": sensors} if sensors.size else {}
        if "floating" not in then.undone:
            return parts
        for name, robot in now.blueprint.robots.items():
            if robot.imported.as_written is not None:
                parts |= _rows_of_floating(robot, then, parts.pop(f"bodies/{name}"))
                parts[f"bodies/{name}"] = parts.pop(f"bodies/{name}/{robot.imported.base.roots[0]}")
        bodies = [then.model.body(now.model.body(i).name).id for i in range(now.model.nbody)]
        for name in parts.keys() & {f"physics/{quantity}" for quantity in _OF_BODIES}:
            rows = parts[name].reshape(len(parts[name]), then.model.nbody, -1)
            parts[name] = rows[:, bodies].reshape(len(rows), -1)
        return parts

    def _add_former_attributes(
        self, parts: Arrays, parameters: Arrays, count: int, what: str
    ) -> None:
        """A task of 0.1.0 could keep state in attributes, which are now fields or parameters."""
        contents = self._blueprint.contents
        fields = {k: x for k, x in contents.fields.items() if f"fields/{k}" not in parts}
        shared = {k: x for k, x in contents.parameters.items() if k not in parameters}
        for name, field in fields.items():
            parts[f"fields/{name}"] = contents.defaults[name].expand(count, *field.shape).numpy()
        parameters |= {name: each.value.cpu().numpy() for name, each in shared.items()}
        if fields:
            warnings.warn(
                f"{what} holds no {list_briefly(list(fields))}, so that is at its default",
                stacklevel=5,
            )

    @cached_property
    def _now(self) -> _Reading:
        return self._compile(self._blueprint, ())

    def _then(self, saved: Provenance) -> _Reading:
        """The reading that a file was made with, or the nearest if the user changed the model."""
        key = (_lacking(saved), *saved.model.items())
        if key not in self._readings:
            robots = self._blueprint.robots.items()
            urdfs = {name: robot.imported.urdf for name, robot in robots if robot.imported.urdf}
            by_changes: dict[int, _Reading] = {}
            for guess in urdf.before_mending(urdfs, self._now.model, saved.model):
                reading = self._undo(_lacking(saved), guess)
                digests = self._compared(reading, saved).items()
                by_changes.setdefault(sum(saved.model.get(k, x) != x for k, x in digests), reading)
                if 0 in by_changes:
                    break
            self._readings[key] = by_changes[min(by_changes)]
        return self._readings[key]

    def _compared(self, reading: _Reading, saved: Provenance) -> dict[str, str]:
        """Its digests, but for the options that the user has had to assign as files disagree."""
        disputed = self._blueprint.option.disputed() if "options" in _lacking(saved) else ()
        forced = {f"opt.{key.field}" for key in disputed}
        return {name: x for name, x in reading.digests.items() if name not in forced}

    def _undo(self, names: tuple[str, ...], urdfs: Mapping[str, Urdf]) -> _Reading:
        """All the rewrites come first, since they import a robot anew."""
        reading = self._now
        robots = []
        undone = tuple[str, ...]()
        for robot, file in urdfs.items():
            draft = urdf.Draft(self._blueprint.robots[robot], file)
            if rewritten := tuple(name for name in names if CORRECTIONS[name].rewrite(draft)):
                robots.append(draft.to_robot())
                undone += rewritten
        if robots:
            reading = self._compile(self._blueprint.variant(robots=robots), undone)
        for name in names:
            if (blueprint := CORRECTIONS[name].undo(reading.blueprint)) is not reading.blueprint:
                before = reading
                reading = self._compile(blueprint, reading.undone)
                if _differ(before, reading):
                    reading = replace(reading, undone=(*reading.undone, name))
        return reading

    def _compile(self, blueprint: Blueprint, undone: tuple[str, ...]) -> _Reading:
        model, declared = blueprint.compile(self._engine)
        digests = model_digests(model, declared)
        return _Reading(blueprint, model, digests, undone)


def _differ(first: _Reading, second: _Reading) -> bool:
    changed = {name for name, x in first.digests.items() if second.digests[name] != x}
    return bool(changed - {*_OF_FRAMES}) or _roots(first.blueprint) != _roots(second.blueprint)


def _lacking(saved: Provenance) -> tuple[str, ...]:
    return tuple(name for name in CORRECTIONS if name not in saved.corrections)


def _roots(blueprint: Blueprint) -> list[tuple[str, ...]]:
    return [robot.imported.base.roots for robot in blueprint.robots.values()]


def _rows_of_floating(robot: Robot, then: _Reading, root: np.ndarray) -> Mapping[str, np.ndarray]:
    """Rows for the bodies that moved with the fixed `root`, and are now kinematic actors."""
    former = then.blueprint.robots[robot.name].imported
    data = mujoco.MjData(then.model)
    mujoco.mj_kinematics(then.model, data)

    def at_rest(body: str) -> Pose:
        found = data.body(f"{robot.name}/{body}")
        return Pose(found.xpos, found.xquat)

    model = robot.imported.model
    rows = {}
    for body in map(model.body, np.flatnonzero(model.body_mocapid >= 0)):
        if body.name in former.base.roots or former.model.body(body.name).mocapid[0] < 0:
            offset = at_rest(former.base.roots[0]).inv() * at_rest(body.name)
            pose = (Pose.from_raw(root[:, :7]) * offset).raw_pose.numpy()
            rows[f"bodies/{robot.name}/{body.name}"] = np.hstack([pose, root[:, 7:]])
    return rows
