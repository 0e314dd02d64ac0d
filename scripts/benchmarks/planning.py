"""Times `env.rollout`, beside the engine's bare physics and on a CPU beside `mujoco.rollout`."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import mujoco
import numpy as np
import torch
from mujoco.rollout import Rollout

from benchmarks.options import Options, random_actions, short_name
from benchmarks.processes import run_isolated, wait_for_turn
from benchmarks.results import Readings, Row, Table, rates
from benchmarks.steps import PHYSICS, SHARE, PhysicsBaseline, conditions
from benchmarks.timing import check_equal, take_turns, wait, wall_seconds

HORIZON = 25
PUSH_CUBE = "simstate/PushCube-v0"
ROLLOUT = "`env.rollout`"
MUJOCO = "`mujoco.rollout`"
_TURNS = 4  # rollouts in a repeat


def measure(options: Options) -> Iterator[Table]:
    """Time PushCube's rollouts. On a GPU, time PickCube's too, and both compiled."""
    cases = [(PUSH_CUBE, False)]
    if options.on_gpu:
        cases = list(product([PUSH_CUBE, "simstate/PickCube-v0"], [False, True]))
    return run_isolated([partial(rollouts, *case, options) for case in cases])


def rollouts(task: str, compiles: bool, options: Options) -> Table:
    """Time random sequences from each env's first state, with the restore and the copies."""
    make = partial(options.make, task, compile=compiles)
    env, eager = make(), make(graph=False, autoreset_mode="Disabled")
    actions = random_actions(env, min(options.steps, HORIZON))
    physics = PhysicsBaseline(eager, actions[:0], actions)
    env.reset(seed=0)
    rollout = partial(env.rollout, env.snapshot(), actions)
    rollout()
    result = rollout()
    whole = result.valid[-1]
    env.restore(result.snapshot)
    check_equal(env.scene.qpos[whole], eager.scene.qpos[whole], "the rollout")

    clocks = {ROLLOUT: partial(wall_seconds, rollout, env.device)}
    clocks[PHYSICS] = partial(physics.seconds, slice(None))
    if env.scene.engine == "mujoco":
        clocks[MUJOCO] = partial(wall_seconds, _mujocos_rollout(make(), actions), env.device)
    wait(env.device)
    wait_for_turn()
    seconds = take_turns(clocks, options.repeats, _TURNS)
    speeds = {name: rates(_TURNS * result.valid.numel(), x) for name, x in seconds.items()}

    name = short_name(task) + ", compiled" * compiles
    row: Row = {"task": name, ROLLOUT: speeds[ROLLOUT], PHYSICS: speeds[PHYSICS]}
    row[SHARE] = share = speeds[ROLLOUT].over(speeds[PHYSICS], ".1%")
    if MUJOCO in speeds:
        share = speeds[ROLLOUT].over(speeds[MUJOCO], ".1%")
        row |= {MUJOCO: speeds[MUJOCO], "share of that": share}
    row["steps that count"] = Readings([result.valid.float().mean().item()], ".1%")
    return Table("Rollouts, env steps a second", [row | conditions(env)], {f"plan {name}": share})


def _mujocos_rollout(env: Any, actions: torch.Tensor) -> Callable[[], Any]:
    """Return what has MuJoCo roll the env's model out, from its starts and on as many threads.

    The env takes the actions first, to learn the controls and where they must lead.
    """
    env.reset(seed=0)
    engine = env.scene.simulation.engine
    engine.take_over()
    batch, kind = engine.batch, mujoco.mjtState.mjSTATE_FULLPHYSICS
    model = batch.model
    starts = np.zeros((env.num_envs, mujoco.mj_stateSize(model, kind)))
    for i, start in enumerate(starts):
        mujoco.mj_getState(model, batch.get_data(i), start, kind)
    controls = []
    for action in actions:
        env.step(action)
        controls += [batch.ctrl.copy()] * env.task.substeps

    pool = Rollout(nthread=batch.nthread)
    datas = [mujoco.MjData(model) for _ in range(batch.nthread)]
    rollout = partial(pool.rollout, model, datas, starts, np.stack(controls, axis=1))
    states, sensors = rollout()
    ends = states[:, -1, 1 : 1 + model.nq]
    if np.median(abs(ends - batch.qpos).max(axis=1)) > 1e-6:  # the warm starts differ
        raise AssertionError("the env gave another result than its baseline")
    return partial(rollout, state=states, sensordata=sensors)
