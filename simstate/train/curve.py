"""The learning curve. It holds no times, so two runs that agree have the same file."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from simstate.rl.batch import prefix_taken_names
from simstate.storage.text import printable

HASH = "weights_sha256"
_FIXED_COLUMNS = ("iteration", "env_steps", "episodes", HASH)  # these are not drawn
_PLOTS_IN_A_ROW = 4
# Matches before a text that a spreadsheet would evaluate, or whose apostrophe it would drop.
_FORMULA = re.compile(r"\A(?=[\t\r\n']|\s*[-=+@])")


@dataclass
class Curve:
    """A run's learning curve, with one row for each iteration and its cells as text."""

    rows: list[dict[str, str]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def columns(self) -> list[str]:
        """The names of the columns, in the order in which they first appear."""
        return list(dict.fromkeys(name for row in self.rows for name in row))

    @property
    def env_steps(self) -> int:
        """The number of env steps so far, over all envs and ranks."""
        return int(self.rows[-1]["env_steps"]) if self.rows else 0

    @property
    def env_steps_in_last(self) -> int:
        """The number of env steps in the last iteration."""
        return self.env_steps - Curve(self.rows[-2:-1]).env_steps

    def add(
        self,
        steps: int,
        episodes: int,
        means: Mapping[str, float | None],
        numbers: Mapping[str, float],
        weights: str,
    ) -> None:
        """Append the row of an iteration. A name that another column has taken gets a prefix.

        Args:
            steps: The number of env steps in the iteration.
            episodes: The number of episodes that ended in it.
            means: The means of those episodes' statistics.
            numbers: What the script's `iterate` returned.
            weights: The hash of the weights after it.
        """
        row: dict[str, Any] = {
            "iteration": len(self) + 1,
            "env_steps": self.env_steps + steps,
            "episodes": episodes,
        }
        row |= prefix_taken_names(means, "info/", taken=set(_FIXED_COLUMNS))
        row |= prefix_taken_names(_floats(numbers), "script/", taken={*row, *_FIXED_COLUMNS})
        row[HASH] = weights
        self.rows.append({name: "" if x is None else str(x) for name, x in row.items()})

    def to_csv(self, for_spreadsheets: bool = False) -> str:
        """Return the curve as CSV.

        `for_spreadsheets` puts an apostrophe before a name that would be taken for a formula.
        """
        columns = self.columns
        header = [_FORMULA.sub("'", name) for name in columns] if for_spreadsheets else columns
        rows = ([row.get(name, "") for name in columns] for row in self.rows)
        return "".join(map(_csv_line, [header, *rows])) if self.rows else ""

    @classmethod
    def from_csv(cls, text: str) -> Curve:
        """Read a curve from the text of `to_csv`."""
        return cls(list(csv.DictReader(io.StringIO(text))))

    def values(self, column: str) -> np.ndarray:
        """Return a column as an array of floats, with NaN where a cell is empty."""
        return np.array([float(row.get(column) or "nan") for row in self.rows])

    def draw(self, title: str) -> bytes:
        """Return a PNG file's content, with a plot of each column."""
        from matplotlib.figure import Figure  # slow to load

        names = [name for name in self.columns if name not in _FIXED_COLUMNS]
        rows = math.ceil(len(names) / _PLOTS_IN_A_ROW)
        height = 0.7 + 2.5 * rows  # inches; a fixed layout draws twice as fast as a computed one
        figure = Figure(figsize=(13, height))
        figure.subplots_adjust(
            left=0.06,
            bottom=0.55 / height,
            right=0.98,
            top=1 - 0.7 / height,
            wspace=0.32,
            hspace=0.55,
        )
        figure.suptitle(title, parse_math=False)
        steps = self.values("env_steps") / 1e6
        for i, name in enumerate(names):
            values = self.values(name)
            known = ~np.isnan(values)
            axes = figure.add_subplot(rows, _PLOTS_IN_A_ROW, i + 1)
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


def _csv_line(cells: Iterable[str]) -> str:
    """Format one line of CSV, which ends in a line feed.

    The writer quotes only the line breaks of its own line end, so that starts out with both kinds.
    """
    text = io.StringIO()
    csv.writer(text, lineterminator="\r\n").writerow(cells)
    return text.getvalue().removesuffix("\r\n") + "\n"
