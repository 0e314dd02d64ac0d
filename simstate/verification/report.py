"""What `verify` found."""

from dataclasses import dataclass
from typing import Literal

from simstate.storage.text import format_table
from simstate.vector.task_code import Line


class Skipped(Exception):
    """A check cannot run, for the reason given."""


@dataclass(frozen=True)
class Check:
    name: str
    result: Literal["passed", "failed", "skipped"]
    detail: str = ""


@dataclass(frozen=True)
class Suspect:
    line: Line
    cause: str

    def __str__(self) -> str:
        return f"{self.line}: {self.cause}"


@dataclass(frozen=True, repr=False)
class Report:
    """It prints as a table. `suspects` are lines of task code, and are sought after a failure.

    They are `None` where no code can be to blame, as for a model or an overflow.
    """

    title: str
    checks: list[Check]
    suspects: list[Suspect] | None
    notes: list[str]  # on what the checks did not reach

    @property
    def ok(self) -> bool:
        """Whether no check failed."""
        return all(check.result != "failed" for check in self.checks)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        rows = [(check.name, check.result, check.detail) for check in self.checks]
        lines = [self.title, "", format_table([("check", "result", ""), *rows]), ""]
        lines += [*self.notes, ""] if self.notes else []
        if self.suspects:
            lines += ["lines to blame:", *(f"  {suspect}" for suspect in self.suspects), ""]
        elif not self.ok and self.suspects is not None:
            lines += ["Watching the task's lines and ops showed no cause.", ""]
        results = [check.result for check in self.checks]
        counts = (
            f"{results.count(x)} {x}" for x in ("passed", "failed", "skipped") if x in results
        )
        return "\n".join(
            [*lines, f"{'ok' if self.ok else 'not reproducible'}: {', '.join(counts)}"]
        )
