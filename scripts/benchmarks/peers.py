"""Times our Quadruped on mjlab's Go1 model, beside mjlab's own flat Go1 velocity task."""

import json
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

from benchmarks import mjlab_go1
from benchmarks.options import Options, random_actions
from benchmarks.processes import output_of, run_isolated, wait_for_turn
from benchmarks.results import Readings, Row, Table, rates
from benchmarks.steps import conditions
from benchmarks.timing import seconds_over, take_turns
from simstate.vector.task import run_build_hook

TITLE = "Go1 on flat ground, beside mjlab"
TASK = "simstate/Quadruped-v0"
_SAME = ("num_envs", "timestep", "substeps", "dofs")
_SHOWN = ("colliding_geoms", "contact_dimensions", "sensors", "nconmax", "njmax", "graph")


def measure(options: Options) -> Iterator[Table]:
    """Time mjlab's task and then ours, each in its own process, on an otherwise idle device."""
    if options.mjlab_python is None:
        yield Table(TITLE, [{"peer": "mjlab", "not run": "it needs --mjlab-python"}])
        return
    flags = {"device": options.device, "num-envs": options.num_envs, "repeats": options.repeats}
    flags["steps"] = _steps(options)
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    output = output_of([options.mjlab_python, mjlab_go1.__file__, *arguments])
    theirs = json.loads(output.splitlines()[-1])
    yield from run_isolated([partial(quadruped, theirs, options)])


def quadruped(theirs: dict[str, Any], options: Options) -> Table:
    """Time Quadruped on mjlab's robot, and compare it with `theirs`, which `mjlab_go1` printed."""
    env = options.make(TASK, robot=theirs["robot"], stagger=True)
    ours = _describe(env)
    if different := [name for name in _SAME if ours[name] != theirs[name]]:
        raise AssertionError(f"mjlab's task has another {' and '.join(different)} than ours")
    steps = _steps(options)
    chunks = iter(random_actions(env, (options.repeats + 1) * steps).split(steps))
    env.reset(seed=0)
    wait_for_turn()
    clock = {TASK: lambda: seconds_over(env.step, next(chunks), options.device)}
    speed = rates(env.num_envs * steps, take_turns(clock, options.repeats)[TASK])

    their_speed = Readings(theirs["rates"], speed.format)
    rows: list[Row] = [
        {"": "env steps a second", "simstate": speed, "mjlab": their_speed},
        {"": "speed-up", "simstate": speed.over(their_speed)},
        {"": "overflow", "simstate": conditions(env)["overflow"]},
    ]
    settings = _settings(ours)
    for name, value in _settings(theirs).items():
        rows.append({"": name, "simstate": str(settings.get(name, "")), "mjlab": str(value)})
    return Table(TITLE, rows, details={"simstate": ours, "mjlab": theirs})


def _steps(options: Options) -> int:
    return max(options.steps // 5, 1)


def _settings(facts: dict[str, Any]) -> dict[str, Any]:
    shown = {name: facts.get(name, "") for name in _SAME + _SHOWN}
    return shown | facts["options"] | facts["versions"]


def _describe(env: Any) -> dict[str, Any]:
    facts = {"num_envs": env.num_envs, "substeps": env.task.substeps, "graph": env.graph}
    facts["versions"] = {name: version(name) for name in ("mujoco-warp", "warp-lang", "torch")}
    facts["versions"]["mujoco"] = version("mujoco-core")
    facts["guarantee"] = env.scene.guarantee.name
    if env.scene.engine == "mujoco_warp":
        data = env.scene.simulation.engine.data
        facts |= {"nconmax": data.naconmax // env.num_envs, "njmax": data.njmax}
    return facts | mjlab_go1.describe_model(_model(env))


def _model(env: Any) -> Any:
    """Compile the env's model anew, because a scene keeps no `MjModel`."""
    task = type(env.task)(robot=env.task.source)
    return run_build_hook(task, env.num_envs, env.device).blueprint.compile(env.scene.engine)[0]
