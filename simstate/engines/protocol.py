"""What a scene gives a physics engine, and what it asks of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from torch import Tensor

from simstate.engines.guarantee import Guarantee
from simstate.engines.overflows import Overflows
from simstate.engines.physics import PhysicsBuffer
from simstate.engines.shapes import Shapes, Variants
from simstate.engines.surface import Surface


@dataclass(frozen=True)
class Buffers:
    """The scene's float32 state, which setters write and the engine reads and updates.

    Attributes:
        bodies: The bodies' rows, of shape `(num_envs, num_bodies, 13)`.
        qpos: The positions of every joint but the free ones, in the model's order, `(num_envs, n)`.
        qvel: Their velocities.
        ctrl: The actuators' inputs.
        body_rows: The row of each body of the model, and -1 for the world.
        physics: The per-env quantities.
        shapes: The actors whose shapes are among those.
    """

    bodies: Tensor
    qpos: Tensor
    qvel: Tensor
    ctrl: Tensor
    body_rows: tuple[int, ...]
    physics: PhysicsBuffer
    shapes: Shapes


@dataclass(frozen=True)
class ContactQuery:
    """Asks for the contacts of the bodies `own` with the bodies `others`.

    The two share no body, or else `own` has all of `others`. The contacts are then within `own`,
    so that their forces cancel.
    """

    own: tuple[int, ...]
    others: tuple[int, ...]

    @property
    def is_within(self) -> bool:
        """Whether it asks for contacts among the bodies `own`."""
        return not set(self.own).isdisjoint(self.others)


@dataclass(frozen=True)
class Queries:
    """What a scene's sensors will ask of the engine, in the model's ids."""

    contacts: list[ContactQuery] = field(default_factory=list)


@dataclass(frozen=True)
class Declared:
    """What the builder was told beyond the model itself, in the model's ids.

    Attributes:
        physics: For each enabled quantity, the bodies, dofs or actuators that may be written.
        queries: What the sensors need.
        sensor_settings: The sensors' own numbers, which a stored file must agree with.
        start: The fields of a new env's `MjData`.
        own_sensors: How many of the model's sensors are its files'. An engine may add more.
        terrain: The terrain's surface, if there is one.
        variants: The actors that have variants.
    """

    physics: Mapping[str, Sequence[int]] = field(default_factory=dict)
    queries: Queries = field(default_factory=Queries)
    sensor_settings: Mapping[str, np.ndarray] = field(default_factory=dict)
    start: Mapping[str, np.ndarray] = field(default_factory=dict)
    own_sensors: int = 0
    terrain: Surface | None = None
    variants: Sequence[Variants] = ()


@dataclass(frozen=True)
class Settings:
    """What the user asked for. `None` leaves the choice to the engine."""

    guarantee: Guarantee | None
    nconmax: int | None
    njmax: int | None
    declared: Declared = field(default_factory=Declared)


class Engine(Protocol):
    """A physics engine for a batch of envs.

    It is made from a model, `Buffers` and `Settings`, and fills the buffers with the initial state.
    None of its refreshes changes the result of a later step. Every tensor below is a live view that
    leads with `num_envs`.

    Attributes:
        lists_last_step: Whether `list_contacts` gives those of the last step, which a reset or a
            restore outdates. If not, they follow from the present state.
        carried: All that a step carries over and the buffers do not hold. No refresh moves it.
        renewed: All that a reset must put back, besides the buffers.
        handed: The engine's copy of the state, which a refresh may reuse after a step.
        actuator_forces: MuJoCo's `actuator_force`, from the last step or refresh.
        sensor_data: MuJoCo's `sensordata`, from the last step or refresh.
        contact_sums: Four float32 columns for each `ContactQuery`, which `sum_contacts` fills: the
            net force in world axes, and 1 if any contact presses.
    """

    guarantee: Guarantee
    guarantee_reason: str
    lists_last_step: bool
    overflows: Overflows
    carried: dict[str, Tensor]
    renewed: list[Tensor]
    handed: dict[str, Tensor]
    actuator_forces: Tensor
    sensor_data: Tensor
    contact_sums: Tensor

    def step(
        self,
        substeps: int,
        dead: Tensor | None = None,
        derive: bool = True,
        between: Callable[[], None] | None = None,
    ) -> None:
        """Call `take_over`, advance by `substeps`, and update the buffers' roots and joints.

        `between` runs after each substep but the last, and may call `sum_contacts` and read
        `contact_sums`. The rest of the engine's data may already be changing.
        """

    def take_over(self, dead: Tensor | None = None, derive: bool = True) -> None:
        """Get ready to step from what the buffers hold, or from NaN for the envs in `dead`.

        `derive` is false when no quantity that constants are derived from can have changed.
        """

    def grow(self) -> None:
        """Enlarge the capacities that have overflowed, which may wait for the device.

        It changes no state. A graph that was captured before still steps with the old sizes.
        """

    def refresh_links(self) -> None:
        """Make the link rows agree with the roots and joints."""

    def refresh_poses(self, has_every_write: bool) -> None:
        """Make at least the links' poses agree, from `handed` if that `has_every_write`."""

    def refresh_sensors(self) -> None:
        """Make the positions and velocities in `sensor_data` agree with the roots and joints."""

    def sum_contacts(self) -> None:
        """Fill `contact_sums` from the last substep. No refresh may have run since."""

    def list_contacts(self, envs: slice) -> Tensor:
        """Return the contacts of some envs for display, as new float32 of shape `(envs, k, 6)`.

        A row has a point and the force there in world axes, on the body that comes later in the
        model. The rows that are left over are NaN. The links' poses must be current.
        """

    def motion_axes(self) -> tuple[Tensor, Tensor]:
        """Return MuJoCo's `cdof` and `subtree_com`, not copied. The links must be current."""

    def sparse_mass_matrix(self) -> Tensor:
        """Return MuJoCo's `M` for the current state, not copied."""
