"""Refuses state that a task keeps in its attributes, where no reset or CUDA graph would see it.

Assigning an attribute is refused by `Task` itself. This covers what the attributes hold: a dict,
list or set becomes read-only, and all else is watched for changes.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from simstate.geometry.pose import Pose
from simstate.vector.task import Task, frozen_error

# Objects of these packages are not looked into, but for the tensors of a `Module` or a `Pose`.
_LIBRARIES = {*sys.stdlib_module_names, "simstate", "torch", "warp", "gymnasium", "mujoco"}
_NAMESPACES = {"types.SimpleNamespace", "argparse.Namespace"}
_LARGEST_ARRAY_BYTES = 2**16  # that is compared at every step
_SCALARS = (bool, int, float, str, type(None))


class _Frozen:
    """A copy of it is an ordinary container again."""

    path: str

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise frozen_error(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        plain: Any = type(self).__bases__[1]
        return plain, (plain(self),)


def _frozen_type(plain: type, methods: str) -> type:
    return type(plain.__name__, (_Frozen, plain), dict.fromkeys(methods.split(), _Frozen._refuse))


_ITEMS = "__setitem__ __delitem__ clear pop"
_FROZEN: dict[type, type] = {
    dict: _frozen_type(dict, f"{_ITEMS} __ior__ popitem setdefault update"),
    list: _frozen_type(
        list, f"{_ITEMS} __iadd__ __imul__ append extend insert remove reverse sort"
    ),
    set: _frozen_type(
        set,
        "__iand__ __ior__ __isub__ __ixor__ add clear difference_update discard "
        "intersection_update pop remove symmetric_difference_update update",
    ),
}


def freeze(task: Task) -> None:
    """Gives the task read-only copies of its dicts, lists and sets, those of its class too."""
    for name, value in _attributes(task).items():
        if type(value) in _FROZEN:
            vars(task)[name] = _frozen(value, f"{type(task).__name__}.{name}")


def _frozen(value: Any, path: str, inside: frozenset[int] = frozenset()) -> Any:
    if type(value) not in _FROZEN or id(value) in inside:
        return value
    inside = inside | {id(value)}
    if isinstance(value, dict):
        items: Any = {key: _frozen(x, f"{path}[{key!r}]", inside) for key, x in value.items()}
    else:
        items = [_frozen(x, f"{path}[{i}]", inside) for i, x in enumerate(value)]
    frozen = _FROZEN[type(value)](items)
    frozen.path = path
    return frozen


class Watch:
    """Remembers what a task's attributes hold now, to raise once any of it has changed."""

    def __init__(self, task: Task) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._values: list[tuple[str, Callable[[], list[Any]], list[Any]]] = []
        self._seen = {id(task)}
        for name, value in _attributes(task).items():
            self._add(f"{type(task).__name__}.{name}", value)

    def check_values(self) -> None:
        """Raises if a Python value has changed, in a hook or from outside."""
        for path, read, before in self._values:
            now = read()
            if len(now) != len(before) or not all(map(_is_same, now, before)):
                raise frozen_error(path)

    @contextmanager
    def over_hooks(self) -> Iterator[None]:
        """Raises if a tensor is changed in place within the block.

        From outside that is allowed, as in loading a network's weights, since a graph sees it.
        """
        versions = {path: tensor._version for path, tensor in self._tensors.items()}
        yield
        for path, tensor in self._tensors.items():
            if tensor._version != versions[path]:
                raise RuntimeError(
                    f"a hook changed {path} in place, but resets and snapshots do not cover an "
                    "attribute, so envs would see each other's resets; keep per-env state in "
                    "builder.add_field()"
                )

    def _add(self, path: str, value: Any) -> None:
        if isinstance(value, _SCALARS) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Pose):
            self._add(path, value.raw_pose)
        elif isinstance(value, Tensor):
            if not value.is_inference():  # which has no counter, and which a hook cannot change
                self._tensors[path] = value
        elif isinstance(value, torch.nn.Module):
            for name, tensor in (*value.named_parameters(), *value.named_buffers()):
                self._add(f"{path}.{name}", tensor)
        elif isinstance(value, np.ndarray):
            if value.nbytes <= _LARGEST_ARRAY_BYTES:
                self._remember(path, lambda: [value.tobytes()])
        elif isinstance(value, Mapping):
            self._add_items(path, value, lambda: [*value.keys(), *value.values()])
            for key, item in value.items():
                self._add(f"{path}[{key!r}]", item)
        elif isinstance(value, list | tuple | set | deque):
            self._add_items(path, value, lambda: list(value))
            for i, item in enumerate(value):
                self._add(f"{path}[{i}]", item)
        elif _is_users(value):
            for name, item in _attributes(value).items():
                self._remember(f"{path}.{name}", _reader(value, name))
                self._add(f"{path}.{name}", item)

    def _add_items(self, path: str, container: Any, read: Callable[[], list[Any]]) -> None:
        if not isinstance(container, _Frozen | tuple):
            self._remember(path, read)

    def _remember(self, path: str, read: Callable[[], list[Any]]) -> None:
        self._values.append((path, read, read()))


def _attributes(owner: Any) -> dict[str, Any]:
    """Those of an object and of its classes, but for methods, properties and Python's own."""
    found: dict[str, Any] = {}
    for kind in reversed(type(owner).__mro__):
        found |= {k: x for k, x in vars(kind).items() if k[0] != "_" or k[-1] != "_"}
    slots = {k for k, x in found.items() if type(x).__name__ == "member_descriptor"}
    found = {k: x for k, x in found.items() if not hasattr(x, "__get__")}
    found |= {name: getattr(owner, name) for name in slots if hasattr(owner, name)}
    return found | getattr(owner, "__dict__", {})


def _reader(owner: Any, name: str) -> Callable[[], list[Any]]:
    return lambda: [getattr(owner, name, None)]


def _is_users(value: Any) -> bool:
    kind = type(value)
    is_namespace = f"{kind.__module__}.{kind.__name__}" in _NAMESPACES
    return is_namespace or kind.__module__.partition(".")[0] not in _LIBRARIES


def _is_same(now: Any, before: Any) -> bool:
    is_plain = type(now) is type(before) and isinstance(now, (*_SCALARS, bytes))
    return now is before or (is_plain and now == before)
