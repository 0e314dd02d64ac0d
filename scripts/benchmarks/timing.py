"""Clocks that wait for the device, and variants that take turns."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch

K = TypeVar("K")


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


def take_turns(
    clocks: Mapping[K, Callable[[], float]], repeats: int, turns: int = 1
) -> dict[K, list[float]]:
    """Each clock's seconds in each repeat, summed over its turns. One more repeat warms up."""
    seconds = {name: [0.0] * (repeats + 1) for name in clocks}
    for repeat in range(repeats + 1):
        for _ in range(turns):
            for name, clock in clocks.items():
                seconds[name][repeat] += clock()
    return {name: readings[1:] for name, readings in seconds.items()}


def check_equal(first: torch.Tensor, second: torch.Tensor, what: str) -> None:
    if not torch.equal(first, second):
        raise AssertionError(f"{what} gave another result than its baseline")
