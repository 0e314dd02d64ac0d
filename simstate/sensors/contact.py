"""Contact sensors, which tell what presses on some bodies, and for how long it has or has not."""

import math
from functools import partial
from typing import Any

import numpy as np
import warp as wp
from torch import Tensor

from simstate.buffers.view import View
from simstate.compute.launch import EXACT_MODULE, Launcher
from simstate.engines.protocol import ContactQuery
from simstate.sensors.base import Draft, Host, SensorKind
from simstate.structs.base import Bindings, Struct
from simstate.structs.contents import Bodies, Contents, as_list, body_names

wp.set_module_options(EXACT_MODULE)

# What is counted for each body over the substeps. The first two are 0 or 1, and the rest seconds.
TIMES = ("touched", "landed", "air_time", "contact_time", "last_air_time", "last_contact_time")
_TOUCHED, _LANDED, _AIR, _CONTACT, _LAST_AIR, _LAST_CONTACT = range(len(TIMES))


class Contact(Struct):
    """The contacts of a body, or of each item of a list. `SceneBuilder.add_contact` returns one.

    `force` and `touching` are of the last substep. All else is counted over every substep. A step
    is an env's step, or one call of `Scene.step`. A reset clears everything.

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

    @property
    def touched(self) -> Tensor:
        """Whether each body touched in any substep of the step, as bools `(num_envs, *shape)`."""
        return self._views["touched"].read() != 0

    @property
    def landed(self) -> Tensor:
        """Whether each body touched down in the step, as bools of shape `(num_envs, *shape)`."""
        return self._views["landed"].read() != 0

    @property
    def air_time(self) -> Tensor:
        """The seconds since each body last touched, `(num_envs, *shape)`. It is 0 in contact."""
        return self._views["air_time"].read()

    @property
    def contact_time(self) -> Tensor:
        """The seconds for which each body has touched, `(num_envs, *shape)`. It is 0 in the air."""
        return self._views["contact_time"].read()

    @property
    def last_air_time(self) -> Tensor:
        """The `air_time` that each body had at its last touch-down, `(num_envs, *shape)`."""
        return self._views["last_air_time"].read()

    @property
    def last_contact_time(self) -> Tensor:
        """The `contact_time` that each body had at its last lift-off, `(num_envs, *shape)`."""
        return self._views["last_contact_time"].read()


@wp.kernel
def _count(
    begins_step: int, timestep: float, sums_in: wp.array2d[float], times_out: wp.array3d[float]
) -> None:
    """Count one substep for one body."""
    env, query = wp.tid()
    times = times_out[env, query]
    is_touching = sums_in[env, 4 * query + 3] != 0.0
    growing = wp.where(is_touching, _CONTACT, _AIR)
    ending = wp.where(is_touching, _AIR, _CONTACT)
    if begins_step != 0:
        times[_TOUCHED] = 0.0
        times[_LANDED] = 0.0
    if is_touching:
        times[_TOUCHED] = 1.0
    if times[ending] > 0.0:
        times[wp.where(is_touching, _LAST_AIR, _LAST_CONTACT)] = times[ending]
        times[ending] = 0.0
        if is_touching:
            times[_LANDED] = 1.0
    # A running sum would gather rounding errors.
    times[growing] = (wp.rint(times[growing] / timestep) + 1.0) * timestep


class Contacts(SensorKind):
    """A scene's contact sensors. Each of their bodies is one `ContactQuery` of the engine."""

    def __init__(self, contents: Contents) -> None:
        super().__init__(contents)
        self._sides: list[tuple[Bodies, Bodies | None]] = []

    def add(self, name: str, bodies: Any, against: Any) -> Contact:
        """Add a sensor, with the arguments of `SceneBuilder.add_contact`."""
        groups = [self._contents.bodies(item) for item in as_list(bodies)]
        others = None if against is None else self._contents.bodies(against)
        opposed = None if others is None else body_names(others)
        if not groups or not all(map(body_names, groups)) or opposed == []:
            raise ValueError("a contact needs bodies on both sides, but got an empty list")
        for own in map(body_names, groups):
            if opposed is not None and own == opposed and len(own) == 1:
                raise ValueError(f"against= names only {own[0]!r} itself; name another body")
        self._sides += [(own, others) for own in groups]
        shape = (len(groups),) if isinstance(bodies, list | tuple) else ()
        self.handles[name] = Contact(name, self._contents.bindings, shape)
        return self.handles[name]

    def declare(self, draft: Draft) -> None:
        for own, others in self._sides:
            own_ids = draft.body_ids(own)
            opposed = draft.body_ids(others)
            other_ids = np.setdiff1d(opposed, own_ids).tolist()
            if others is not None and set(body_names(others)) <= set(body_names(own)):
                other_ids = opposed
            draft.queries.contacts.append(ContactQuery(tuple(own_ids), tuple(other_ids)))

    def bind(self, host: Host) -> None:
        context = host.context
        self._engine = host.engine
        self._sums = host.engine().contact_sums
        self._times = self._sums.new_zeros(host.num_envs, len(self._sides), len(TIMES))
        fixed = (float(host.model.opt.timestep), self._sums, self._times)
        self._count = partial(Launcher(_count, context.device, fixed), self._times.shape[:2])
        counts = [math.prod(contact.shape) for contact in self.handles.values()]
        blocks = self._sums.split([4 * count for count in counts], dim=1)
        for contact, block, times in zip(
            self.handles.values(), blocks, self._times.split(counts, dim=1), strict=True
        ):
            view = partial(View, context, contact.name, row_shape=contact.shape)
            forces = [i for i in range(block.shape[1]) if i % 4 < 3]
            self._contents.bindings[contact].update(
                {name: view(times[:, :, i]) for i, name in enumerate(TIMES)},
                force=view(block, columns=forces, row_shape=(*contact.shape, 3)),
                touching=view(block[:, 3::4]),
            )

    def substep(self, begins_step: bool) -> None:
        self._engine().sum_contacts()
        self._count(int(begins_step))

    def state(self) -> dict[str, Tensor]:
        return {"contacts": self._sums, "contact_times": self._times}
