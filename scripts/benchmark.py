"""Measures speeds, each beside its baseline, and memory, as Markdown tables and JSON."""

import argparse
import json
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path

from benchmarks import (
    arms,
    cameras,
    debugging,
    guarantee,
    gymnasium_ant,
    joints,
    launches,
    learning,
    memory,
    peers,
    planning,
    scaling,
    set_state,
    setters,
    start,
    steps,
    training,
    viewer,
    walking,
)
from benchmarks.options import TASKS, Options
from benchmarks.report import NUM_ENVS, STATE_ENVS, Report
from benchmarks.results import Table, failure, merged
from simstate.compute.options import resolve_device

Part = Callable[[Options], Iterator[Table]]
SPEED: dict[str, Part] = {
    "setters": setters.measure,
    "joints": joints.measure,
    "set_state": set_state.measure,
    "steps": steps.measure,
    "launches": launches.measure,
    "gymnasium": gymnasium_ant.measure,
    "start": start.measure_start,
    "scaling": scaling.measure,
    "peers": peers.measure,
}
PARTS: dict[str, Part] = SPEED | {
    "walking": walking.measure,
    "rough_peers": peers.measure_rough,
    "arms": arms.measure,
    "cameras": cameras.measure,
    "planning": planning.measure,
    "debugging": debugging.measure,
    "checks": debugging.measure_nan_checks,
    "building": start.measure_building,
    "verify": debugging.measure_verify,
    "training": training.measure,
    "viewer": viewer.measure,
    "memory": memory.measure,
    "guarantee": guarantee.measure,
    "compiling": start.measure_compiling,
    "learning": learning.measure,
    "baseline": learning.measure_baseline,
}
# The last four take hours on a CPU, or need --models.
DEFAULT_PARTS = list(PARTS)[:-4]
SIZES = [1, 16, 256, 1024, 4096, 16384, 65536]


def main(command: list[str] | None = None) -> int:
    """Run the parts that the command line names, and return 1 if any failed, or else 0."""
    parser = _parser()
    arguments = parser.parse_args(command)
    if arguments.redraw:
        data = json.loads(arguments.redraw.read_text(encoding="utf-8"))
        if not scaling.rows_of(data):
            parser.error(f"{arguments.redraw} holds no readings of the scaling part")
        _plot(data, arguments.redraw)
        return 0

    options = _options(arguments)
    report = Report(arguments.json or options.out / f"{options.device.type}.json", options)
    print(report.heading())
    print("Each cell is the median of the repeats, then their range.", flush=True)
    names = [x for name in arguments.parts for x in (SPEED if name == "speed" else [name])]
    failed = [name for name in dict.fromkeys(names) if not _run(name, options, report)]
    print(report.summary())
    print(f"\nEvery reading is in {report.path}.")
    if scaling.rows_of(report.data):
        _plot(report.data, report.path)
    if failed:
        print(f"These parts failed: {', '.join(failed)}.")
    return 1 if failed else 0


def _run(name: str, options: Options, report: Report) -> bool:
    """Run a part and print its tables, and return whether it succeeded.

    Each of its results is in the JSON as soon as it is known.
    """
    began = time.perf_counter()
    tables = []
    for table in _results(PARTS[name], options):
        tables.append(table)
        report.record(name, merged(tables), time.perf_counter() - began)
    print(*merged(tables), sep="\n")
    print(f"\n({name} took {time.perf_counter() - began:.0f} s)", flush=True)
    return not any(table.errors for table in tables)


def _results(part: Part, options: Options) -> Iterator[Table]:
    try:
        yield from part(options)
    except Exception:
        yield failure(traceback.format_exc())


def _plot(data: dict[str, object], json_path: Path) -> None:
    if not find_spec("matplotlib"):
        print("The plot needs matplotlib. Install it, and pass the JSON file to --redraw.")
        return
    scaling.draw(data, json_path.with_suffix(".png"))
    print(f"The plot is {json_path.with_suffix('.png')}.")


def _options(arguments: argparse.Namespace) -> Options:
    device = resolve_device(arguments.device)
    on_gpu = device.type == "cuda"
    values = {each.name: getattr(arguments, each.name) for each in fields(Options)}
    values["device"] = device
    values["num_envs"] = arguments.num_envs or NUM_ENVS[device.type]
    values["sizes"] = arguments.sizes or (SIZES if on_gpu else SIZES[:4])
    values["start_repeats"] = arguments.start_repeats or (1 if on_gpu else 3)
    return Options(**values)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    speed = f"speed stands for {', '.join(SPEED)}; default: all but the last four"
    add("--parts", nargs="+", choices=[*PARTS, "speed"], default=DEFAULT_PARTS, help=speed)
    add("--device", help="default: cuda where there is one")
    add("--engine", choices=["mujoco", "mujoco_warp"], help="default: the device's own")
    add("--num-envs", type=positive, help="default: 4096 on a GPU, 256 on a CPU")
    add("--tasks", nargs="+", default=TASKS)
    add("--models", nargs="+", default=[], metavar="FILE", help="for guarantee and compiling")
    add("--out", type=Path, default="runs/benchmark", help="for the JSON and learning's runs")
    add(
        "--json", type=Path, help="default: cuda.json or cpu.json in --out; the plot lies beside it"
    )
    add("--repeats", type=positive, default=5)
    add(
        "--steps", type=positive, default=200, help="timed steps in a repeat; all windows follow it"
    )
    add("--long-steps", type=positive, default=10_000, help="steps of the memory run")
    add(
        "--state-envs",
        type=positive,
        default=STATE_ENVS,
        help="envs of the large batch of set_state and joints",
    )
    add("--sizes", type=positive, nargs="+", help="of scaling; default: 1 to 65536, on a CPU 1024")
    add(
        "--start-repeats",
        type=positive,
        help="timed starts a task; default: 1 on a GPU, 3 on a CPU",
    )
    add("--mjlab-python", metavar="PATH", help="the Python of an environment that has mjlab")
    add("--redraw", type=Path, metavar="JSON", help="only draw the plot of an earlier run")
    return parser


def positive(text: str) -> int:
    """Parse a flag's value as an int of at least 1."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


if __name__ == "__main__":
    raise SystemExit(main())
