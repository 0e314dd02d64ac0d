"""Measures the speed of training: the rsl-rl adapter, and each learner beside the env alone."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

import torch

import simstate as ss
import simstate.rl
from benchmarks.learning import BASELINE, OURS
from benchmarks.options import ANT, Options, random_actions
from benchmarks.processes import run_isolated
from benchmarks.results import Table, rates, shares
from benchmarks.timing import seconds_over, take_turns
from simstate.train import Run

_PPO = "simstate's PPO"
_RSL_RL = "rsl-rl's PPO"
_ENV = "`env.step` alone"
# Each learner's script, and the settings that differ from its defaults.
_LEARNERS: dict[str, tuple[str, dict[str, Any]]] = {
    _PPO: (OURS, {}),
    "with `tf32=False`": (OURS, {"tf32": False}),
    "with `deterministic=False`": (OURS, {"deterministic": False}),
    _RSL_RL: (BASELINE, {}),
}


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
    """Time each learner's iterations on Ant, and the env under random actions, in turns."""
    import train  # needs rsl-rl

    defaults: dict[str, Any] = train.DEFAULTS | train.TUNED[ANT]
    iterations = max(options.steps // defaults["steps"], 1)
    steps = iterations * defaults["steps"]
    clocks = {
        name: _learner_clock(module, defaults | changes, iterations, options)
        for name, (module, changes) in _LEARNERS.items()
    }
    env = options.make(ANT, stagger=True, autoreset_mode="SameStep")
    env.reset(seed=0)
    clocks[_ENV] = partial(seconds_over, env.step, random_actions(env, steps), options.device)
    seconds = take_turns(clocks, options.repeats)
    speeds = {name: rates(steps * options.num_envs, each) for name, each in seconds.items()}
    table = Table("Training Ant")
    for name, speed in speeds.items():
        gain = speed.over(speeds[_RSL_RL])
        share = speed.over(speeds[_ENV], ".1%")
        shown = {"env steps a second": speed, "times rsl-rl's": gain, "share of the env's": share}
        table.rows.append({"learner": name, **shown})
        if name == _PPO:
            table.measured = {"training gain": gain, "training share": share}
    return table


def _learner_clock(
    module: str, settings: dict[str, Any], iterations: int, options: Options
) -> Callable[[], float]:
    """Build a script's learner, and return a clock of its iterations once they are captured."""
    script = import_module(module)
    batch: dict[str, Any] = {"num_envs": options.num_envs, "device": options.device}
    run = Run(task=ANT, seed=0, out=Path(), options={"stagger": True}, settings=settings, **batch)
    iterate = partial(script.iterate, run, *script.build(run))
    iterate()
    iterate()
    seeds = count()

    def clock() -> float:
        ss.seed_everything(next(seeds), settings["deterministic"])
        return seconds_over(lambda _: iterate(), range(iterations), options.device)

    return clock
