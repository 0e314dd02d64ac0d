"""The time from launching Python to the end of a first step, with every cache warm."""

import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.options import Options, short_name
from benchmarks.processes import output_of
from benchmarks.results import Readings, Row, Table
from simstate.compute.compiling import usable_cores

_PROGRAM = """
import os, time
before = time.time()
import torch
importing = time.time() - before
import gymnasium as gym, simstate_envs
env = gym.make_vec({task!r}, {num_envs}, device={device!r}, engine={engine!r})
env.reset(seed=0)
reward = env.step(torch.zeros(env.action_space.shape, device=env.device))[1]
reward.cpu()
print(time.time(), importing, flush=True)
os._exit(0)
"""


def measure(options: Options) -> Iterator[Table]:
    with ThreadPoolExecutor(usable_cores()) as pool:  # the first starts only fill the caches
        list(pool.map(partial(_start, options=options), options.tasks))
    for task in options.tasks:
        starts = [_start(task, options) for _ in range(options.start_repeats)]
        whole, importing = (Readings(list(each), ".2f") for each in zip(*starts, strict=True))
        row: Row = {"task": short_name(task), "to the first step": whole}
        row |= {"`import torch`": importing, "its share": importing.over(whole, ".0%")}
        yield Table("A second start, s", [row], {f"start {task}": whole})


def _start(task: str, options: Options) -> tuple[float, float]:
    """The seconds in all, and those of importing torch."""
    program = _PROGRAM.format(
        task=task, num_envs=options.num_envs, device=str(options.device), engine=options.engine
    )
    variables = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    launched = time.time()
    # -P keeps a checkout in the working folder from hiding the installed package.
    *_, end, importing = output_of([sys.executable, "-P", "-c", program], env=variables).split()
    return float(end) - launched, float(importing)
