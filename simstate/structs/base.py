"""What every struct shares: a name, and views that exist once the scene is built."""

from typing import Any, NoReturn

from simstate.buffers.view import View


def not_built(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name!r} has no state until its scene is built; call builder.build() first, "
        "or in a task, read and write it in a hook other than build()"
    )


class _Views(dict[str, View]):
    def __init__(self, owner: str) -> None:
        super().__init__()
        self._owner = owner

    def __missing__(self, key: str) -> NoReturn:
        if not self:
            raise not_built(self._owner)
        raise TypeError(f"{self._owner!r} has no {key}: its buffer holds only poses and velocities")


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
