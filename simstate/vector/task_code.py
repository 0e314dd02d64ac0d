"""Tells a task's own code from the libraries around it."""

import linecache
import sys
import traceback
from types import FrameType
from typing import NamedTuple

# Known by name, because they may be installed anywhere.
_LIBRARIES = {
    *sys.stdlib_module_names,
    *("simstate", "torch", "warp", "mujoco", "mujoco_warp", "numpy", "gymnasium", "trimesh"),
    *("bs4", "charset_normalizer", "pyarrow", "h5py", "av"),
}


class Line(NamedTuple):
    """A line of source code, which prints as its place and its text."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}, `{linecache.getline(self.file, self.number).strip()}`"


class TaskCode:
    """The packages of a task's classes, and any other code that is not an installed library."""

    def __init__(self, task_class: type = object) -> None:
        own = {_package(each.__module__) for each in task_class.__mro__}
        self._own = own - {"simstate", "builtins", "abc", "typing", "torch"}

    def __contains__(self, frame: FrameType) -> bool:
        package = _package(frame.f_globals.get("__name__", ""))
        file = frame.f_code.co_filename
        is_installed = "-packages" in file or package in _LIBRARIES
        # A named tuple's constructor has no file. Nor has what a user types at a prompt.
        is_generated = file.startswith("<") and package not in ("__main__", "")
        return package in self._own or not (is_installed or is_generated)

    def locate(self, error: BaseException) -> str:
        """Say at which line of task code an error arose, with the first line of its message."""
        error = self._first(error)
        return self.where(error) + str(error).partition("\n")[0]

    def where(self, error: BaseException) -> str:
        """Return the innermost line of task code behind `error` and a colon, or else nothing."""
        return "".join(f"{line}: " for line in self._lines(self._first(error))[-1:])

    def _first(self, error: BaseException) -> BaseException:
        """Return `error`, or one that it followed if only that passed through task code."""
        while error.__context__ is not None and not self._lines(error):
            error = error.__context__
        return error

    def _lines(self, error: BaseException) -> list[Line]:
        frames = traceback.walk_tb(error.__traceback__)
        return [Line(frame.f_code.co_filename, line) for frame, line in frames if frame in self]


def _package(module: str) -> str:
    return module.partition(".")[0]
