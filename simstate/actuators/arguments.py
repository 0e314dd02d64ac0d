"""Checks what a builder is told of servos and motors, and gives each joint its own numbers."""

import math
from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np

from simstate.actuators.servos import Servo
from simstate.assets.arguments import as_numbers
from simstate.assets.editing import claim_name
from simstate.assets.model import ImportedModel
from simstate.compute.options import check_keys, positive_number, whole_number
from simstate.structs.articulation import Articulation
from simstate.structs.names import Selection, as_patterns, by_pattern, list_briefly

_LONGEST_DELAY = 1000  # substeps


class MotorOptions(TypedDict, total=False):
    """The keywords that `SceneBuilder.add_motors` and both kinds of servo take. All are optional.

    Each but `max_delay` is one number, one for each joint, or a dict from joint patterns to
    numbers. Where several patterns match a joint, the one that matches the fewest joints counts.

    Attributes:
        force_limit: The largest force in N m or N. By default it is the file's.
        velocity_limit: The speed in rad/s or m/s at which the motor can no longer drive the joint.
            As in a DC motor, its force falls in a straight line until then. By default it is a
            URDF's `velocity`, and `math.inf` is no limit.
        stall_force: The force in N m or N at which that line meets zero speed. By default it is
            the force limit. With more, the motor keeps its full force up to some speed.
        armature: The rotor's inertia in kg m² or kg. By default it is the file's.
        max_delay: The most substeps that `Articulation.set_delay` will ask for. By default it is 0.
    """

    force_limit: Any
    velocity_limit: Any
    stall_force: Any
    armature: Any
    max_delay: int


def make_servos(
    kind: str,
    articulation: Articulation,
    imported: ImportedModel,
    existing: list[Servo],
    joints: Selection,
    gains: Mapping[str, Any],
    options: MotorOptions,
) -> list[Servo]:
    """Check the arguments of a builder's `add_*_servos` or `add_motors`, and return the result.

    `existing` are the articulation's servos so far, and `gains` has "kp" and "kd" if they apply.
    """
    label = "motor" if kind == "motor" else f"{kind} servo"
    check_keys(f"a {label}", options, [*gains, *MotorOptions.__annotations__])
    names = drivable_joints(articulation, imported, joints)
    values: dict[str, Any] = {key: x for key, x in options.items() if x is not None} | dict(gains)
    delay = whole_number("max_delay", values.pop("max_delay", 0), least=0, below=_LONGEST_DELAY)
    columns = {key: _per_joint(articulation, names, key, x) for key, x in values.items()}
    for key in gains:
        if lacking := [name for name in names if name not in columns[key]]:
            raise ValueError(
                f"no pattern in {key} matches {list_briefly(lacking)}; add one, such as '.*'"
            )
    taken = set(articulation.actuator_names)
    servos = []
    for joint in names:
        if any(servo.joint == joint and servo.kind == kind for servo in existing):
            raise ValueError(f"joint {joint!r} of {articulation!r} already has a {label}")
        own = {key: _checked(kind, key, x[joint]) for key, x in columns.items() if joint in x}
        name = claim_name(joint if joint not in taken else f"{joint}_{kind}", taken)
        servos.append(Servo(name, kind, joint, delay, **own))
        _check_speed_limit(servos[-1], imported)
    return servos


def drivable_joints(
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


def _per_joint(
    articulation: Articulation, names: list[str], key: str, value: Any
) -> dict[str, Any]:
    """Return an argument's value for each joint. A dict's patterns may leave some out."""
    if isinstance(value, Mapping):
        values = {pattern: as_numbers(key, x).tolist() for pattern, x in value.items()}
        return by_pattern(repr(articulation), "joint", values, articulation.joint_names)
    numbers = as_numbers(key, value)
    if numbers.shape not in ((), (len(names),)):
        raise ValueError(
            f"{key} must be one number, or one for each of the {len(names)} joints, "
            f"or a dict of patterns, got shape {numbers.shape}"
        )
    return dict(zip(names, np.broadcast_to(numbers, len(names)).tolist(), strict=True))


def _checked(kind: str, key: str, number: Any) -> float:
    if key in ("force_limit", "velocity_limit") and number == math.inf:
        return math.inf
    return positive_number(
        key, number, or_zero=key == "armature" or (key, kind) == ("kd", "position")
    )


def _check_speed_limit(servo: Servo, imported: ImportedModel) -> None:
    """Raise if the user asked for a speed limit, and one of the two ends of its line is missing."""
    joint = imported.model.joint(servo.joint)
    has_speed = math.isfinite(servo.speed_limit(imported))
    has_force = bool(imported.model.jnt_actfrclimited[joint.id])
    if servo.force_limit is not None:
        has_force = math.isfinite(servo.force_limit)
    if servo.stall_force and not has_speed:
        raise ValueError(f"the stall_force of joint {servo.joint!r} needs a velocity_limit")
    if servo.velocity_limit and has_speed and not (has_force or servo.stall_force):
        raise ValueError(
            f"the velocity_limit of joint {servo.joint!r} needs a force_limit, from which the "
            "force falls to zero at that speed"
        )
