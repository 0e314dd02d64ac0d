"""The dispatcher, which runs MuJoCo Warp with some parts and launches exchanged for simstate's.

The exchange lasts only while one of simstate's stages is recorded, so other users of MuJoCo Warp in
the process get it as it was installed.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import mujoco_warp as mjw
import torch
import warp as wp

from simstate.compute.compiling import Variant, compile_missing, quiet_warp
from simstate.compute.locking import LOCK
from simstate.compute.streams import capture_warp, warp_scope
from simstate.engines.mjwarp.private import Part, part_of

_DEFAULT_BLOCK = 256


@dataclass(frozen=True)
class Launch:
    """The arguments of a call of `wp.launch`."""

    kernel: wp.Kernel
    dim: Any
    arguments: Sequence[Any]
    options: Mapping[str, Any] = field(default_factory=dict)


Stage = Callable[[mjw.Model, mjw.Data], None]
Rewrite = Callable[[Launch, mjw.Model, mjw.Data], Sequence[Launch]]


@dataclass(frozen=True)
class Changes:
    """New values for parts of the engine, and what to launch in place of some of its kernels."""

    parts: Mapping[Part, Any] = field(default_factory=dict)
    launches: Mapping[Part, Rewrite] = field(default_factory=dict)

    def __or__(self, other: "Changes") -> "Changes":
        """Combine two sets. If both rewrite a kernel, `other` gets the last launch of `self`."""
        launches = {**self.launches, **other.launches}
        for part in self.launches.keys() & other.launches.keys():
            launches[part] = partial(_chained, self.launches[part], other.launches[part])
        return Changes({**self.parts, **other.parts}, launches)


def _chained(
    first: Rewrite, second: Rewrite, launch: Launch, model: mjw.Model, data: mjw.Data
) -> list[Launch]:
    *before, last = first(launch, model, data)
    return [*before, *second(last, model, data)]


class Dispatcher:
    """A runner of stages on one device, which compiles only the kernels that they launch."""

    def __init__(self, device: torch.device, changes: Changes | None = None) -> None:
        self._device = device
        self._changes = changes or Changes()
        self._warp_device = wp.get_device(str(device))

    def run(self, stage: Stage, model: mjw.Model, data: mjw.Data) -> None:
        """Run a stage on the current stream, and so join its capture if there is one."""
        with warp_scope(self._device), self._intercepting(model, data, None):
            stage(model, data)

    def capture(self, stage: Stage, model: mjw.Model, data: mjw.Data) -> wp.Graph:
        """Record a stage as a graph, and run nothing.

        A recording that meets kernels which are not compiled skips them, and is thrown away once
        they have been compiled side by side.
        """
        while True:
            missing: list[Variant] = []
            with self._intercepting(model, data, missing):
                graph = capture_warp(self._device, partial(stage, model, data))
            if not missing:
                return graph
            compile_missing(missing, self._warp_device)

    @contextmanager
    def _intercepting(
        self, model: mjw.Model, data: mjw.Data, missing: list[Variant] | None
    ) -> Iterator[None]:
        """Apply the changes to the engine and to Warp's launches, inside the block.

        Kernels that are not compiled go into `missing`. Without it, each is compiled at once.
        """

        def is_ready(kernel: wp.Kernel, block_dim: int) -> bool:
            variant = Variant.of(kernel, self._warp_device, block_dim)
            if missing is None:
                compile_missing([variant], self._warp_device)
            elif not (kernel.is_generic or variant.is_compiled(self._warp_device)):
                missing.append(variant)
                return False
            return True

        def launch(
            start: Any, kernel: Any, dim: Any, inputs: Any = (), outputs: Any = (), **options: Any
        ) -> None:
            if 0 in (dim if isinstance(dim, Sequence) else [dim]):
                return
            asked = Launch(kernel, dim, [*inputs, *outputs], options)
            rewrite = self._changes.launches.get(part_of(kernel))  # type: ignore[arg-type]
            for each in [asked] if rewrite is None else rewrite(asked, model, data):
                each = replace(each, kernel=_in_its_own_module(each.kernel))
                if is_ready(each.kernel, each.options.get("block_dim") or _DEFAULT_BLOCK):
                    start(each.kernel, dim=each.dim, inputs=each.arguments, **each.options)

        def suggest(ask: Any, kernel: Any, device: Any = None) -> tuple[int, int]:
            kernel = _in_its_own_module(kernel)
            if self._warp_device.is_cpu or is_ready(kernel, kernel.module.options["block_dim"]):
                return ask(kernel, device)
            return _DEFAULT_BLOCK, self._warp_device.sm_count

        calls: dict[str, Callable[..., Any]] = {"launch": launch, "launch_tiled": launch}
        calls["get_suggested_block_size"] = suggest
        with LOCK, quiet_warp(), ExitStack() as stack:
            for name, call in calls.items():
                stack.enter_context(_replaced(wp, name, _in_this_thread(call, getattr(wp, name))))
            for part, value in self._changes.parts.items():
                stack.enter_context(_replaced(part.owner, part.name, value))
            yield


def recompiled(kernel: wp.Kernel, function: Callable[..., None]) -> wp.Kernel:
    """Make `function` a kernel with the options of `kernel`, in a module of its own."""
    options = dict(kernel.module.options)
    return wp.kernel(function, module="unique", module_options=options, **kernel.options)


@cache
def _in_its_own_module(kernel: wp.Kernel) -> wp.Kernel:
    """Move one of the engine's kernels into a module of its own.

    Warp compiles whole modules, and a scene launches few of the kernels in the engine's.
    """
    is_shared = kernel.module.name == kernel.func.__module__ and part_of(kernel) is not None
    return recompiled(kernel, kernel.func) if is_shared and not kernel.is_generic else kernel


def _in_this_thread(call: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `original` so that this thread gets `call(original, ...)`, and others see no change."""
    thread = threading.get_ident()

    def choose(*arguments: Any, **keywords: Any) -> Any:
        chosen = partial(call, original) if threading.get_ident() == thread else original
        return chosen(*arguments, **keywords)

    return choose


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
