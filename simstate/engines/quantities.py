"""The table of per-env quantities: the forces and physical values that may differ between envs.

To add one, give it a row in `QUANTITIES`, and give its handle a property and a setter that go
through the view of the row's name. Its buffer, `builder.enable`, its checks, resets and snapshots,
and both engines all follow from the row.
"""

from collections.abc import Iterator, Sequence

import mujoco
import numpy as np

from simstate.buffers.checked import Rule
from simstate.engines import actuation, materials, primitives, rotors
from simstate.engines.actuation import servo_kind
from simstate.engines.quantity import Quantity, Target

_FINITE = Rule()
_POSITIVE = Rule(1e-9, "finite and positive")
_SIZE = Rule(1e-4, "positive, from 0.0001 to 1000 metres", 1e3)
_RANGE = Rule(wanted="finite, with the lower limit first", in_pairs=True)
_UNCHECKED = Rule(wanted=None)  # for inputs, in which a NaN is a fault as it is in a control
_SCALE = "inertia_scale"


def _write_mass(_: Quantity, model: mujoco.MjModel, bodies: Sequence[int]) -> Iterator[Target]:
    """List each body's mass, and its inertia, which changes in proportion."""
    for body in bodies:
        yield Target("body_mass", body, [body])
        per_kg = model.body_inertia[body] / (model.body_mass[body] or 1)
        for k in range(3):
            yield Target("body_inertia", 3 * body + k, [body], per_kg[k], times=_SCALE)


def _write_scale(_: Quantity, model: mujoco.MjModel, bodies: Sequence[int]) -> Iterator[Target]:
    """List each body's inertia. If its mass is enabled too, that takes these targets over."""
    for body in bodies:
        for k in range(3):
            yield Target("body_inertia", 3 * body + k, [body], model.body_inertia[body, k])


def _prepare_center_of_mass(spec: mujoco.MjSpec, _: mujoco.MjModel, bodies: Sequence[str]) -> None:
    for name in bodies:
        spec.body(name).simple = False  # or MuJoCo stores only its mass matrix's diagonal


def _has_range(model: mujoco.MjModel, joint: int) -> bool:
    return bool(model.jnt_limited[joint] and model.jnt_type[joint] != mujoco.mjtJoint.mjJNT_BALL)


def _read_range(_: Quantity, model: mujoco.MjModel, __: Sequence[int]) -> np.ndarray:
    return np.where(model.jnt_limited[:, None], model.jnt_range, [-np.inf, np.inf])


_ROWS = (
    Quantity(
        _SCALE, "body", "body_inertia", (), _POSITIVE, derives_constants=True, enabled_as="inertia",
        read=lambda _, model, __: np.ones(model.nbody), write=_write_scale,
    ),
    Quantity("mass", "body", "body_mass", (), _POSITIVE, derives_constants=True, write=_write_mass),
    Quantity(
        "center_of_mass", "body", "body_ipos", (3,), _FINITE,
        derives_constants=True, prepare=_prepare_center_of_mass,
    ),
    # All else that follows from these two is in `shapes.py`.
    Quantity(
        "size", "body", "geom_size", (3,), _SIZE, derives_constants=True, brings=("mass",),
        read=primitives.read_size, write=primitives.write_size,
    ),
    Quantity(
        "variant", "body", "geom_dataid", derives_constants=True,
        brings=("mass", "center_of_mass"),
        read=lambda _, model, __: np.zeros(model.nbody), write=lambda *_: iter(()),
    ),
    Quantity("armature", "dof", "dof_armature", derives_constants=True),
    Quantity(
        "friction", "body", "geom_friction", prepare=materials.prepare_friction,
        read=materials.read_material, write=materials.write_material,
    ),
    Quantity(
        "softness", "body", "geom_solref", (), _POSITIVE, prepare=materials.prepare_softness,
        read=materials.read_material, write=materials.write_material,
    ),
    Quantity("damping", "dof", "dof_damping"),
    Quantity("friction_loss", "dof", "dof_frictionloss"),
    Quantity("stiffness", "joint", "jnt_stiffness"),
    Quantity(
        "joint_range", "joint", "jnt_range", (2,), _RANGE, read=_read_range,
        applies_to=_has_range, only="only hinges and slides with limits have a range",
    ),
    Quantity(
        "kp", "actuator", "actuator_biasprm", column=1, enabled_as="gains",
        applies_to=lambda model, i: servo_kind(model, i) == "position",
        only="only position servos have kp", read=actuation.read_gain, write=actuation.write_gain,
    ),
    Quantity(
        "kd", "actuator", "actuator_biasprm", column=2, enabled_as="gains",
        applies_to=lambda model, i: servo_kind(model, i) is not None,
        only="only position and velocity servos have kd",
        read=actuation.read_gain, write=rotors.write_damping,
    ),
    Quantity(
        "gear", "actuator", "actuator_gear", (), _FINITE, derives_constants=True,
        applies_to=actuation.has_one_gear, prepare=actuation.prepare_force_limits,
        only="only actuators on a hinge, a slide or a tendon have one gear",
    ),
    Quantity(
        "force_limit", "actuator", "actuator_forcerange", (), _POSITIVE,
        applies_to=lambda model, i: model.actuator_outnum[i] == 1,
        only="only actuators with one output have a force limit",
        read=actuation.read_force_limit, write=actuation.write_force_limit,
        prepare=actuation.prepare_force_limits,
    ),
    Quantity(
        "delay", "actuator", "actuator_delay", applies_to=actuation.can_be_delayed,
        read=lambda _, model, __: np.zeros(model.nactuator), write=actuation.write_delay,
    ),
    Quantity("gravity", "scene", "opt.gravity", (3,), _FINITE),
    Quantity("force", "body", "xfrc_applied", (3,), _UNCHECKED),
    Quantity("torque", "body", "xfrc_applied", (3,), _UNCHECKED, column=3, enabled_as="force"),
)  # fmt: skip
QUANTITIES = {quantity.name: quantity for quantity in _ROWS}
SHAPES = ("size", "variant")  # those that only some actors have
