"""The table that every part returns, as data and as Markdown."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any


@dataclass(frozen=True)
class Readings:
    """A value for each repeat, and the format that shows one."""

    values: list[float]
    format: str = ",.1f"

    @property
    def median(self) -> float:
        return median(self.values)

    def over(self, other: "Readings", format: str = ".2f") -> "Readings":
        """Repeat by repeat, which cancels the noise that the two shared."""
        return Readings([a / b for a, b in zip(self.values, other.values, strict=True)], format)

    def __str__(self) -> str:
        middle, low, high = (format(pick(self.values), self.format) for pick in (median, min, max))
        return f"{middle} ({low} to {high})" if len(self.values) > 1 else middle


Row = dict[str, Readings | str]


@dataclass
class Table:
    title: str
    rows: list[Row] = field(default_factory=list)
    # By a target's key: what was measured for it, or why nothing was.
    measured: dict[str, Readings | str] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)  # only for the JSON
    errors: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        columns = list(dict.fromkeys(column for row in self.rows for column in row))
        cells = [columns, *([str(row.get(column, "")) for column in columns] for row in self.rows)]
        header, *body = (f"| {' | '.join(line)} |" for line in cells)
        grid = [header, "|---" * len(columns) + "|", *body] if body else []
        return "\n".join([f"\n## {self.title}\n", *grid, *self.errors])


def failure(error: str) -> Table:
    return Table("Failed", errors=[error])


def merged(tables: Iterable[Table]) -> list[Table]:
    """Those with the same title become one."""
    by_title: dict[str, Table] = {}
    for table in tables:
        whole = by_title.setdefault(table.title, Table(table.title))
        whole.rows += table.rows
        whole.measured |= table.measured
        whole.details |= table.details
        whole.errors += table.errors
    return list(by_title.values())


def rates(count: int, seconds: Sequence[float]) -> Readings:
    return Readings([count / each for each in seconds], ",.0f")


def microseconds_each(count: int, seconds: Sequence[float], format: str = ",.1f") -> Readings:
    return Readings([1e6 * each / count for each in seconds], format)


def shares(title: str, seconds: dict[str, list[float]], baseline: str) -> Table:
    """The time of each call, beside that of one of them."""
    times = {name: microseconds_each(1, each, ",.0f") for name, each in seconds.items()}
    table = Table(title)
    for name, each in times.items():
        table.rows.append({"call": name, "µs": each, "share": each.over(times[baseline], ".1%")})
    return table
