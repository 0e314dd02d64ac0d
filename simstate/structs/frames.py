"""What can be read of anything that has a pose: a body, or a site on one."""

from torch import Tensor

from simstate.compute.locking import LOCK
from simstate.compute.tensors import as_tensor
from simstate.geometry.pose import Pose
from simstate.structs.base import Struct
from simstate.structs.frame_kernels import to_own_axes

STATE_WIDTH = 13
PARTS: dict[str, slice] = {
    "pose": slice(0, 7),
    "linear_velocity": slice(7, 10),
    "angular_velocity": slice(10, 13),
    "state": slice(0, STATE_WIDTH),
}


class Frame(Struct):
    """Reads are copies, and agree with every write so far."""

    def _read(self, part: str) -> Tensor:
        return self._views[part].read()

    def _peek(self, part: str = "state") -> Tensor:
        """Rows of 13 in which at least `part` is current. They may be live, as `View.peek`'s."""
        return self._read("state")

    @property
    def pose(self) -> Pose:
        return Pose.from_raw(self._read("pose"))

    @property
    def linear_velocity(self) -> Tensor:
        """`(num_envs, 3)`, m/s: the velocity of the origin, not of the centre of mass."""
        return self._read("linear_velocity")

    @property
    def angular_velocity(self) -> Tensor:
        """`(num_envs, 3)`, rad/s."""
        return self._read("angular_velocity")

    @property
    def state(self) -> Tensor:
        """`(num_envs, 13)`: position, wxyz quaternion, linear velocity, angular velocity."""
        return self._read("state")

    @property
    def local_linear_velocity(self) -> Tensor:
        """`linear_velocity` in this frame's own axes."""
        return self._in_own_axes("linear_velocity")

    @property
    def local_angular_velocity(self) -> Tensor:
        """`angular_velocity` in this frame's own axes, as a gyroscope reads it."""
        return self._in_own_axes("angular_velocity")

    @property
    def projected_gravity(self) -> Tensor:
        """`(num_envs, 3)`: the unit direction of gravity in this frame's own axes; zero if none."""
        with LOCK:
            state = self._peek()
            gravity = self._views["state"].context.gravity
            if gravity is None:
                gravity = as_tensor([0, 0, -1], state.device, state.dtype).expand(len(state), 3)
            return to_own_axes(state, gravity, unit=True)

    def _in_own_axes(self, part: str) -> Tensor:
        with LOCK:
            state = self._peek()
            return to_own_axes(state, state[:, PARTS[part]])
