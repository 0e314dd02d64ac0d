"""Parses the command line, and turns bad input into one line of error."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import gymnasium as gym

from simstate.cli.inspect import inspect_model
from simstate.cli.run import run
from simstate.cli.tasks import list_tasks
from simstate.compute.options import BACKENDS
from simstate.engines.choice import ENGINES


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    command, show_traceback = arguments.pop("command"), arguments.pop("traceback")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            command(**arguments)
    except KeyboardInterrupt:
        return 130
    except (ValueError, TypeError, RuntimeError, OSError, ImportError, gym.error.Error) as error:
        if show_traceback:
            raise
        print(f"simstate: error: {error}", file=sys.stderr)
        return 1
    return 0


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"simstate: warning: {message}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="simstate", description="Lists and runs simstate tasks, and inspects robots."
    )
    parser.add_argument("--version", action="version", version=f"simstate {version('simstate')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    listing = commands.add_parser("list", help="list the registered tasks")
    listing.set_defaults(command=list_tasks)
    listing.add_argument("modules", nargs="*", metavar="MODULE", help="import this first")

    running = commands.add_parser("run", help="step a task with seeded random actions")
    running.set_defaults(command=run)
    running.add_argument("task_id", metavar="ID", help="a listed task, or module:Id for your own")
    running.add_argument("--num-envs", type=int, default=64, metavar="N", help="default: 64")
    running.add_argument("--steps", type=int, default=200, metavar="K", help="default: 200")
    running.add_argument("--seed", type=int, default=0, metavar="S", help="default: 0")
    running.add_argument("--device", help="cpu, cuda or cuda:N; default: cuda where there is one")
    running.add_argument("--backend", choices=BACKENDS, help="who writes and draws; default: warp")
    running.add_argument(
        "--engine", choices=ENGINES, help="default: mujoco on a CPU, mujoco_warp on a GPU"
    )

    inspecting = commands.add_parser("inspect", help="describe a robot's MJCF or URDF file")
    inspecting.set_defaults(command=inspect_model)
    inspecting.add_argument("file", metavar="FILE")
    inspecting.add_argument(
        "--fixed-base", action=argparse.BooleanOptionalAction, help="default: as the file says"
    )
    inspecting.add_argument(
        "--package-dir",
        action="append",
        default=[],
        dest="package_dirs",
        metavar="DIR",
        help="where to look for package:// meshes; may be repeated",
    )

    for command in (listing, running, inspecting):
        command.add_argument("--traceback", action="store_true", help="show where an error arose")
    return parser
