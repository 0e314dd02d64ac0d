"""What a saved state came from, and whether it fits another scene."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import mujoco
import numpy as np

from simstate.engines.materials import colliding_geoms
from simstate.engines.protocol import Declared
from simstate.structs.names import list_briefly

# The inputs of the physics. Nothing derived is here, and nothing that only shows in a picture.
_FIELDS = {
    "opt.": "timestep gravity wind magnetic density viscosity integrator cone solver jacobian "
    "impratio iterations ls_iterations noslip_iterations ccd_iterations tolerance ls_tolerance "
    "noslip_tolerance ccd_tolerance fricmix solmix o_friction o_margin o_solimp o_solref "
    "disableflags enableflags disableactuator",
    "body_": "parentid pos quat ipos iquat mass inertia gravcomp",
    "jnt_": "type bodyid pos axis limited range stiffness stiffnesspoly springyield solref solimp "
    "margin actfrclimited actfrcrange actgravcomp",
    "dof_": "armature damping dampingpoly frictionloss solref solimp",
    "qpos": "0 _spring",
    "geom_": "type bodyid contype conaffinity condim priority size pos quat friction solref solimp "
    "margin gap adhesion fluid surfacevel",
    "site_": "bodyid pos quat",
    "hfield_": "size data",
    "pair_": "signature dim friction solref solreffriction solimp margin gap adhesion",
    "exclude_": "signature",
    "eq_": "type objtype obj1id obj2id active0 data solref solimp",
    "tendon_": "limited range margin stiffness stiffnesspoly springyield damping dampingpoly "
    "armature frictionloss lengthspring actfrclimited actfrcrange solref_lim solimp_lim solref_fri "
    "solimp_fri",
    "wrap_": "type objid prm",
    "actuator_": "trntype trnid dyntype gaintype biastype dynprm gainprm biasprm gear cranklength "
    "ctrllimited ctrlrange forcelimited forcerange actlimited actrange actearly armature damping "
    "dampingpoly delay history group",
    "sensor_": "type objtype objid reftype refid intprm cutoff delay interval history",
}


def model_digests(model: mujoco.MjModel, declared: Declared) -> dict[str, str]:
    """Hash each input of the physics, by its name."""
    colliding = colliding_geoms(model)
    rows: dict[str, Any] = {"geom_": colliding, "sensor_": slice(declared.own_sensors)}
    inputs = {
        prefix + name: np.asarray(attrgetter(prefix + name)(model))[rows.get(prefix, ...)]
        for prefix, names in _FIELDS.items()
        for name in names.split()
    }
    meshes = model.geom_dataid[colliding & (model.geom_type == mujoco.mjtGeom.mjGEOM_MESH.value)]
    for each in declared.variants:
        meshes = np.append(meshes, [i for i in each.fields["geom_dataid"][each.present] if i >= 0])
        shapes = [each.fields[f"geom_{name}"][each.present] for name in ("size", "pos", "quat")]
        numbers = [each.present, each.inertials, *shapes]
        inputs[f"variants of {model.body(each.body).name[1:]}"] = np.hstack(
            [*map(np.ravel, numbers)]
        )
    meshes = meshes.astype(int)
    spans = zip(model.mesh_vertadr[meshes], model.mesh_vertnum[meshes], strict=True)
    inputs["mesh_vert"] = np.vstack([np.zeros(3), *(model.mesh_vert[a : a + n] for a, n in spans)])
    inputs["contacts"] = np.array(
        [x for each in declared.queries.contacts for x in (*each.own, -1, *each.others, -1)]
    )
    if (terrain := declared.terrain) is not None:
        inputs["terrain_size"] = np.append(terrain.frame, terrain.cells.shape)
        inputs["terrain_heights"] = terrain.cells
    inputs |= declared.sensor_settings
    inputs |= {f"default_{name}": values for name, values in declared.start.items()}
    return {name: digest(values) for name, values in inputs.items()}


def digest(values: np.ndarray) -> str:
    """Hash an array. Floats are rounded, so that another machine's compile gives the same."""
    if values.dtype.kind == "f":
        values = values.astype(np.float64).round(10).astype(np.float32) + np.float32(0)  # no -0
    return hashlib.blake2b(values.astype("<f8").tobytes(), digest_size=4).hexdigest()


@dataclass(frozen=True)
class Provenance:
    """The engine, model and task that a state came from. Files store it under the key "origin".

    Attributes:
        model: The `model_digests` of the scene.
        corrections: The names in `migrations` of the corrections that the release had.
        task_class: The name of the task's class, or `None` for a scene alone.
        task_id: The task's id, or `None` if it is not registered.
    """

    engine: str
    model: dict[str, str]
    corrections: list[str]
    task_class: str | None = None
    task_id: str | None = None

    @property
    def owner(self) -> str:
        """The task or the bare scene, as an error message calls it."""
        task = self.task_id or self.task_class
        return "a scene without a task" if task is None else f"the task {task}"

    def has_task_of(self, saved: Provenance) -> bool:
        """Tell whether `saved` is of the same task. Ids decide where both have one."""
        key = attrgetter("task_id" if self.task_id and saved.task_id else "task_class")
        return key(saved) == key(self)

    def changes_since(self, saved: Provenance) -> list[str]:
        """Name the digests that differ, of those that both have. A later release may hash more."""
        return [name for name, x in self.model.items() if saved.model.get(name, x) != x]

    def check_task(self, saved: Provenance, what: str) -> None:
        """Raise if `saved` is of another task."""
        if not self.has_task_of(saved):
            raise ValueError(f"{what} is of {saved.owner}, but this is {self.owner}")

    def check_model(self, saved: Provenance, what: str) -> None:
        """Raise if `saved` is of another model."""
        if changed := self.changes_since(saved):
            raise ValueError(
                f"the model has changed since {what} was made: "
                f"it differs in {list_briefly(changed)}"
            )

    def check_engine(self, saved: Provenance, what: str) -> None:
        """Raise if `saved` is of another engine."""
        if saved.engine != self.engine:
            raise ValueError(
                f"{what} holds the state of the engine {saved.engine!r}, but this is "
                f"{self.engine!r}; pass engine={saved.engine!r}"
            )
