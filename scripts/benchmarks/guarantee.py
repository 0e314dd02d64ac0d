"""Measures what the guarantee costs in scenes beyond the shipped tasks."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from benchmarks.options import Options
from benchmarks.results import Row, Table, rates
from benchmarks.scenes import SCENES
from benchmarks.timing import take_turns, wall_seconds
from simstate.scene.scene import Scene
from simstate.verification.model import HELD, ModelTrial


def measure(options: Options) -> Iterator[Table]:
    """Time each model of `--models`, or else each of `SCENES`, with a guarantee and without.

    Both step the same starts under the same controls, with the same capacities.
    """
    sources = {x: x for x in options.models} or {name: make() for name, make in SCENES.items()}
    for name, source in sources.items():
        yield _compare(name, source, options)


def _compare(name: str, source: Any, options: Options) -> Table:
    shared = {"device": options.device, "engine": "mujoco_warp"}
    trials = {
        guarantee: ModelTrial(source, options.num_envs, 1, 0, shared | {"guarantee": guarantee})
        for guarantee in (None, "none")
    }
    with ExitStack() as stack:
        scenes = {k: stack.enter_context(closing(x.build(x.num_envs))) for k, x in trials.items()}
        clocks = {k: partial(_seconds, trials[k], x, options.steps) for k, x in scenes.items()}
        seconds = take_turns(clocks, options.repeats)
        row: Row = {
            "scene": name,
            "dofs": str(scenes[None].simulation.engine.carried["qvel"].shape[1]),
            "guarantee": scenes[None].guarantee.name,
        }
    steps = options.num_envs * HELD * len(range(0, options.steps, HELD))
    ordered, unordered = (rates(steps, each) for each in seconds.values())
    row |= {"ordered": ordered, "`Guarantee.NONE`": unordered}
    return Table("Physics steps a second", [row | {"share": ordered.over(unordered, ".1%")}])


def _seconds(trial: ModelTrial, scene: Scene, steps: int) -> float:
    """Return the seconds that `steps` physics steps take, without drawing their controls."""
    seconds = 0.0
    env_ids = range(scene.num_envs)
    scene.reset()
    trial.start(scene, env_ids)
    for step in range(0, steps, HELD):
        trial.control(scene, env_ids, step)
        seconds += wall_seconds(partial(scene.step, HELD), scene.device)
    scene.check()
    return seconds
