"""A run's report: the machine, every reading so far, and which of the targets they meet."""

import json
import platform
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks.learning import COMPARED
from benchmarks.options import ANT, Options, short_name
from benchmarks.results import Readings, Row, Table
from benchmarks.viewer import VIEWED
from benchmarks.walking import ROUGH
from simstate.compute.compiling import usable_cores
from simstate.compute.tensors import CPU
from simstate.recording.setup import device_model
from simstate.storage.files import write_file

_PACKAGES = ("torch", "warp-lang", "mujoco-core", "mujoco-warp", "gymnasium", "numpy", "simstate")

NUM_ENVS = {"cuda": 4096, "cpu": 256}
STATE_ENVS = 2**20
_STEP_SHARES = {"Ant": 0.92, "PushCube": 0.92, "PickCube": 0.92, "Cartpole": 0.8, "Quadruped": 0.8}
_COMPILED_SHARE = 0.92
_STEEPEST = 1.05  # 1 is in proportion to the number of envs; the rest allows for noise
_TIMES = "{:.2f} times as fast"
_SHARE = "{:.1%} of its rate"


class Report:
    """The JSON file of a benchmark run, which is written again after each result."""

    def __init__(self, path: Path, options: Options) -> None:
        self.path = path
        self._options = options
        self._measured: dict[str, Readings | str] = {}
        versions = {package: version(package) for package in _PACKAGES}
        self.data: dict[str, Any] = {
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "hardware": _hardware(options.device),
            "versions": {"python": platform.python_version(), **versions},
            "options": asdict(options),
            "parts": {},
        }
        self._write()  # so that a bad path fails before the measurements

    def record(self, part: str, tables: list[Table], seconds: float) -> None:
        """Store a part's tables so far and the seconds that it has taken, and write the file."""
        self.data["parts"][part] = {"seconds": seconds, "tables": [asdict(x) for x in tables]}
        for table in tables:
            self._measured |= table.measured
        self._write()

    def summary(self) -> Table:
        """Return a table of every target, each met, missed or not run."""
        return _summarise(self._measured, self._options)

    def heading(self) -> str:
        """Return one line with the number of envs, the hardware and the versions."""
        hardware = self.data["hardware"]
        cpu = f"{hardware['cores']} cores of {hardware['cpu']}"
        machine = ", ".join(filter(None, [hardware["gpu"], cpu]))
        versions = ", ".join(" ".join(pair) for pair in self.data["versions"].items())
        return f"{self._options.num_envs} envs on {machine}; {versions}"

    def _write(self) -> None:
        self.data["summary"] = asdict(self.summary())["rows"]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_file(self.path, json.dumps(self.data, indent=1, default=str).encode())


@dataclass(frozen=True)
class Target:
    """A speed or a cost that the project aims for.

    Attributes:
        key: The key of its readings in `Table.measured`.
        what: What is measured.
        baseline: What that is compared with, or "" for an absolute value.
        bound: The least value that meets it, or with `at_most` the largest.
        wording: The format that shows `bound`.
        at_most: Whether smaller is better.
    """

    key: str
    what: str
    baseline: str
    bound: float
    wording: str
    at_most: bool = False

    def row(self, measured: Readings | str) -> Row:
        """Return its row of the summary, from its readings or the reason that there are none."""
        goal = f"at {'most' if self.at_most else 'least'} {self.wording.format(self.bound)}"
        if isinstance(measured, str):
            result = "not run"
        else:
            met = measured.median <= self.bound if self.at_most else measured.median >= self.bound
            result = "met" if met else "missed"
        named: Row = {"what": self.what, "baseline": self.baseline}
        return named | {"measured": measured, "reach": goal, "result": result}


def _summarise(measured: Mapping[str, Readings | str], options: Options) -> Table:
    title = "Summary"
    stated = NUM_ENVS[options.device.type]
    if (options.num_envs, options.state_envs) != (stated, STATE_ENVS):
        title += f" (the targets are for {stated:,} envs, and {STATE_ENVS:,} for the large batch)"
    return Table(title, [each.row(measured.get(each.key, "")) for each in _targets(options)])


def _targets(options: Options) -> list[Target]:
    on_gpu = [*_writes(), *_joint_writes(), *_gpu_steps(options.tasks), *_training(options.tasks)]
    on_gpu += _rough_ground(options.tasks) + _arms(options.tasks) + _cameras(options.tasks)
    on_gpu += _viewer(options.tasks)
    found = on_gpu if options.on_gpu else _cpu_steps()
    if "simstate/PushCube-v0" in options.tasks:
        bare = ("its captured physics", 0.92) if options.on_gpu else ("`mujoco.rollout`", 0.8)
        found.append(Target("plan PushCube", "a rollout of PushCube", *bare, _SHARE))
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
        Target("set_state all, 1", "`set_state`, all selected", "a device copy", 0.5, _SHARE),
        Target(
            "set_state all, 4", "the same, on rows that lie apart", "a device copy", 0.6, _SHARE
        ),
        Target("set_state few, 1", "`set_state`, 5% selected", indexed, 2, _TIMES),
    ]


