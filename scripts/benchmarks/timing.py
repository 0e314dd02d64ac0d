"""Clocks that wait for the device, and the summary of repeated readings."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def wall_seconds(work: Callable[[], object], device: torch.device) -> float:
    """From an idle device until it is idle again, Python included."""
    wait(device)
    start = time.perf_counter()
    work()
    wait(device)
    return time.perf_counter() - start


def seconds_over(
    call: Callable[[Any], object],
    arguments: Iterable[Any],
    device: torch.device,
    last: Callable[[], object] | None = None,
) -> float:
    """`wall_seconds` of a call with each argument, and then of `last`."""

    def work() -> None:
        for argument in arguments:
            call(argument)
        if last is not None:
            last()

    return wall_seconds(work, device)


def summary(readings: Sequence[float], digits: int = 0) -> str:
    """The median, then the smallest and largest."""
    median, low, high = (f"{pick(readings):,.{digits}f}" for pick in (statistics.median, min, max))
    return f"{median} ({low} to {high})"
