"""The learning curve. It holds no times, so two runs that agree have the same file."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from simstate.rl.statistics import renamed
from simstate.storage.text import printable

HASH = "weights_sha256"
_OWN = ("iteration", "env_steps", "episodes", HASH)  # the columns that are not drawn
# The place before a text that a spreadsheet would evaluate, or whose apostrophe it would drop.
_FORMULA = re.compile(r"\A(?=[\t\r\n']|\s*[-=+@])")


@dataclass
class Curve:
    rows: list[dict[str, str]] = field(default_factory=list)  # one for each iteration

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row))

    @property
    def env_steps(self) -> int:
        return int(self.rows[-1]["env_steps"]) if self.rows else 0

    def add(
        self,
        steps: int,
        episodes: int,
        means: Mapping[str, float | None],
        numbers: Mapping[str, float],
        weights: str,
    ) -> None:
        """`means` are of the episodes, and `numbers` the script's. A taken name gets a prefix."""
        row: dict[str, Any] = {"iteration": len(self) + 1, "env_steps": self.env_steps + steps}
        row["episodes"] = episodes
        row |= renamed(means, "info/", taken=set(_OWN))
        row |= renamed(_floats(numbers), "script/", {*row, *_OWN})
        row[HASH] = weights
        self.rows.append({name: "" if x is None else str(x) for name, x in row.items()})

    def to_csv(self, for_spreadsheets: bool = False) -> str:
        """`for_spreadsheets` puts an apostrophe before a name that would be taken for a formula."""
        columns = self.columns
        header = [_FORMULA.sub("'", name) for name in columns] if for_spreadsheets else columns
        rows = ([row.get(name, "") for name in columns] for row in self.rows)
        return "".join(map(_line, [header, *rows])) if self.rows else ""

    @classmethod
    def from_csv(cls, text: str) -> Curve:
        return cls(list(csv.DictReader(io.StringIO(text))))

    def values(self, column: str) -> np.ndarray:
        """NaN where a cell is empty."""
        return np.array([float(row.get(column) or "nan") for row in self.rows])

    def draw(self, title: str) -> bytes:
        """Return a PNG file's content, with a plot of each column."""
        from matplotlib.figure import Figure  # slow to load

        names = [name for name in self.columns if name not in _OWN]
        rows = -(-len(names) // 4)
        height = 0.7 + 2.5 * rows  # inches; a fixed layout draws twice as fast as a computed one
        figure = Figure(figsize=(13, height))
        figure.subplots_adjust(0.06, 0.55 / height, 0.98, 1 - 0.7 / height, 0.32, 0.55)
        figure.suptitle(title, parse_math=False)
        steps = self.values("env_steps") / 1e6
        for i, name in enumerate(names):
            values = self.values(name)
            known = ~np.isnan(values)
            axes = figure.add_subplot(rows, 4, i + 1)
            axes.plot(steps[known], values[known], marker="." if known.sum() < 30 else "")
            axes.set_title(printable(name), parse_math=False)
            axes.set_xlabel("million env steps")
            axes.grid(alpha=0.3)
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=90)
        return picture.getvalue()


def _floats(numbers: Mapping[str, Any]) -> dict[str, float]:
    floats = {}
    for name, value in numbers.items():
        try:
            floats[str(name)] = float(value)
        except (TypeError, ValueError):
            raise TypeError(f"iterate must return numbers, but {name!r} is {value!r}") from None
    return floats


def _line(cells: Iterable[str]) -> str:
    """The writer quotes only the line breaks of its own line end, so that has both at first."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\r\n").writerow(cells)
    return text.getvalue().removesuffix("\r\n") + "\n"
