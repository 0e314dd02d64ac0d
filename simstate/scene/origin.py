"""What a saved state came from, and whether it fits another scene."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from operator import attrgetter

import mujoco
import numpy as np

from simstate.engines.physics import colliding_geoms

# The inputs of the physics. Nothing derived is here, and nothing that only shows in a picture.
_FIELDS = {
    "opt.": "timestep gravity wind density viscosity integrator cone solver impratio iterations "
    "ls_iterations noslip_iterations tolerance disableflags enableflags",
    "body_": "parentid pos quat ipos iquat mass inertia gravcomp",
    "jnt_": "type bodyid pos axis limited range stiffness solref solimp margin actfrcrange",
    "dof_": "armature damping frictionloss",
    "qpos": "0 _spring",
    "geom_": "type bodyid contype conaffinity condim priority size pos quat friction solref solimp "
    "margin gap",
    "mesh_": "vert",
    "hfield_": "size data",
    "pair_": "dim friction solref solimp margin",
    "exclude_": "signature",
    "eq_": "type active0 data solref solimp",
    "tendon_": "limited range stiffness damping frictionloss lengthspring",
    "wrap_": "type prm",
    "actuator_": "trntype trnid dyntype gaintype biastype dynprm gainprm biasprm gear ctrllimited "
    "ctrlrange forcelimited forcerange",
}


def model_digests(model: mujoco.MjModel) -> dict[str, str]:
    """A hash of each physical field, rounded so that another machine's compile gives the same."""
    digests, colliding = {}, colliding_geoms(model)
    for prefix, names in _FIELDS.items():
        for name in names.split():
            values = np.asarray(attrgetter(prefix + name)(model), np.float64)
            values = values[colliding] if prefix == "geom_" else values
            rounded = values.round(10).astype("<f4") + np.float32(0)  # no negative zeros
            digests[prefix + name] = hashlib.blake2b(rounded.tobytes(), digest_size=4).hexdigest()
    return digests


@dataclass(frozen=True)
class Origin:
    """`task_class` is `None` for a scene alone, and `task_id` also for an unregistered task."""

    engine: str
    model: dict[str, str]
    task_class: str | None = None
    task_id: str | None = None

    @property
    def owner(self) -> str:
        task = self.task_id or self.task_class
        return "a scene without a task" if task is None else f"the task {task}"

    def check_task(self, saved: Origin, what: str) -> None:
        """Ids decide where both have one, so a class may be renamed."""
        key = attrgetter("task_id" if self.task_id and saved.task_id else "task_class")
        if key(saved) != key(self):
            raise ValueError(f"{what} is of {saved.owner}, but this is {self.owner}")

    def check_model(self, saved: Origin, what: str) -> None:
        if changed := [
            name
            for name in self.model
            if name in saved.model and saved.model[name] != self.model[name]
        ]:
            raise ValueError(
                f"the model has changed since {what} was made: it differs in {some(changed)}"
            )

    def check(self, saved: Origin, what: str) -> None:
        if saved == self:
            return
        self.check_task(saved, what)
        if saved.engine != self.engine:
            raise ValueError(
                f"{what} holds the state of the engine {saved.engine!r}, but this is "
                f"{self.engine!r}; pass engine={saved.engine!r}"
            )
        self.check_model(saved, what)


def some(names: list[str], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
