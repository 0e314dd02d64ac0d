"""What a per-env quantity is: a row of the table in `quantities.py`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from operator import attrgetter
from typing import Literal, NamedTuple

import mujoco
import numpy as np

from simstate.buffers.checked import Rule

_NOT_NEGATIVE = Rule(0, "finite and not negative")


class Form(IntEnum):
    """How the number of a `Target` follows from a value."""

    PRODUCT = 0
    """It is `factor * max(least, value)`."""
    INVERSE = 1
    """It is `max(least, factor / value)`."""
    EXCESS = 2
    """It is the model's own number plus `factor * max(0, value - least)`."""


class Target(NamedTuple):
    """One number of the engine, at `array.flat[position]`.

    Attributes:
        sources: One or two columns of the quantity's block, of which the larger is the value.
        times: Another quantity, whose same column also multiplies it if that is enabled.
    """

    array: str
    position: int
    sources: Sequence[int]
    factor: float = 1.0
    least: float = -np.inf
    form: Form = Form.PRODUCT
    times: str = ""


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
        brings: The other quantities that are enabled with it, since a write of it changes them.
        applies_to: Tells whether a body, joint, dof or actuator has it at all.
        only: Says which have it, for the error about one that has not.
        read: Gives the model's own values, if they are not simply those of `array`.
        write: Lists the engine's numbers for some ids, if they are not simply those of `array`.
        prepare: Changes a spec for some bodies or articulations, so that their values take effect.
    """

    name: str
    per: Literal["body", "joint", "dof", "actuator", "scene"]
    array: str
    shape: tuple[int, ...] = ()
    rule: Rule = _NOT_NEGATIVE
    derives_constants: bool = False
    column: int = 0
    enabled_as: str = ""
    brings: tuple[str, ...] = ()
    applies_to: Callable[[mujoco.MjModel, int], bool] = lambda model, index: True
    only: str = ""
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

    def _rows(self, model: mujoco.MjModel) -> np.ndarray:
        """Return the default `array` with a row for each body, dof or actuator, or one in all."""
        if self.is_applied:
            return np.zeros((model.nbody, 6))
        array = attrgetter(self.array)(model)
        return array[None] if self.per == "scene" else array[:, None] if array.ndim == 1 else array
