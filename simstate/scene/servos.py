"""Makes position and velocity servos, which the engine runs at every substep."""

import math
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np

from simstate.assets.editing import claim_name
from simstate.assets.model import ImportedModel
from simstate.assets.shapes import as_numbers
from simstate.compute.options import positive_number
from simstate.structs.articulation import Articulation
from simstate.structs.names import Selection, as_patterns


@dataclass(frozen=True)
class Servo:
    """A servo on one hinge or slide.

    Attributes:
        name: The name of its actuator within the articulation.
        kind: "position" or "velocity".
        joint: The name of its joint within the articulation.
        kp: The stiffness in N m/rad or N/m, or `None` for a velocity servo.
        kd: The damping in N m s/rad or N s/m.
        force_limit: The largest force in N m or N, or `None` for the joint's own.
        armature: The rotor's inertia in kg m² or kg, or `None` for the joint's own.
    """

    name: str
    kind: str
    joint: str
    kp: float | None
    kd: float
    force_limit: float | None
    armature: float | None

    def add_to(self, spec: mujoco.MjSpec, prefix: str) -> None:
        """Add the actuator to a scene's spec, where the articulation's names have `prefix`."""
        joint = spec.joint(prefix + self.joint)
        actuator = spec.add_actuator(
            name=prefix + self.name, target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT
        )
        if self.kp is None:
            actuator.set_to_velocity(self.kd)
        else:
            actuator.set_to_position(self.kp, self.kd)
        if self.armature is not None:
            joint.armature = self.armature
        is_limited = joint.actfrclimited != mujoco.mjtLimited.mjLIMITED_FALSE
        if self.force_limit is None:
            actuator.forcerange = joint.actfrcrange if is_limited else [0, 0]
            return
        limit = min(self.force_limit, mujoco.mjMAXVAL)
        low, high = joint.actfrcrange
        actuator.forcerange = [-limit, limit] if math.isfinite(self.force_limit) else [0, 0]
        if is_limited and low < high:  # or the joint's own limit would silently cap a larger one
            joint.actfrcrange = [min(low, -limit), max(high, limit)]


def make_servos(
    kind: str,
    articulation: Articulation,
    imported: ImportedModel,
    existing: list[Servo],
    joints: Selection,
    values: dict[str, Any],
) -> list[Servo]:
    """Check the arguments of a builder's `add_*_servos`, and return a servo for each joint.

    `existing` are the articulation's servos so far. `values` has the numbers of `Servo` by name,
    each as one value or one for each joint.
    """
    names = _drivable_joints(articulation, imported, joints)
    columns = {key: _per_joint(kind, key, value, len(names)) for key, value in values.items()}
    taken = set(articulation.actuator_names)
    servos = []
    for i, joint in enumerate(names):
        if any(servo.joint == joint and servo.kind == kind for servo in existing):
            raise ValueError(f"joint {joint!r} of {articulation!r} already has a {kind} servo")
        name = claim_name(joint if joint not in taken else f"{joint}_{kind}", taken)
        servos.append(Servo(name, kind, joint, **{key: each[i] for key, each in columns.items()}))
    return servos


def _drivable_joints(
    articulation: Articulation, imported: ImportedModel, joints: Selection
) -> list[str]:
    """Return the names of the joints in a selection that get a servo, or raise if none does.

    A pattern passes over ball joints, and over a mimic joint if it also selects the leader.
    """
    named = () if joints is None else as_patterns("joint", joints)
    found = articulation.find_joints(None if joints is None else named)
    balls = [name for name in found if len(imported.model.joint(name).qpos0) > 1]
    for name in balls:
        if name in named:
            raise ValueError(f"{name!r} is a ball joint, and a servo drives a hinge or a slide")
    followers = [joint for joint, mimic in imported.mimics.items() if mimic.leader in found]
    skipped = {*balls, *followers} - set(named)
    if names := [name for name in found if name not in skipped]:
        return names
    raise ValueError(
        f"joints={joints!r} selects no joint of {articulation!r} that a servo can drive; "
        "a pattern passes over ball joints"
    )


def _per_joint(kind: str, key: str, value: Any, count: int) -> list[Any]:
    """Check one of the servos' numbers, and return its value for each of `count` joints."""
    is_needed = key == "kd" or (key, kind) == ("kp", "position")
    if value is None and not is_needed:
        return [None] * count
    numbers = as_numbers(key, value)
    if numbers.shape not in ((), (count,)):
        raise ValueError(
            f"{key} must be one number, or one for each of the {count} joints, "
            f"got shape {numbers.shape}"
        )
    or_zero = key == "armature" or (key, kind) == ("kd", "position")
    return [
        x if (key, x) == ("force_limit", math.inf) else positive_number(key, x, or_zero=or_zero)
        for x in np.broadcast_to(numbers, count).tolist()
    ]
