"""Runs a command."""

from collections.abc import Sequence

from simstate.cli.arguments import make_parser
from simstate.console.errors import exit_code_of


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(make_parser().parse_args(argv))
    command = arguments.pop("command")
    show_traceback = arguments.pop("traceback")
    return exit_code_of(lambda: command(**arguments), "simstate", show_traceback)
