"""Conversion of what a caller passes into a tensor, without waiting for the device."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.utils.deterministic
import warp as wp

from simstate.compute.torch_private import current_raw_stream, tree_leaves

CPU = torch.device("cpu")
_LARGEST_CONSTANT_BYTES = 16 * 1024
_MOST_CONSTANTS = 1024

# Content -> CUDA stream -> device copy. Each stream uploads its own, so none waits for another.
_constants: OrderedDict[tuple[Any, ...], dict[int, torch.Tensor]] = OrderedDict()
# A graph holds bare addresses and does not say when it dies, so what it reads is never freed.
# A graph that is captured again finds its constants here, however long ago it last asked.
_read_by_graphs: dict[tuple[Any, ...], torch.Tensor] = {}


def host_mailbox(num_envs: int, device: torch.device) -> torch.Tensor:
    """Return an int64 zero for each env, in host memory that a kernel on `device` can write."""
    mailbox = torch.zeros(num_envs, dtype=torch.int64, device=CPU, pin_memory=device.type == "cuda")
    # After such a copy, torch does not reuse the memory until the stream is done with it.
    mailbox.to(device, non_blocking=True)
    return mailbox


@contextmanager
def without_filling() -> Iterator[None]:
    """Stop torch's deterministic mode from filling each new tensor.

    That costs a launch on a GPU, and on the host it can wake all of torch's threads.
    """
    settings: Any = torch.utils.deterministic
    before = settings.fill_uninitialized_memory
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        settings.fill_uninitialized_memory = before


def as_tensor(
    value: Any,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
    *,
    what: str = "value",
) -> torch.Tensor:
    """Return `value` as a real tensor outside autograd. It may be shared: never write into it.

    A `device` or `dtype` of `None` keeps the value's own. `what` names the value in errors.
    """
    if isinstance(value, torch.Tensor):
        if value.is_complex():
            raise TypeError(f"{what} must hold real numbers, got dtype {value.dtype}")
        tensor = value.detach() if value.requires_grad else value
        if tensor.is_neg():  # a kernel would read its memory without the sign
            tensor = tensor.resolve_neg()
    elif isinstance(value, wp.array):
        tensor = from_warp(value)
    elif isinstance(value, list | tuple) and any(isinstance(x, torch.Tensor) for x in value):
        tensor = _stack(value, device, dtype, what)
    else:
        tensor = torch.from_numpy(_as_array(value, what))
    if dtype is not None and tensor.dtype != dtype:
        tensor = tensor.to(dtype)
    if device is None or tensor.device == device:
        return tensor
    if tensor.is_cpu and device.type == "cuda" and tensor.nbytes <= _LARGEST_CONSTANT_BYTES:
        return _constant(tensor, device)
    return tensor.to(device)


def from_warp(array: wp.array) -> torch.Tensor:
    """Return a tensor over a Warp array's memory, whatever torch's default device is."""
    with torch.device(wp.device_to_torch(array.device)):
        return wp.to_torch(array, requires_grad=False)


def addresses_of(tensor: torch.Tensor) -> range:
    """Return the addresses of the storage in which a tensor lies."""
    storage = tensor.untyped_storage()
    start = storage.data_ptr()
    return range(start, start + storage.nbytes())


def memory_of(tensor: torch.Tensor) -> int:
    """Return a number that is the same for all tensors that share their storage."""
    return tensor.untyped_storage().data_ptr()


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """Return the tensors within tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def is_ready(value: Any, device: torch.device, dtype: torch.dtype, shape: Any) -> bool:
    """Tell whether `value` has this shape and needs no `as_tensor`, which takes twice as long."""
    return (
        type(value) is torch.Tensor
        and value.shape == shape
        and value.dtype is dtype
        and value.device == device
        and (dtype is torch.bool or not (value.requires_grad or value.is_neg()))
    )


def device_of(*values: Any) -> torch.device:
    """Return the device of the first value that is not on the host, or else the CPU."""
    for value in values:
        if isinstance(value, torch.Tensor) and not value.is_cpu:
            return value.device
    return CPU


def is_integer(tensor: torch.Tensor) -> bool:
    """Tell whether a real tensor holds integers. Bools do not count."""
    return not tensor.is_floating_point() and tensor.dtype != torch.bool


def _stack(
    items: list[Any] | tuple[Any, ...],
    device: torch.device | None,
    dtype: torch.dtype | None,
    what: str,
) -> torch.Tensor:
    rows = [as_tensor(item, device or device_of(*items), dtype, what=what) for item in items]
    shapes = sorted({tuple(row.shape) for row in rows})
    if len(shapes) > 1:
        raise ValueError(f"the items of {what} must have one shape, got {shapes}")
    return torch.stack(rows)


def _as_array(value: Any, what: str) -> np.ndarray:
    try:
        array = np.array(value, order="C")
    except ValueError as error:
        raise ValueError(f"{what} must have rows of equal length: {error}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{what} must be a tensor, array or list of real numbers, "
            f"got {type(value).__name__} with dtype {array.dtype}"
        )
    return array.astype(f"={array.dtype.kind}{min(array.itemsize, 8)}", copy=False)


def _constant(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the cached device copy of a small host tensor."""
    content = host.clone(memory_format=torch.contiguous_format)
    raw = content.view(-1).view(torch.uint8).numpy().tobytes() if content.numel() else b""
    key = (device, content.dtype, content.shape, raw)
    copies = _constants.setdefault(key, {})
    _constants.move_to_end(key)
    if len(_constants) > _MOST_CONSTANTS:
        _constants.popitem(last=False)
    if torch.cuda.is_current_stream_capturing():
        return _keep_for_graph(key, copies)
    stream = current_raw_stream(device.index)
    if stream not in copies:
        with torch.inference_mode(False):
            copies[stream] = content.to(device, non_blocking=True)
    return copies[stream]


def _keep_for_graph(key: tuple[Any, ...], copies: dict[int, torch.Tensor]) -> torch.Tensor:
    """Return an earlier upload of a constant, and keep it alive for good."""
    if key in _read_by_graphs:
        return _read_by_graphs[key]
    if not copies:
        raise RuntimeError(
            "a host value that no earlier call used cannot enter a CUDA graph; "
            "run the same code once before capturing, or pass a tensor on the device"
        )
    return _read_by_graphs.setdefault(key, next(iter(copies.values())))
