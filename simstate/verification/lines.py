"""Follows task code line by line, for what no torch op shows: Python's own state."""

import ast
import itertools
import linecache
import os
import random
import sys
import time
import uuid
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType, ModuleType
from typing import Any

import numpy as np
import torch

from simstate.compute.torch_private import version_of
from simstate.vector.task_code import Line, TaskCode

_GENERATORS: dict[str, Callable[[], object]] = {
    "Python's global generator": random.getstate,
    "NumPy's global generator": lambda: [np.asarray(x).tobytes() for x in np.random.get_state()],
}
_DEPTH = 5  # how far into containers and objects a change is looked for
_MOST_ITEMS = 64  # of each container
_ITERATING_CALLS = {
    *("list", "tuple", "enumerate", "zip", "iter", "map", "sum"),
    *("join", "fromkeys", "extend"),
}
_HARMLESS_CALLS = {"set", "frozenset", "keys", "union", "difference", "intersection", "split"}
_VARYING_CALLS: dict[str, tuple[Any, ...]] = {
    "makes a generator of its own; use self.rng": (
        np.random.default_rng,
        np.random.RandomState,
        random.Random,
    ),
    "draws from the operating system; use self.rng": (os.urandom, uuid.uuid4),
    "reads a clock; use self.episode_step": (
        time.time,
        time.time_ns,
        time.perf_counter,
        time.monotonic,
    ),
    "uses a hash or an address, which changes between processes": (hash, id),
    "allocates uninitialised memory; use np.zeros": (np.empty, np.empty_like),
}


class LineWatcher:
    """A watcher of the lines of task code, which finds those that change Python's own state.

    Args:
        code: What counts as task code.
        on_draw: What to call with a line, and the global generator that it drew from.
        on_change: What to call with a line, and the attribute or variable that it changed.

    Attributes:
        reader: What it has found in the source of those lines.
        task: The task. Attributes and variables are watched only once this is set.
    """

    def __init__(
        self,
        code: TaskCode,
        on_draw: Callable[[Line, str], None],
        on_change: Callable[[Line, str], None],
    ) -> None:
        self._code = code
        self._on_draw = on_draw
        self._on_change = on_change
        self.reader = SourceReader()
        self.task: object = None
        self._running: list[Line | None] = []  # in each frame of task code
        self._seen: dict[str, object] = {}  # the last fingerprint of each thing that is watched

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Trace every frame of task code for a while, in place of any other tracer."""
        before = sys.gettrace()
        sys.settrace(
            lambda frame, *call: self._trace(frame, *call) if frame in self._code else None
        )
        try:
            yield
        finally:
            sys.settrace(before)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Handle one event of `sys.settrace` in a frame of task code."""
        line = self._running[-1] if self._running else None
        self._report_changes(frame, line)
        if event == "call":
            self._running.append(line)
        elif event == "return":
            self._running.pop()
        elif event == "line":
            self._running[-1] = Line(frame.f_code.co_filename, frame.f_lineno)
            self.reader.visit(frame)
        return self._trace

    def _report_changes(self, frame: FrameType, line: Line | None) -> None:
        """Report all that has changed since the last event as the work of `line`."""
        now = {name: state() for name, state in _GENERATORS.items()}
        if self.task is not None:
            now |= dict(_attribute_fingerprints("self", self.task, _DEPTH))
            for each in type(self.task).__mro__[:-1]:
                now |= dict(_attribute_fingerprints(each.__name__, each, _DEPTH))
            for name in frame.f_code.co_names:
                path = f"the global {frame.f_globals.get('__name__')}.{name}"
                now |= dict(_fingerprints(path, frame.f_globals.get(name), _DEPTH))
            for name in frame.f_code.co_freevars:
                path = f"the outer variable {name}"
                now |= dict(_fingerprints(path, frame.f_locals.get(name), _DEPTH))
        for path, fingerprint in now.items():
            if line is not None and self._seen.get(path, fingerprint) != fingerprint:
                report = self._on_draw if path in _GENERATORS else self._on_change
                report(line, path)
        self._seen |= now


def _attribute_fingerprints(path: str, owner: object, depth: int) -> Iterator[tuple[str, object]]:
    """Yield the paths and fingerprints of an object's attributes, and of what they hold."""
    for name, value in vars(owner).items():
        if not name.startswith("__"):
            yield from _fingerprints(f"{path}.{name}", value, depth)


