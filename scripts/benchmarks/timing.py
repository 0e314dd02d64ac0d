"""Clocks that wait for the device, and variants that take turns."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch

K = TypeVar("K")


def wait(device: torch.device) -> None:
    """Wait until the device has done all its queued work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def wall_seconds(work: Callable[[], object], device: torch.device) -> float:
    """Return the seconds that `work` takes, from an idle device until it is idle again."""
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
    """Return the `wall_seconds` of one `call` with each argument, and then of `last`."""

    def work() -> None:
        for argument in arguments:
            call(argument)
        if last is not None:
            last()

    return wall_seconds(work, device)


def take_turns(
    clocks: Mapping[K, Callable[[], float]], repeats: int, turns: int = 1
) -> dict[K, list[float]]:
    """Run some timed variants in alternation, so that they share any drift of the machine.

    Each clock does its work once, and returns the seconds that it took. A repeat has `turns` turns
    of each, and one more repeat comes first, as a warm-up.

    Returns:
        Each clock's seconds in each repeat, summed over its turns.
    """
    seconds = {name: [0.0] * (repeats + 1) for name in clocks}
    for repeat in range(repeats + 1):
        for _ in range(turns):
            for name, clock in clocks.items():
                seconds[name][repeat] += clock()
    return {name: readings[1:] for name, readings in seconds.items()}


def check_equal(first: torch.Tensor, second: torch.Tensor, what: str) -> None:
    """Raise if the result of `what` differs from its baseline's."""
    if not torch.equal(first, second):
        raise AssertionError(f"{what} gave another result than its baseline")


def graphed(read: Callable[[], object]) -> Callable[[], None]:
    """Capture a call as a CUDA graph, and return what replays that."""
    read()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        read()
    return graph.replay
