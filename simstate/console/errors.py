"""Turns bad input into one line of error, and a warning into one line too."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from simstate.compute.compiling import quiet_warp
from simstate.vector.task_code import TaskCode


def exit_code_of(work: Callable[[], int | None], program: str, show_traceback: bool) -> int:
    """Do a command's work and return its exit code, which is 1 after an error and 130 at Ctrl-C.

    Each warning, and each error that bad input can cause, is printed after the name `program`.
    With `show_traceback` the error is raised instead.
    """

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        print(f"{program}: warning: {message}", file=sys.stderr)

    try:
        with warnings.catch_warnings(), quiet_warp():
            warnings.showwarning = show_warning
            return work() or 0
    except KeyboardInterrupt:
        return 130
    except (ValueError, TypeError, RuntimeError, OSError, ImportError, gym.error.Error) as error:
        if show_traceback:
            raise
        print(f"{program}: error: {TaskCode().where(error)}{error}", file=sys.stderr)
        return 1
