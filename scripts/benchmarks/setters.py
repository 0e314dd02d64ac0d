"""Times a masked pose write, beside the indexed write that it replaces, and beside Newton's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch
import warp as wp

import simstate as ss
from benchmarks.options import Options
from benchmarks.processes import run_isolated, wait_for_turn
from benchmarks.results import Readings, Row, Table, microseconds_each
from benchmarks.timing import check_equal, seconds_over, take_turns, wait, wall_seconds
from simstate.compute.streams import CudaGraph, warp_scope

BODIES = 8
INPUT_SETS = 16
SELECTED = 0.05
TURNS = 5  # of each variant in a repeat
WRITES_IN_A_GRAPH = 256
REPLAYS = 4
IDENTITY = (0, 0, 0, 1, 0, 0, 0)
INDEXED = "`buffer[rows[mask], :7] = pose`"
NEWTON = "Newton's `set_root_transforms`"
WARP = "`set_pose`, warp"
TORCH = "`set_pose`, torch"
EMPTY = "an empty Warp kernel"
Inputs = list[tuple[torch.Tensor, torch.Tensor]]  # a pose for each env, and a mask


@dataclass(frozen=True)
class Writer:
    """One way to write poses, or other values.

    Attributes:
        write: A function that writes one of `inputs`.
        inputs: Values and masks, ready-made in the form that `write` takes.
        read: A function that returns all that has been written.
    """

    write: Callable[[Any], object]
    inputs: list[Any]
    read: Callable[[], torch.Tensor]

    def write_all(self, rounds: int = 1) -> None:
        """Write each of the inputs in turn, `rounds` times over."""
        write = self.write
        for each in self.inputs * rounds:
            write(each)


def measure(options: Options) -> Iterator[Table]:
    """Time the writes eagerly, and on a GPU also inside a CUDA graph."""
    jobs = [eager_writes, captured_writes] if options.on_gpu else [eager_writes]
    return run_isolated([partial(job, options) for job in jobs])


def eager_writes(options: Options) -> Table:
    """Time each way to write, in calls that each get other tensors than the last."""
    inputs = _inputs(options)
    table = Table("An eager pose write to 5% of the envs, µs")
    writers = {INDEXED: _indexed(inputs), **_setters(inputs, options)}
    if find_spec("newton"):
        writers[NEWTON] = _newton(inputs)
        table.details["newton"] = version("newton")
    table.rows, plain, flagged = compare_eagerly(writers, options)
    table.measured = {
        "set_pose": plain[INDEXED].over(plain[WARP]),
        "set_pose deterministic": flagged[INDEXED].over(flagged[WARP]),
        "set_pose newton": "newton is not installed",
    }
    if NEWTON in writers:
        table.measured["set_pose newton"] = plain[NEWTON].over(plain[WARP])
    else:
        table.rows.append({"write": NEWTON, "plain": "not run"})
    return table


def captured_writes(options: Options) -> Table:
    """Time our writes in a graph that holds many, each with other tensors than the last."""
    inputs = _inputs(options)
    device = options.device
    setters = _setters(inputs, options)
    indexed = _indexed(inputs)
    empty = Writer(lambda _: wp.launch(_nothing, options.num_envs), inputs, indexed.read)
    graphs = {name: _capture(each, device) for name, each in {**setters, EMPTY: empty}.items()}
    indexed.write_all()
    everywhere = torch.ones_like(inputs[0][1])
    for setter in setters.values():  # so that the check sees what the graph wrote
        setter.write((ss.Pose.from_raw(_identities(inputs)), everywhere))
    wait(device)
    wait_for_turn()

    replays = range(REPLAYS)
    clocks = {name: partial(seconds_over, run, replays, device) for name, run in graphs.items()}
    seconds = take_turns(clocks, options.repeats, TURNS)
    _check({INDEXED: indexed, **setters}, device)
    writes = WRITES_IN_A_GRAPH * REPLAYS * TURNS
    times = {name: microseconds_each(writes, each, ".2f") for name, each in seconds.items()}
    rows: list[Row] = [{"launch": name, "µs": each} for name, each in times.items()]
    return Table("The same write inside a CUDA graph", rows, {"set_pose graph": times[WARP]})


def compare_eagerly(
    writers: dict[str, Writer], options: Options
) -> tuple[list[Row], dict[str, Readings], dict[str, Readings]]:
    """Check and time some writers, of which the first is the baseline.

    Returns:
        A row for each, and the microseconds of each without torch's deterministic flag and with it.
    """
    for writer in writers.values():
        writer.write_all()
    _check(writers, options.device)
    wait_for_turn()
    plain, flagged = _time_eagerly(writers, options)
    _check(writers, options.device)

    baseline = next(iter(writers))
    rows = []
    for name in writers:
        row: Row = {"write": name, "plain": plain[name]}
        row["speed-up"] = plain[baseline].over(plain[name])
        row["deterministic flag"] = flagged[name]
        row["speed-up under it"] = flagged[baseline].over(flagged[name])
        rows.append(row)
    return rows, plain, flagged


def _time_eagerly(writers: dict[str, Writer], options: Options) -> list[dict[str, Readings]]:
    """Return the microseconds of each write without torch's deterministic flag, and with it."""
    rounds = max(options.steps // 8, 1)

    def clock(name: str, flag: bool) -> float:
        torch.use_deterministic_algorithms(flag)
        return wall_seconds(partial(writers[name].write_all, rounds), options.device)

    flags = (False, True)
    clocks = {(name, flag): partial(clock, name, flag) for flag in flags for name in writers}
    seconds = take_turns(clocks, options.repeats, TURNS)
    calls = rounds * INPUT_SETS * TURNS
    torch.use_deterministic_algorithms(False)
    return [{x: microseconds_each(calls, seconds[x, flag]) for x in writers} for flag in flags]


def _capture(writer: Writer, device: torch.device) -> Callable[[object], None]:
    with warp_scope(device):
        writer.write_all()  # loads the kernels
    graph = CudaGraph(device, partial(writer.write_all, WRITES_IN_A_GRAPH // INPUT_SETS))
    return lambda _: graph.replay()


def _check(writers: dict[str, Writer], device: torch.device) -> None:
    wait(device)
    expected = next(iter(writers.values())).read()
    for name, writer in writers.items():
        check_equal(writer.read(), expected, name)


def _inputs(options: Options) -> Inputs:
    rng = ss.Random(0, options.num_envs, device=options.device)
    return [
        (
            ss.Pose(rng.normal(f"p {i}", shape=3), rng.yaw(f"q {i}")).raw_pose,
            rng.bernoulli(f"mask {i}", SELECTED),
        )
        for i in range(INPUT_SETS)
    ]


def _identities(inputs: Inputs) -> torch.Tensor:
    poses = inputs[0][0]
    return poses.new_tensor(IDENTITY).repeat(len(poses), 1)


def _indexed(inputs: Inputs) -> Writer:
    """Make the baseline, which indexes a plain tensor and gets the selected rows alone."""
    start = _identities(inputs)
    buffer = start.new_zeros(len(start) * BODIES, 13)
    rows = torch.arange(len(start), device=start.device) * BODIES
    buffer[rows, :7] = start

    def write(each: tuple[torch.Tensor, torch.Tensor]) -> None:
        buffer[rows[each[1]], :7] = each[0]

    return Writer(write, [(poses[mask], mask) for poses, mask in inputs], lambda: buffer[rows, :7])


def _setters(inputs: Inputs, options: Options) -> dict[str, Writer]:
    poses = [(ss.Pose.from_raw(raw), mask) for raw, mask in inputs]

    def setter(backend: str) -> Writer:
        builder = ss.SceneBuilder()
        ball, *_ = [builder.add_sphere(f"ball{i}", 0.1) for i in range(BODIES)]
        builder.build(options.num_envs, device=options.device, backend=backend)
        return Writer(lambda x: ball.set_pose(x[0], mask=x[1]), poses, lambda: ball.pose.raw_pose)

    return {WARP: setter("warp"), TORCH: setter("torch")}


def _newton(inputs: Inputs) -> Writer:
    """Make the writer for Newton, which gets Warp arrays.

    It copies bits, so the order of its quaternions does not matter.
    """
    newton = import_module("newton")
    start = _identities(inputs)
    ball = newton.ModelBuilder()
    worlds = newton.ModelBuilder()
    ball.add_body(mass=1.0, inertia=wp.diag(wp.vec3(1.0)))
    worlds.replicate(ball, len(start))
    model = worlds.finalize(device=str(start.device))
    state = model.state()
    view = newton.selection.ArticulationView(model, "*")
    wait(start.device)  # Newton works on Warp's own stream
    poses = wp.to_torch(state.joint_q).view(-1, 7).copy_(start)
    wait(start.device)
    arrays = [(wp.from_torch(x[:, None], wp.transform), wp.from_torch(mask)) for x, mask in inputs]
    return Writer(lambda x: view.set_root_transforms(state, x[0], mask=x[1]), arrays, lambda: poses)


@wp.kernel(enable_backward=False)
def _nothing() -> None:
    pass
