"""A task's env step, beside its physics alone, and beside the same env without a guarantee."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import simstate as ss
from benchmarks.options import ANT, Options, play, random_actions, short_name
from benchmarks.physics import Physics
from benchmarks.processes import apart, wait_for_turn
from benchmarks.results import Readings, Row, Table, rates
from benchmarks.timing import seconds_over, wait

TITLE = "Env steps a second"
ENV = "`env.step`"
PHYSICS = "physics alone"
UNSORTED = "with `Guarantee.NONE`"
SHARE = "share of its rate"
CPU_TURN = 5  # steps: a CPU's speed drifts, so the variants take short turns


def measure(options: Options) -> Iterator[Table]:
    jobs = [partial(task_steps, task, options) for task in options.tasks]
    if ANT in options.tasks:
        jobs.append(partial(resetting_steps, options))
    return apart(jobs)


def task_steps(task: str, options: Options) -> Table:
    """Staggered episodes keep resets coming throughout."""
    make = partial(options.make, task, stagger=True)
    envs = {ENV: make()}
    if envs[ENV].scene.engine == "mujoco_warp":  # MuJoCo C pays nothing for its guarantee
        envs[UNSORTED] = make(guarantee=ss.Guarantee.NONE)
        if _capacities(envs[ENV]) != _capacities(envs[UNSORTED]):
            raise AssertionError("the env without a guarantee has other capacities")
    speeds, facts = _compare(envs, make(graph=False), options)

    share = speeds[ENV].over(speeds[PHYSICS], ".1%")
    row: Row = {"task": short_name(task), ENV: speeds[ENV], PHYSICS: speeds[PHYSICS], SHARE: share}
    table = Table(TITLE, [row], {f"step {task}": share, f"rate {task}": speeds[ENV]})
    if UNSORTED in speeds:
        cost = Readings([1 - x for x in speeds[ENV].over(speeds[UNSORTED]).values], ".1%")
        row |= {UNSORTED: speeds[UNSORTED], "cost of the guarantee": cost}
        table.measured[f"guarantee {task}"] = cost
    row |= facts
    return table


def resetting_steps(options: Options) -> Table:
    make = partial(options.make, ANT, episode_length=1, autoreset_mode="SameStep")
    speeds, facts = _compare({ENV: make()}, make(graph=False), options)
    share = speeds[ENV].over(speeds[PHYSICS], ".1%")
    row: Row = {"task": "Ant, every env resets", **speeds, SHARE: share, **facts}
    return Table(TITLE, [row], {"all reset": share})


def _compare(envs: dict[str, Any], eager: Any, options: Options) -> tuple[dict[str, Readings], Row]:
    """Every repeat plays the same steps, after as many untimed ones."""
    env = envs[ENV]
    settle, timed = random_actions(env, 2 * options.steps).chunk(2)
    physics = Physics(eager, settle, timed)
    physics.seconds(slice(1))  # a graph's first launch also uploads it
    wait(options.device)
    wait_for_turn()

    seconds: dict[str, list[float]] = defaultdict(list)
    for _ in range(options.repeats):
        for each in envs.values():
            each.reset(seed=0)
            play(each, settle)
        episodes = env.episode
        for name, reading in _repeat(envs, physics, timed).items():
            seconds[name].append(reading)
    physics.check(env)

    resets = float((env.episode - episodes).sum()) / options.steps
    facts: Row = {"resets a step": Readings([resets]), **conditions(env)}
    count = options.num_envs * options.steps
    return {name: rates(count, readings) for name, readings in seconds.items()}, facts


def _repeat(envs: dict[str, Any], physics: Physics, actions: torch.Tensor) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    turn = len(actions) if actions.is_cuda else CPU_TURN
    for first in range(0, len(actions), turn):
        steps = slice(first, first + turn)
        for name, env in envs.items():
            seconds[name] += seconds_over(env.step, actions[steps].unbind(), env.device)
        seconds[PHYSICS] += physics.seconds(steps)
    return seconds


def conditions(env: Any) -> Row:
    """What would make a speed misleading."""
    overflow = ", ".join(env.scene.overflows()) or "none"
    return {"one graph": "yes" if env.graph else "no", "overflow": overflow}


def _capacities(env: Any) -> tuple[int, int]:
    return env.scene.simulation.engine.data.naconmax, env.scene.simulation.engine.data.njmax
