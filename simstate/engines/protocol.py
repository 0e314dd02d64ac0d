"""What a scene asks of a physics engine."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from simstate.engines.guarantee import Guarantee


@dataclass(frozen=True)
class Buffers:
    """The scene's float32 state, which setters write and the engine reads and updates."""

    bodies: Tensor  # (num_envs, num_bodies, 13)
    qpos: Tensor  # (num_envs, n): every joint but the free ones, in the model's order
    qvel: Tensor
    ctrl: Tensor
    body_rows: tuple[int, ...]  # for each body of the model, its row; -1 for the world


@dataclass(frozen=True)
class Settings:
    """What the user asked for. `None` leaves the choice to the engine."""

    guarantee: Guarantee | None
    nconmax: int | None
    njmax: int | None


class Engine(Protocol):
    """A new engine fills its buffers with the model's initial state."""

    guarantee: Guarantee
    guarantee_reason: str

    def step(self, substeps: int) -> None:
        """Takes over what was written, advances, and updates all but the link rows."""

    def refresh_links(self) -> None:
        """Makes the link rows agree with the roots and joints. Changes no later result."""

    def reset(self, mask: Tensor) -> None:
        """Returns all that the buffers do not hold to its initial state, where `mask` is true."""

    def time(self) -> Tensor:
        """A float32 copy of each env's simulated time."""

    def overflows(self) -> dict[str, list[int]]:
        """For each capacity that was ever too small, the envs that found it so."""

    def forget_overflows(self) -> None: ...
