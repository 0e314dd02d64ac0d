"""Measures the speed of training: the rsl-rl adapter, and each learner beside the env alone."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

import simstate.rl
from benchmarks.learning import BASELINE, OURS
from benchmarks.options import ANT, Options, random_actions
from benchmarks.processes import run_isolated, wait_for_turn
from benchmarks.results import Readings, Table, failure, rates, shares
from benchmarks.timing import seconds_over, take_turns, wait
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
    """Time the adapter and then the learners."""
    yield from run_isolated([partial(adapter, options)])
    yield from learners(options)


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


def learners(options: Options) -> Iterator[Table]:
    """Time each learner's iterations on Ant, and the env under random actions.

    Each has a process of its own, since the captures of several would slow them all down.
    """
    jobs = [partial(learner_speed, name, options) for name in _LEARNERS]
    yield compare_learners(list(run_isolated([*jobs, partial(env_speed, options)])))


def compare_learners(tables: list[Table]) -> Table:
    """Join the tables of the learners and of the env, which each hold one speed."""
    if errors := [error for each in tables for error in each.errors]:
        return failure("\n".join(errors))
    speeds: dict[str, Readings] = {each.title: each.details["speed"] for each in tables}
    table = Table("Training Ant")
    for name, speed in speeds.items():
        gain = speed.over(speeds[_RSL_RL])
        share = speed.over(speeds[_ENV], ".1%")
        shown = {"env steps a second": speed, "times rsl-rl's": gain, "share of the env's": share}
        table.rows.append({"learner": name, **shown})
        if name == _PPO:
            table.measured = {"training gain": gain, "training share": share}
    return table


def learner_speed(name: str, options: Options) -> Table:
    """Time a script's iterations, once they are captured."""
    import train  # needs rsl-rl

    module, changes = _LEARNERS[name]
    script = import_module(module)
    settings: dict[str, Any] = train.DEFAULTS | train.TUNED[ANT] | changes
    batch: dict[str, Any] = {"num_envs": options.num_envs, "device": options.device}
    run = Run(task=ANT, seed=0, out=Path(), options={"stagger": True}, settings=settings, **batch)
    iterate = partial(script.iterate, run, *script.build(run))
    iterate()
    iterate()
    iterations = range(max(options.steps // settings["steps"], 1))
    clock = partial(seconds_over, lambda _: iterate(), iterations, options.device)
    return _speed(name, clock, len(iterations) * settings["steps"], options)


def env_speed(options: Options) -> Table:
    """Time the env that the learners step, with random actions."""
    env = options.make(ANT, stagger=True, autoreset_mode="SameStep")
    env.reset(seed=0)
    clock = partial(seconds_over, env.step, random_actions(env, options.steps), options.device)
    return _speed(_ENV, clock, options.steps, options)


def _speed(name: str, clock: Callable[[], float], steps: int, options: Options) -> Table:
    wait(options.device)
    wait_for_turn()
    seconds = take_turns({name: clock}, options.repeats)[name]
    return Table(name, details={"speed": rates(steps * options.num_envs, seconds)})
