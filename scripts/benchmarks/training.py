"""Measures training: what the rsl-rl adapter and determinism cost, and how well tasks learn."""

import json
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

import simstate as ss
import simstate.rl
from benchmarks.options import ANT, Options, random_actions, short_name
from benchmarks.processes import output_of, run_isolated
from benchmarks.results import Readings, Row, Table, rates, shares
from benchmarks.timing import seconds_over, take_turns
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
    """Time the adapter and then the learners, with no other process on the device."""
    return run_isolated([partial(job, options) for job in (adapter, learners)], share_device=False)


def adapter(options: Options) -> Table:
    """Time Ant's step in both autoreset modes and through `RslRlEnv`, in turns.

    The last two play the very same steps.
    """
    make = partial(options.make, ANT, stagger=True)
    default = make()
    same_step = make(autoreset_mode="SameStep")
    actions = random_actions(default, 2 * options.steps)

    def plain(env: Any) -> float:
        env.reset(seed=0)
        return seconds_over(env.step, actions, options.device) / len(actions)

    def adapted() -> float:
        env = simstate.rl.RslRlEnv(same_step, seed=0)
        with torch.inference_mode():
            return seconds_over(env.step, actions, options.device) / len(actions)

    baseline = "`env.step`, same-step resets"
    clocks = {
        "`env.step`, next-step resets": lambda: plain(default),
        baseline: lambda: plain(same_step),
        "`RslRlEnv.step`": adapted,
    }
    return shares("The rsl-rl adapter on Ant", take_turns(clocks, options.repeats), baseline)


def learners(options: Options) -> Table:
    """Time the training script's iterations with torch's deterministic algorithms and without.

    The two learners take turns. Each builds its env under its own setting.
    """
    import train  # needs rsl-rl

    def clock(deterministic: bool, learner: tuple[Any, ...], seeds: Iterator[int]) -> float:
        ss.seed_everything(next(seeds), deterministic)
        return seconds_over(lambda _: train.iterate(*learner), range(iterations), options.device)

    clocks = {}
    for name, deterministic in (("on", True), ("off", False)):
        settings = {**train.DEFAULTS, **train.TUNED[ANT], "deterministic": deterministic}
        batch: dict[str, Any] = {"num_envs": options.num_envs, "device": options.device}
        batch |= {"out": Path(), "options": {"stagger": True}}
        run = train.Run(task=ANT, seed=0, **batch, settings=settings)
        clocks[name] = partial(clock, deterministic, (run, *train.build(run)), count())
    iterations = max(options.steps // run.settings["steps"], 1)
    env_steps = iterations * run.settings["steps"] * options.num_envs
    rows: list[Row] = [
        {"deterministic algorithms": name, "env steps a second": rates(env_steps, seconds)}
        for name, seconds in take_turns(clocks, options.repeats).items()
    ]
    return Table("Training Ant", rows)


def measure_learning(options: Options) -> Iterator[Table]:
    """Train each task with the training script's defaults, and score it on new episodes.

    It leaves each run in a folder of `--out`, and their curves there in `learning.png`.
    """
    curves = {}
    for task in options.tasks:
        folder = options.out / task.rpartition("/")[2]
        command = [sys.executable, str(SCRIPT), f"--task={task}", f"--device={options.device}"]
        start = time.perf_counter()
        output_of([*command, f"--out={folder}", "--overwrite"])
        seconds = time.perf_counter() - start
        output_of([*command, f"--out={folder}", "--play", f"--num-envs={_EPISODES}"])
        curves[task] = Curve.from_csv((folder / "curve.csv").read_text())
        yield Table("Learning", [_learning_row(task, folder, curves[task], seconds)])
    _draw_curves(curves, options.out / "learning.png")


def _learning_row(task: str, folder: Path, curve: Curve, seconds: float) -> Row:
    manifest = json.loads((folder / "manifest.json").read_text())
    scores = json.loads((folder / "evaluation.json").read_text())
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


def _draw_curves(curves: dict[str, Curve], path: Path) -> None:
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
