"""The learning curve. It holds no times, so two runs that agree have the same file."""

from __future__ import annotations

import csv
import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from simstate.scene.storage import replacing

HASH = "weights_sha256"
_NOT_DRAWN = ("iteration", "env_steps", "episodes", HASH)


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
        row |= {f"info/{k}" if k in row else k: x for k, x in means.items()}
        row |= {f"script/{k}" if k in row else k: float(x) for k, x in numbers.items()}
        row[HASH] = weights
        self.rows.append({name: "" if x is None else str(x) for name, x in row.items()})

    def to_csv(self) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.rows)
        return text.getvalue() if self.rows else ""

    @classmethod
    def from_csv(cls, text: str) -> Curve:
        return cls(list(csv.DictReader(io.StringIO(text))))

    def values(self, column: str) -> np.ndarray:
        """NaN where a cell is empty."""
        return np.array([float(row.get(column) or "nan") for row in self.rows])

    def draw(self, path: Path, title: str) -> None:
        from matplotlib.figure import Figure  # slow to load

        names = [name for name in self.columns if name not in _NOT_DRAWN]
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
            axes.set_title(name, parse_math=False)
            axes.set_xlabel("million env steps")
            axes.grid(alpha=0.3)
        with replacing(path) as draft:
            figure.savefig(draft, format="png", dpi=90)
