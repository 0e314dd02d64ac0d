"""Runs a scene's engine, and knows which of the values derived from the state are up to date."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor

from simstate.buffers.context import LINKS, POSES
from simstate.compute.unfused import Access, unfused
from simstate.engines.protocol import Engine
from simstate.sensors.base import SensorKind

CLOSED = "this scene is closed; build a new one"
_HANDED_OVER = "handed over"  # current while the engine's copy of the state has every write


class Stepper:
    """The one owner of a scene's engine, and of its dirty flag. Call it with the scene's lock held.

    The flag is the set of what is current, and any write empties it. It can be trusted only within
    one hook of a task, where Python sees every write. Elsewhere a graph may have replayed writes
    that Python never heard of, so every read refreshes.
    """

    def __init__(self, engine: Engine, sensors: Iterable[SensorKind]) -> None:
        self._engine: Engine | None = engine
        self._sensors = sorted(sensors, key=lambda kind: not kind.copies_engine)
        self._counting = [x for x in self._sensors if type(x).substep is not SensorKind.substep]
        self._begins_step = True
        self._current: set[Hashable] = set()
        self._is_in_hook = False
        self._buffers_are_shared = False  # someone holds one, and may write it unseen
        self._is_substepping = False
        self._sees_inertia_writes = False
        self._constants_are_current = False  # known only while it does
        self._check_overflows: Callable[[], None] | None = None

    @property
    def is_closed(self) -> bool:
        """Whether `close` has let go of the engine."""
        return self._engine is None

    @property
    def engine(self) -> Engine:
        """The engine, for as long as the scene is open."""
        if self._engine is None:
            raise RuntimeError(CLOSED)
        return self._engine

    def step(self, substeps: int, dead: Tensor | None = None, hook_follows: bool = False) -> None:
        """Advance every env, and let the sensors keep what was measured.

        Args:
            substeps: The number of timesteps.
            dead: A bool mask of the envs to step as NaN, of shape `(num_envs,)`.
            hook_follows: Whether a hook runs next, whose first read then needs no hand-over.
        """
        self._begins_step |= not self._is_substepping
        between = self._count_substep if self._counting else None
        self.engine.step(substeps, dead, not self._constants_are_current, between)
        self._count_substep()
        for kind in self._sensors:
            kind.step()
        self._constants_are_current = self._sees_inertia_writes
        if hook_follows and not self._buffers_are_shared:
            self._current.add(_HANDED_OVER)

    def grow(self) -> None:
        """Enlarge the capacities that have overflowed, unless the scene is closed."""
        if self._engine is not None:
            self._engine.grow()

    def note_write(self) -> None:
        """Take note that all that was derived may be out of date."""
        self._current.clear()

    def note_inertia_write(self) -> None:
        """Take note that the engine's constants must be derived again."""
        self._constants_are_current = False

    @unfused(Access.ANYTHING)
    def note_sharing(self) -> None:
        """Take note that from now on someone may read or write a buffer directly."""
        self._buffers_are_shared = True
        self._current.clear()

    @unfused(Access.READS)
    def make_current(self, what: Hashable) -> None:
        """Bring `LINKS`, `POSES` or a kind of sensor up to date with every write so far."""
        if what in self._current:
            return
        engine = self.engine
        if what == POSES:
            engine.refresh_poses(_HANDED_OVER in self._current)
        elif isinstance(what, SensorKind):
            what.refresh()
            if what.refresh_collides and self._check_overflows is not None:
                self._check_overflows()
        else:
            engine.refresh_links()
        if self._is_in_hook and not self._buffers_are_shared:
            self._current |= {LINKS, POSES} if what == LINKS else {what}

    def update_shared_buffers(self) -> None:
        """Refresh the links after a step or a reset, if someone reads them without asking."""
        if self._buffers_are_shared:
            self.make_current(LINKS)

    def check_reads_with(self, check: Callable[[], None]) -> None:
        """Have `check` follow each refresh that runs the collisions, and so may overflow."""
        self._check_overflows = check

    @contextmanager
    def hook(self) -> Iterator[None]:
        """Trust the dirty flag while a hook runs."""
        self._is_in_hook = True
        try:
            yield
        finally:
            self._is_in_hook = False
            self._current.clear()

    @contextmanager
    def keeping_constants(self) -> Iterator[None]:
        """Derive constants for the block's later steps only after a setter has changed an inertia.

        Nothing else may change one in the block, as a reset or a restore would.
        """
        outer = self._sees_inertia_writes
        self._sees_inertia_writes = True
        try:
            yield
        finally:
            self._sees_inertia_writes = outer
            self._constants_are_current &= outer

    @contextmanager
    def substepping(self) -> Iterator[None]:
        """Have the block's steps count as the substeps of one env step."""
        self._is_substepping = True
        self._begins_step = True
        try:
            with self.keeping_constants():
                yield
        finally:
            self._is_substepping = False

    def close(self) -> None:
        """Let go of the engine, and of all that holds its arrays."""
        self._engine = None
        self._check_overflows = None
        for kind in self._sensors:
            kind.close()

    def _count_substep(self) -> None:
        for kind in self._counting:
            kind.substep(self._begins_step)
        self._begins_step = False
