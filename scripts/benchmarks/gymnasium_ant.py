"""Times Ant with RK4 on a CPU, beside Gymnasium's Ant-v5 in both of its vector envs."""

import gc
import multiprocessing
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec
from itertools import cycle
from typing import Any

import gymnasium as gym

from benchmarks.memory import proc_bytes
from benchmarks.options import ANT, Options, play, random_actions
from benchmarks.processes import run_isolated, wait_for_turn
from benchmarks.results import Readings, Table, rates
from benchmarks.timing import seconds_over, take_turns

TITLE = "Ant with RK4, env steps a second"
OURS = "simstate"
SYNC = "Ant-v5, `SyncVectorEnv`"
ASYNC = "Ant-v5, `AsyncVectorEnv`"
TURN = 2  # steps
# Our Ant has no contact terms.
_make_ant = partial(
    gym.make, "Ant-v5", contact_cost_weight=0, include_cfrc_ext_in_observation=False
)


def measure(options: Options) -> Iterator[Table]:
    """Compare the ants, or say why that cannot be done here."""
    missing = [package for package in ("glfw", "imageio") if not find_spec(package)]
    if options.on_gpu or missing:
        reason = "it needs --device cpu" if options.on_gpu else f"Ant-v5 needs {missing[0]}"
        yield Table(TITLE, [{"env": "Ant-v5", "not run": reason}], {"gymnasium": reason})
    else:
        yield from run_isolated([partial(ants, options)])


def ants(options: Options) -> Table:
    """Time our Ant and Gymnasium's two vector envs in turns.

    Each runs on from one reset, with the same actions. Their draws and states differ.
    """
    makers = [_make_ant] * options.num_envs
    envs = dict[str, Any]()
    with ExitStack() as stack:
        obstacle = _obstacle_to_processes(options.num_envs)
        if not obstacle:  # first, so that they fork from a small process without threads
            envs[ASYNC] = stack.enter_context(closing(_forked(options.num_envs)))
        envs[SYNC] = gym.vector.SyncVectorEnv(makers)
        envs[OURS] = options.make(ANT, integrator="rk4")
        speeds = _time(envs, options)

    table = Table(TITLE)
    for name, speed in reversed(speeds.items()):
        table.rows.append({"env": name, "rate": speed, "our speed-up": speeds[OURS].over(speed)})
    if obstacle:
        table.rows.append({"env": ASYNC, "rate": f"not run: {obstacle}"})
    faster = max(speeds.keys() - {OURS}, key=lambda name: speeds[name].median)
    table.measured["gymnasium"] = obstacle or speeds[OURS].over(speeds[faster])
    return table


def _time(envs: dict[str, Any], options: Options) -> dict[str, Readings]:
    turns = max(options.steps // (10 * TURN), 1)
    actions = random_actions(envs[OURS], (options.repeats + 1) * turns * TURN)

    def clock(env: Any, chunks: Iterator[Any]) -> float:
        return seconds_over(env.step, next(chunks), options.device)

    clocks = {}
    for name, env in envs.items():
        own: Any = actions if name == OURS else actions.numpy()
        env.reset(seed=0)
        play(env, own[: turns * TURN])  # until the ants have landed
        clocks[name] = partial(clock, env, cycle(own.reshape(-1, TURN, *own.shape[1:])))
    wait_for_turn()
    seconds = take_turns(clocks, options.repeats, turns)
    return {name: rates(options.num_envs * turns * TURN, each) for name, each in seconds.items()}


def _forked(num_envs: int) -> Any:
    _make_ant().close()  # its imports are then shared
    gc.freeze()  # or a collection would copy every shared page
    return gym.vector.AsyncVectorEnv([_make_ant] * num_envs, context="fork")


def _obstacle_to_processes(num_envs: int) -> str | None:
    """Return why `AsyncVectorEnv` cannot have a process for each env, or `None` if it can.

    It measures one process, and allows the batch at most half of the free memory.
    """
    if "fork" not in multiprocessing.get_all_start_methods():
        return "this system cannot fork"
    with closing(_forked(1)) as probe:
        probe.reset(seed=0)
        probe.step(probe.action_space.sample())
        needed = num_envs * proc_bytes(f"{probe.processes[0].pid}/smaps_rollup", "Private_Dirty")
    free = proc_bytes("meminfo", "MemAvailable")
    if 2 * needed > free:
        return f"{num_envs} processes need {needed / 2**30:.1f} of {free / 2**30:.1f} free GiB"
    return None
