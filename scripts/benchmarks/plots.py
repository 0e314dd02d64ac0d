"""Draws the scaling part of a run's JSON."""

from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.scaling import MEMORY, RATE, TITLE


def draw_scaling(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure  # comes with the extra for rsl-rl

    rows = scaling_rows(report)
    hardware = report["hardware"]
    memory = f"{'device' if hardware['gpu'] else 'host'} memory of the process, MiB"
    figure = Figure(figsize=(9, 3.8), layout="tight")
    figure.suptitle(hardware["gpu"] or f"{hardware['cores']} cores of {hardware['cpu']}")
    for panel, (column, label) in enumerate([(RATE, RATE), (MEMORY, memory)], 1):
        axes = figure.add_subplot(1, 2, panel)
        for task in dict.fromkeys(row["task"] for row in rows):
            own = [row for row in rows if row["task"] == task]
            values = [median(row[column]["values"]) for row in own]
            axes.loglog([int(row["envs"]) for row in own], values, marker=".", label=task)
        sizes = sorted({int(row["envs"]) for row in rows})
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes], rotation=45)
        axes.set_xticks([], minor=True)
        axes.set(xlabel="envs", ylabel=label)
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    for set_labels in (axes.yaxis.set_major_formatter, axes.yaxis.set_minor_formatter):
        set_labels("{x:,.0f}")
    figure.savefig(path, dpi=100)


def scaling_rows(report: dict[str, Any]) -> list[dict[str, Any]]:
    tables = report["parts"].get("scaling", {}).get("tables", [])
    return [row for table in tables if table["title"] == TITLE for row in table["rows"]]
