"""Measures the wait for a first step: launching Python, compiling kernels and building a scene."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import simstate as ss
from benchmarks.options import Options, short_name
from benchmarks.processes import output_of
from benchmarks.results import Readings, Row, Table
from benchmarks.timing import take_turns, wall_seconds
from simstate.compute.compiling import usable_cores
from simstate_envs import quadruped

_TASK_PROGRAM = """
import os, time
before = time.time()
import torch
importing = time.time() - before
import gymnasium as gym, simstate_envs
env = gym.make_vec({task!r}, {num_envs}, device={device!r}, engine={engine!r})
env.reset(seed=0)
reward = env.step(gym.vector.utils.create_empty_array(env.single_action_space, env.num_envs))[1]
reward.cpu()
print(time.time(), importing, flush=True)
os._exit(0)
"""
_MODEL_PROGRAM = """
import sys
from simstate.verification.model import ModelTrial
options = dict(device=sys.argv[2], engine="mujoco_warp")
ModelTrial(sys.argv[1], int(sys.argv[3]), 1, 0, options).run(range(int(sys.argv[3])))
"""

Add = Callable[[ss.SceneBuilder, str, ss.Pose], object]
_SCENES: dict[str, tuple[int, Add]] = {
    "quadrupeds": (10, lambda x, name, pose: x.add_articulation(name, quadruped.MODEL, pose=pose)),
    "free boxes": (100, lambda x, name, pose: x.add_box(name, 0.05, pose=pose)),
}


def measure_start(options: Options) -> Iterator[Table]:
    """Time each task from launching Python to the end of a first step, with every cache warm."""
    with ThreadPoolExecutor(usable_cores()) as pool:  # the first starts only fill the caches
        list(pool.map(partial(_time_start, options=options), options.tasks))
    for task in options.tasks:
        starts = [_time_start(task, options) for _ in range(options.start_repeats)]
        whole, importing = (Readings(list(each), ".2f") for each in zip(*starts, strict=True))
        row: Row = {"task": short_name(task), "to the first step": whole}
        row |= {"`import torch`": importing, "its share": importing.over(whole, ".0%")}
        yield Table("A second start, s", [row], {f"start {task}": whole})


def measure_compiling(options: Options) -> Iterator[Table]:
    """Time each model from launching Python with an empty kernel cache to its first step's end."""
    if not options.models:
        raise ValueError("name the models to compile with --models")
    for model in options.models:
        command = [sys.executable, "-P", "-c", _MODEL_PROGRAM, model]
        with tempfile.TemporaryDirectory() as cache:
            began = time.perf_counter()
            variables = {**os.environ, "WARP_CACHE_PATH": cache}
            output_of([*command, str(options.device), str(options.num_envs)], env=variables)
            seconds = Readings([time.perf_counter() - began], ".0f")
        yield Table("A first start, s", [{"model": model, "to the first step": seconds}])


def _time_start(task: str, options: Options) -> tuple[float, float]:
    """Start a task in a new process, and return the seconds in all and those of `import torch`."""
    program = _TASK_PROGRAM.format(
        task=task, num_envs=options.num_envs, device=str(options.device), engine=options.engine
    )
    variables = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    launched = time.time()
    # -P keeps a checkout in the working folder from hiding the installed package.
    *_, end, importing = output_of([sys.executable, "-P", "-c", program], env=variables).split()
    return float(end) - launched, float(importing)


def measure_building(options: Options) -> Iterator[Table]:
    """Time a scene from a new builder until it is built, at a usual size and at ten times that."""

    def build(add: Add, count: int) -> None:
        builder = ss.SceneBuilder()
        builder.add_ground()
        for i in range(count):
            add(builder, f"thing{i}", ss.Pose([i % 32, i // 32, 0.4]))
        builder.build(1, device=options.device, engine=options.engine).close()

    for name, (usual, add) in _SCENES.items():
        builds = {count: partial(build, add, count) for count in (usual, 10 * usual)}
        clocks = {k: partial(wall_seconds, x, options.device) for k, x in builds.items()}
        small, large = (Readings(x, ".2f") for x in take_turns(clocks, options.repeats).values())
        row: Row = {"scene": f"{usual} {name}", "as it is": small, "ten times as many": large}
        yield Table("Building one env, s", [row | {"ratio": large.over(small, ".1f")}])
