"""Several links of an articulation, which are read as one batch."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache

from torch import Tensor

from simstate.buffers.context import LINKS, POSES, WriteContext
from simstate.buffers.view import DerivedView
from simstate.geometry.pose import Pose
from simstate.structs.base import Views
from simstate.structs.bodies import Link
from simstate.structs.frames import PARTS, STATE_WIDTH


class Links(list[Link]):
    """A list of `k` links that can also be read all at once. `Articulation.find_links` gives one.

    Each read is a copy that takes one launch, and agrees with every write so far.
    """

    def __init__(self, links: Iterable[Link], views: Views) -> None:
        super().__init__(links)
        self._views = views

    @property
    def pose(self) -> Pose:
        """The poses in the world frame, as a `Pose` of shape `(num_envs, k)` in metres."""
        return Pose.from_raw(self._read("pose"))

    @property
    def linear_velocity(self) -> Tensor:
        """The velocities of the links' origins, `(num_envs, k, 3)`, in m/s and world axes."""
        return self._read("linear_velocity")

    @property
    def angular_velocity(self) -> Tensor:
        """The angular velocities, of shape `(num_envs, k, 3)`, in rad/s and world axes."""
        return self._read("angular_velocity")

    @property
    def state(self) -> Tensor:
        """Each link's `state`, of shape `(num_envs, k, 13)`, in the world frame and SI units."""
        return self._read("state")

    def _read(self, part: str) -> Tensor:
        return self._views.compute("links", tuple(self), part)


def link_reader(
    context: WriteContext, bodies: Tensor, rows: Mapping[Link, int]
) -> Callable[[tuple[Link, ...], str], Tensor]:
    """Make the function that reads a part of some links, given each link's row in `bodies`."""
    matrix = bodies.flatten(1)

    @cache
    def view(links: tuple[Link, ...], part: str) -> DerivedView:
        if others := [link for link in links if link not in rows]:
            raise ValueError(f"{others[0]!r} is not a link of the same articulation")
        span = range(STATE_WIDTH)[PARTS[part]]
        columns = [STATE_WIDTH * rows[link] + i for link in links for i in span]
        source = POSES if part == "pose" else LINKS
        shape = (len(links), len(span))
        return DerivedView(context, part, matrix, source, columns=columns, row_shape=shape)

    return lambda links, part: view(links, part).read()
