"""Repairs the masses and collisions of a model's spec, and lists all repairs for one warning."""

import math
from collections import defaultdict

import mujoco
import numpy as np

_PLACEHOLDER_MASS = 1e-3  # kg
_PLACEHOLDER_ARMATURE = 0.01  # kg m²
_ALLOWED_OVERLAP = 1e-3  # m
_MOST_NAMES = 8


class Repairs:
    """A list of what the import of one file changed or ignored, which prints as a warning."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, None]] = defaultdict(dict)  # as ordered sets

    def add(self, what: str, name: str) -> None:
        """Note that the repair described by `what` was made to the part `name`."""
        self._names[what][name] = None

    def __str__(self) -> str:
        def listed(names: list[str]) -> str:
            rest = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            return ", ".join(names[:_MOST_NAMES]) + rest

        return "; ".join(f"{what}: {listed([*names])}" for what, names in self._names.items())


def repair_massless_links(spec: mujoco.MjSpec, repairs: Repairs) -> None:
    """Give a mass to each moving link of a URDF that lacks one, and report inferred inertias.

    A link with no mass stays a mere frame, unless nothing else gives its joint a load.
    """
    for body in spec.bodies[1:]:
        if not body.explicitinertial and _has_shape(body):
            repairs.add("a missing inertia was taken from the collision shapes", body.name)
        elif body.joints:
            ensure_mass(body, repairs)


def ensure_mass(body: mujoco.MjsBody, repairs: Repairs) -> None:
    """Give a mass to a body that will move, unless it or a body fixed to it has one."""
    if _has_mass(body):
        return
    if _has_shape(body):
        body.explicitinertial = False
        body.ipos = [math.nan, 0, 0]
        repairs.add("a missing inertia was taken from the collision shapes", body.name)
    else:
        body.explicitinertial = True
        body.ipos = [0, 0, 0]
        body.mass = _PLACEHOLDER_MASS
        body.inertia = [1e-6] * 3
        for joint in body.joints:  # or a chain of such links is singular where two axes line up
            is_free = joint.type == mujoco.mjtJoint.mjJNT_FREE
            joint.armature = 0 if is_free else _PLACEHOLDER_ARMATURE
        repairs.add("a moving link with no inertia was given 1 g and some armature", body.name)


def center_massless_bodies(
    spec: mujoco.MjSpec, model: mujoco.MjModel, is_urdf: bool
) -> tuple[str, ...]:
    """Put the centre of mass of each body without an inertia at its origin, and return their names.

    MuJoCo copies such a body's offset from its parent there. `model` has the bodies' masses, but
    for mounts, which are left alone. In MJCF, so is a body to which `boundmass` gave a mass.
    """
    masses = {model.body(i).name: model.body_mass[i] for i in range(model.nbody)}
    massless = [
        body
        for body in spec.bodies[1:]
        if math.isnan(body.ipos[0])
        and body.name in masses
        and (masses[body.name] == 0 or is_urdf)
        and not (is_urdf and _has_shape(body))
    ]
    for body in massless:
        body.ipos = [0, 0, 0]
    return tuple(body.name for body in massless)


def exclude_overlaps(spec: mujoco.MjSpec, qpos: dict[str, np.ndarray], repairs: Repairs) -> None:
    """Exclude the collisions of links that overlap at `qpos`, which would throw them apart."""
    model = spec.compile()
    data = mujoco.MjData(model)
    for joint, value in qpos.items():
        data.joint(joint).qpos = value
    mujoco.mj_kinematics(model, data)
    mujoco.mj_collision(model, data)
    pairs = model.geom_bodyid[data.contact.geom[data.contact.dist < -_ALLOWED_OVERLAP]]
    for pair in sorted({tuple(sorted(pair)) for pair in pairs.tolist() if 0 not in pair}):
        first, second = (model.body(body).name for body in pair)
        spec.add_exclude(bodyname1=first, bodyname2=second)
        repairs.add("links that overlap at rest will not collide", f"{first} with {second}")


def _has_shape(body: mujoco.MjsBody) -> bool:
    return any(geom.contype for geom in body.geoms)


def _has_mass(body: mujoco.MjsBody) -> bool:
    """Return whether a body, or one that is fixed to it, has a mass or a shape that gives one."""
    own = body.mass > 0 if body.explicitinertial else _has_shape(body)
    return own or any(_has_mass(child) for child in body.bodies if not child.joints)
