"""Warp kernels for some of `rotations`. Each is one launch where torch takes a dozen or more.

Those of `rotate` and `multiply` mirror torch's operation for operation, and give the same bits.
"""

from collections.abc import Callable
from typing import Any

import torch
import warp as wp
from torch import Tensor

from simstate.compute.launch import EXACT_MODULE, SMALL_BLOCK, shared_launcher
from simstate.compute.torch_private import has_storage, is_in_dispatch_mode
from simstate.geometry import rotations
from simstate.geometry.rotations import UNIT_TOLERANCE

wp.set_module_options(EXACT_MODULE)

_DEVICES = ("cuda",)  # where a kernel takes any batch
_LEAST_ON_A_CPU = 128  # rows: for fewer, as in building a scene, compiling would not pay


@wp.func
def vector_at(values: wp.array[float], start: int) -> wp.vec3:
    """Return the three values from `start` on."""
    return wp.vec3(values[start], values[start + 1], values[start + 2])


@wp.func
def quaternion_at(values: wp.array[float], start: int) -> wp.vec4:
    """Return the four values from `start` on, in the order in which they are stored."""
    return wp.vec4(values[start], values[start + 1], values[start + 2], values[start + 3])


@wp.func
def length_to_remove(q: wp.vec4) -> float:
    """Return what `rotations.as_unit` divides `q` by: its length, or 1 if it is left alone."""
    square = q[0] * q[0] + q[1] * q[1] + q[2] * q[2] + q[3] * q[3]
    if wp.abs(square - 1.0) > UNIT_TOLERANCE and square > 0.0 and square < wp.inf:
        return wp.sqrt(square)
    return 1.0


@wp.kernel
def _rotate(q_in: wp.array2d[float], v_in: wp.array2d[float], out: wp.array2d[float]) -> None:
    row = wp.tid()
    q = quaternion_at(q_in[row], 0)
    q = q / length_to_remove(q)
    axis = wp.vec3(q[1], q[2], q[3])
    v = vector_at(v_in[row], 0)
    t = 2.0 * wp.cross(axis, v)
    rotated = v + q[0] * t + wp.cross(axis, t)
    for i in range(3):
        out[row, i] = rotated[i]


@wp.kernel
def _multiply(a_in: wp.array2d[float], b_in: wp.array2d[float], out: wp.array2d[float]) -> None:
    row = wp.tid()
    aw = a_in[row, 0]
    av = vector_at(a_in[row], 1)
    bw = b_in[row, 0]
    bv = vector_at(b_in[row], 1)
    axis = aw * bv + bw * av + wp.cross(av, bv)
    out[row, 0] = aw * bw - (av[0] * bv[0] + av[1] * bv[1] + av[2] * bv[2])
    for i in range(3):
        out[row, 1 + i] = axis[i]


@wp.kernel
def _heading(q_in: wp.array2d[float], out: wp.array[float]) -> None:
    row = wp.tid()
    q = wp.vec4d(quaternion_at(q_in[row], 0))
    sine = q[1] * q[2] + q[0] * q[3]
    cosine = q[0] * q[0] + q[1] * q[1] - q[2] * q[2] - q[3] * q[3]
    out[row] = float(wp.atan2(sine + sine + wp.float64(0.0), cosine))  # the sum has no -0


def heading(q: Tensor) -> Tensor:
    """Do as `rotations.heading`. The last bit may differ, so a CPU never takes the kernel."""
    if not (q.is_cuda and _suits_kernel(q)):
        return rotations.heading(q)
    out = q.new_empty(q.shape[:-1])
    launch = shared_launcher(_heading, q.device, SMALL_BLOCK)
    launch((out.numel(),), _as_rows(q, out.shape), out.view(-1))
    return out


def rotate(q: Tensor, v: Tensor) -> Tensor:
    """Rotate vectors `(..., 3)` by wxyz quaternions `(..., 4)` of any length."""
    return _apply(_rotate, rotations.rotate, q, v)


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """Return the Hamilton product of wxyz quaternions `(..., 4)`."""
    return _apply(_multiply, rotations.multiply, a, b)


def _apply(kernel: Any, fallback: Callable[..., Tensor], q: Tensor, other: Tensor) -> Tensor:
    """Launch `kernel` if it can take the tensors, and else call `fallback`.

    The tensors are float32, on one device and outside autograd, and their batch axes broadcast.
    """
    if not (_suits_kernel(q) and _suits_kernel(other)):
        return fallback(q, other)
    batch = q.shape[:-1]
    if batch != other.shape[:-1]:
        batch = torch.broadcast_tensors(q[..., 0], other[..., 0])[0].shape
    if q.device.type not in _DEVICES and batch.numel() < _LEAST_ON_A_CPU:
        return fallback(q, other)
    out = other.new_empty((*batch, other.shape[-1]))
    rows = [_as_rows(x, batch) for x in (q, other, out)]
    shared_launcher(kernel, out.device, SMALL_BLOCK)((batch.numel(),), *rows)
    return out


def _as_rows(tensor: Tensor, batch: torch.Size) -> Tensor:
    if len(batch) == 1 and tensor.shape[:-1] == batch:
        return tensor
    return tensor.expand(*batch, -1).reshape(-1, tensor.shape[-1])


def _suits_kernel(tensor: Tensor) -> bool:
    """Tell whether a kernel may read a tensor.

    A tracer would not see the launch, and under `vmap` a tensor has no memory of its own.
    """
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or is_in_dispatch_mode()
    return not is_traced and (tensor.is_cuda or tensor.is_cpu) and has_storage(tensor)
