"""What recording, snapshots and `verify` cost, beside a plain step."""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import simstate as ss
from benchmarks.options import ANT, Options, random_actions
from benchmarks.processes import apart, output_of
from benchmarks.results import Readings, Table, shares
from benchmarks.timing import seconds_over, take_turns, wall_seconds

VERIFIED = "simstate/Cartpole-v0"
RECORDED = 64


def measure(options: Options) -> Iterator[Table]:
    return apart([partial(debugging_aids, options)])


def debugging_aids(options: Options) -> Table:
    """The variants take turns, and both kinds of step play the same steps."""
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
            recorder = ss.Recorder(env, folder, range(recorded))
            seconds = step(recorder, recorder.flush)
            recorder._finish()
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
    command = [sys.executable, "-m", "simstate", "verify", VERIFIED, f"--device={options.device}"]
    verify = partial(output_of, command)
    seconds = Readings([wall_seconds(verify, options.device) for _ in range(options.repeats)])
    yield Table("Verifying", [{"command": f"`simstate verify {VERIFIED}`", "s": seconds}])
