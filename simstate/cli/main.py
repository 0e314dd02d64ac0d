"""Parses the command line, and runs the command that it names."""

import argparse
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

from simstate.cli.export import export
from simstate.cli.inspect import inspect_model
from simstate.cli.policies import ACTIONS
from simstate.cli.replay import replay_episode
from simstate.cli.tasks import list_tasks, run_task, verify_task
from simstate.cli.view import NUM_ENVS, view
from simstate.console.errors import exit_code_of
from simstate.console.flags import add_address, add_compute, add_options, add_traceback
from simstate.datasets.export import FORMATS
from simstate.verification import checks, model

Parser = argparse.ArgumentParser
_TASK = "a listed task, or module:Id for your own"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` or else `sys.argv` names, and return its exit code."""
    arguments = vars(_make_parser().parse_args(argv))
    command = arguments.pop("command")
    show_traceback = arguments.pop("traceback")
    return exit_code_of(lambda: command(**arguments), "simstate", show_traceback)


def _make_parser() -> Parser:
    """Make the parser. Each command is a function that takes its arguments as keywords."""
    parser = Parser(
        prog="simstate",
        description="Runs, verifies, replays, shows and exports tasks, recordings and robots.",
    )
    parser.add_argument("--version", action="version", version=f"simstate {version('simstate')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Any, arguments: Callable[[Parser], None], summary: str) -> None:
        subparser = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        subparser.set_defaults(command=command)
        arguments(subparser)
        add_traceback(subparser)

    add("list", list_tasks, _list, "list the registered tasks")
    add("run", run_task, _run, "step a task with seeded random actions")
    add("verify", verify_task, _verify, "test that a task or model repeats; exit 1 if not")
    add("replay", replay_episode, _replay, "rerun one recorded episode alone; exit 1 if it differs")
    add("view", view, _view, "show a task, a model or a recording in a browser")
    add("export", export, _export, "write a run's policy, or a recording as a data set")
    add("inspect", inspect_model, _inspect, "describe a robot's model file")
    return parser


def _list(parser: Parser) -> None:
    parser.add_argument("modules", nargs="*", metavar="MODULE", help="import this first")


def _run(parser: Parser) -> None:
    parser.add_argument("task_id", metavar="ID", help=_TASK)
    _add_batch(parser, "64", "200")
    parser.set_defaults(num_envs=64, steps=200)
    _add_video(parser)
    parser.add_argument(
        "--video-envs", type=int, default=1, metavar="N", help="film the first N envs; default: 1"
    )


def _verify(parser: Parser) -> None:
    parser.add_argument("task_id", metavar="ID", help=f"{_TASK}; or an MJCF or URDF file")
    num_envs = f"{checks.NUM_ENVS}, or {model.GPU_ENVS} for a model on a GPU"
    _add_batch(parser, num_envs, f"{checks.STEPS}, or {model.STEPS} for a model")
    add_options(parser)


def _replay(parser: Parser) -> None:
    parser.add_argument("path", metavar="PATH", help="the folder that a Recorder wrote")
    parser.add_argument(
        "--env", type=int, metavar="K", help="its position in the batch; without it, list them all"
    )
    parser.add_argument("--episode", type=int, metavar="E", help="without it, list the env's")
    _add_video(parser)
    parser.add_argument(
        "--playback", action="store_true", help="film the recorded states, and simulate nothing"
    )
    _add_recorded_env(parser)


def _export(parser: Parser) -> None:
    parser.add_argument(
        "source",
        metavar="RUN|RECORDING",
        help="a run's folder or checkpoint, or a Recorder's folder",
    )
    parser.add_argument(
        "out", metavar="OUT", help="a run's .onnx file, or a recording's new or empty folder"
    )
    parser.add_argument(
        "--format",
        choices=FORMATS,
        help="a recording needs it. A run takes only --task and --option",
    )
    parser.add_argument(
        "--successful", action="store_true", help="only the episodes that ended in success"
    )
    parser.add_argument(
        "--instruction", metavar="TEXT", help="the task in words; default: from its docstring"
    )
    _add_recorded_env(parser)


def _inspect(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE", help="MJCF or URDF")
    _add_model(parser)


def _view(parser: Parser) -> None:
    parser.add_argument(
        "source",
        metavar="TASK|MODEL|RECORDING",
        help=f"{_TASK}; an MJCF or URDF file; or the folder that a Recorder wrote",
    )
    add_address(parser)
    add_compute(parser)
    add_options(parser)
    task = parser.add_argument_group("for a task")
    task.add_argument("--policy", metavar="RUN", help="a training run's folder or checkpoint")
    task.add_argument("--actions", choices=ACTIONS, help="without a policy; default: zero")
    task.add_argument("--num-envs", type=int, metavar="N", help=f"default: {NUM_ENVS}")
    task.add_argument("--seed", type=int, metavar="S", help="default: 0")
    _add_model(parser.add_argument_group("for a model"))
    recording = parser.add_argument_group("for a recording")
    recording.add_argument("--env", type=int, metavar="K", help="list only this env's episodes")
    recording.add_argument("--episode", type=int, metavar="E", help="begin with this one of them")
    recording.add_argument("--task", metavar="module:Id", help="needed for a task of your own")


def _add_model(parser: Any) -> None:
    """Add the flags that say how a model's file is read, to a parser or a group."""
    parser.add_argument(
        "--fixed-base", action=argparse.BooleanOptionalAction, help="default: as the file says"
    )
    parser.add_argument(
        "--package-dir",
        action="append",
        default=[],
        dest="package_dirs",
        metavar="DIR",
        help="where to look for package:// meshes; may be repeated",
    )


def _add_batch(parser: Parser, num_envs: str, steps: str) -> None:
    """Add the flags of a run of a batch. `num_envs` and `steps` say what their defaults are."""
    parser.add_argument("--num-envs", type=int, metavar="N", help=f"default: {num_envs}")
    parser.add_argument("--steps", type=int, metavar="K", help=f"default: {steps}")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="default: 0")
    add_compute(parser)


def _add_recorded_env(parser: Parser) -> None:
    """Add the flags that say how a recording's env is made again."""
    parser.add_argument("--task", metavar="module:Id", help="needed for a task of your own")
    parser.add_argument("--device", help="default: the kind that was recorded, if there is one")
    add_options(parser)


def _add_video(parser: Parser) -> None:
    parser.add_argument("--video", metavar="OUT", help="write an .mp4 or .gif file")
