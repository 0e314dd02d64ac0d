"""Runs a command, and turns bad input into one line of error."""

import sys
import warnings
from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from simstate.cli.arguments import make_parser
from simstate.cli.progress import kernel_progress
from simstate.vector.blame import TaskCode


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(make_parser().parse_args(argv))
    command, show_traceback = arguments.pop("command"), arguments.pop("traceback")
    try:
        with warnings.catch_warnings(), kernel_progress(shown=False):  # keeps Warp's log out
            warnings.showwarning = _show_warning
            return command(**arguments) or 0
    except KeyboardInterrupt:
        return 130
    except (ValueError, TypeError, RuntimeError, OSError, ImportError, gym.error.Error) as error:
        if show_traceback:
            raise
        print(f"simstate: error: {TaskCode().where(error)}{error}", file=sys.stderr)
        return 1


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"simstate: warning: {message}", file=sys.stderr)
