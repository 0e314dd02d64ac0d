"""The report that `verify` returns."""

from dataclasses import dataclass
from typing import Literal

from simstate.storage.text import format_table
from simstate.vector.task_code import Line


class Skipped(Exception):
    """The sign that a check cannot run. Its message is the reason."""


@dataclass(frozen=True)
class Check:
    """The result of one check, which is a row of a `Report`.

    Attributes:
        name: What was checked, such as "alone" or "in a fresh process".
        result: "passed", "failed" or "skipped".
        detail: Why it failed or was skipped. For a comparison that failed, that is the first step,
            env and quantity that differ, or the error that the run raised.
    """

    name: str
    result: Literal["passed", "failed", "skipped"]
    detail: str = ""


@dataclass(frozen=True)
class Suspect:
    """A line of a task's code that may keep the task from repeating.

    Attributes:
        line: Its `file` and its `number` there.
        cause: What the line does, and often the cure.
    """

    line: Line
    cause: str

    def __str__(self) -> str:
        return f"{self.line}: {self.cause}"


@dataclass(frozen=True, repr=False)
class Report:
    """What `verify` found. It prints as a table, and is true if no check failed.

    Attributes:
        title: What was run, with its sizes, seed, device, engine and guarantee.
        checks: The result of each check.
        suspects: The lines of the task's code that may have caused a failure. They are sought only
            after one. It is `None` where no code can be the cause, as for a model or an overflow.
        notes: Remarks on the runs, such as what the checks did not reach.
    """

    title: str
    checks: list[Check]
    suspects: list[Suspect] | None
    notes: list[str]

    @property
    def ok(self) -> bool:
        """Whether no check failed."""
        return all(check.result != "failed" for check in self.checks)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        rows = [(check.name, check.result, check.detail) for check in self.checks]
        lines = [self.title, "", format_table([("check", "result", ""), *rows]), ""]
        if self.notes:
            lines += [*self.notes, ""]
        if self.suspects:
            lines += ["lines to blame:", *(f"  {suspect}" for suspect in self.suspects), ""]
        elif not self.ok and self.suspects is not None:
            lines += ["Watching the task's lines and ops showed no cause.", ""]
        results = [check.result for check in self.checks]
        kinds = [kind for kind in ("passed", "failed", "skipped") if kind in results]
        counts = ", ".join(f"{results.count(kind)} {kind}" for kind in kinds)
        verdict = "ok" if self.ok else "not reproducible"
        return "\n".join([*lines, f"{verdict}: {counts}"])
