"""The scope of writes, and all else that the views of one set of buffers share."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from simstate.buffers.refusals import Refusals
from simstate.buffers.selection import as_mask
from simstate.compute.locking import LOCK, SceneLock
from simstate.compute.unfused import Access, unfused

# What can be made current besides a kind of sensor: the links' rows, or their poses alone.
LINKS = "links"
POSES = "poses"


class Stepping(Protocol):
    """What views need of the stepper, which derives link rows and readings from the buffers."""

    def note_write(self) -> None:
        """Take note that all that was derived may be out of date."""

    def note_inertia_write(self) -> None:
        """Take note that the engine's constants must be derived again."""

    def make_current(self, what: Hashable) -> None:
        """Bring `LINKS`, `POSES` or a kind of sensor up to date with every write so far."""


class WriteContext:
    """What all the views of one set of buffers share.

    Buffers that simstate does not step have no `stepper`, `num_envs` or `gravity`.

    Attributes:
        scope: The mask to which writes are confined, if any.
        hook: The name of the task's hook that is running, if any.
        refusals: The bad input that only the device has seen. A step reports it, or else the next
            write does.
        batch_sizes: The numbers of envs that views have. Only a foreign buffer has several.
        gravity: Each env's gravity, of shape `(num_envs, 3)`.
    """

    def __init__(
        self,
        device: torch.device,
        backend: str,
        stepper: Stepping | None = None,
        num_envs: int | None = None,
        gravity: torch.Tensor | None = None,
    ) -> None:
        self.device = device
        self.backend = backend
        self.stepper = stepper
        self.lock = SceneLock(device)  # no other thread sees a scope or a hook
        self.refusals = Refusals(device)
        self.batch_sizes = set() if num_envs is None else {num_envs}
        self.gravity = gravity
        self.scope: torch.Tensor | None = None
        self.hook: str | None = None
        self._hook_scope: torch.Tensor | None = None
        self._lent: dict[torch.Tensor, torch.Tensor] = {}  # each buffer as the hook first saw it

    @contextmanager
    def only(self, mask: Any) -> Iterator[None]:
        """Confine the writes inside the block to `mask`, within any outer scope."""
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
        """Run a task's hook, with its writes confined to `scope`."""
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

    @unfused(Access.ANYTHING)
    def lend(self, buffer: torch.Tensor) -> torch.Tensor:
        """Lend a `(num_envs, ...)` buffer for direct use. What a hook may not write is undone."""
        if self.hook == "observe":
            return buffer.clone()
        if self._hook_scope is not None and buffer not in self._lent:
            self._lent[buffer] = buffer.clone()
        return buffer
