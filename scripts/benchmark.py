"""Measures speeds, each beside its baseline, and memory, as Markdown tables."""

import argparse
import multiprocessing
import os
import platform
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import torch
import warp as wp

import simstate_envs
from benchmarks import debugging, learning, memory, setters, steps, training
from simstate.compute.options import resolve_device

TASKS = [f"simstate/{name}-v0" for name in simstate_envs.__all__]
PARTS = ["setters", "steps", "debugging", "verify", "training", "memory"]
wp.config.log_level = wp.LOG_WARNING


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: cuda where there is one")
    parser.add_argument("--num-envs", type=int, help="default: 4096 on a GPU, 256 on a CPU")
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, "learning"], default=PARTS)
    parser.add_argument("--out", type=Path, default="runs/benchmark", help="for learning's runs")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--steps", type=int, default=200, help="timed steps in each repeat")
    parser.add_argument("--long-steps", type=int, default=10_000, help="steps of the memory run")
    arguments = parser.parse_args()
    device = resolve_device(arguments.device)
    num_envs = arguments.num_envs or (4096 if device.type == "cuda" else 256)

    _describe(device, num_envs)
    if "setters" in arguments.parts:
        setters.measure_setters(num_envs, device, 10 * arguments.steps, arguments.repeats)
    if "steps" in arguments.parts:
        print(steps.HEADER, flush=True)
        for task in arguments.tasks:
            _apart(steps.measure_steps, task, num_envs, device, arguments.steps, arguments.repeats)
    if "debugging" in arguments.parts:
        _apart(debugging.measure_debugging, num_envs, device, arguments.steps, arguments.repeats)
    if "verify" in arguments.parts:
        debugging.measure_verify(device, arguments.repeats)
    if "training" in arguments.parts:
        for measure in (training.measure_adapter, training.measure_training):
            _apart(measure, num_envs, device, arguments.steps, arguments.repeats)
    if "memory" in arguments.parts:
        print(memory.HEADER, flush=True)
        for task in arguments.tasks:
            _apart(memory.measure_memory, task, num_envs, device, arguments.long_steps)
    if "learning" in arguments.parts:  # not by default, because it takes hours on a CPU
        learning.measure_learning(arguments.tasks, device, arguments.out)


def _apart(measure: Callable[..., None], *arguments: object) -> None:
    """In a new process, because the graphs that earlier parts captured would slow it down."""
    process = multiprocessing.get_context("spawn").Process(target=measure, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


def _describe(device: torch.device, num_envs: int) -> None:
    cores = f"{os.cpu_count()} {platform.machine()} cores"
    hardware = f"{torch.cuda.get_device_name(device)}, {cores}" if device.type == "cuda" else cores
    packages = ("torch", "warp-lang", "mujoco-core", "mujoco-warp")
    versions = ", ".join(f"{package} {version(package)}" for package in packages)
    print(f"{num_envs} envs on {hardware}; Python {platform.python_version()}, {versions}")
    print("Each cell is the median of the repeats, then their range.")


if __name__ == "__main__":
    main()
