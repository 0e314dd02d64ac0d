"""The speeds that the project aims for, and the summary that holds a run against them."""

from collections.abc import Mapping
from dataclasses import dataclass

from benchmarks.options import ANT, Options, short_name
from benchmarks.results import Readings, Row, Table

NUM_ENVS = {"cuda": 4096, "cpu": 256}
STATE_ENVS = 1_000_000
_STEP_SHARES = {"Ant": 0.92, "PushCube": 0.92, "PickCube": 0.92, "Cartpole": 0.8, "Quadruped": 0.8}
_STEEPEST = 1.05  # 1 is in proportion to the number of envs; the rest allows for noise
_TIMES = "{:.2f} times as fast"
_SHARE = "{:.1%} of its rate"


@dataclass(frozen=True)
class Target:
    key: str
    what: str
    baseline: str
    bound: float
    wording: str
    at_most: bool = False

    def row(self, measured: Readings | str) -> Row:
        reach = f"at {'most' if self.at_most else 'least'} {self.wording.format(self.bound)}"
        if isinstance(measured, str):
            result = "not run"
        else:
            met = measured.median <= self.bound if self.at_most else measured.median >= self.bound
            result = "met" if met else "missed"
        named: Row = {"what": self.what, "baseline": self.baseline}
        return named | {"measured": measured, "reach": reach, "result": result}


def summarise(measured: Mapping[str, Readings | str], options: Options) -> Table:
    title = "Summary"
    stated = NUM_ENVS[options.device.type]
    if (options.num_envs, options.state_envs) != (stated, STATE_ENVS):
        title += f" (the targets are for {stated:,} envs, and {STATE_ENVS:,} for `set_state`)"
    return Table(title, [each.row(measured.get(each.key, "")) for each in targets(options)])


def targets(options: Options) -> list[Target]:
    found = [*_writes(), *_gpu_steps(options.tasks)] if options.on_gpu else _cpu_steps()
    for task in options.tasks:
        found += _start_and_scaling(task, 10 if options.on_gpu else 5)
    return found


def _writes() -> list[Target]:
    eager = "eager `set_pose`, 5% of the envs"
    indexed = "the indexed write"
    return [
        Target("set_pose", eager, indexed, 5, _TIMES),
        Target("set_pose deterministic", f"{eager}, deterministic flag", indexed, 15, _TIMES),
        Target("set_pose newton", eager, "Newton's `set_root_transforms`", 5, _TIMES),
        Target("set_pose graph", "`set_pose` in a graph", "", 2.5, "{} µs", at_most=True),
        Target("set_state all", "`set_state`, all selected", "a device copy", 0.5, _SHARE),
        Target("set_state few", "`set_state`, 5% selected", indexed, 2, _TIMES),
    ]


def _gpu_steps(tasks: list[str]) -> list[Target]:
    found = []
    physics = "its captured physics"
    for task in tasks:
        name = short_name(task)
        if name in _STEP_SHARES:
            share = _STEP_SHARES[name]
            found.append(Target(f"step {task}", f"a step of {name}", physics, share, _SHARE))
        if name == "Quadruped":
            rate = "{:,.0f} env steps a second"
            found.append(Target(f"rate {task}", f"steps of {name}", "", 1e6, rate))
    for task in tasks:
        what = f"the cost of {short_name(task)}'s guarantee"
        found.append(Target(f"guarantee {task}", what, "`Guarantee.NONE`", 0.2, "{:.0%}", True))
    return [*found, Target("all reset", "an Ant step that resets every env", physics, 0.8, _SHARE)]


def _cpu_steps() -> list[Target]:
    return [
        Target(f"step {ANT}", "a step of Ant", "`mujoco.batch` alone", 0.8, _SHARE),
        Target("gymnasium", "a step of Ant with RK4", "Ant-v5's faster vector env", 2, _TIMES),
    ]


def _start_and_scaling(task: str, seconds: float) -> list[Target]:
    name = short_name(task)
    found = [Target(f"start {task}", f"a second start of {name}", "", seconds, "{} s", True)]
    for quantity in ("time", "memory"):
        key = f"{quantity} growth {task}"
        what = f"the steepest growth of {name}'s {quantity}"
        found.append(Target(key, what, "the number of envs", _STEEPEST, "an exponent of {}", True))
    return found
