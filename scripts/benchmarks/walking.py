"""Times a step on rough ground beside one on flat ground, and the rays that look at the ground."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import warp as wp

import simstate as ss
from benchmarks.options import Options, play, random_actions, spread_over_levels
from benchmarks.processes import run_isolated, wait_for_turn
from benchmarks.results import Readings, Table, microseconds_each
from benchmarks.steps import conditions
from benchmarks.timing import graphed, seconds_over, take_turns, wait
from simstate.compute.streams import warp_scope
from simstate.terrain import Stairs, Terrain
from simstate_envs import QuadrupedRough

ROUGH = "simstate/QuadrupedRough-v0"
_BASELINE = "Quadruped"
_FLAT = 'QuadrupedRough, `terrain="flat"`'
_SCAN = "`scan.heights`"
_RAYS = 187


def measure(options: Options) -> Iterator[Table]:
    """Time each variant's steps in a process of its own, and on a GPU also the rays."""
    stairs = {
        f"the same on {side * side} of one tile of stairs": Terrain(
            [Stairs(0.1)] * side, levels=side
        )
        for side in (1, 20)
    }
    variants: dict[str, dict[str, Any]] = {_FLAT: {"terrain": "flat"}, "QuadrupedRough": {}}
    variants |= {name: {"terrain": terrain} for name, terrain in stairs.items()}
    if options.on_gpu:
        variants["QuadrupedRough, compiled"] = {"compile": True}
    jobs = [partial(steps_of, _BASELINE, "simstate/Quadruped-v0", {}, options)]
    jobs += [partial(steps_of, name, ROUGH, each, options) for name, each in variants.items()]
    jobs += [partial(rays, options)] * options.on_gpu
    times: dict[str, Any] = {}
    for table in run_isolated(jobs):
        if table.rows and (name := table.rows[0].get("task")):
            times[str(name)] = own = table.rows[0]["µs a step"]
            share = times[_BASELINE].over(own, ".1%")
            table.rows[0]["share of Quadruped's rate"] = share
            if name == "QuadrupedRough":
                table.measured["rough over Quadruped"] = share
                table.measured["rough over flat"] = times[_FLAT].over(own, ".1%")
        yield table


def steps_of(name: str, task: str, keywords: dict[str, Any], options: Options) -> Table:
    """Time a task's steps, with its robots all over the terrain and not only on its platforms."""
    env = options.make(task, stagger=True, **keywords)
    settle, timed = random_actions(env, 2 * options.steps).chunk(2)
    wait(options.device)
    wait_for_turn()
    seconds = []
    for _ in range(options.repeats):
        env.reset(seed=0)
        if getattr(env.task, "terrain", None) is not None:
            spread_over_levels(env, env.task.terrain.levels)
            _scatter(env.task)
        play(env, settle)
        seconds.append(seconds_over(env.step, timed.unbind(), env.device))
    cost = microseconds_each(options.steps, seconds, ",.0f")
    return Table("Rough ground", [{"task": name, "µs a step": cost, **conditions(env)}])


def _scatter(task: Any) -> None:
    """Put each robot at a random place of its tile, just above all that it might stand on."""
    rng = ss.Random(0, task.num_envs, device=task.device)
    pose = task.robot.pose
    xy = task.origin.value[:, :2] + rng.uniform("place", -3.5, 3.5, shape=2)
    feet = xy[:, None] + rng.uniform("feet", -0.3, 0.3, shape=(32, 2))
    z = task.terrain.height(feet).amax(dim=1, keepdim=True) + task.body.height
    task.robot.set_pose(ss.Pose(torch.cat([xy, z], dim=1), pose.q))


class _WithLidar(QuadrupedRough):
    def build(self, builder: ss.SceneBuilder) -> None:
        super().build(builder)
        directions = np.random.RandomState(0).normal(size=(_RAYS, 3))
        self.lidar = builder.add_rays("lidar", self.robot, directions)


def rays(options: Options) -> Table:
    """Time a height scan and a lidar, beside the engine's own rays, which see no terrain."""
    import mujoco_warp as mjw

    from simstate.engines.mjwarp.private import vec6

    ss.register("benchmark/Lidar-v0", _WithLidar)
    env = options.make("benchmark/Lidar-v0")
    env.reset(seed=0)
    spread_over_levels(env, env.task.terrain.levels)
    _scatter(env.task)
    play(env, random_actions(env, 5))
    engine = env.scene.simulation.engine
    shape = (env.num_envs, _RAYS)
    with warp_scope(env.device):
        starts = wp.from_torch(env.task.scan.points + torch.tensor([0, 0, 1.0]).cuda(), wp.vec3)
        inputs = [starts, wp.full(shape, wp.vec3(0, 0, -1)), vec6(-1), True, wp.full(_RAYS, -1)]
        outputs = [wp.empty(shape, dtype) for dtype in (float, int, wp.vec3)]
    theirs = engine.dispatcher.capture(
        lambda model, data: mjw.rays(model, data, *inputs, *outputs), engine.model, engine.data
    )

    def cast_theirs() -> None:
        with warp_scope(env.device):
            wp.capture_launch(theirs)

    calls = {
        _SCAN: graphed(lambda: env.task.scan.heights),
        "`lidar.distances`, in all directions up to 10 m": graphed(
            lambda: env.task.lidar.distances
        ),
        "MuJoCo Warp's `rays`, on the robot alone": cast_theirs,
    }
    wait_for_turn()
    clocks = {
        name: partial(seconds_over, lambda call: call(), [each] * options.steps, env.device)
        for name, each in calls.items()
    }
    seconds = take_turns(clocks, options.repeats)
    times: dict[str, Readings] = {
        k: microseconds_each(options.steps, x) for k, x in seconds.items()
    }
    rows: list[Any] = [{f"{_RAYS} rays": name, "µs": each} for name, each in times.items()]
    return Table("Rays", rows, {"height scan": times[_SCAN]})
