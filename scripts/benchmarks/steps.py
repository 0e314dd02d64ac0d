"""Times a task's env step, beside its physics alone and the same env without a guarantee."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import warp as wp

import simstate as ss
from benchmarks.options import ANT, Options, play, random_actions, short_name
from benchmarks.processes import run_isolated, wait_for_turn
from benchmarks.results import Readings, Row, Table, rates
from benchmarks.timing import check_equal, seconds_over, wait, wall_seconds
from simstate.compute.streams import warp_scope

TITLE = "Env steps a second"
ENV = "`env.step`"
PHYSICS = "physics alone"
UNORDERED = "with `Guarantee.NONE`"
SHARE = "share of its rate"
CPU_TURN = 5  # steps: a CPU's speed drifts, so the variants take short turns


class PhysicsBaseline:
    """The baseline of an env step: its physics alone, on the same settings, states and inputs.

    It plays the actions `settle` and then `timed` in an eager env, and records what the engine gets
    at each timed step. `seconds` replays those steps in the engine alone.
    """

    def __init__(self, env: Any, settle: list[Any], timed: list[Any]) -> None:
        self._env = env
        engine = env.scene.simulation.engine
        step = engine.step
        self._state, self._step = _bare_engine(env)
        self._starts: list[list[torch.Tensor]] = []
        self._physics = env.scene.simulation.buffers.physics.matrix

        def record_and_step(*arguments: Any, **keywords: Any) -> None:
            engine.take_over()
            self._starts.append([tensor.clone() for tensor in (self._physics, *self._state)])
            step(*arguments, **keywords)
            self._end = self._state[0].clone()

        env.reset(seed=0)
        play(env, settle)
        engine.step = record_and_step
        play(env, timed)
        if len(self._starts) != len(timed):
            raise ValueError("the baseline needs a task that steps its engine once in an env step")
        self._last_bodies = env.scene.rigid_body_state.clone()

    def seconds(self, steps: slice) -> float:
        """Return the seconds that the engine takes for some of the recorded steps.

        Loading states, forces and per-env physics is not counted. On a GPU, nor is Python.
        """
        clocks = []
        for physics, *start in self._starts[steps]:
            _load(self._physics, physics)
            self._env.scene.simulation.engine.take_over()
            for tensor, saved in zip(self._state, start, strict=True):
                _load(tensor, saved)
            clocks.append(self._timed_step())
        wait(self._env.device)
        return sum(clock() for clock in clocks)

    def check(self, env: Any) -> None:
        """Raise unless `env` and the engine alone both ended as the recorded env did.

        Call it once both have played the last step.
        """
        check_equal(env.scene.rigid_body_state, self._last_bodies, "the timed env")
        check_equal(self._end, self._state[0], "the recorded env's last step")

    def _timed_step(self) -> Callable[[], float]:
        if self._env.device.type == "cpu":
            seconds = wall_seconds(self._step, self._env.device)
            return lambda: seconds
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self._step()
        end.record()
        return lambda: start.elapsed_time(end) / 1000


def measure(options: Options) -> Iterator[Table]:
    """Time the steps of each task, also compiled, and of an Ant whose envs all keep resetting."""
    jobs = [partial(task_steps, task, options) for task in options.tasks]
    if options.on_gpu:
        jobs += [partial(compiled_steps, task, options) for task in options.tasks]
    if ANT in options.tasks:
        jobs.append(partial(resetting_steps, options))
    return run_isolated(jobs)


def task_steps(task: str, options: Options) -> Table:
    """Time a task's steps, with staggered episodes so that resets keep coming throughout."""
    make = partial(options.make, task, stagger=True)
    envs = {ENV: make()}
    if envs[ENV].scene.engine == "mujoco_warp":  # MuJoCo C pays nothing for its guarantee
        envs[UNORDERED] = make(guarantee=ss.Guarantee.NONE)
        if _capacities(envs[ENV]) != _capacities(envs[UNORDERED]):
            raise AssertionError("the env without a guarantee has other capacities")
    speeds, facts = _compare(envs, make(graph=False), options)

    share = speeds[ENV].over(speeds[PHYSICS], ".1%")
    row: Row = {"task": short_name(task), ENV: speeds[ENV], PHYSICS: speeds[PHYSICS], SHARE: share}
    table = Table(TITLE, [row], {f"step {task}": share, f"rate {task}": speeds[ENV]})
    if UNORDERED in speeds:
        cost = Readings([1 - x for x in speeds[ENV].over(speeds[UNORDERED]).values], ".1%")
        row |= {UNORDERED: speeds[UNORDERED], "cost of the guarantee": cost}
        table.measured[f"guarantee {task}"] = cost
    row |= facts
    return table


