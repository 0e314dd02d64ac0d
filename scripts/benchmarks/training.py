"""What the rsl-rl adapter and torch's deterministic algorithms cost."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium as gym
import torch

import simstate as ss
import simstate.rl
from benchmarks.steps import random_actions
from benchmarks.timing import seconds_over, summary

TASK = "simstate/Ant-v0"


def measure_adapter(num_envs: int, device: torch.device, steps: int, repeats: int) -> None:
    """The variants take turns. The last two play the very same steps."""
    make: Any = partial(gym.make_vec, TASK, num_envs, device=device, stagger=True)
    default, same_step = make(), make(autoreset_mode="SameStep")
    actions = random_actions(default, 2 * steps)
    times: dict[str, list[float]] = defaultdict(list)
    for _ in range(repeats + 1):  # the first warms up
        for name, env in (("next-step", default), ("same-step", same_step)):
            env.reset(seed=0)
            times[f"`env.step`, {name} resets"].append(seconds_over(env.step, actions, device))
        adapter = simstate.rl.RslRlEnv(same_step, seed=0)
        with torch.inference_mode():
            times["`RslRlEnv.step`"].append(seconds_over(adapter.step, actions, device))

    baseline = median(times["`env.step`, same-step resets"][1:])
    print(f"\n| {TASK} | µs | share of a same-step step |\n|---|---|---|")
    for name, (_, *readings) in times.items():
        cell = summary([1e6 * seconds / len(actions) for seconds in readings])
        print(f"| {name} | {cell} | {median(readings) / baseline:.1%} |", flush=True)


def measure_training(num_envs: int, device: torch.device, steps: int, repeats: int) -> None:
    """Two learners of the training script take turns. Each builds its env under its own setting."""
    import train  # needs rsl-rl

    learners = {}
    for deterministic in (True, False):
        settings = {**train.DEFAULTS, **train.TUNED[TASK], "deterministic": deterministic}
        batch: dict[str, Any] = {"num_envs": num_envs, "device": device, "out": Path()}
        run = train.Run(task=TASK, seed=0, **batch, options={"stagger": True}, settings=settings)
        learners[deterministic] = (run, *train.build(run))
    iterations = max(steps // run.settings["steps"], 1)
    thousands = iterations * run.settings["steps"] * num_envs / 1000
    rates: dict[bool, list[float]] = defaultdict(list)
    for repeat in range(repeats + 1):
        for deterministic, learner in learners.items():
            ss.seed_everything(repeat, deterministic)
            seconds = seconds_over(
                lambda each: train.iterate(*each), [learner] * iterations, device
            )
            rates[deterministic].append(thousands / seconds)

    print(f"\n| training {TASK} | thousand env steps a second |\n|---|---|")
    for deterministic, (_, *readings) in rates.items():
        name = "with" if deterministic else "without"
        print(f"| {name} deterministic algorithms | {summary(readings, 1)} |", flush=True)
