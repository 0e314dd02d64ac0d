"""Reads the lines that a task runs, for walks through sets and for calls that vary."""

import ast
import linecache
import os
import random
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

import numpy as np

from simstate.vector.task_code import Line

_WALKERS = {"list", "tuple", "enumerate", "zip", "iter", "map", "sum", "join", "fromkeys", "extend"}
_HARMLESS_CALLS = {"set", "frozenset", "keys", "union", "difference", "intersection", "split"}


_CALLS: dict[str, tuple[Any, ...]] = {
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


class Reader:
    """`sets` has each line that walks through one, and its items in their order."""

    def __init__(self) -> None:
        self.sets: dict[Line, list[Any]] = {}
        self.calls: dict[Line, str] = {}
        self._unvisited: dict[str, dict[int, list[ast.expr]]] = {}

    def visit(self, frame: FrameType) -> None:
        """Called before `frame` runs a line."""
        file = frame.f_code.co_filename
        if file not in self._unvisited:
            self._read(file, frame.f_globals)
        for expression in self._unvisited[file].pop(frame.f_lineno, ()):
            self._look(file, expression, frame.f_globals | dict(frame.f_locals))

    def _read(self, file: str, names: dict[str, Any]) -> None:
        """The module's own lines have run already, so they are looked at now."""
        self._unvisited[file] = defaultdict(list)
        with suppress(SyntaxError, ValueError):
            tree = ast.parse("".join(linecache.getlines(file)))
            for expression, in_function in _walked_or_called(tree, False):
                if in_function:
                    self._unvisited[file][expression.lineno].append(expression)
                else:
                    self._look(file, expression, dict(names))

    def _look(self, file: str, expression: ast.expr, names: dict[str, Any]) -> None:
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
        for cause, functions in _CALLS.items():
            if any(value is function for function in functions):
                self.calls[line] = cause


def _walked_or_called(node: ast.AST, in_function: bool) -> Iterator[tuple[ast.expr, bool]]:
    if isinstance(node, ast.For | ast.comprehension):
        yield node.iter, in_function
    elif isinstance(node, ast.Starred):
        yield node.value, in_function
    elif isinstance(node, ast.Call):
        walked = node.args if _name(node.func) in _WALKERS else []
        yield from ((each, in_function) for each in (node.func, *walked))
    in_function |= isinstance(node, ast.FunctionDef | ast.Lambda)
    for child in ast.iter_child_nodes(node):
        yield from _walked_or_called(child, in_function)


def _is_harmless(node: ast.AST, names: dict[str, Any]) -> bool:
    """Whether evaluating it a second time changes nothing."""
    if isinstance(node, ast.Call):
        return _name(node.func) in _HARMLESS_CALLS
    if isinstance(node, ast.Name):
        return not isinstance(names.get(node.id), Iterator)
    return not isinstance(node, ast.NamedExpr)


def _name(function: ast.expr) -> str:
    return getattr(function, "id", getattr(function, "attr", ""))
