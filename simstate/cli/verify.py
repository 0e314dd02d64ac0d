"""`simstate verify`: tests a task or a model for the promise."""

from typing import Any

from simstate.verification.checks import verify


def verify_command(task_id: str, options: list[tuple[str, Any]], **arguments: Any) -> int:
    given = {name: value for name, value in arguments.items() if value is not None}
    report = verify(task_id, **given | dict(options))
    print(report)
    return 0 if report.ok else 1
