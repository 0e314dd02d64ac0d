"""A masked pose write, beside the indexed write that it replaces."""

from collections.abc import Callable
from functools import partial
from statistics import median

import torch

import simstate as ss
from benchmarks.timing import summary, wall_seconds

BODIES = 8
INPUT_SETS = 16
# Takes a pose per env, the mask, and the selected rows alone, which the baseline gets ready-made.
Write = Callable[[ss.Pose, torch.Tensor, torch.Tensor], None]


def measure_setters(num_envs: int, device: torch.device, calls: int, repeats: int) -> None:
    """Each call gets other tensors than the last, with 5% of the mask true."""
    rng = ss.Random(0, num_envs, device=device)
    inputs = []
    for i in range(INPUT_SETS):
        poses, mask = rng.normal(f"pose {i}", shape=7), rng.bernoulli(f"mask {i}", 0.05)
        inputs.append((ss.Pose.from_raw(poses), mask, poses[mask]))
    writes, results = _writes(num_envs, device)

    def run(write: Write) -> None:
        for call in range(calls):
            write(*inputs[call % INPUT_SETS])

    readings: dict[tuple[str, bool], list[float]] = {}
    for _ in range(repeats + 1):  # the first is the warm-up
        for flag in (False, True):
            torch.use_deterministic_algorithms(flag)
            for name, write in writes.items():
                seconds = wall_seconds(partial(run, write), device)
                readings.setdefault((name, flag), []).append(seconds / calls * 1e6)
    torch.use_deterministic_algorithms(False)
    first, *others = (result() for result in results)
    if not all(torch.equal(first, other) for other in others):
        raise AssertionError("the writes under comparison gave different results")

    print("\n| pose write, µs a call | plain | speed-up | deterministic flag | speed-up |")
    print("|---|---|---|---|---|")
    baseline = next(iter(writes))
    for name in writes:
        cells = [name]
        for flag in (False, True):
            own = readings[name, flag][1:]
            cells += [summary(own, 1), f"{median(readings[baseline, flag][1:]) / median(own):.1f}"]
        print(f"| {' | '.join(cells)} |")


def _writes(
    num_envs: int, device: torch.device
) -> tuple[dict[str, Write], list[Callable[[], torch.Tensor]]]:
    """The baseline first; and for each, a function that reads the poses back."""
    buffer = torch.zeros(num_envs * BODIES, 13, device=device)
    buffer[:, 3] = 1
    rows = torch.arange(num_envs, device=device) * BODIES

    def indexed(pose: ss.Pose, mask: torch.Tensor, selected: torch.Tensor) -> None:
        buffer[rows[mask], :7] = selected

    def add(backend: str) -> None:
        builder = ss.SceneBuilder()
        actors = [builder.add_sphere(f"ball{i}", 0.1) for i in range(BODIES)]
        builder.build(num_envs, device=device, backend=backend)
        actor = actors[0]
        writes[f"`set_pose`, {backend}"] = lambda pose, mask, _: actor.set_pose(pose, mask=mask)
        results.append(lambda: actor.pose.raw_pose)

    writes: dict[str, Write] = {"`buffer[rows[mask], :7] = pose`": indexed}
    results = [lambda: buffer[rows, :7]]
    add("warp")
    add("torch")
    return writes, results
