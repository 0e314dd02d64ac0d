"""What all the views of one set of buffers share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from simstate.buffers.refusals import Refusals
from simstate.buffers.selection import as_mask
from simstate.compute.locking import LOCK, SceneLock


class WriteContext:
    """The scope mask, what the device has refused, and which derived values are up to date."""

    def __init__(self, device: torch.device, backend: str) -> None:
        self.device = device
        self.backend = backend
        self.lock = SceneLock(device)  # no other thread sees a scope or a hook
        self.refusals = Refusals(device)
        self.has_steps = True  # which report the refusals; without them, the next write does
        self.batch_sizes: set[int] = set()  # several only over a foreign buffer
        self.scope: torch.Tensor | None = None
        self.hook: str | None = None  # the task hook that is running
        self.gravity: torch.Tensor | None = None  # (num_envs, 3); a foreign buffer has none
        self.refreshers: dict[str, Callable[[], None]] = {}  # of "poses", "links" and "sensors"
        self.current: set[str] = set()  # those that need not run; "engine" if it has every write
        self.inertia_is_unchanged = False  # since the last substep of this env step
        self.buffers_are_shared = False  # someone holds one, and may write it unseen
        self._hook_scope: torch.Tensor | None = None
        self._lent: dict[torch.Tensor, torch.Tensor] = {}  # each buffer as the hook first saw it

    @contextmanager
    def only(self, mask: Any) -> Iterator[None]:
        with LOCK:
            outer = self.scope
            mask = as_mask(mask, self.batch_sizes if outer is None else (len(outer),), self.device)
            self.scope = mask.clone() if outer is None else mask & outer
            try:
                yield
            finally:
                self.scope = outer

    @contextmanager
    def running(self, hook: str, scope: torch.Tensor | None) -> Iterator[None]:
        """Runs a task's hook, with its writes confined to `scope`."""
        outer = self.scope
        self.hook = hook
        self.scope = scope
        self._hook_scope = scope
        try:
            yield
        finally:
            if scope is not None:
                for buffer, before in self._lent.items():
                    kept = scope.view(-1, *[1] * (buffer.ndim - 1))
                    torch.where(kept, buffer, before, out=buffer)
            self._lent.clear()
            self.hook = None
            self.scope = outer
            self._hook_scope = None
            self.current.clear()

    def lend(self, buffer: torch.Tensor) -> torch.Tensor:
        """A `(num_envs, ...)` buffer to use directly. What a hook may not write is undone."""
        if self.hook == "observe":
            return buffer.clone()
        if self._hook_scope is not None and buffer not in self._lent:
            self._lent[buffer] = buffer.clone()
        return buffer

    def make_current(self, what: str) -> None:
        """Called before "links", their "poses" alone, or "sensors" are read.

        A refresh is skipped only within one hook call, where every write is seen. Elsewhere a
        graph may have replayed writes that Python never heard of.
        """
        with self.lock:
            if what not in self.current:
                self.refreshers[what]()
                if self.hook is not None and not self.buffers_are_shared:
                    self.current |= {what, "poses"} if what == "links" else {what}

    def note_step(self) -> None:
        """Called between a step and the next hook, whose first read then needs no hand-over."""
        if not self.buffers_are_shared:
            self.current.add("engine")

    def update_shared_buffers(self) -> None:
        """Called after a step or reset: a buffer that someone holds is read without asking."""
        if self.buffers_are_shared:
            self.make_current("links")
