"""Trains each task with the training script's defaults, and scores its policy on new episodes."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.options import Options, short_name
from benchmarks.processes import output_of
from benchmarks.results import Readings, Row, Table
from simstate.train.curve import Curve

SCRIPT = Path(__file__).parents[1] / "train.py"
# The statistics that judge a task. The first is drawn.
SCORES = {
    "simstate/Cartpole-v0": ["return", "terminated"],
    "simstate/Ant-v0": ["return"],
    "simstate/Quadruped-v0": ["velocity_error", "terminated"],
    "simstate/PushCube-v0": ["success"],
    "simstate/PickCube-v0": ["success"],
}
_EPISODES = 4096


def measure(options: Options) -> Iterator[Table]:
    """Leaves each run in a folder of `out`, and their curves in `out/learning.png`."""
    curves = {}
    for task in options.tasks:
        folder = options.out / task.rpartition("/")[2]
        command = [sys.executable, str(SCRIPT), f"--task={task}", f"--device={options.device}"]
        start = time.perf_counter()
        output_of([*command, f"--out={folder}", "--overwrite"])
        seconds = time.perf_counter() - start
        output_of([*command, f"--out={folder}", "--play", f"--num-envs={_EPISODES}"])
        curves[task] = Curve.from_csv((folder / "curve.csv").read_text())
        yield Table("Learning", [_row(task, folder, curves[task], seconds)])
    draw(curves, options.out / "learning.png")


def _row(task: str, folder: Path, curve: Curve, seconds: float) -> Row:
    manifest, scores = (
        json.loads((folder / f"{name}.json").read_text()) for name in ("manifest", "evaluation")
    )
    names = SCORES.get(task, ["return"])
    row: Row = {
        "task": short_name(task),
        "million env steps": Readings([float(curve.values("env_steps")[-1]) / 1e6]),
        "training, s": Readings([manifest["seconds"]], ".0f"),
        "command, s": Readings([seconds], ".0f"),
        "score": ", ".join(names),
    }
    for policy in ("policy", "zero actions"):
        row[policy] = ", ".join(f"{scores[policy][name]:,.4g}" for name in names)
    return row


def draw(curves: dict[str, Curve], path: Path) -> None:
    from matplotlib.figure import Figure  # comes with the extra for rsl-rl

    figure = Figure(figsize=(2.6 * len(curves), 2.5), layout="tight")
    for i, (task, curve) in enumerate(curves.items()):
        name = SCORES.get(task, ["return"])[0]
        steps = curve.values("env_steps") / 1e6
        values = curve.values(name)
        axes = figure.add_subplot(1, len(curves), i + 1)
        axes.plot(steps[~np.isnan(values)], values[~np.isnan(values)])
        axes.set(title=task.rpartition("/")[2], xlabel="million env steps", ylabel=name)
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)
