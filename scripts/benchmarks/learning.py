"""Trains each task with the script's defaults, beside rsl-rl's own PPO, and scores the policies."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.options import Options, short_name
from benchmarks.processes import output_of
from benchmarks.results import Readings, Row, Table
from simstate.compute.compiling import usable_cores
from simstate.train.curve import Curve

# The statistics that judge a task. The first is drawn, and compared with the baseline's.
SCORES = {
    "simstate/Cartpole-v0": ["return", "terminated"],
    "simstate/Ant-v0": ["return"],
    "simstate/Quadruped-v0": ["velocity_error", "terminated"],
    "simstate/QuadrupedRough-v0": ["level", "velocity_error", "terminated"],
    "simstate/Humanoid-v0": ["velocity_error", "terminated"],
    "simstate/PushCube-v0": ["success"],
    "simstate/PickCube-v0": ["success"],
    "simstate/StackCube-v0": ["success"],
    "simstate/PegInsertion-v0": ["success"],
    "simstate/PickClutter-v0": ["success"],
    "simstate/Handover-v0": ["success"],
}
# The tasks that the baseline trains too, each with its number of seeds.
COMPARED = {"simstate/Ant-v0": 3, "simstate/PickCube-v0": 3, "simstate/Quadruped-v0": 1}
OURS = "train"
BASELINE = "benchmarks.rsl_rl_baseline"
_SMALLER_IS_BETTER = ("velocity_error",)
_EPISODES = 4096
_WINDOW = 10  # iterations over which a curve's score is averaged


@dataclass(frozen=True)
class Trial:
    """One run of a training script, which is a module of `scripts/`."""

    options: Options
    task: str
    module: str = OURS
    seed: int = 0

    @property
    def folder(self) -> Path:
        """The run's folder."""
        return self.options.out.resolve() / f"{short_name(self.task)}-{self.module}-{self.seed}"

    @property
    def curve(self) -> Curve:
        """The run's learning curve."""
        return Curve.from_csv((self.folder / "curve.csv").read_text())

    def train(self) -> float:
        """Train from the start, and return the seconds of the whole command."""
        start = time.perf_counter()
        self._run(f"--seed={self.seed}", "--overwrite")
        return time.perf_counter() - start

    def play(self) -> None:
        """Score the trained policy on new episodes."""
        self._run("--play", f"--num-envs={_EPISODES}", "--video-steps=0")

    def read(self, name: str) -> Any:
        """Return the content of one of the run's JSON files."""
        return json.loads((self.folder / f"{name}.json").read_text())

    def seconds_so_far(self) -> np.ndarray:
        """Return the seconds of training up to the end of each iteration."""
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str(self.folder), {"scalars": 0}).Reload()
        rates = [event.value for event in events.Scalars("steps_per_second")]
        return np.cumsum(np.diff(self.curve.values("env_steps"), prepend=0) / rates)

    def _run(self, *flags: str) -> None:
        command = [sys.executable, "-m", self.module, f"--task={self.task}", f"--out={self.folder}"]
        output_of(
            [*command, f"--device={self.options.device}", *flags], cwd=Path(__file__).parents[1]
        )


def measure(options: Options) -> Iterator[Table]:
    """Train each task with seed 0, one at a time, and score it on new episodes.

    It leaves each run in a folder of `--out`, and their curves there in `learning.png`.
    """
    trials = [Trial(options, task) for task in options.tasks]
    seconds = [trial.train() for trial in trials]
    _side_by_side(Trial.play, trials)
    yield Table("Learning", list(map(_learning_row, trials, seconds)))
    _draw_curves(trials, options.out / "learning.png")


def measure_baseline(options: Options) -> Iterator[Table]:
    """Compare the scores with those of rsl-rl's PPO, after `measure` has trained seed 0.

    These runs share the device, so their times are not used.
    """
    counts = {task: count for task, count in COMPARED.items() if task in options.tasks}
    trials = {
        (task, module): [Trial(options, task, module, seed) for seed in range(count)]
        for task, count in counts.items()
        for module in (OURS, BASELINE)
    }
    new = [x for runs in trials.values() for x in runs if (x.module, x.seed) != (OURS, 0)]
    _side_by_side(Trial.train, new)
    _side_by_side(Trial.play, new)
    for task in counts:
        yield _comparison(task, trials[task, OURS], trials[task, BASELINE])


def _side_by_side(work: Callable[[Trial], object], trials: list[Trial]) -> None:
    with ThreadPoolExecutor(max(usable_cores() - 2, 1)) as pool:
        list(pool.map(work, trials))


def _learning_row(trial: Trial, seconds: float) -> Row:
    scores = trial.read("evaluation")
    names = SCORES.get(trial.task, ["return"])
    row: Row = {
        "task": short_name(trial.task),
        "million env steps": Readings([trial.curve.env_steps / 1e6]),
        "training, s": Readings([trial.read("manifest")["seconds"]]),
        "command, s": Readings([seconds], ".0f"),
        "score": ", ".join(names),
    }
    for policy in ("policy", "zero actions"):
        row[policy] = ", ".join(f"{scores[policy][name]:,.4g}" for name in names)
    return row


def _comparison(task: str, ours: list[Trial], baseline: list[Trial]) -> Table:
    """Compare the played scores, and find when seed 0's curve reaches the baseline's last."""
    name = SCORES[task][0]
    sign = -1 if name in _SMALLER_IS_BETTER else 1
    scores = [[x.read("evaluation")["policy"][name] for x in runs] for runs in (ours, baseline)]
    ratio = Readings([(fmean(scores[0]) / fmean(scores[1])) ** sign], ".1%")
    goal = fmean(smoothed(trial.curve, name)[-1] for trial in baseline)
    reached = np.flatnonzero(sign * smoothed(ours[0].curve, name) >= sign * goal)
    seconds = Readings([ours[0].seconds_so_far()[reached[0]] if len(reached) else np.inf])
    row: Row = {"task": short_name(task), "score": name}
    for column, values in zip(("simstate's PPO", "rsl-rl's PPO"), scores, strict=True):
        row[column] = ", ".join(f"{x:,.4g}" for x in values)
    row |= {
        "share of its score": ratio,
        "its curve's end": f"{goal:,.4g}",
        "reached in, s": seconds,
    }
    return Table("Beside rsl-rl", [row], {f"score {task}": ratio, f"time to score {task}": seconds})


def smoothed(curve: Curve, name: str) -> np.ndarray:
    """Return for each iteration the mean of a statistic over the episodes of the last few."""
    episodes = curve.values("episodes")
    sums, counts = (
        np.convolve(x, np.ones(_WINDOW))[: len(curve)]
        for x in (np.nan_to_num(curve.values(name)) * episodes, episodes)
    )
    return sums / np.where(counts > 0, counts, np.nan)


def _draw_curves(trials: list[Trial], path: Path) -> None:
    from matplotlib.figure import Figure  # comes with the extra for rsl-rl

    figure = Figure(figsize=(2.6 * len(trials), 2.5), layout="tight")
    for i, trial in enumerate(trials):
        name = SCORES.get(trial.task, ["return"])[0]
        steps = trial.curve.values("env_steps") / 1e6
        values = trial.curve.values(name)
        axes = figure.add_subplot(1, len(trials), i + 1)
        axes.plot(steps[~np.isnan(values)], values[~np.isnan(values)])
        axes.set(title=trial.task.rpartition("/")[2], xlabel="million env steps", ylabel=name)
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)