def _joint_writes() -> list[Target]:
    found = []
    indexed = "ManiSkill's indexed write"
    for size in ("usual", "large"):
        what = f"eager `set_qpos`, 5% of the {size} batch"
        found.append(Target(f"set_qpos {size}", what, indexed, 5, _TIMES))
        flagged = f"{what}, deterministic flag"
        found.append(Target(f"set_qpos {size} deterministic", flagged, indexed, 20, _TIMES))
    return found


def _gpu_steps(tasks: list[str]) -> list[Target]:
    found = []
    physics = "its captured physics"
    for task in tasks:
        name = short_name(task)
        if name in _STEP_SHARES:
            share = _STEP_SHARES[name]
            found.append(Target(f"step {task}", f"a step of {name}", physics, share, _SHARE))
            what = f"a step of {name} with `compile=True`"
            found.append(Target(f"compiled {task}", what, physics, _COMPILED_SHARE, _SHARE))
        if name == "Quadruped":
            rate = "{:,.0f} env steps a second"
            found.append(Target(f"rate {task}", f"steps of {name}", "", 1e6, rate))
    for task in tasks:
        what = f"the cost of {short_name(task)}'s guarantee"
        key = f"guarantee {task}"
        found.append(Target(key, what, "`Guarantee.NONE`", 0.2, "{:.0%}", at_most=True))
    return [*found, Target("all reset", "an Ant step that resets every env", physics, 0.8, _SHARE)]


def _training(tasks: list[str]) -> list[Target]:
    theirs = "rsl-rl's PPO"
    found = [
        Target("training gain", "training Ant", theirs, 4, _TIMES),
        Target("training share", "training Ant", "the env alone", 0.7, _SHARE),
    ]
    for task in filter(COMPARED.__contains__, tasks):
        name = short_name(task)
        what = f"the time to rsl-rl's final score on {name}"
        found += [
            Target(f"score {task}", f"the score on {name}", theirs, 0.95, "{:.0%} of its score"),
            Target(f"time to score {task}", what, "", 20, "{} s", at_most=True),
        ]
    return found


def _rough_ground(tasks: list[str]) -> list[Target]:
    if ROUGH not in tasks:
        return []
    step = "a step of QuadrupedRough"
    return [
        Target("mjlab Rough Go1", "a rough step of Go1", "mjlab's", 4, _TIMES),
        Target("mjlab Rough G1", "a rough step of G1", "mjlab's", 4, _TIMES),
        Target("rough over Quadruped", step, "a step of Quadruped", 0.7, _SHARE),
        Target("rough over flat", step, "the same task on flat ground", 0.7, _SHARE),
        Target("height scan", "a height scan of 187 points", "", 100, "{} µs", at_most=True),
    ]


def _arms(tasks: list[str]) -> list[Target]:
    if "simstate/StackCube-v0" not in tasks:
        return []
    ways = ("pose against joint control", "each with random actions")
    shares = {f"{task}, {way}": 0.9 for way in ways for task in ("PickCube", "StackCube")}
    shares |= {f"StackCube, a {x} for each env against one": 0.85 for x in ("size", "mesh")}
    shares["PickClutter, drawn shapes against fixed"] = 0.85
    found = [Target(key, key, "the latter's rate", share, _SHARE) for key, share in shares.items()]
    return [*found, Target("IK Panda", "the IK of a Panda", "", 2000, "{} µs", at_most=True)]


def _cameras(tasks: list[str]) -> list[Target]:
    if "simstate/PickCube-v0" not in tasks:
        return []
    what = "PickCube with an RGB-D camera"
    return [
        Target("frames PickCube", what, "", 300_000, "{:,} frames a second"),
        Target("camera PickCube", what, "the engine's physics and renderer", 0.9, _SHARE),
    ]


def _viewer(tasks: list[str]) -> list[Target]:
    found = []
    for task in filter(VIEWED.__contains__, tasks):
        for name, share in (("no tab", 0.99), ("a tab", 0.95)):
            what = f"training {short_name(task)} with a viewer and {name}"
            found.append(Target(f"viewer {name} {task}", what, "no viewer", share, _SHARE))
    return found


def _cpu_steps() -> list[Target]:
    return [
        Target(f"step {ANT}", "a step of Ant", "`mujoco.batch` alone", 0.8, _SHARE),
        Target("gymnasium", "a step of Ant with RK4", "Ant-v5's faster vector env", 2, _TIMES),
    ]


def _start_and_scaling(task: str, seconds: float) -> list[Target]:
    name = short_name(task)
    what = f"a second start of {name}"
    found = [Target(f"start {task}", what, "", seconds, "{} s", at_most=True)]
    for quantity in ("time", "memory"):
        key = f"{quantity} growth {task}"
        what = f"the steepest growth of {name}'s {quantity}"
        wording = "an exponent of {}"
        found.append(Target(key, what, "the number of envs", _STEEPEST, wording, at_most=True))
    return found


def _hardware(device: torch.device) -> dict[str, Any]:
    gpu = device_model(device) if device.type == "cuda" else None
    cpu = device_model(CPU).removeprefix("a CPU, ")
    return {"gpu": gpu, "cpu": cpu, "cores": usable_cores(), "os": platform.platform()}
