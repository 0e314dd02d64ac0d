"""What the guarantee costs beyond the shipped tasks, and how long a first run compiles."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from benchmarks.options import Options
from benchmarks.processes import output_of
from benchmarks.results import Readings, Row, Table, rates
from benchmarks.scenes import SCENES
from benchmarks.timing import take_turns, wall_seconds
from simstate.scene.scene import Scene
from simstate.verification.model import HELD, ModelTrial

_FIRST_STEP = """
import sys
from simstate.verification.model import ModelTrial
options = dict(device=sys.argv[2], engine="mujoco_warp")
ModelTrial(sys.argv[1], int(sys.argv[3]), 1, 0, options).run(range(int(sys.argv[3])))
"""


def measure(options: Options) -> Iterator[Table]:
    """Both guarantees step the same starts under the same controls, with the same capacities."""
    sources = {x: x for x in options.models} or {name: make() for name, make in SCENES.items()}
    for name, source in sources.items():
        yield _compare(name, source, options)


def measure_compiling(options: Options) -> Iterator[Table]:
    """From launching Python with an empty kernel cache to the end of a model's first step."""
    if not options.models:
        raise ValueError("name the models to compile with --models")
    for model in options.models:
        command = [sys.executable, "-P", "-c", _FIRST_STEP, model]
        with tempfile.TemporaryDirectory() as cache:
            began = time.perf_counter()
            variables = {**os.environ, "WARP_CACHE_PATH": cache}
            output_of([*command, str(options.device), str(options.num_envs)], env=variables)
            seconds = Readings([time.perf_counter() - began], ".0f")
        yield Table("A first start, s", [{"model": model, "to the first step": seconds}])


def _compare(name: str, source: Any, options: Options) -> Table:
    shared = {"device": options.device, "engine": "mujoco_warp"}
    trials = {
        asked: ModelTrial(source, options.num_envs, 1, 0, shared | {"guarantee": asked})
        for asked in (None, "none")
    }
    with ExitStack() as stack:
        scenes = {k: stack.enter_context(closing(x.build(x.num_envs))) for k, x in trials.items()}
        clocks = {k: partial(_seconds, trials[k], x, options.steps) for k, x in scenes.items()}
        seconds = take_turns(clocks, options.repeats)
        row: Row = {
            "scene": name,
            "dofs": str(scenes[None].simulation.engine.carried["qvel"].shape[1]),
        }
        row["guarantee"] = scenes[None].guarantee.name
    steps = options.num_envs * HELD * len(range(0, options.steps, HELD))
    ordered, unordered = (rates(steps, each) for each in seconds.values())
    row |= {"ordered": ordered, "`Guarantee.NONE`": unordered}
    return Table("Physics steps a second", [row | {"share": ordered.over(unordered, ".1%")}])


def _seconds(trial: ModelTrial, scene: Scene, steps: int) -> float:
    """Drawing the controls is not counted."""
    seconds = 0.0
    everyone = range(scene.num_envs)
    scene.reset()
    trial.start(scene, everyone)
    for step in range(0, steps, HELD):
        trial.control(scene, everyone, step)
        seconds += wall_seconds(partial(scene.step, HELD), scene.device)
    scene.check()
    return seconds
