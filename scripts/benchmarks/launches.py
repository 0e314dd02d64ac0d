"""Finds where the GPU's time goes in a step, with torch's profiler."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise, product

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.options import Options, play, random_actions, short_name
from benchmarks.processes import run_isolated, wait_for_turn
from benchmarks.results import Readings, Row, Table
from benchmarks.timing import wait

PHYSICS = "physics"
CONSTANTS = "constants"
KINEMATICS = "kinematics for reads"
HAND_OVER = "hand-over"
BOOKKEEPING = "bookkeeping"
SETTERS = "setters, draws, frames"
TORCH = "torch ops"
GROUPS = (PHYSICS, TORCH, SETTERS, KINEMATICS, CONSTANTS, HAND_OVER, BOOKKEEPING)
_GROUP_OF_KERNEL = dict.fromkeys(("_push", "_pull", "_sum_forces", "_count"), HAND_OVER)
_GROUP_OF_KERNEL |= dict.fromkeys(("_check", "_conclude", "_restore", "_copy"), BOOKKEEPING)


def measure(options: Options) -> Iterator[Table]:
    """Profile a step of each task, as it is and compiled. On a CPU it does nothing."""
    if options.on_gpu:
        cases = product(options.tasks, (False, True))
        yield from run_isolated([partial(task_launches, *case, options) for case in cases])


def task_launches(task: str, compiles: bool, options: Options) -> Table:
    """Profile some steps of a task, and add up the time of each group of launches.

    A launch counts until the next one starts. The profiler itself slows each a little.
    """
    env = options.make(task, stagger=True, compile=compiles)
    actions = random_actions(env, options.steps + options.repeats + 1)
    env.reset(seed=0)
    play(env, actions[: options.steps])
    wait(options.device)
    wait_for_turn()
    with (
        warnings.catch_warnings(action="ignore"),
        profile(activities=[ProfilerActivity.CUDA]) as run,
    ):
        play(env, actions[options.steps :])
        wait(options.device)
    on_gpu = (event for event in run.events() if event.device_type == DeviceType.CUDA)
    launches = sorted((event.time_range.start, event.name) for event in on_gpu)
    groups = group_launches([name for _, name in launches])
    # A step ends with the copy of its results.
    ends = [i for i, (_, name) in enumerate(launches) if _kernel_name(name) == "_copy"]

    times: dict[str, list[float]] = defaultdict(list)
    for first, last in pairwise(ends):
        for group in GROUPS:
            own = (i for i in range(first, last) if groups[i] == group)
            times[group].append(sum(launches[i + 1][0] - launches[i][0] for i in own))
    counts = Counter(groups[ends[0] : ends[1]])
    row: Row = {"task": short_name(task) + ", compiled" * compiles}
    row |= {x: Readings(times[x], ",.0f") for x in GROUPS}
    row["launches of each"] = ", ".join(str(counts[group]) for group in GROUPS)
    return Table("Where a step's time goes, µs", [row])


def group_launches(names: Sequence[str]) -> list[str]:
    """Return the group of each launch, from their names in the order in which they ran.

    All from a push, or from kinematics that needed none, to the next pull is the engine's.
    """
    kernels = [_kernel_name(name) for name in names]
    groups = list[str]()
    pushed = None
    for i, kernel in enumerate(kernels):
        groups.append(_GROUP_OF_KERNEL.get(kernel, TORCH if kernel == names[i] else SETTERS))
        if (kernel == "_push" or kernel.startswith("_kinematics")) and pushed is None:
            pushed = i
        elif kernel.startswith("_pull") and pushed is not None:
            span = kernels[pushed : i + 1]
            groups[pushed:] = (
                _group_engine_step(span) if kernel == "_pull" else [KINEMATICS] * len(span)
            )
            pushed = None
    return groups


def _group_engine_step(kernels: list[str]) -> list[str]:
    """Return the groups of the kernels from a push to the pull after the physics.

    The constants that are derived beside the physics count as physics.
    """
    branches = [i for i, kernel in enumerate(kernels) if kernel.startswith("set_conditional")]
    derived = branches[0] if "_collect" in kernels and branches else -1
    return [
        _GROUP_OF_KERNEL.get(x, CONSTANTS if i <= derived else PHYSICS)
        for i, x in enumerate(kernels)
    ]


def _kernel_name(name: str) -> str:
    """Return a Warp kernel's name as its source has it, and any other name as it is."""
    return re.sub(r"_[0-9a-f]{8}_cuda_kernel_forward.*", "", name)
