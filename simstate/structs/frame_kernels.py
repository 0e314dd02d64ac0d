"""Moves rows of 13 between frames, in one launch where torch would take a dozen."""

import torch
import warp as wp
from torch import Tensor

from simstate.compute.launch import EXACT_MODULE, shared_launcher

wp.set_module_options(EXACT_MODULE)


@wp.func
def _vector(values: wp.array[float], start: int) -> wp.vec3:
    return wp.vec3(values[start], values[start + 1], values[start + 2])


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
    vector = _vector(vector_in[env], 0)
    length = wp.sqrt(wp.dot(vector, vector))
    if unit != 0 and length > 0.0:
        vector = vector / length
    turned = wp.quat_rotate_inv(_rotation(state_in[env]), vector)
    for i in range(3):
        out[env, i] = turned[i]


@wp.kernel
def _offset_state(
    state_in: wp.array2d[float], offset_in: wp.array[float], out: wp.array2d[float]
) -> None:
    env = wp.tid()
    state = state_in[env]
    arm, spin = wp.quat_rotate(_rotation(state), _vector(offset_in, 0)), _vector(state, 10)
    p, q = _vector(state, 0) + arm, _rotation(state) * _rotation(offset_in)
    velocity = _vector(state, 7) + wp.cross(spin, arm)
    out[env, 3] = q[3]
    for i in range(3):
        out[env, i] = p[i]
        out[env, 4 + i] = q[i]
        out[env, 7 + i] = velocity[i]
        out[env, 10 + i] = spin[i]


def to_own_axes(state: Tensor, vectors: Tensor, *, unit: bool = False) -> Tensor:
    """World `vectors` `(num_envs, 3)`, or their directions, in the axes of `state`."""
    out = state.new_empty((len(state), 3))
    shared_launcher(_to_own_axes, state.device)((len(state),), state, vectors, int(unit), out)
    return out


def offset_state(state: Tensor, offset: Tensor) -> Tensor:
    """The state of a frame that is fixed to another, at the pose `offset` `(7,)` in it."""
    out = torch.empty_like(state)
    shared_launcher(_offset_state, state.device)((len(state),), state, offset, out)
    return out
