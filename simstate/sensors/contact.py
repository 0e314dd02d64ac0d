"""Contact sensors, which tell what pressed on some bodies in the last substep."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from simstate.buffers.view import View
from simstate.engines.protocol import ContactQuery
from simstate.sensors.base import Draft, Host, SensorKind
from simstate.structs.base import Bindings, Struct
from simstate.structs.contents import WORLD, Bodies, Contents, as_list, body_names


class Contact(Struct):
    """The contacts of a body, or of each item of a list, in the last substep.

    `SceneBuilder.add_contact` returns one. A reset clears it.

    Attributes:
        shape: `()` for one body, and `(k,)` for a list of `k`.
    """

    def __init__(self, name: str, bindings: Bindings, shape: tuple[int, ...]) -> None:
        super().__init__(name, bindings)
        self.shape = shape

    @property
    def force(self) -> Tensor:
        """The net force on each body, of shape `(num_envs, *shape, 3)`, in N and world axes."""
        return self._views["force"].read()

    @property
    def total_force(self) -> Tensor:
        """The sum of `force` over the list, of shape `(num_envs, 3)`, in N and world axes."""
        force = self.force
        total, *rest = force.view(len(force), -1, 3).unbind(dim=1)
        return sum(rest, total)

    @property
    def touching(self) -> Tensor:
        """Whether any contact presses on each body, as bools of shape `(num_envs, *shape)`."""
        return self._views["touching"].read() != 0


class Contacts(SensorKind):
    """A scene's contact sensors. Each of their bodies is one `ContactQuery` of the engine."""

    copies_engine = True

    def __init__(self, contents: Contents) -> None:
        super().__init__(contents)
        self._sides: list[tuple[Bodies, Bodies | None]] = []

    def add(self, name: str, bodies: Any, against: Any) -> Contact:
        """Add a sensor, with the arguments of `SceneBuilder.add_contact`."""
        groups = [self._contents.bodies(item) for item in as_list(bodies)]
        others = None if against is None else self._contents.bodies(against)
        opposed = None if others is None else set(body_names(others))
        if not groups or not all(map(body_names, groups)) or opposed == set():
            raise ValueError("a contact needs bodies on both sides, but got an empty list")
        for own in map(body_names, groups):
            if opposed is not None and opposed <= set(own):
                raise ValueError(f"against= names only {own[0]!r} itself; name another body")
        self._sides += [(own, others) for own in groups]
        shape = (len(groups),) if isinstance(bodies, list | tuple) else ()
        self.handles[name] = Contact(name, self._contents.bindings, shape)
        return self.handles[name]

    def declare(self, draft: Draft) -> None:
        for own, others in self._sides:
            own_ids = _ids(draft, own)
            other_ids = np.setdiff1d(_ids(draft, others), own_ids).tolist()
            draft.queries.contacts.append(ContactQuery(tuple(own_ids), tuple(other_ids)))

    def bind(self, host: Host) -> None:
        self._engine = host.engine
        self._sums = host.engine().contact_sums
        widths = [4 * math.prod(contact.shape) for contact in self.handles.values()]
        blocks = self._sums.split(widths, dim=1)
        for (name, contact), block in zip(self.handles.items(), blocks, strict=True):
            forces = [i for i in range(block.shape[1]) if i % 4 < 3]
            self._contents.bindings[contact].update(
                force=View(
                    host.context, name, block, columns=forces, row_shape=(*contact.shape, 3)
                ),
                touching=View(host.context, name, block[:, 3::4], row_shape=contact.shape),
            )

    def step(self) -> None:
        self._engine().sum_contacts()

    def state(self) -> dict[str, Tensor]:
        return {"contacts": self._sums}


def _ids(draft: Draft, bodies: Bodies | None) -> Sequence[int]:
    """Return the model's ids of some bodies, or of all for `None`."""
    if bodies is None:
        return range(draft.model.nbody)
    named = [draft.model.body(name).id for name in body_names(bodies, draft.links)]
    return list(dict.fromkeys([*named, *draft.ground])) if WORLD in bodies else named
