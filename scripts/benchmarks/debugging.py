"""Measures what the aids to debugging cost: recording, snapshots, `verify` and NaN checks."""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any
from unittest.mock import patch

from gymnasium.vector import VectorWrapper

import simstate as ss
from benchmarks.options import ANT, Options, random_actions, short_name
from benchmarks.processes import output_of, run_isolated, wait_for_turn
from benchmarks.results import Readings, Row, Table, microseconds_each, shares
from benchmarks.timing import seconds_over, take_turns, wait, wall_seconds
from simstate.vector import nan_checks
from simstate.vector.results import copy_rows

VERIFIED = "simstate/Cartpole-v0"
RECORDED = 64


class _KeptOpen(VectorWrapper[Any, Any, Any, Any, Any]):
    """A wrapper that leaves its env open, so that one env serves recorder after recorder."""

    def close(self, **kwargs: Any) -> None:
        pass


def measure(options: Options) -> Iterator[Table]:
    """Time recording and snapshots, in a process of their own."""
    return run_isolated([partial(debugging_aids, options)])


def debugging_aids(options: Options) -> Table:
    """Time a plain step of Ant, a recorded one, a snapshot and a restore, in turns.

    Both kinds of step play the same steps.
    """
    env = options.make(ANT, stagger=True)
    device = options.device
    steps = options.steps
    actions = random_actions(env, 2 * steps)
    recorded = min(RECORDED, options.num_envs)

    def step(each: Any, last: Any = None) -> float:
        each.reset(seed=0)
        return seconds_over(each.step, actions, device, last) / len(actions)

    def record() -> float:
        with tempfile.TemporaryDirectory() as folder:
            recorder = ss.Recorder(_KeptOpen(env), folder, range(recorded))
            seconds = step(recorder, recorder.flush)
            recorder.close()
        return seconds

    def snapshot() -> float:
        return seconds_over(lambda _: env.snapshot(), range(steps), device) / steps

    def restore() -> float:
        return seconds_over(env.restore, [env.snapshot()] * steps, device) / steps

    clocks = {
        "a step": lambda: step(env),
        f"a step, recording {recorded} envs": record,
        "`snapshot()`": snapshot,
        "`restore(snapshot)`": restore,
    }
    return shares("Recording and snapshots of Ant", take_turns(clocks, options.repeats), "a step")


def measure_verify(options: Options) -> Iterator[Table]:
    """Time the whole command `simstate verify` on Cartpole."""
    command = [sys.executable, "-m", "simstate", "verify", VERIFIED, f"--device={options.device}"]
    verify = partial(output_of, command)
    seconds = Readings([wall_seconds(verify, options.device) for _ in range(options.repeats)])
    yield Table("Verifying", [{"command": f"`simstate verify {VERIFIED}`", "s": seconds}])


def measure_nan_checks(options: Options) -> Iterator[Table]:
    """Time each task's checks for NaN in its fields and observations, in both autoreset modes."""
    cases = product(options.tasks, ("NextStep", "SameStep"))
    return run_isolated([partial(nan_check_cost, *case, options) for case in cases])


def nan_check_cost(task: str, mode: str, options: Options) -> Table:
    """Time the same steps in turns, in an env with the checks for NaN and in one without.

    The reward's one comparison stays in both.
    """
    make = partial(options.make, task, autoreset_mode=mode, stagger=True)
    checked = make()
    with (
        patch.object(nan_checks, "_CheckedField", lambda plain, *_: plain),
        patch.object(nan_checks.NanChecks, "columns", return_value=None),
        patch.object(nan_checks.NanChecks, "first_observation", _copy_unchecked),
    ):
        plain = make()
    checks = plain.runner.episodes.nan_checks  # for an eager step, which calls these anew
    checks.columns = lambda _: None
    checks.first_observation = partial(_copy_unchecked, checks)
    actions = random_actions(checked, options.steps)
    wait(options.device)
    wait_for_turn()

    def clock(name: str) -> float:
        env = checked if name == "checked" else plain
        env.reset(seed=0)
        return seconds_over(env.step, actions, options.device)

    seconds = take_turns({x: partial(clock, x) for x in ("checked", "unchecked")}, options.repeats)
    times = {name: microseconds_each(len(actions), each) for name, each in seconds.items()}
    row: Row = {"task": short_name(task), "resets": mode, **times}
    row["share"] = times["checked"].over(times["unchecked"], ".1%")
    return Table("Looking for NaN, µs a step", [row])


def _copy_unchecked(checks: nan_checks.NanChecks, observation: Any, _: Any) -> Any:
    return copy_rows(observation, checks.failed)
