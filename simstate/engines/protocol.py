"""What a scene asks of a physics engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from torch import Tensor

from simstate.engines.guarantee import Guarantee
from simstate.engines.overflows import Overflows
from simstate.engines.physics import PhysicsBuffer
from simstate.engines.sensing import Readings, Watch


@dataclass(frozen=True)
class Buffers:
    """The scene's float32 state, which setters write and the engine reads and updates."""

    bodies: Tensor  # (num_envs, num_bodies, 13)
    qpos: Tensor  # (num_envs, n): every joint but the free ones, in the model's order
    qvel: Tensor
    ctrl: Tensor
    body_rows: tuple[int, ...]  # for each body of the model, its row; -1 for the world
    physics: PhysicsBuffer
    readings: Readings


@dataclass(frozen=True)
class Declared:
    """What the builder was told beyond the model itself, in the model's ids."""

    physics: Mapping[str, Sequence[int]] = field(default_factory=dict)  # see `PhysicsBuffer`
    contacts: Sequence[Watch] = ()
    start: Mapping[str, np.ndarray] = field(default_factory=dict)  # fields of a new env's MjData


@dataclass(frozen=True)
class Settings:
    """What the user asked for. `None` leaves the choice to the engine."""

    guarantee: Guarantee | None
    nconmax: int | None
    njmax: int | None
    declared: Declared = field(default_factory=Declared)


class Engine(Protocol):
    """A new engine fills its buffers with the initial state. Its refreshes change no result."""

    guarantee: Guarantee
    guarantee_reason: str
    # Live views of all that a step carries over and the buffers do not hold. No refresh moves them.
    carried: dict[str, Tensor]
    renewed: list[Tensor]  # live views of all that a reset must put back, besides the buffers
    # Live views of the copy of the state that a refresh may reuse after a step.
    handed: dict[str, Tensor]
    overflows: Overflows

    def step(self, substeps: int, dead: Tensor | None = None) -> None:
        """Calls `take_over`, advances, and updates roots, joints and readings."""

    def take_over(self, dead: Tensor | None = None) -> None:
        """Gets ready to step from what the buffers hold, or from NaN for the envs in `dead`."""

    def grow(self) -> None:
        """Enlarges the capacities that have overflowed, which may wait for the device.

        It changes no state. A graph that was captured before still steps with the old room.
        """

    def refresh_links(self) -> None:
        """Makes the link rows agree with the roots and joints."""

    def refresh_poses(self) -> None:
        """The same for their first 7 columns at least."""

    def refresh_sensors(self) -> None:
        """The same for `Readings.current_sensors`."""

    def motion_axes(self) -> tuple[Tensor, Tensor]:
        """MuJoCo's `cdof` and `subtree_com`, not copied. The links must be current."""

    def sparse_mass_matrix(self) -> Tensor:
        """MuJoCo's `M` for the current state, not copied."""
