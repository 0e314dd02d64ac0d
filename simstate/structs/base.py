"""What every struct shares: a name, and views that exist once the scene is built."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, TypeVar

from simstate.buffers.view import View

T = TypeVar("T")


def not_built(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name!r} has no state until its scene is built; call builder.build() first, "
        "or in a task, read and write it in a hook other than build()"
    )


def unknown_name(owner: str, kind: str, name: object, known: Iterable[str]) -> str:
    return f"{owner} has no {kind} {name!r}; its {kind}s are: {', '.join(known) or 'none'}"


class Names(dict[str, T]):
    """A dict whose `KeyError` lists what it does hold."""

    def __init__(self, owner: str, kind: str, items: Mapping[str, T]) -> None:
        super().__init__(items)
        self._owner, self._kind = owner, kind

    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(unknown_name(self._owner, self._kind, name, self))


class _Views(dict[str, View]):
    def __init__(self, owner: str) -> None:
        super().__init__()
        self._owner = owner

    def __missing__(self, key: str) -> NoReturn:
        raise not_built(self._owner)


class Struct:
    def __init__(self, name: str) -> None:
        self.name = name
        self._views = _Views(name)

    def __setattr__(self, name: str, value: Any) -> None:
        setter = "set" if name == "value" else f"set_{name}"
        if name != "pose" and hasattr(self, setter):
            raise AttributeError(f"{name} cannot be assigned; call {setter}() on {self!r}")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"
