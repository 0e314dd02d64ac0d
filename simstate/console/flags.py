"""The flags that the `simstate` command shares with training scripts."""

import ast
from argparse import ArgumentParser, ArgumentTypeError, _ArgumentGroup
from typing import Any

from simstate.compute.options import BACKENDS
from simstate.engines.choice import ENGINES


def add_compute(parser: ArgumentParser) -> None:
    """Add `--device`, `--backend` and `--engine`."""
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: cuda where there is one")
    parser.add_argument("--backend", choices=BACKENDS, help="who writes and draws; default: warp")
    parser.add_argument(
        "--engine", choices=ENGINES, help="default: mujoco on a CPU, mujoco_warp on a GPU"
    )


def add_options(parser: ArgumentParser) -> None:
    """Add `--option NAME=VALUE`, whose pairs are listed in `options`."""
    what = "an option of the env or task: a Python literal, or else text"
    add_assignments(parser, "--option", "options", what)


def add_assignments(parser: ArgumentParser, flag: str, dest: str, what: str) -> None:
    """Add a flag that takes `NAME=VALUE` any number of times, and lists the pairs in `dest`."""
    parser.add_argument(
        flag,
        type=_assignment,
        action="append",
        default=[],
        dest=dest,
        metavar="NAME=VALUE",
        help=f"{what}; may be repeated",
    )


def add_address(parser: ArgumentParser | _ArgumentGroup) -> None:
    """Add the viewer's `--host` and `--port`, which are `None` if they are left out."""
    parser.add_argument("--host", metavar="H", help="the viewer's; default: 127.0.0.1")
    parser.add_argument("--port", type=int, metavar="P", help="default: 8080, or the next free one")


def add_traceback(parser: ArgumentParser) -> None:
    """Add `--traceback`."""
    parser.add_argument("--traceback", action="store_true", help="show where an error arose")


def _assignment(text: str) -> tuple[str, Any]:
    """Parse `NAME=VALUE`, where the value is a Python literal, or else text."""
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value
