"""Refuses state that a task keeps in its attributes, where no reset or CUDA graph would see it.

Assigning an attribute is refused by `Task` itself. This covers what the attributes hold: a dict,
list or set becomes read-only, and all else is watched for changes.
"""

import operator
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from simstate.compute.torch_private import version_of
from simstate.geometry.pose import Pose
from simstate.vector.task import Task, frozen_error

# Objects of these packages are not looked into, but for the tensors of a `Module` or a `Pose`.
_LIBRARIES = sys.stdlib_module_names | {"simstate", "torch", "warp", "gymnasium", "mujoco", "numpy"}
_NAMESPACES = {"types.SimpleNamespace", "argparse.Namespace"}
_OF_ANY_MODULE = vars(torch.nn.Module()).keys()
_ARRAY_BYTES = 2**16  # that are compared at every step, the smallest arrays first
_SCALARS = (bool, int, float, str, type(None))


class _Frozen:
    """A read-only dict, list or set, whose copies are ordinary containers again."""

    path: str
    original: Any  # which its owner can still change

    def __reduce__(self) -> tuple[Any, ...]:
        plain: Any = type(self).__bases__[1]
        return plain, (plain(self),)


def _refuse(container: _Frozen, /, *_: Any, **__: Any) -> NoReturn:
    raise frozen_error(container.path)


def _frozen_type(plain: type, methods: str) -> type:
    return type(plain.__name__, (_Frozen, plain), dict.fromkeys(methods.split(), _refuse))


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
    """Give the task read-only copies of its dicts, lists and sets, those of its class too."""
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
    frozen.original = value
    return frozen


class AttributeWatcher:
    """Remembers what a task's attributes hold now, to raise once any of it has changed."""

    def __init__(self, task: Task) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._values: list[tuple[str, Callable[[], list[Any]], list[Any]]] = []
        self._arrays: dict[str, np.ndarray] = {}
        self._seen: dict[int, Any] = {id(task): task}
        self._add_attributes(type(task).__name__, task, _attributes(task))
        room = _ARRAY_BYTES
        for path, array in sorted(self._arrays.items(), key=lambda item: item[1].nbytes):
            if (room := room - array.nbytes) >= 0:
                self._remember(path, partial(_content, array))

    def check_values(self) -> None:
        """Raise if a Python value has changed, in a hook or from outside."""
        for path, read, before in self._values:
            if not _are_same(read(), before):
                raise frozen_error(path)

    @contextmanager
    def over_hooks(self) -> Iterator[None]:
        """Raise if a tensor is changed in place within the block.

        From outside that is allowed, as in loading a network's weights, since a graph sees it.
        """
        versions = {path: version_of(tensor) for path, tensor in self._tensors.items()}
        yield
        for path, tensor in self._tensors.items():
            if version_of(tensor) != versions[path]:
                raise RuntimeError(
                    f"a hook changed {path} in place, but resets and snapshots do not cover an "
                    "attribute, so envs would see each other's resets; keep per-env state in "
                    "builder.add_field()"
                )

    def _add(self, path: str, value: Any) -> None:
        if isinstance(value, _SCALARS) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Pose):
            self._add(path, value.raw_pose)
        elif isinstance(value, Tensor):
            if not value.is_inference():  # which has no counter, and which a hook cannot change
                self._tensors[path] = value
        elif isinstance(value, torch.nn.Module):
            own = chain(value.named_parameters(recurse=False), value.named_buffers(recurse=False))
            held = dict(chain(own, value.named_children()))
            if _is_users(type(value)):
                held |= {k: x for k, x in vars(value).items() if k not in _OF_ANY_MODULE}
            self._add_attributes(path, value, held)
        elif isinstance(value, np.ndarray):
            self._arrays[path] = value
        elif isinstance(value, dict | list | tuple | set | deque):
            if not isinstance(value, tuple):
                changing = value.original if isinstance(value, _Frozen) else value
                self._remember(path, partial(_items, changing))
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._add(f"{path}[{key!r}]", item)
        elif _is_users(value if isinstance(value, type) else type(value)):
            self._add_attributes(path, value, _attributes(value))

    def _add_attributes(self, path: str, owner: Any, attributes: dict[str, Any]) -> None:
        for name, item in attributes.items():
            if not (isinstance(owner, Task) and name in vars(owner)):  # which `Task` guards
                self._remember(f"{path}.{name}", partial(_attribute, owner, name))
            self._add(f"{path}.{name}", item)

    def _remember(self, path: str, read: Callable[[], list[Any]]) -> None:
        self._values.append((path, read, read()))


def _attributes(owner: Any) -> dict[str, Any]:
    """List the data attributes of an object or a class, with those of its users' bases."""
    found: dict[str, Any] = {}
    for kind in reversed((owner if isinstance(owner, type) else type(owner)).__mro__):
        if _is_users(kind):
            found |= {k: x for k, x in vars(kind).items() if k[0] != "_" or k[-1] != "_"}
    slots = {k for k, x in found.items() if type(x).__name__ == "member_descriptor"}
    found = {k: x for k, x in found.items() if not hasattr(type(x), "__get__")}
    if isinstance(owner, type):
        return found
    found |= {name: getattr(owner, name) for name in slots if hasattr(owner, name)}
    return found | getattr(owner, "__dict__", {})


def _is_users(kind: type) -> bool:
    is_namespace = f"{kind.__module__}.{kind.__name__}" in _NAMESPACES
    return is_namespace or kind.__module__.partition(".")[0] not in _LIBRARIES


def _attribute(owner: Any, name: str) -> list[Any]:
    return [getattr(owner, name, None)]


def _content(array: np.ndarray) -> list[Any]:
    return [array.tobytes()]


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _are_same(now: list[Any], before: list[Any]) -> bool:
    if len(now) != len(before):
        return False
    return all(map(operator.is_, now, before)) or all(map(_is_same, now, before))


def _is_same(now: Any, before: Any) -> bool:
    is_plain = type(now) is type(before) and isinstance(now, (*_SCALARS, bytes))
    return now is before or (is_plain and now == before)
