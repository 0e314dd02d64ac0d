"""Streams and captures that keep Warp's work in order with torch's, and inside torch's graphs."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Generic, TypeVar

import torch
import warp as wp
from warp._src import context as warp_context

from simstate.compute.locking import LOCK
from simstate.compute.torch_private import current_raw_stream

T = TypeVar("T")

# One wrapper per stream, for good: a wrapper's destructor unregisters the handle for all of them.
_wrappers: dict[tuple[int, int], wp.Stream] = {}


@cache
def start_warp() -> None:
    """Start Warp, and have each of its calls put back the CUDA context that it found.

    Torch's current device is that of the current context. Warp would otherwise leave it on the GPU
    that it last worked on, so that `device="cuda"` would mean another GPU after a write.
    """
    wp.init()
    warp_context.runtime.core.wp_cuda_set_context_restore_policy(True)


def warp_stream(index: int) -> wp.Stream:
    """Return torch's current stream on GPU `index`, as a Warp stream."""
    key = (index, current_raw_stream(index))
    stream = _wrappers.get(key)
    if stream is None:
        start_warp()
        stream = _wrappers[key] = wp.stream_from_torch(torch.cuda.current_stream(index))
    return stream


@contextmanager
def warp_scope(device: torch.device) -> Iterator[None]:
    """Send the block's Warp calls to `device`, in order with torch's. Other threads wait."""
    with LOCK:
        if device.type == "cpu":
            scope = wp.ScopedDevice("cpu")
        else:
            scope = wp.ScopedStream(warp_stream(device.index), sync_enter=False)
        with scope:
            yield


def is_capturing(device: torch.device) -> bool:
    """Tell whether `device` is a GPU and torch's current stream is being captured."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextmanager
def joined_capture(device: torch.device, keep: list[wp.Graph]) -> Iterator[None]:
    """Let Warp allocate and branch in torch's running capture. `keep` must outlive the graph."""
    stream = warp_stream(device.index)
    with warp_scope(device):
        if stream in stream.device.captures:
            yield
            return
        wp.capture_begin(stream=stream, force_module_load=False, external=True)
        try:
            yield
        finally:
            keep.append(wp.capture_end(stream=stream))


def capture_warp(device: torch.device, work: Callable[[], None]) -> wp.Graph:
    """Record the Warp calls of `work` as a graph, on a CPU too, without running them."""
    aside = torch.cuda.stream(_capture_stream(device)) if device.type == "cuda" else nullcontext()
    with (
        aside,
        warp_scope(device),
        _no_collection(),
        wp.ScopedCapture(force_module_load=False) as capture,
    ):
        work()
    return capture.graph


class CudaGraph(Generic[T]):
    """One CUDA graph of torch and Warp calls. Capturing runs nothing on the device."""

    def __init__(self, device: torch.device, work: Callable[[], T]) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._warp_graphs: list[wp.Graph] = []
        stream = _capture_stream(device)
        # The outer scope restores the caller's stream, which torch does not when a capture fails.
        with (
            torch.cuda.stream(stream),
            _no_collection(),
            torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"),
            joined_capture(device, self._warp_graphs),
        ):
            self.result = work()

    def replay(self) -> T:
        """Run the work and return its result, whose tensors the next replay overwrites."""
        self._graph.replay()
        return self.result


class Branch:
    """Work that a CUDA graph does beside the rest. Outside a capture, all is done in turn.

    The caller must keep each tensor that both sides use until the `join`.
    """

    def __init__(self, device: torch.device, is_parallel: bool = True) -> None:
        self._stream = _branch_stream(device) if is_parallel and is_capturing(device) else None

    @contextmanager
    def beside(self) -> Iterator[None]:
        """Start the block's work after all that came before it, but let later work pass it."""
        if self._stream is None:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            yield

    def join(self) -> None:
        """Have all later work wait for the branch's."""
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)


@cache
def _branch_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pause the garbage collector, since freeing arrays or graphs would corrupt a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