def resetting_steps(options: Options) -> Table:
    """Time Ant's steps with episodes of one step, so that each resets every env."""
    make = partial(options.make, ANT, episode_length=1, autoreset_mode="SameStep")
    return _share_of_physics("Ant, every env resets", "all reset", make, options)


def compiled_steps(task: str, options: Options) -> Table:
    """Time a task's steps with `compile=True`."""
    make = partial(options.make, task, stagger=True, compile=True)
    return _share_of_physics(f"{short_name(task)}, compiled", f"compiled {task}", make, options)


def _share_of_physics(name: str, key: str, make: Callable[..., Any], options: Options) -> Table:
    speeds, facts = _compare({ENV: make()}, make(graph=False), options)
    share = speeds[ENV].over(speeds[PHYSICS], ".1%")
    return Table(TITLE, [{"task": name, **speeds, SHARE: share, **facts}], {key: share})


def _compare(envs: dict[str, Any], eager: Any, options: Options) -> tuple[dict[str, Readings], Row]:
    """Return the rates of `envs` and of the physics of `eager`, and more cells for their row.

    Every repeat plays the same steps, after as many untimed ones.
    """
    env = envs[ENV]
    actions = list(random_actions(env, 2 * options.steps))
    settle, timed = actions[: options.steps], actions[options.steps :]
    physics = PhysicsBaseline(eager, settle, timed)
    physics.seconds(slice(1))  # a graph's first launch also uploads it
    wait(options.device)
    wait_for_turn()

    seconds: dict[str, list[float]] = defaultdict(list)
    for _ in range(options.repeats):
        for each in envs.values():
            each.reset(seed=0)
            play(each, settle)
        episodes = env.episode
        for name, reading in _repeat(envs, physics, timed).items():
            seconds[name].append(reading)
    physics.check(env)

    resets = float((env.episode - episodes).sum()) / options.steps
    facts: Row = {"resets a step": Readings([resets]), **conditions(env)}
    count = options.num_envs * options.steps
    return {name: rates(count, readings) for name, readings in seconds.items()}, facts


def _repeat(envs: dict[str, Any], physics: PhysicsBaseline, actions: list[Any]) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    turn = len(actions) if envs[ENV].device.type == "cuda" else CPU_TURN
    for first in range(0, len(actions), turn):
        steps = slice(first, first + turn)
        for name, env in envs.items():
            seconds[name] += seconds_over(env.step, actions[steps], env.device)
        seconds[PHYSICS] += physics.seconds(steps)
    return seconds


def conditions(env: Any) -> Row:
    """Return the cells that show if a speed misleads: an env with no graph, or an overflow."""
    overflow = ", ".join(env.scene.overflows()) or "none"
    return {"one graph": "yes" if env.graph else "no", "overflow": overflow}


def _capacities(env: Any) -> tuple[int, int]:
    return env.scene.simulation.engine.data.naconmax, env.scene.simulation.engine.data.njmax


def _load(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    """Copy `saved` into `tensor`, on a CPU with NumPy.

    After a large copy there, torch's threads spin for a while, and slow MuJoCo's down.
    """
    if tensor.is_cuda:
        tensor.copy_(saved)
    else:
        tensor.numpy()[...] = saved.numpy()


def _bare_engine(env: Any) -> tuple[list[torch.Tensor], Callable[[], None]]:
    """Return the engine's own state arrays, and a function that runs one env step's physics."""
    engine = env.scene.simulation.engine
    substeps = env.task.substeps
    if env.scene.engine == "mujoco":
        return [torch.from_numpy(engine.batch.state)], lambda: engine.batch.step(nstep=substeps)
    import mujoco_warp

    def physics(model: Any, data: Any) -> None:
        for _ in range(substeps):
            mujoco_warp.step(model, data)

    def replay() -> None:
        with warp_scope(env.device):
            wp.capture_launch(graph)

    graph = engine.dispatcher.capture(physics, engine.model, engine.data)
    names = ("qpos", "qvel", "ctrl", "qacc_warmstart")
    return [wp.to_torch(getattr(engine.data, name)) for name in names], replay
