"""What every handle shares: a name, and views of buffers that exist once its scene is built."""

from collections.abc import Callable
from typing import Any, NoReturn

from simstate.buffers.context import WriteContext
from simstate.buffers.view import View


class Views(dict[str, View]):
    """The views behind one handle, by quantity. It is empty until the scene is built.

    `computed` has a function for each quantity that no buffer holds, such as a Jacobian.
    `lacking` says why a quantity has no view, for those of which there is something to say.
    """

    def __init__(self, owner: str) -> None:
        super().__init__()
        self.computed: dict[str, Callable[..., Any]] = {}
        self.lacking: dict[str, str] = {}
        self._owner = owner

    def __missing__(self, key: str) -> NoReturn:
        self._check_built()
        reason = self.lacking.get(key, f"its buffers hold only its {', '.join(self)}")
        raise TypeError(f"{self._owner!r} has no {key}: {reason}")

    @property
    def context(self) -> WriteContext:
        """The context that all of the views share."""
        self._check_built()
        return next(iter(self.values())).context

    def compute(self, key: str, *arguments: Any) -> Any:
        """Call one of `computed`, holding the scene's lock because it may run the engine."""
        with self.context.lock:
            if key not in self.computed:
                self.__missing__(key)
            return self.computed[key](*arguments)

    def _check_built(self) -> None:
        if not self:
            raise RuntimeError(
                f"{self._owner!r} has no state until its scene is built; call builder.build() "
                "first, or in a task, read and write it in a hook other than build()"
            )


class Bindings(dict["Struct", Views]):
    """The `Views` of every handle of a scene.

    A builder returns handles before any buffer exists. Each handle therefore takes its `Views` from
    here when it is made, and the build fills them in.
    """

    def __missing__(self, handle: "Struct") -> Views:
        return self.setdefault(handle, Views(handle.name))


class Struct:
    """A named handle to some of a scene's state, in all envs at once.

    Attributes:
        name: The name that it has in the scene.
    """

    def __init__(self, name: str, bindings: Bindings) -> None:
        self.name = name
        self._views = bindings[self]

    def __setattr__(self, name: str, value: Any) -> None:
        setter = "set" if name == "value" else f"set_{name}"
        if name != "pose" and hasattr(self, setter):
            raise AttributeError(f"{name} cannot be assigned; call {setter}() on {self!r}")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"
