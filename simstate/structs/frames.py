"""What can be read of anything that has a pose: a body, or a site on one.

Rows of 13 move between frames in one launch, where torch would take a dozen. A compiled hook gets
torch's ops instead, which fuse with its own.
"""

import torch
import warp as wp
from torch import Tensor

from simstate.compute.launch import EXACT_MODULE, SMALL_BLOCK, shared_launcher
from simstate.compute.locking import LOCK
from simstate.compute.unfused import is_being_fused
from simstate.geometry import rotations
from simstate.geometry.fused import vector_at
from simstate.geometry.pose import Pose
from simstate.structs.base import Struct

wp.set_module_options(EXACT_MODULE)


STATE_WIDTH = 13
PARTS: dict[str, slice] = {
    "pose": slice(0, 7),
    "linear_velocity": slice(7, 10),
    "angular_velocity": slice(10, 13),
    "state": slice(0, STATE_WIDTH),
}
_State = wp.types.vector(length=STATE_WIDTH, dtype=float)


@wp.func
def _rotation(pose: wp.array[float]) -> wp.quat:
    """Read a pose's quaternion as the engine does: normalised, and the identity if all zeros."""
    q = wp.quat(pose[4], pose[5], pose[6], pose[3])
    length = wp.sqrt(wp.dot(q, q))
    if length == 0.0:
        return wp.quat_identity()
    return q / length


@wp.kernel
def _to_own_axes(
    state_in: wp.array2d[float], vector_in: wp.array2d[float], unit: int, out: wp.array2d[float]
) -> None:
    env = wp.tid()
    vector = vector_at(vector_in[env], 0)
    length = wp.sqrt(wp.dot(vector, vector))
    if unit != 0 and length > 0.0:
        vector = vector / length
    turned = wp.quat_rotate_inv(_rotation(state_in[env]), vector)
    for i in range(3):
        out[env, i] = turned[i]


@wp.kernel
def _offset_state(
    state_in: wp.array2d[float], offset_in: wp.array[float], first: int, out: wp.array2d[float]
) -> None:
    env = wp.tid()
    state = state_in[env]
    arm = wp.quat_rotate(_rotation(state), vector_at(offset_in, 0))
    spin = vector_at(state, 10)
    p = vector_at(state, 0) + arm
    q = _rotation(state) * _rotation(offset_in)
    velocity = vector_at(state, 7) + wp.cross(spin, arm)
    row = _State()
    row[3] = q[3]
    for i in range(3):
        row[i] = p[i]
        row[4 + i] = q[i]
        row[7 + i] = velocity[i]
        row[10 + i] = spin[i]
    for i in range(13):
        if i >= first and i < first + out.shape[1]:
            out[env, i - first] = row[i]


def to_own_axes(state: Tensor, vectors: Tensor, *, unit: bool = False) -> Tensor:
    """Turn world `vectors` `(num_envs, 3)`, or their directions, into the axes of `state`."""
    if is_being_fused():
        vectors = rotations.normalize(vectors).nan_to_num() if unit else vectors
        return rotations.rotate(rotations.conjugate(state[:, 3:7]), vectors)
    out = state.new_empty((len(state), 3))
    launch = shared_launcher(_to_own_axes, state.device, SMALL_BLOCK)
    launch((len(state),), state, vectors, int(unit), out)
    return out


def offset_state(state: Tensor, offset: Tensor, part: slice) -> Tensor:
    """Return some columns of the state of a frame fixed at the pose `offset` `(7,)` in another."""
    if is_being_fused():
        p, q, velocity, spin = state.split([3, 4, 3, 3], dim=1)
        arm = rotations.rotate(q, offset[:3])
        q = rotations.multiply(rotations.as_unit(q), rotations.as_unit(offset[3:]))
        row = torch.cat([p + arm, q, velocity + rotations.cross(spin, arm), spin], dim=1)
        return row[:, part].contiguous()
    out = state.new_empty((len(state), part.stop - part.start))
    launch = shared_launcher(_offset_state, state.device, SMALL_BLOCK)
    launch((len(state),), state, offset, part.start, out)
    return out


class Frame(Struct):
    """Anything that has a pose. Each read is a copy, and agrees with every write so far."""

    @property
    def pose(self) -> Pose:
        """The pose in the world frame, as a `Pose` of shape `(num_envs,)` in metres."""
        return Pose.from_raw(self._read("pose"))

    @property
    def linear_velocity(self) -> Tensor:
        """The velocity of the frame's origin, of shape `(num_envs, 3)`, in m/s and world axes.

        It differs from that of the centre of mass when a body turns.
        """
        return self._read("linear_velocity")

    @property
    def angular_velocity(self) -> Tensor:
        """The angular velocity, of shape `(num_envs, 3)`, in rad/s and world axes."""
        return self._read("angular_velocity")

    @property
    def state(self) -> Tensor:
        """The pose and velocities in the world frame and SI units, of shape `(num_envs, 13)`.

        A row holds the position, the wxyz quaternion, and the linear and angular velocity.
        """
        return self._read("state")

    @property
    def local_linear_velocity(self) -> Tensor:
        """The linear velocity in this frame's own axes, of shape `(num_envs, 3)`, in m/s."""
        return self._in_own_axes("linear_velocity")

    @property
    def local_angular_velocity(self) -> Tensor:
        """The angular velocity in this frame's own axes, of shape `(num_envs, 3)`, in rad/s."""
        return self._in_own_axes("angular_velocity")

    @property
    def projected_gravity(self) -> Tensor:
        """The unit direction of gravity in this frame's own axes, of shape `(num_envs, 3)`.

        It is zero where there is no gravity.
        """
        with LOCK:
            state = self._peek()
            gravity = self._views.context.gravity
            assert gravity is not None  # a `ForeignBody`, which has none, overrides this
            return to_own_axes(state, gravity, unit=True)

    def _read(self, part: str) -> Tensor:
        return self._views[part].read()

    def _peek(self) -> Tensor:
        """Return the current rows of 13, which may be the live ones, as in `View.peek`."""
        return self._read("state")

    def _in_own_axes(self, part: str) -> Tensor:
        with LOCK:
            state = self._peek()
            return to_own_axes(state, state[:, PARTS[part]])
