"""Trains each task with the training script's defaults, and scores its policy on new episodes."""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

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


def measure_learning(tasks: Sequence[str], device: torch.device, out: Path) -> None:
    """Leaves each run in a folder of `out`, and their curves in `out/learning.png`."""
    print(
        "\n| task | million env steps | training, s | command, s | score | policy | zero actions |"
    )
    print("|---" * 7 + "|", flush=True)
    curves = {}
    for task in tasks:
        folder = out / task.rpartition("/")[2]
        command = [sys.executable, str(SCRIPT), f"--task={task}", f"--device={device}"]
        start = time.perf_counter()
        _run([*command, f"--out={folder}", "--overwrite"])
        seconds = time.perf_counter() - start
        _run([*command, f"--out={folder}", "--play", f"--num-envs={_EPISODES}"])

        curves[task] = curve = Curve.from_csv((folder / "curve.csv").read_text())
        manifest, scores = (
            json.loads((folder / f"{name}.json").read_text()) for name in ("manifest", "evaluation")
        )
        names = SCORES.get(task, ["return"])
        cells = [task, f"{curve.values('env_steps')[-1] / 1e6:.1f}", f"{manifest['seconds']:.0f}"]
        cells += [f"{seconds:.0f}", ", ".join(names)]
        for policy in ("policy", "zero actions"):
            cells.append(", ".join(f"{scores[policy][name]:,.4g}" for name in names))
        print(f"| {' | '.join(cells)} |", flush=True)
    draw(curves, out / "learning.png")


def draw(curves: dict[str, Curve], path: Path) -> None:
    from matplotlib.figure import Figure  # comes with the extra for rsl-rl

    figure = Figure(figsize=(2.6 * len(curves), 2.5), layout="tight")
    for i, (task, curve) in enumerate(curves.items()):
        name = SCORES.get(task, ["return"])[0]
        steps, values = curve.values("env_steps") / 1e6, curve.values(name)
        axes = figure.add_subplot(1, len(curves), i + 1)
        axes.plot(steps[~np.isnan(values)], values[~np.isnan(values)])
        axes.set(title=task.rpartition("/")[2], xlabel="million env steps", ylabel=name)
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def _run(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
