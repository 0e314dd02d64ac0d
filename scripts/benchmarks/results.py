"""The table that every part returns, as data and as Markdown."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any


@dataclass(frozen=True)
class Readings:
    """A measured value for each repeat, and the format that shows one."""

    values: list[float]
    format: str = ",.1f"

    @property
    def median(self) -> float:
        """The median over the repeats."""
        return median(self.values)

    def over(self, other: "Readings", format: str = ".2f") -> "Readings":
        """Divide by `other` repeat by repeat, which cancels the noise that the two shared."""
        return Readings([a / b for a, b in zip(self.values, other.values, strict=True)], format)

    def __str__(self) -> str:
        middle, low, high = (format(pick(self.values), self.format) for pick in (median, min, max))
        return f"{middle} ({low} to {high})" if len(self.values) > 1 else middle


Row = dict[str, Readings | str]


@dataclass
class Table:
    """Some results of a part, which print as Markdown.

    Attributes:
        title: The heading. Tables that share it are merged.
        rows: For each row, its cells by column.
        measured: By a target's key, what was measured for it, or why nothing was.
        details: More facts, which only the JSON holds.
        errors: The messages of what failed.
    """

    title: str
    rows: list[Row] = field(default_factory=list)
    measured: dict[str, Readings | str] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows for column in row))
        cells = [columns, *([str(row.get(column, "")) for column in columns] for row in self.rows)]
        header, *body = (f"| {' | '.join(line)} |" for line in cells)
        grid = [header, "|---" * len(columns) + "|", *body] if body else []
        return "\n".join([f"\n## {self.title}\n", *grid, *self.errors])


def failure(error: str) -> Table:
    """Return a table that holds only an error."""
    return Table("Failed", errors=[error])


def merged(tables: Iterable[Table]) -> list[Table]:
    """Join the tables that have the same title."""
    by_title: dict[str, Table] = {}
    for table in tables:
        whole = by_title.setdefault(table.title, Table(table.title))
        whole.rows += table.rows
        whole.measured |= table.measured
        whole.details |= table.details
        whole.errors += table.errors
    return list(by_title.values())


def rates(count: int, seconds: Sequence[float]) -> Readings:
    """Return how many a second were done, for repeats that each did `count`."""
    return Readings([count / each for each in seconds], ",.0f")


def microseconds_each(count: int, seconds: Sequence[float], format: str = ",.1f") -> Readings:
    """Return the microseconds that one took, for repeats that each did `count`."""
    return Readings([1e6 * each / count for each in seconds], format)


def shares(title: str, seconds: dict[str, list[float]], baseline: str) -> Table:
    """Return a table of each call's time, and of that as a share of the call `baseline`'s."""
    times = {name: microseconds_each(1, each, ",.0f") for name, each in seconds.items()}
    table = Table(title)
    for name, each in times.items():
        table.rows.append({"call": name, "µs": each, "share": each.over(times[baseline], ".1%")})
    return table
