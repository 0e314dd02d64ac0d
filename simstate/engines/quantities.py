"""The table of per-env quantities: the forces and physical values that may differ between envs.

To add one, give it a row in `QUANTITIES`, and give its handle a property and a setter that go
through the view of the row's name. Its buffer, `builder.enable`, its checks, resets and snapshots,
and both engines all follow from the row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, NamedTuple

import mujoco
import numpy as np

from simstate.buffers.checked import Rule

# With less, MuJoCo's contacts are so stiff that float32 gives NaN.
LEAST_FRICTION = 0.01

_FINITE = Rule()
_POSITIVE = Rule(1e-9, "finite and positive")
_NOT_NEGATIVE = Rule(0, "finite and not negative")
_UNCHECKED = Rule(wanted=None)  # for inputs, in which a NaN is a fault as it is in a control


class Target(NamedTuple):
    """One number of the engine: `array.flat[position] = factor * max(least, *block[sources])`.

    `sources` are one or two columns of the quantity's block.
    """

    array: str
    position: int
    sources: Sequence[int]
    factor: float = 1.0
    least: float = -np.inf


@dataclass(frozen=True)
class Quantity:
    """One row of the table.

    Attributes:
        name: What its views are called, and its stored part after "physics/".
        per: What has one value of it. That decides which handles get a view.
        array: The engine's array that holds it, in the model, in `opt` or in the data.
        shape: The shape of one value.
        rule: What a value may be.
        derives_constants: Whether MuJoCo's constants, such as the masses of subtrees and the
            inverse weights of constraints, must be derived again after a write.
        column: Where a value starts in a row of `array`.
        enabled_as: Its word in `builder.enable`, if that is not its name.
        servos: The kinds of servo that have it, if it is per actuator.
        read: Gives the model's own values, if they are not simply those of `array`.
        write: Lists the engine's numbers for some ids, if they are not simply those of `array`.
        prepare: Changes a spec for some bodies, so that their values take effect.
    """

    name: str
    per: Literal["body", "dof", "actuator", "scene"]
    array: str
    shape: tuple[int, ...] = ()
    rule: Rule = _NOT_NEGATIVE
    derives_constants: bool = False
    column: int = 0
    enabled_as: str = ""
    servos: tuple[str, ...] = ()
    read: Callable[[Quantity, mujoco.MjModel, Sequence[int]], np.ndarray] | None = None
    write: Callable[[Quantity, mujoco.MjModel, Sequence[int]], Iterator[Target]] | None = None
    prepare: Callable[[mujoco.MjSpec, mujoco.MjModel, Sequence[str]], None] | None = None

    @property
    def keyword(self) -> str:
        """What `builder.enable` calls it."""
        return self.enabled_as or self.name

    @property
    def width(self) -> int:
        """How many numbers one value has."""
        return math.prod(self.shape)

    @property
    def is_applied(self) -> bool:
        """Whether it is a force or a torque, which an articulation takes at its root."""
        return self.array == "xfrc_applied"

    def defaults(self, model: mujoco.MjModel, enabled: Sequence[int]) -> np.ndarray:
        """Return the model's own values for all its bodies, dofs or actuators, flattened."""
        if self.read is not None:
            return np.ravel(self.read(self, model, enabled))
        return self._rows(model)[:, self.column : self.column + self.width].ravel()

    def targets(self, model: mujoco.MjModel, ids: Sequence[int]) -> Iterator[Target]:
        """List the engine's numbers that follow from the values of these ids."""
        if self.write is not None:
            yield from self.write(self, model, ids)
            return
        stride = self._rows(model).shape[1]
        for i in ids:
            for k in range(self.width):
                yield Target(self.array, stride * i + self.column + k, [self.width * i + k])

    def applies_to(self, model: mujoco.MjModel, index: int) -> bool:
        """Tell whether a body, dof or actuator has this quantity at all."""
        return not self.servos or servo_kind(model, index) in self.servos

    def _rows(self, model: mujoco.MjModel) -> np.ndarray:
        """Return the default `array` with a row for each body, dof or actuator, or one in all."""
        if self.is_applied:
            return np.zeros((model.nbody, 6))
        array = attrgetter(self.array)(model)
        return array[None] if self.per == "scene" else array[:, None] if array.ndim == 1 else array


def servo_kind(model: mujoco.MjModel, actuator: int) -> str | None:
    """Tell whether an actuator is a "position" servo, a "velocity" servo, or neither."""
    gains = (mujoco.mjtGain.mjGAIN_FIXED.value, mujoco.mjtGain.mjGAIN_PID.value)
    affine = model.actuator_biastype[actuator] == mujoco.mjtBias.mjBIAS_AFFINE
    if not affine or model.actuator_gaintype[actuator] not in gains:
        return None
    _, stiffness, damping = -model.actuator_biasprm[actuator, :3]
    return "position" if stiffness > 0 else "velocity" if damping > 0 else None


def colliding_geoms(model: mujoco.MjModel) -> np.ndarray:
    """Return a mask of the geoms that can collide, by their bits or in an explicit pair."""
    mask = (model.geom_contype | model.geom_conaffinity) != 0
    mask[model.pair_geom1] = mask[model.pair_geom2] = True
    return mask


def _write_mass(_: Quantity, model: mujoco.MjModel, bodies: Sequence[int]) -> Iterator[Target]:
    """List each body's mass, and its inertia, which changes in proportion."""
    for body in bodies:
        yield Target("body_mass", body, [body])
        per_kg = model.body_inertia[body] / (model.body_mass[body] or 1)
        yield from (Target("body_inertia", 3 * body + k, [body], per_kg[k]) for k in range(3))


