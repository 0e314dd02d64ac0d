"""The life cycle that every kind of sensor shares.

A scene has one `SensorKind` for each kind that it uses, which serves all its sensors of that kind
together, so that they can share a launch. To add a kind, subclass `SensorKind` in a file of this
package, next to the handle that users read, and call its `add` from a method of the builder.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import mujoco
import numpy as np
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.engines.protocol import Buffers, Engine, Queries
from simstate.engines.surface import Surface
from simstate.rendering.renderer import Renderer
from simstate.structs.contents import WORLD, Bodies, Contents, body_names

# What the name starts with of state that only pictures show, which no check of the physics covers.
PICTURES = "pictures/"


@dataclass(frozen=True)
class Draft:
    """A scene that is being compiled.

    Attributes:
        spec: The scene's spec. A sensor may add to it, if that moves no id of `model`.
        model: The spec as compiled so far.
        links: The names of each articulation's links, for `body_names`.
        ground: The ids of the bodies that are fixed to the world.
        queries: What the engine must be ready to answer, which sensors add to.
        settings: The numbers that give a sensor's state its meaning, such as its body's id, under
            names of its own. A file that was stored with other numbers is refused.
    """

    spec: mujoco.MjSpec
    model: mujoco.MjModel
    links: Mapping[str, Sequence[str]]
    ground: Sequence[int]
    queries: Queries
    settings: dict[str, np.ndarray]

    def body_ids(self, bodies: Bodies | None) -> list[int]:
        """Return the model's ids of some bodies, or of all for `None`."""
        if bodies is None:
            return list(range(self.model.nbody))
        named = [self.model.body(name).id for name in body_names(bodies, self.links)]
        return list(dict.fromkeys([*named, *self.ground])) if WORLD in bodies else named


@dataclass(frozen=True)
class Host:
    """A scene that is being built, in which the bodies' handles already have their views.

    Attributes:
        engine: Returns the engine. Call it at each use, since closing the scene frees the engine.
        terrain: The terrain's surface, if there is one.
        renderer: The scene's model for pictures, and what they depend on.
    """

    model: mujoco.MjModel
    context: WriteContext
    num_envs: int
    engine: Callable[[], Engine]
    buffers: Buffers
    terrain: Surface | None
    renderer: Renderer


class SensorKind:
    """All of a scene's sensors of one kind. A subclass overrides the stages that it needs.

    All the stages after `bind` run inside a step's CUDA graph. They must not wait for the device,
    and must write into the tensors that `bind` made.

    Attributes:
        handles: The sensors that were added, by name.
        copies_engine: Whether `step` copies the engine's results. Such kinds step first, since a
            read of a link in another kind's `step` overwrites those results.
        refresh_collides: Whether `refresh` runs the collisions, and so may overflow a capacity.
        prefix: What stored files put before the names of its `state`.
    """

    prefix = "readings/"
    copies_engine = False
    refresh_collides = False

    def __init__(self, contents: Contents) -> None:
        self.handles: dict[str, Any] = {}
        self._contents = contents

    def declare(self, draft: Draft) -> None:
        """Tell the model and the engine what the sensors need. It runs at every compile."""

    def least_bytes(self) -> dict[str, int]:
        """Name the bytes of each env that are so many that a build must know of them beforehand."""
        return {}

    def bind(self, host: Host) -> None:
        """Allocate the sensors' memory, and give each handle its views."""

    def substep(self, begins_step: bool) -> None:
        """Count what one substep measured, from the engine's `contact_sums` alone.

        A kind that overrides this makes the C engine return to Python after each substep.
        """

    def step(self) -> None:
        """Keep what the last substep measured. It runs after each call of the physics."""

    def refresh(self) -> None:
        """Compute the readings that follow from the present state.

        It runs when a `DerivedView` whose source is this object is read and may be out of date.
        """

    def reset(self, mask: Tensor) -> None:
        """Start the sensors anew in the envs of the bool `mask`, from the state after a reset.

        By then `state` is back at the values that `bind` gave it, which is all that most need.
        """

    def close(self) -> None:
        """Let go of any large memory. Nothing is read after this."""

    def state(self) -> dict[str, Tensor]:
        """Name the `(num_envs, ...)` tensors that resets, snapshots and recordings must cover.

        Stored files hold these names, after `prefix`.
        """
        return {}

    def readings(self) -> list[Tensor]:
        """List the float tensors that become NaN in an env whose physics failed."""
        return [each for each in self.state().values() if each.is_floating_point()]


Kind = TypeVar("Kind", bound=SensorKind)


class Sensors:
    """The kinds of sensor that a scene uses: those that it `always` has, and any with a sensor."""

    def __init__(self, contents: Contents, always: Sequence[type[SensorKind]]) -> None:
        self._contents = contents
        self._always = always
        self._kinds: dict[type, Any] = {kind: kind(contents) for kind in always}

    def __iter__(self) -> Iterator[SensorKind]:
        return (x for kind, x in self._kinds.items() if x.handles or kind in self._always)

    def __contains__(self, name: str) -> bool:
        return any(name in kind.handles for kind in self)

    def of(self, kind: type[Kind]) -> Kind:
        """Return the scene's one object of a kind, which is made at the first call."""
        if kind not in self._kinds:
            self._kinds[kind] = kind(self._contents)
        return self._kinds[kind]
