"""Measures the memory per env, and its growth over a long run.

It needs Linux, and a GPU that is otherwise idle.
"""

import gc
from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch

from benchmarks.options import Options, play, random_actions, short_name
from benchmarks.processes import run_isolated
from benchmarks.results import Readings, Row, Table
from benchmarks.steps import conditions
from benchmarks.timing import wait

# Memory pools grow in large blocks, which would hide the cost of a small batch.
LARGER = 16


def measure(options: Options) -> Iterator[Table]:
    """Measure each task's memory, with no other process on the device."""
    jobs = [partial(task_memory, task, options) for task in options.tasks]
    return run_isolated(jobs, share_device=False)


def task_memory(task: str, options: Options) -> Table:
    """Measure a task's growth in memory over a long run, and then a larger batch's size."""
    env = options.make(task)
    device = options.device
    _run(env, 100)
    start = used_bytes(device)
    _run(env, options.long_steps)
    end = used_bytes(device)

    large = options.make(task, LARGER * options.num_envs)
    _run(large, 10)
    per_env = (used_bytes(device)[device.type] - end[device.type]) / large.num_envs / 2**10
    row: Row = {"task": short_name(task), "KiB an env, on its device": Readings([per_env])}
    for place, kind in (("host", "cpu"), ("device", "cuda")):
        row[f"{place} growth, MiB"] = Readings([(end[kind] - start[kind]) / 2**20])
    return Table("Memory", [row | conditions(env)])


def used_bytes(device: torch.device) -> dict[str, int]:
    """Return the bytes in use, by the type of device.

    On the host that is this process's resident memory, and on a GPU all that the driver counts.
    """
    gc.collect()
    wait(device)
    free, total = torch.cuda.mem_get_info(device) if device.type == "cuda" else (0, 0)
    return {"cpu": proc_bytes("self/status", "VmRSS"), "cuda": total - free}


def proc_bytes(file: str, name: str) -> int:
    """Read the size `name` from a file under /proc, in bytes."""
    return int(Path("/proc", file).read_text().split(f"{name}:")[1].split()[0]) * 2**10


def _run(env: Any, steps: int) -> None:
    actions = random_actions(env, 16)
    env.reset(seed=0)
    play(env, islice(cycle(actions), steps))