def _prepare_center_of_mass(spec: mujoco.MjSpec, _: mujoco.MjModel, bodies: Sequence[str]) -> None:
    for name in bodies:
        spec.body(name).simple = False  # or MuJoCo stores only its mass matrix's diagonal


def _body_frictions(model: mujoco.MjModel) -> np.ndarray:
    """Return the largest sliding friction of each body's geoms. One in pairs has the pairs'."""
    of_geoms = np.where(colliding_geoms(model), model.geom_friction[:, 0], 0)
    paired = np.append(model.pair_geom1, model.pair_geom2)
    of_geoms[paired] = 0
    np.maximum.at(of_geoms, paired, np.tile(model.pair_friction[:, 0], 2))
    frictions = np.zeros(model.nbody)
    np.maximum.at(frictions, model.geom_bodyid, of_geoms)
    return frictions


def _read_friction(_: Quantity, model: mujoco.MjModel, enabled: Sequence[int]) -> np.ndarray:
    frictions = _body_frictions(model)
    for body in enabled:  # its pairs may have another body's
        own = colliding_geoms(model) & (model.geom_bodyid == body)
        frictions[body] = model.geom_friction[own, 0].max(initial=0)
    return frictions


def _write_friction(_: Quantity, model: mujoco.MjModel, bodies: Sequence[int]) -> Iterator[Target]:
    """List the bodies' geoms, and both directions of their explicit pairs' own friction."""
    for geom, body in enumerate(model.geom_bodyid.tolist()):
        if body in bodies:
            yield Target("geom_friction", 3 * geom, [body], least=LEAST_FRICTION)
    for pair, geoms in enumerate(zip(model.pair_geom1, model.pair_geom2, strict=True)):
        if sources := [body for body in model.geom_bodyid[list(geoms)].tolist() if body in bodies]:
            for direction in range(2):
                yield Target("pair_friction", 5 * pair + direction, sources, least=LEAST_FRICTION)


def _prepare_friction(spec: mujoco.MjSpec, model: mujoco.MjModel, bodies: Sequence[str]) -> None:
    """Give each body one friction, which applies in all its contacts."""
    # Between equal priorities the larger friction wins, so a low one would do nothing.
    priority = int(model.geom_priority.max(initial=0)) + 1
    colliding = colliding_geoms(model)
    frictions = _body_frictions(model).clip(min=LEAST_FRICTION)
    enabled = np.zeros(model.nbody)
    for body in map(spec.body, bodies):
        enabled[body.id] = frictions[body.id]
        for geom in (geom for geom in body.geoms if colliding[geom.id]):
            geom.priority = priority
            geom.condim = max(geom.condim, 3)
            geom.friction[0] = frictions[body.id]
    for pair in spec.pairs:
        geoms = [model.pair_geom1[pair.id], model.pair_geom2[pair.id]]
        if friction := enabled[model.geom_bodyid[geoms]].max():
            pair.friction[:2] = friction
            pair.condim = max(pair.condim, 3)


def _read_gain(gain: Quantity, model: mujoco.MjModel, _: Sequence[int]) -> np.ndarray:
    is_servo = np.array([servo_kind(model, i) is not None for i in range(model.nactuator)], bool)
    return np.where(is_servo, abs(model.actuator_biasprm[:, gain.column]), 0)


def _write_gain(gain: Quantity, model: mujoco.MjModel, servos: Sequence[int]) -> Iterator[Target]:
    """List the numbers of each servo that hold a gain.

    A servo's force is `gainprm[0] * ctrl + biasprm[1] * position + biasprm[2] * velocity`.
    """
    for servo in servos:
        bias = mujoco.mjNBIAS * servo + gain.column
        yield Target("actuator_biasprm", bias, [servo], -1)
        scales_the_input = (gain.name == "kp") == (servo_kind(model, servo) == "position")
        if scales_the_input and model.actuator_gaintype[servo] == mujoco.mjtGain.mjGAIN_FIXED:
            ratio = model.actuator_gainprm[servo, 0] / -model.actuator_biasprm.flat[bias]
            yield Target("actuator_gainprm", mujoco.mjNGAIN * servo, [servo], ratio)


_ROWS = (
    Quantity("mass", "body", "body_mass", (), _POSITIVE, derives_constants=True, write=_write_mass),
    Quantity(
        "center_of_mass", "body", "body_ipos", (3,), _FINITE,
        derives_constants=True, prepare=_prepare_center_of_mass,
    ),
    Quantity("armature", "dof", "dof_armature", derives_constants=True),
    Quantity(
        "friction", "body", "geom_friction",
        read=_read_friction, write=_write_friction, prepare=_prepare_friction,
    ),
    Quantity("damping", "dof", "dof_damping"),
    Quantity(
        "kp", "actuator", "actuator_biasprm", column=1,
        enabled_as="gains", servos=("position",), read=_read_gain, write=_write_gain,
    ),
    Quantity(
        "kd", "actuator", "actuator_biasprm", column=2,
        enabled_as="gains", servos=("position", "velocity"), read=_read_gain, write=_write_gain,
    ),
    Quantity("gravity", "scene", "opt.gravity", (3,), _FINITE),
    Quantity("force", "body", "xfrc_applied", (3,), _UNCHECKED),
    Quantity("torque", "body", "xfrc_applied", (3,), _UNCHECKED, column=3, enabled_as="force"),
)  # fmt: skip
QUANTITIES = {quantity.name: quantity for quantity in _ROWS}
