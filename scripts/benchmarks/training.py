"""What the rsl-rl adapter and torch's deterministic algorithms cost."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch

import simstate as ss
import simstate.rl
from benchmarks.options import ANT, Options, random_actions
from benchmarks.processes import apart
from benchmarks.results import Row, Table, rates, shares
from benchmarks.timing import seconds_over, take_turns


def measure(options: Options) -> Iterator[Table]:
    return apart([partial(job, options) for job in (adapter, learners)], share_device=False)


def adapter(options: Options) -> Table:
    """The variants take turns. The last two play the very same steps."""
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
    """Two learners of the training script take turns. Each builds its env under its own setting."""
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