def _fingerprints(path: str, value: Any, depth: int) -> Iterator[tuple[str, object]]:
    """Yield a path for a value and for all that it holds, each with what changes when it does."""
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
            yield from _fingerprints(f"{path}[{key!r}]", item, depth - 1)
    elif depth and hasattr(value, "__dict__") and not _is_foreign(value):
        yield from _attribute_fingerprints(path, value, depth - 1)


def _is_foreign(value: Any) -> bool:
    """Return whether a value is code, or an object of simstate, Warp or `logging`.

    Those are not looked into. What simstate's own objects change is what a restore undoes.
    """
    package = type(value).__module__.partition(".")[0]
    is_code = isinstance(value, ModuleType | type) or package == "builtins"
    return is_code or package in ("simstate", "warp", "logging")


class SourceReader:
    """A reader of the lines that a task runs, which looks for loops over sets and calls that vary.

    Attributes:
        sets: Each line that iterates over a set, with the items in their order.
        calls: Each line that calls a function whose result varies, with what to say of it.
    """

    def __init__(self) -> None:
        self.sets: dict[Line, list[Any]] = {}
        self.calls: dict[Line, str] = {}
        self._unvisited: dict[str, dict[int, list[ast.expr]]] = {}

    def visit(self, frame: FrameType) -> None:
        """Look at the line that `frame` is about to run, unless that was done before."""
        file = frame.f_code.co_filename
        if file not in self._unvisited:
            self._parse(file, frame.f_globals)
        for expression in self._unvisited[file].pop(frame.f_lineno, ()):
            self._examine(file, expression, frame.f_globals | dict(frame.f_locals))

    def _parse(self, file: str, names: dict[str, Any]) -> None:
        """Parse a file, and look at its lines outside functions now, since those have run."""
        self._unvisited[file] = defaultdict(list)
        with suppress(SyntaxError, ValueError):
            tree = ast.parse("".join(linecache.getlines(file)))
            for expression, in_function in _iterated_or_called(tree, False):
                if in_function:
                    self._unvisited[file][expression.lineno].append(expression)
                else:
                    self._examine(file, expression, dict(names))

    def _examine(self, file: str, expression: ast.expr, names: dict[str, Any]) -> None:
        """Evaluate an expression if that is harmless, and note a set or a function that varies."""
        if not all(_is_harmless(node, names) for node in ast.walk(expression)):
            return
        try:
            value = eval(compile(ast.Expression(expression), file, "eval"), names)
        except Exception:  # a name that is not bound yet, for one
            return
        line = Line(file, expression.lineno)
        is_set = isinstance(value, set | frozenset)
        if is_set and len(value) > 1 and not all(isinstance(x, int | float) for x in value):
            self.sets[line] = list(value)
        for cause, functions in _VARYING_CALLS.items():
            if any(value is function for function in functions):
                self.calls[line] = cause


def _iterated_or_called(node: ast.AST, in_function: bool) -> Iterator[tuple[ast.expr, bool]]:
    """Yield each expression that is iterated over or called, and whether it is in a function."""
    if isinstance(node, ast.For | ast.comprehension):
        yield node.iter, in_function
    elif isinstance(node, ast.Starred):
        yield node.value, in_function
    elif isinstance(node, ast.Call):
        iterated = node.args if _name(node.func) in _ITERATING_CALLS else []
        yield from ((each, in_function) for each in (node.func, *iterated))
    in_function |= isinstance(node, ast.FunctionDef | ast.Lambda)
    for child in ast.iter_child_nodes(node):
        yield from _iterated_or_called(child, in_function)


def _is_harmless(node: ast.AST, names: dict[str, Any]) -> bool:
    """Return whether a node can be evaluated a second time without changing anything."""
    if isinstance(node, ast.Call):
        return _name(node.func) in _HARMLESS_CALLS
    if isinstance(node, ast.Name):
        return not isinstance(names.get(node.id), Iterator)
    return not isinstance(node, ast.NamedExpr)


def _name(function: ast.expr) -> str:
    """Return the last name in a called expression, such as "join" of `", ".join`, or else ""."""
    return getattr(function, "id", getattr(function, "attr", ""))
