"""Follows task code line by line, for what no torch op shows: Python's own state."""

import itertools
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import torch

from simstate.compute.torch_private import version_of
from simstate.vector.task_code import Line, TaskCode
from simstate.verification.syntax import Reader

_GENERATORS: dict[str, Callable[[], object]] = {
    "Python's global generator": random.getstate,
    "NumPy's global generator": lambda: [np.asarray(x).tobytes() for x in np.random.get_state()],
}
_DEPTH = 5
_MOST_ITEMS = 64


class LineWatcher:
    """Calls `draws` or `changes` with a line, and with what it drew from or changed.

    Attributes and globals are watched only once `task` is set.
    """

    def __init__(
        self,
        code: TaskCode,
        draws: Callable[[Line, str], None],
        changes: Callable[[Line, str], None],
    ) -> None:
        self._code = code
        self._draws = draws
        self._changes = changes
        self.reader = Reader()
        self.task: object = None
        self._running: list[Line | None] = []  # in each frame of task code
        self._seen: dict[str, object] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(
            lambda frame, *call: self._trace(frame, *call) if frame in self._code else None
        )
        try:
            yield
        finally:
            sys.settrace(before)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._settle(frame, self._running[-1] if self._running else None)
        if event == "call":
            self._running.append(self._running[-1] if self._running else None)
        elif event == "return":
            self._running.pop()
        elif event == "line":
            self._running[-1] = Line(frame.f_code.co_filename, frame.f_lineno)
            self.reader.visit(frame)
        return self._trace

    def _settle(self, frame: FrameType, line: Line | None) -> None:
        """Charges to `line` all that has changed since the last event."""
        now = {name: state() for name, state in _GENERATORS.items()}
        if self.task is not None:
            now |= _marks("self", vars(self.task))
            for each in type(self.task).__mro__[:-1]:
                now |= _marks(each.__name__, vars(each))
            for name in frame.f_code.co_names:
                path = f"the global {frame.f_globals.get('__name__')}.{name}"
                now |= dict(_walk(path, frame.f_globals.get(name), _DEPTH))
            for name in frame.f_code.co_freevars:
                now |= dict(_walk(f"the outer variable {name}", frame.f_locals.get(name), _DEPTH))
        for path, mark in now.items():
            if line is not None and self._seen.get(path, mark) != mark:
                (self._draws if path in _GENERATORS else self._changes)(line, path)
        self._seen |= now


def _marks(path: str, attributes: Any, depth: int = _DEPTH) -> dict[str, object]:
    return {
        where: mark
        for name, value in attributes.items()
        if not name.startswith("__")
        for where, mark in _walk(f"{path}.{name}", value, depth)
    }


def _walk(path: str, value: Any, depth: int) -> Iterator[tuple[str, object]]:
    """For `value` and what it holds, a mark that changes when that does."""
    if value is None or isinstance(value, int | float | str | np.generic | itertools.count):
        yield path, repr(value)
    elif isinstance(value, torch.Tensor):
        yield path, (id(value), 0 if value.is_inference() else version_of(value))
    elif isinstance(value, np.ndarray):
        yield path, zlib.crc32(value.tobytes())
    elif isinstance(value, np.random.Generator):
        yield path, repr(value.bit_generator.state)
    elif isinstance(value, np.random.RandomState | random.Random):
        yield path, repr(value.__getstate__())
    elif isinstance(value, dict | list | tuple | deque | set):
        yield path, len(value)
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for _, (key, item) in zip(range(_MOST_ITEMS if depth else 0), items, strict=False):
            yield from _walk(f"{path}[{key!r}]", item, depth - 1)
    elif depth and hasattr(value, "__dict__") and not _is_foreign(value):
        yield from _marks(path, vars(value), depth - 1).items()


def _is_foreign(value: Any) -> bool:
    """Code, and simstate's own objects, whose changes are the ones that it restores."""
    package = type(value).__module__.partition(".")[0]
    is_code = isinstance(value, ModuleType | type) or package == "builtins"
    return is_code or package in ("simstate", "warp", "logging")
