"""Launches Warp kernels straight on torch tensors."""

import ctypes
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import warp as wp

from simstate.compute.streams import warp_stream

# For kernels whose float results must be the same bits on every device.
EXACT_MODULE = {"fuse_fp": False, "fast_math": False, "enable_backward": False}

Argument = torch.Tensor | int | None


class Launcher:
    """A recorded launch whose arguments are rewritten in place.

    `wp.launch` spends some 60 µs of Python on wrapping and checking its arguments. This checks
    nothing: each tensor must have the device, rank and element size that the kernel declares.
    `None` is a null array. `fixed` holds the kernel's last arguments, and a call gives the rest.
    """

    def __init__(self, kernel: Any, device: torch.device, fixed: Sequence[Argument] = ()) -> None:
        wp.init()
        self._launch = wp.Launch(kernel, wp.get_device(str(device)))
        self._gpu = device.index if device.type == "cuda" else None
        self._dim: tuple[int, ...] | None = None
        for index, param in enumerate(self._launch.params[1:]):
            if isinstance(param, ctypes.Structure):  # Warp's default descriptors may be shared
                self._launch.set_param_at_index_from_ctype(index, type(param)())
        self._params = self._launch.params[1:]
        self._layouts: list[Any] = [None] * len(self._params)
        self._fixed = fixed  # keeps their memory alive
        self._bind(fixed, len(self._params) - len(fixed))

    def __call__(self, dim: tuple[int, ...], *arguments: Argument) -> None:
        if 0 in dim:
            return
        if dim != self._dim:
            self._launch.set_dim(dim)
            self._dim = dim
        self._bind(arguments, 0)
        self._launch.launch(None if self._gpu is None else warp_stream(self._gpu))

    def _bind(self, arguments: Sequence[Argument], start: int) -> None:
        for index, argument in enumerate(arguments, start):
            param = self._params[index]
            if argument is None:
                param.data = 0
            elif isinstance(argument, int):
                param.value = argument
            else:
                param.data = argument.data_ptr()
                layout = (argument.shape, argument.stride())
                if layout != self._layouts[index]:
                    self._layouts[index] = layout
                    _describe(param, argument)


def in_both_precisions(kernel: Any) -> dict[int, Any]:
    """Overloads of a kernel whose `Any` arrays hold floats, by the size of those."""

    def overload(real: type) -> Any:
        generic = (argument for argument in kernel.adj.args if argument.type.dtype is Any)
        return wp.overload(
            kernel, {a.label: wp.array(dtype=real, ndim=a.type.ndim) for a in generic}
        )

    return {4: overload(wp.float32), 8: overload(wp.float64)}


def shared_launcher(kernel: Any, device: torch.device) -> Launcher:
    """One for each thread, because a call rewrites the arguments before it launches."""
    return _launcher_of_thread(kernel, device, threading.get_ident())


@cache
def _launcher_of_thread(kernel: Any, device: torch.device, thread: int) -> Launcher:
    return Launcher(kernel, device)


def _describe(param: Any, tensor: torch.Tensor) -> None:
    param.ndim = tensor.ndim
    for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        param.shape[axis] = size
        param.strides[axis] = stride * tensor.element_size()
