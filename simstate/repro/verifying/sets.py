"""Finds the places where task code walks through a set, whose order changes between processes."""

import ast
import linecache
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from simstate.vector.blame import Line

_WALKERS = {"list", "tuple", "enumerate", "zip", "iter", "map", "sum", "join", "fromkeys", "extend"}
_HARMLESS_CALLS = {"set", "frozenset", "keys", "union", "difference", "intersection", "split"}


class SetFinder:
    """`found` has each such line, and the set's items in their order."""

    def __init__(self) -> None:
        self.found: dict[Line, list[Any]] = {}
        self._unvisited: dict[str, dict[int, list[ast.expr]]] = {}

    def visit(self, frame: FrameType) -> None:
        """Called before `frame` runs a line."""
        file = frame.f_code.co_filename
        if file not in self._unvisited:
            self._read(file, frame.f_globals)
        for walked in self._unvisited[file].pop(frame.f_lineno, ()):
            self._look(file, walked, frame.f_globals | dict(frame.f_locals))

    def _read(self, file: str, names: dict[str, Any]) -> None:
        """The module's own lines have run already, so they are looked at now."""
        self._unvisited[file] = defaultdict(list)
        with suppress(SyntaxError, ValueError):
            for walked, in_function in _walked(ast.parse("".join(linecache.getlines(file))), False):
                if in_function:
                    self._unvisited[file][walked.lineno].append(walked)
                else:
                    self._look(file, walked, dict(names))

    def _look(self, file: str, walked: ast.expr, names: dict[str, Any]) -> None:
        if not all(_is_harmless(node, names) for node in ast.walk(walked)):
            return
        with suppress(Exception):  # a name that is not bound yet, for one
            value = eval(compile(ast.Expression(walked), file, "eval"), names)
            is_set = isinstance(value, set | frozenset) and len(value) > 1
            if is_set and not all(isinstance(item, int | float) for item in value):
                self.found[Line(file, walked.lineno)] = list(value)


def _walked(node: ast.AST, in_function: bool) -> Iterator[tuple[ast.expr, bool]]:
    if isinstance(node, ast.For | ast.comprehension):
        yield node.iter, in_function
    elif isinstance(node, ast.Starred):
        yield node.value, in_function
    elif isinstance(node, ast.Call) and _name(node.func) in _WALKERS:
        yield from ((each, in_function) for each in node.args if not isinstance(each, ast.Starred))
    for child in ast.iter_child_nodes(node):
        yield from _walked(child, in_function or isinstance(node, ast.FunctionDef | ast.Lambda))


def _is_harmless(node: ast.AST, names: dict[str, Any]) -> bool:
    """Whether evaluating it a second time changes nothing."""
    if isinstance(node, ast.Call):
        return _name(node.func) in _HARMLESS_CALLS
    if isinstance(node, ast.Name):
        return not isinstance(names.get(node.id), Iterator)
    return not isinstance(node, ast.NamedExpr)


def _name(function: ast.expr) -> str:
    return getattr(function, "id", getattr(function, "attr", ""))
