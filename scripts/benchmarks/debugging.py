"""What fault checks, recording, snapshots and `verify` cost, beside a plain step."""

import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from statistics import median
from typing import Any
from unittest import mock

import gymnasium as gym
import torch

import simstate as ss
from benchmarks.steps import random_actions
from benchmarks.timing import seconds_over, summary, wall_seconds

TASK, VERIFIED = "simstate/Ant-v0", "simstate/Cartpole-v0"
RECORDED = 64


def measure_debugging(num_envs: int, device: torch.device, steps: int, repeats: int) -> None:
    """The variants take turns, and each plays the same steps."""
    env: Any = gym.make_vec(TASK, num_envs, device=device, stagger=True)
    with mock.patch("simstate.vector.episodes.Faults", _NoFaults):
        unchecked: Any = gym.make_vec(TASK, num_envs, device=device, stagger=True)
    actions, recorded = random_actions(env, 2 * steps), min(RECORDED, num_envs)
    times: dict[str, list[float]] = defaultdict(list)

    def time(name: str, call: Callable[[Any], object], arguments: Any, last: Any = None) -> None:
        times[name].append(1e6 * seconds_over(call, arguments, device, last) / len(arguments))

    def time_steps(name: str, each: Any, last: Any = None) -> None:
        each.reset(seed=0)
        time(name, each.step, actions, last)

    for _ in range(repeats + 1):  # the first warms up
        time_steps("a step", env)
        time_steps("a step without fault checks", unchecked)
        if not torch.equal(env.scene.qpos, unchecked.scene.qpos):
            raise AssertionError("the baseline played other states than the env")
        with tempfile.TemporaryDirectory() as folder:
            recorder = ss.Recorder(env, folder, range(recorded))
            time_steps(f"a step, recording {recorded} envs", recorder, recorder.flush)
            recorder._finish()
        time("`snapshot()`", lambda _: env.snapshot(), range(steps))
        time("`restore(snapshot)`", env.restore, [env.snapshot()] * steps)

    print(f"\n| {TASK} | µs | share of a step |\n|---|---|---|")
    for name, (_, *readings) in times.items():
        share = median(readings) / median(times["a step"][1:])
        print(f"| {name} | {summary(readings)} | {share:.1%} |", flush=True)


def measure_verify(device: torch.device, repeats: int) -> None:
    command = [sys.executable, "-m", "simstate", "verify", VERIFIED, f"--device={device}"]
    seconds = [
        wall_seconds(lambda: subprocess.run(command, check=True, capture_output=True), device)
        for _ in range(repeats)
    ]
    print(f"\n`simstate verify {VERIFIED}`: {summary(seconds)} s", flush=True)


class _NoFaults:
    """Leaves out every launch that the checks add to a step."""

    def __init__(
        self, scene: ss.Scene, actions: Any, episode: Any, awaits_reset: Any, _: Any
    ) -> None:
        self.void = awaits_reset

    @property
    def live(self) -> torch.Tensor:
        return ~self.void

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments: None
