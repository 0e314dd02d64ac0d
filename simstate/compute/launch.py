"""Launches of Warp kernels straight on torch tensors, with little Python on the way."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import warp as wp
from torch import Tensor
from warp._src import context as warp_context

from simstate.compute.compiling import Variant, compile_missing
from simstate.compute.streams import start_warp, warp_stream
from simstate.compute.torch_private import current_raw_stream

# For every module of kernels. Without the loop over the grid, a small kernel starts sooner.
MODULE = {"enable_backward": False, "default_grid_stride": False}
# For kernels whose float results must be the same bits on every device.
EXACT_MODULE = {**MODULE, "fuse_fp": False, "fast_math": False}
# For a kernel with one thread per env, whose blocks would otherwise fill only a few of the SMs.
SMALL_BLOCK = 32

Argument = Tensor | float | list[Any] | ctypes.Structure | None
# A graph holds bare addresses of kernels, so their modules are never unloaded.
_loaded: set[Any] = set()


class Launcher:
    """A recorded launch whose arguments are rewritten in place.

    `wp.launch` spends some 60 µs of Python on wrapping and checking its arguments. This checks
    nothing: each tensor must have the device, rank and element size that the kernel declares.
    `None` is a null array, a list is a vector, and Warp's own arrays and structs go as their
    `__ctype__()`. `fixed` holds the kernel's last arguments, and a call gives the rest.
    """

    def __init__(
        self, kernel: Any, device: torch.device, fixed: Sequence[Argument] = (), block: int = 256
    ) -> None:
        start_warp()
        warp_device = wp.get_device(str(device))
        compile_missing([Variant.of(kernel, warp_device, block)], warp_device)
        self._launch = launch = wp.Launch(kernel, warp_device, block_dim=block)
        _loaded.add(launch.module_exec)
        self._gpu = device.index if device.type == "cuda" else None
        self._stream = ctypes.c_void_p()
        self._dim: tuple[int, ...] | None = None
        self._block, self._params = _parameter_block(launch.params[1:])
        for index, param in enumerate(self._params, 1):
            launch.params_addr[index] = ctypes.addressof(param)
        self._layouts: list[Any] = [None] * len(self._params)
        self._fixed = fixed  # keeps their memory alive
        self._bind(fixed, len(self._params) - len(fixed))

    def __call__(self, dim: tuple[int, ...], *arguments: Argument) -> None:
        if dim != self._dim:
            if 0 in dim:
                return
            self._launch.set_dim(dim)
            self._dim = dim
            self._start = self._native_call()
        self._bind(arguments, 0)
        if self._gpu is not None:
            self._stream.value = current_raw_stream(self._gpu)
        if self._start() and self._gpu is not None:
            self._launch.launch(warp_stream(self._gpu))  # fails too, and says why

    def _native_call(self) -> Callable[[], int]:
        """Return the native call that `wp.Launch.launch` ends in, with its arguments bound."""
        launch = self._launch
        hooks = launch.hooks
        if self._gpu is None:
            return partial(hooks.forward, ctypes.byref(launch.bounds), ctypes.byref(self._block))
        return partial(
            warp_context.runtime.core["wp_cuda_launch_kernel"],  # unchecked, which saves 1.5 µs
            *map(ctypes.c_void_p, (launch.device.context, hooks.forward)),
            ctypes.c_size_t(launch.bounds.size),
            launch.max_blocks,
            launch.block_dim,
            int(launch.grid_stride),
            launch.cluster_dim,
            hooks.forward_smem_bytes,
            launch.params_addr,
            self._stream,
            None,
        )

    def _bind(self, arguments: Sequence[Argument], start: int) -> None:
        params = self._params
        layouts = self._layouts
        for index, argument in enumerate(arguments, start):
            param = params[index]
            if argument is None:
                param.data = 0
            elif isinstance(argument, Tensor):
                param.data = argument.data_ptr()
                layout = (argument.shape, argument.stride())
                if layout != layouts[index]:
                    layouts[index] = layout
                    _describe(param, argument)
            elif isinstance(argument, ctypes.Structure):
                ctypes.pointer(param)[0] = argument
            elif isinstance(argument, list):
                param[: len(argument)] = argument
            else:
                param.value = argument


def in_both_precisions(kernel: Any) -> dict[int, Any]:
    """Overload a kernel's `Any` arrays for float32 and float64, keyed by element size."""

    def overload(real: type) -> Any:
        generic = (x for x in kernel.adj.args if getattr(x.type, "dtype", None) is Any)
        return wp.overload(
            kernel, {a.label: wp.array(dtype=real, ndim=a.type.ndim) for a in generic}
        )

    return {4: overload(wp.float32), 8: overload(wp.float64)}


def shared_launcher(kernel: Any, device: torch.device, block: int = 256) -> Launcher:
    """Return this thread's cached `Launcher` of a kernel.

    Threads cannot share one, because a call rewrites the arguments before it launches.
    """
    return _launcher_of_thread(kernel, device, block, threading.get_ident())


@cache
def _launcher_of_thread(kernel: Any, device: torch.device, block: int, thread: int) -> Launcher:
    return Launcher(kernel, device, block=block)


def _parameter_block(defaults: Sequence[Any]) -> tuple[ctypes.Structure, list[Any]]:
    """Return one struct of all parameters, as a CPU kernel takes them, and a view of each."""
    kinds = [x._type_ * len(x) if isinstance(x, ctypes.Array) else type(x) for x in defaults]
    fields = {f"parameter{i}": kind for i, kind in enumerate(kinds)}
    struct = type("Parameters", (ctypes.Structure,), {"_fields_": list(fields.items())})
    block = struct()
    return block, [kind.from_buffer(block, getattr(struct, x).offset) for x, kind in fields.items()]


def _describe(param: Any, tensor: Tensor) -> None:
    """Copy a tensor's shape and strides into a kernel's array parameter."""
    param.ndim = tensor.ndim
    for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        param.shape[axis] = size
        param.strides[axis] = stride * tensor.element_size()
