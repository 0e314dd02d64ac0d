"""`simstate verify`: tests a task for the promise."""

from typing import Any

from simstate.cli.progress import kernel_progress
from simstate.repro.verifying.checks import verify


def verify_command(task_id: str, options: list[tuple[str, Any]], **arguments: Any) -> int:
    given = {name: value for name, value in arguments.items() if value is not None}
    with kernel_progress("checking; compiling or loading kernels"):
        report = verify(task_id, **given | dict(options))
    print(report)
    return 0 if report.ok else 1
