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
from simstate.scene.blueprint import Blueprint
from simstate.scene.migrations import urdf
from simstate.scene.migrations.corrections import CORRECTIONS
from simstate.scene.provenance import Provenance, model_digests
from simstate.scene.robot import Robot
from simstate.scene.snapshot import Snapshot, SnapshotData
from simstate.sensors.contact import TIMES
from simstate.sensors.mjcf import MjcfSensors
from simstate.storage.files import Arrays
from simstate.structs.names import list_briefly

_BODY_QUANTITIES = [name for name, quantity in QUANTITIES.items() if quantity.per == "body"]
# A change in these digests alone need not change a run. A correction's `may_differ` decides.
_INERTIAL_FRAMES = ("body_ipos", "body_iquat")


@dataclass(frozen=True)
class _ModelVersion:
    """A scene's model, as a release with only some of the corrections compiled it.

    Attributes:
        undone: The corrections whose undoing made a difference.
    """

    blueprint: Blueprint
    model: mujoco.MjModel
    digests: dict[str, str]
    undone: tuple[str, ...]


class Corrector:
    """An adapter from the files of earlier releases to one scene.

    It compiles nothing until it meets a file that lacks a correction. In its methods, `saved` is
    the file's provenance, `provenance` is the scene's, and `what` names the file in messages.
    """

    def __init__(self, blueprint: Blueprint, engine: str) -> None:
        self._blueprint = blueprint
        self._engine = engine
        self._versions: dict[Hashable, _ModelVersion] = {}

    @property
    def digests(self) -> dict[str, str]:
        """The `model_digests` of the scene, as it is compiled for this engine."""
        return self._current.digests

    def check_model(self, provenance: Provenance, saved: Provenance, what: str) -> None:
        """Raise if the user has changed the model since a file of either engine was made."""
        if saved.engine != self._engine:  # each has a terrain in geoms of its own
            other = Corrector(self._blueprint, saved.engine)
            other.check_model(replace(provenance, model=other.digests), saved, what)
            return
        if _missing_corrections(saved):
            digests = self._comparable_digests(self._version_of(saved), saved)
            provenance = replace(provenance, model=digests)
        provenance.check_model(saved, what)

    def causes(self, saved: Provenance, parts: Arrays) -> list[str]:
        """Describe the corrections that may keep a run with the states `parts` from repeating."""
        return [
            f"simstate was corrected since: {CORRECTIONS[name].description}"
            for name in _missing_corrections(saved)
            if name in self._version_of(saved).undone
            or CORRECTIONS[name].may_differ(self._blueprint, parts)
        ]

    def snapshot(self, snapshot: Snapshot, provenance: Provenance, what: str) -> Snapshot:
        """Return a snapshot with the scene's parts and provenance, in place of an older one.

        Its model must have passed `check_model`.
        """
        saved = snapshot.data.provenance
        if not _missing_corrections(saved):
            return snapshot
        parts = self.parts(saved, snapshot.data.parts())
        parameters = snapshot.data.parameter_arrays()
        if not saved.corrections:
            self._add_former_attributes(parts, parameters, len(snapshot), what)
        return Snapshot(SnapshotData.from_parts(parts, parameters, provenance))

    def motion(self, data: SnapshotData) -> SnapshotData:
        """Return a file's state with its roots' rows under the names that this scene has for them.

        The file may be of another model. What it lacks is left for the restore to report.
        """
        saved = data.provenance
        if "floating" in saved.corrections:
            return data
        robots = [
            robot
            for name, robot in self._blueprint.robots.items()
            if robot.imported.original_spec is not None
            and {f"bodies/{name}", _former_root(robot)} <= data.layout.spans.keys()
        ]
        if not robots:
            return data
        parts = data.parts()
        for robot in robots:
            _move_root(parts, robot, self._version_of(saved))
        return SnapshotData.from_parts(parts, {}, saved)

    def parts(self, saved: Provenance, parts: Arrays) -> Arrays:
        """Return a file's states with each value where the scene's model has it."""
        if not _missing_corrections(saved):
            return parts
        earlier = self._version_of(saved)
        parts = dict(parts)
        _fit_engine_parts(parts, earlier, self._current, saved.engine)
        if (sums := parts.get("readings/contacts")) is not None:
            shape = (len(sums), sums.shape[1] // 4, len(TIMES))
            parts.setdefault("readings/contact_times", np.zeros(shape, np.float32))
        if "floating" in earlier.undone:
            _fit_floating_robots(parts, earlier, self._current)
        return parts

    def _add_former_attributes(
        self, parts: Arrays, parameters: Arrays, count: int, what: str
    ) -> None:
        """Add the fields and parameters that a file of version 0.1.0 lacks, and warn of fields.

        A task of that version could keep such state in attributes. Fields get their defaults, and
        parameters keep their present values.
        """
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
    def _current(self) -> _ModelVersion:
        return self._compile(self._blueprint, ())

    def _version_of(self, saved: Provenance) -> _ModelVersion:
        """Return the model that a file was made with, or the nearest if the user changed it."""
        key = (_missing_corrections(saved), *saved.model.items())
        if key not in self._versions:
            robots = self._blueprint.robots.items()
            urdfs = {name: robot.imported.urdf for name, robot in robots if robot.imported.urdf}
            by_changes: dict[int, _ModelVersion] = {}
            for guess in urdf.guess_earlier_urdfs(urdfs, self._current.model, saved.model):
                version = self._undo(_missing_corrections(saved), guess)
                digests = self._comparable_digests(version, saved).items()
                changes = sum(saved.model.get(k, x) != x for k, x in digests)
                by_changes.setdefault(changes, version)
                if 0 in by_changes:
                    break
            self._versions[key] = by_changes[min(by_changes)]
        return self._versions[key]

    def _comparable_digests(self, version: _ModelVersion, saved: Provenance) -> dict[str, str]:
        """Return a model's digests, but for options that a conflict has made the user assign."""
        ignored_files = "options" in _missing_corrections(saved)
        conflicts = self._blueprint.option.conflicts() if ignored_files else ()
        forced = {f"opt.{key.field}" for key in conflicts}
        return {name: x for name, x in version.digests.items() if name not in forced}

    def _undo(self, names: tuple[str, ...], urdfs: Mapping[str, Urdf]) -> _ModelVersion:
        """Compile the model without the corrections `names`, with `urdfs` as the robots' files.

        All the rewrites come first, since they import a robot anew.
        """
        version = self._current
        robots = []
        undone = tuple[str, ...]()
        for robot, file in urdfs.items():
            draft = urdf.UrdfDraft(self._blueprint.robots[robot], file)
            if rewritten := tuple(name for name in names if CORRECTIONS[name].rewrite(draft)):
                robots.append(draft.to_robot())
                undone += rewritten
        if robots:
            version = self._compile(self._blueprint.variant(robots=robots), undone)
        for name in names:
            if (blueprint := CORRECTIONS[name].undo(version.blueprint)) is not version.blueprint:
                before = version
                version = self._compile(blueprint, version.undone)
                if _differ(before, version):
                    version = replace(version, undone=(*version.undone, name))
        return version

    def _compile(self, blueprint: Blueprint, undone: tuple[str, ...]) -> _ModelVersion:
        model, declared = blueprint.compile(self._engine)
        digests = model_digests(model, declared)
        return _ModelVersion(blueprint, model, digests, undone)


def _differ(first: _ModelVersion, second: _ModelVersion) -> bool:
    """Return whether two models differ in their roots, or in more than inertial frames."""
    changed = {name for name, x in first.digests.items() if second.digests[name] != x}
    changed.difference_update(_INERTIAL_FRAMES)
    return bool(changed) or _roots(first.blueprint) != _roots(second.blueprint)


def _missing_corrections(saved: Provenance) -> tuple[str, ...]:
    return tuple(name for name in CORRECTIONS if name not in saved.corrections)


def _roots(blueprint: Blueprint) -> list[tuple[str, ...]]:
    return [robot.imported.base.roots for robot in blueprint.robots.values()]


def _fit_engine_parts(
    parts: Arrays, earlier: _ModelVersion, current: _ModelVersion, engine: str
) -> None:
    """Add or resize in place the parts of the C engine's state that a correction has changed."""
    if "engine/qpos" not in parts:
        return
    count = len(parts["engine/qpos"])
    model = current.model
    if model.nplastic:
        parts.setdefault("engine/plastic", np.tile(mujoco.MjData(model).plastic, (count, 1)))
    # A held joint is a new equality. The C engine stores which are active, which never changes.
    if earlier.model.neq != model.neq and engine == "mujoco":
        parts["engine/eq_active"] = np.tile(model.eq_active0.astype(np.float64), (count, 1))
    # After the model's own sensors, the C engine has some for each pair of a contact's bodies.
    if earlier.model.nsensordata != model.nsensordata:
        own = model.sensor_dim[: len(current.blueprint.sensors.of(MjcfSensors).handles)].sum()
        sensors = np.zeros((count, model.nsensordata), np.float32)
        sensors[:, :own] = parts.pop("readings/sensors", sensors)[:, :own]
        if sensors.size:
            parts["readings/sensors"] = sensors


def _fit_floating_robots(parts: Arrays, earlier: _ModelVersion, current: _ModelVersion) -> None:
    """Move in place the rows of the robots that had a fixed base in the file, and now float."""
    for robot in current.blueprint.robots.values():
        if robot.imported.original_spec is not None:
            _move_root(parts, robot, earlier)
    model = current.model
    bodies = [earlier.model.body(model.body(i).name).id for i in range(model.nbody)]
    for name in parts.keys() & {f"physics/{quantity}" for quantity in _BODY_QUANTITIES}:
        rows = parts[name].reshape(len(parts[name]), earlier.model.nbody, -1)
        parts[name] = rows[:, bodies].reshape(len(rows), -1)


def _move_root(parts: Arrays, robot: Robot, earlier: _ModelVersion) -> None:
    """Give a robot that now floats the row of its free body, in place of its fixed base's."""
    parts |= _kinematic_rows(robot, earlier, parts.pop(f"bodies/{robot.name}"))
    parts[f"bodies/{robot.name}"] = parts.pop(_former_root(robot))


def _former_root(robot: Robot) -> str:
    """Return the part that a floating robot's root had while it counted as an actor of its file."""
    return f"bodies/{robot.name}/{robot.imported.base.roots[0]}"


def _kinematic_rows(
    robot: Robot, earlier: _ModelVersion, root: np.ndarray
) -> Mapping[str, np.ndarray]:
    """Return rows for the bodies that moved with the fixed `root`, and are now kinematic actors."""
    former = earlier.blueprint.robots[robot.name].imported
    data = mujoco.MjData(earlier.model)
    mujoco.mj_kinematics(earlier.model, data)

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
