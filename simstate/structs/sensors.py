"""Read-only handles: sites, a model's own sensors, and contacts."""

import torch
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.view import View
from simstate.structs.base import Struct
from simstate.structs.bodies import Body, Link
from simstate.structs.frame_kernels import offset_state
from simstate.structs.frames import PARTS, Frame


class Site(Frame):
    """A frame fixed to a body, such as a tool tip or an IMU."""

    def __init__(self, name: str, body: Body | None) -> None:
        super().__init__(name)
        self._body = body  # `None` on the world

    def _bind(self, context: WriteContext, num_envs: int, offset: Tensor) -> None:
        self._offset = offset
        at_rest = torch.cat([offset, offset.new_zeros(6)]).expand(num_envs, -1)
        self._views["state"] = View(context, self.name, at_rest)

    def _read(self, part: str) -> Tensor:
        on_the_world = self._views["state"]
        if self._body is None:
            return on_the_world.read()[:, PARTS[part]].contiguous()
        with on_the_world.context.lock:
            return offset_state(self._body._peek(part), self._offset, PARTS[part])

    @property
    def jacobian(self) -> Tensor:
        """As `Link.jacobian`, for the site's own velocities."""
        if not isinstance(self._body, Link):
            raise TypeError(f"{self!r} is not on a link, so it has no Jacobian")
        with self._views["state"].context.lock:
            return self._body._jacobian_at(self.pose.p)


class Sensor(Struct):
    """A sensor of an MJCF model. `kind` is MuJoCo's name for its type, as in "gyro"."""

    def __init__(self, name: str, kind: str, size: int) -> None:
        super().__init__(name)
        self.kind = kind
        self.size = size
        self._is_current = False

    @property
    def value(self) -> Tensor:
        """`(num_envs, size)`.

        Positions and velocities are current. Forces, accelerations and sensors with a history
        come from the last substep, and a reset zeroes them.
        """
        view = self._views["value"]
        with view.context.lock:
            if self._is_current:
                view.context.make_current("sensors")
            return view.read()


class Contact(Struct):
    """The contacts of a body, or of each of a list, in the last substep. A reset clears them."""

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        super().__init__(name)
        self.shape = shape  # () for one body, (k,) for a list

    def _bind(self, context: WriteContext, matrix: Tensor) -> None:
        """`matrix` has four columns for each body: the force, and 1 if it is touched."""
        columns = [i for i in range(matrix.shape[1]) if i % 4 < 3]
        self._views["force"] = View(
            context, self.name, matrix, columns=columns, row_shape=(*self.shape, 3)
        )
        self._views["touching"] = View(context, self.name, matrix[:, 3::4], row_shape=self.shape)

    @property
    def force(self) -> Tensor:
        """`(num_envs, *shape, 3)`: the net force on each body, in N and world axes."""
        return self._views["force"].read()

    @property
    def total_force(self) -> Tensor:
        """`(num_envs, 3)`: the sum of `force` over the list."""
        force = self.force
        total, *rest = force.view(len(force), -1, 3).unbind(dim=1)
        return sum(rest, total)

    @property
    def touching(self) -> Tensor:
        """`(num_envs, *shape)`, bool: whether any contact presses on each body."""
        return self._views["touching"].read() != 0
