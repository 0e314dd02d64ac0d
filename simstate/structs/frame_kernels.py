"""Moves rows of 13 between frames, in one launch where torch would take a dozen."""

import warp as wp
from torch import Tensor

from simstate.compute.launch import EXACT_MODULE, SMALL_BLOCK, shared_launcher
from simstate.geometry.fused import vector_at

wp.set_module_options(EXACT_MODULE)

_State = wp.types.vector(length=13, dtype=float)


@wp.func
def _rotation(pose: wp.array[float]) -> wp.quat:
    """As the engine takes it: normalised, and no rotation if all zeros."""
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
    arm, spin = wp.quat_rotate(_rotation(state), vector_at(offset_in, 0)), vector_at(state, 10)
    p, q = vector_at(state, 0) + arm, _rotation(state) * _rotation(offset_in)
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
    """World `vectors` `(num_envs, 3)`, or their directions, in the axes of `state`."""
    out = state.new_empty((len(state), 3))
    launch = shared_launcher(_to_own_axes, state.device, SMALL_BLOCK)
    launch((len(state),), state, vectors, int(unit), out)
    return out


def offset_state(state: Tensor, offset: Tensor, part: slice) -> Tensor:
    """Part of the state of a frame that is fixed to another, at the pose `offset` `(7,)` in it."""
    out = state.new_empty((len(state), part.stop - part.start))
    launch = shared_launcher(_offset_state, state.device, SMALL_BLOCK)
    launch((len(state),), state, offset, part.start, out)
    return out
