"""Times our walking tasks on mjlab's robots, beside mjlab's own velocity tasks."""

import json
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

import mujoco

import simstate as ss
from benchmarks import mjlab_task
from benchmarks.options import Options, random_actions, spread_over_levels
from benchmarks.processes import output_of, run_isolated, wait_for_turn
from benchmarks.results import Readings, Row, Table, rates
from benchmarks.steps import conditions
from benchmarks.timing import seconds_over, take_turns
from simstate.vector.task import run_build_hook
from simstate_envs import Humanoid, QuadrupedRough

ROUGH_TASKS = {"Go1": QuadrupedRough, "G1": Humanoid}
_SAME = ("num_envs", "timestep", "substeps", "dofs")
_SHOWN = ("colliding_geoms", "contact_dimensions", "sensors", "nconmax", "njmax", "graph")


def measure(options: Options) -> Iterator[Table]:
    """Time mjlab's flat Go1 task, and then Quadruped on that robot."""
    return _in_turn("Flat", "Go1", options)


def measure_rough(options: Options) -> Iterator[Table]:
    """Time mjlab's rough tasks, and then ours with the same robots and solver settings."""
    for robot in ROUGH_TASKS:
        yield from _in_turn("Rough", robot, options)


def _in_turn(ground: str, robot: str, options: Options) -> Iterator[Table]:
    """Time mjlab's task and then ours, each in its own process, on an otherwise idle device."""
    title = f"{robot} on {ground.lower()} ground, beside mjlab"
    if options.mjlab_python is None:
        yield Table(title, [{"peer": "mjlab", "not run": "it needs --mjlab-python"}])
        return
    flags = {"device": options.device, "num-envs": options.num_envs, "repeats": options.repeats}
    flags |= {"steps": _steps(options), "ground": ground, "robot": robot}
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    output = output_of([options.mjlab_python, mjlab_task.__file__, *arguments])
    theirs = json.loads(output.splitlines()[-1])
    yield from run_isolated([partial(compare, title, ground, robot, theirs, options)])


def compare(title: str, ground: str, robot: str, theirs: dict[str, Any], options: Options) -> Table:
    """Time our task on mjlab's robot, and compare it with `theirs`, which `mjlab_task` printed."""
    task = "simstate/Quadruped-v0"
    keywords = {"robot": theirs["robot"]}
    if ground == "Rough":
        task = "benchmark/Rough-v0"
        keywords["terrain"] = "rough"
        ss.register(task, _with_options(ROUGH_TASKS[robot], theirs["options"]))
    env = options.make(task, stagger=True, **keywords)
    ours = _describe(env, keywords)
    if different := [name for name in _SAME if ours[name] != theirs[name]]:
        raise AssertionError(f"mjlab's task has another {' and '.join(different)} than ours")
    steps = _steps(options)
    chunks = iter(random_actions(env, (options.repeats + 1) * steps).split(steps))
    env.reset(seed=0)
    if ground == "Rough":  # mjlab starts on its first six levels
        spread_over_levels(env, 6)
    wait_for_turn()
    clock = {task: lambda: seconds_over(env.step, next(chunks), options.device)}
    speed = rates(env.num_envs * steps, take_turns(clock, options.repeats)[task])

    their_speed = Readings(theirs["rates"], speed.format)
    rows: list[Row] = [
        {"": "env steps a second", "simstate": speed, "mjlab": their_speed},
        {"": "speed-up", "simstate": speed.over(their_speed)},
        {"": "overflow", "simstate": conditions(env)["overflow"]},
    ]
    settings = _settings(ours)
    for name, value in _settings(theirs).items():
        rows.append({"": name, "simstate": str(settings.get(name, "")), "mjlab": str(value)})
    measured: dict[str, Readings | str] = {f"mjlab {ground} {robot}": speed.over(their_speed)}
    return Table(title, rows, measured, {"simstate": ours, "mjlab": theirs})


def _with_options(task: Any, values: dict[str, Any]) -> type[ss.Task]:
    """Derive a task that has these solver options, as `describe_model` gives them."""

    def build(self: ss.Task, builder: ss.SceneBuilder) -> None:
        task.build(self, builder)
        for name, value in values.items():
            if name in mjlab_task.CHOICES:
                value = getattr(getattr(mujoco, f"mjt{name.title()}"), value)
            setattr(builder.option, name, value)

    return type(task.__name__, (task,), {"build": build})


def _steps(options: Options) -> int:
    return max(options.steps // 5, 1)


def _settings(facts: dict[str, Any]) -> dict[str, Any]:
    shown = {name: facts.get(name, "") for name in _SAME + _SHOWN}
    return shown | facts["options"] | facts["versions"]


def _describe(env: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    facts = {"num_envs": env.num_envs, "substeps": env.task.substeps, "graph": env.graph}
    facts["versions"] = {name: version(name) for name in ("mujoco-warp", "warp-lang", "torch")}
    facts["versions"]["mujoco"] = version("mujoco-core")
    facts["guarantee"] = env.scene.guarantee.name
    if env.scene.engine == "mujoco_warp":
        data = env.scene.simulation.engine.data
        facts |= {"nconmax": data.naconmax // env.num_envs, "njmax": data.njmax}
    return facts | mjlab_task.describe_model(_model(env, keywords))


def _model(env: Any, keywords: dict[str, Any]) -> Any:
    """Compile the env's model anew, because a scene keeps no `MjModel`."""
    task = type(env.task)(**keywords)
    return run_build_hook(task, env.num_envs, env.device).blueprint.compile(env.scene.engine)[0]
