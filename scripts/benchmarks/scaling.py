"""Measures speed and memory at each batch size, and plots them.

It needs Linux, and a GPU that nothing else is using.
"""

import math
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.memory import used_bytes
from benchmarks.options import Options, play, random_actions, short_name
from benchmarks.processes import run_isolated, wait_for_turn
from benchmarks.results import Readings, Row, Table, microseconds_each, rates
from benchmarks.steps import conditions
from benchmarks.timing import seconds_over, take_turns, wait

TITLE = "Scaling"
RATE = "env steps a second"
TIME = "µs a step"
MEMORY = "MiB"


def measure(options: Options) -> Iterator[Table]:
    """Measure each task at each size, and then how steeply its time and memory grow.

    Memory is a whole process's: on a GPU what the driver gets back as it ends, context and all.
    That needs no other reading, which the processes that build beside it would spoil.
    """
    used_bytes(options.device)  # this process's own context must exist before any reading
    cases = [(task, size) for task in options.tasks for size in sorted(set(options.sizes))]
    jobs = [partial(time_batch, task, size, options) for task, size in cases]
    points: dict[str, list[tuple[int, Any]]] = {task: [] for task in options.tasks}
    for (task, size), table in zip(cases, run_isolated(jobs), strict=True):
        if table.rows:
            left = _settled_device_bytes(options.device) if options.on_gpu else 0
            table.rows[0][MEMORY] = Readings([(table.details.pop("bytes") - left) / 2**20], ",.0f")
            if points[task]:
                table.rows[0]["KiB an added env"] = _added(*points[task][-1], size, table.rows[0])
            points[task].append((size, table.rows[0]))
        yield table
    for task, found in points.items():
        yield _growth(task, found, complete=len(found) == len(set(options.sizes)))


def time_batch(task: str, num_envs: int, options: Options) -> Table:
    """Time a task's steps at one batch size, and read the memory in use.

    The repeats follow one another, on a few actions: more would count as memory.
    """
    env = options.make(task, num_envs, stagger=True)
    actions = list(random_actions(env, max(options.steps // 20, 1)))
    env.reset(seed=0)
    play(env, actions * 2)
    wait(options.device)
    wait_for_turn()

    clock = partial(seconds_over, env.step, actions, options.device)
    seconds = take_turns({task: clock}, options.repeats)[task]
    row: Row = {"task": short_name(task), "envs": str(num_envs)}
    row[RATE] = rates(num_envs * len(actions), seconds)
    row[TIME] = microseconds_each(len(actions), seconds, ",.0f")
    row |= conditions(env)
    return Table(TITLE, [row], details={"bytes": used_bytes(options.device)[options.device.type]})


def steepest_exponent(points: Sequence[tuple[int, float]]) -> float:
    """Return the largest slope between neighbouring sizes, on log-log axes.

    Each point is a size and its value. A value that grows in proportion has the slope 1.
    """
    return max(math.log(b / a) / math.log(m / n) for (n, a), (m, b) in pairwise(points))


def _added(smaller: int, before: Any, size: int, after: Any) -> Readings:
    """Return the KiB that each added env takes, from the rows of two sizes."""
    return Readings([2**10 * (after[MEMORY].median - before[MEMORY].median) / (size - smaller)])


def _growth(task: str, points: list[tuple[int, Any]], complete: bool) -> Table:
    row: Row = {"task": short_name(task)}
    table = Table(
        "The steepest growth between two sizes, as an exponent of the number of envs", [row]
    )
    for quantity, column in (("time", TIME), ("memory", MEMORY)):
        medians = [(size, cells[column].median) for size, cells in points]
        if not complete or len(medians) < 2:
            row[quantity] = "it needs every size, and two at least"
        elif min(value for _, value in medians) <= 0:
            row[quantity] = "another program used the device"
        else:
            row[quantity] = Readings([steepest_exponent(medians)], ".2f")
        table.measured[f"{quantity} growth {task}"] = row[quantity]
    return table


def _settled_device_bytes(device: torch.device) -> int:
    """Return the bytes in use on a GPU, once they stop changing.

    The driver may take a moment to free an ended process's memory.
    """
    last = None
    for _ in range(20):
        time.sleep(0.05)
        free, total = torch.cuda.mem_get_info(device)
        if free == last:
            break
        last = free
    return total - free


def draw(report: dict[str, Any], path: Path) -> None:
    """Plot the rate and the memory against the batch size, from a run's JSON."""
    from matplotlib.figure import Figure  # comes with the extra for rsl-rl

    rows = rows_of(report)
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


def rows_of(report: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the row of each task and size in a run's JSON, if it has any."""
    tables = report["parts"].get("scaling", {}).get("tables", [])
    return [row for table in tables if table["title"] == TITLE for row in table["rows"]]
