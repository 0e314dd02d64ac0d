"""Captures a whole step as one CUDA graph, or says which line of the task prevents it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch

from simstate.compute.copies import Copier
from simstate.compute.streams import CudaGraph
from simstate.vector.results import Transition, map_tensors
from simstate.vector.task_code import TaskCode

T = TypeVar("T")


class Replay(Generic[T]):
    """Replays a graph, and gives copies of its results, which the next replay overwrites."""

    def __init__(self, graph: CudaGraph[T]) -> None:
        self._graph = graph
        tensors = list[torch.Tensor]()
        map_tensors(tensors.append, graph.result)
        self._copy = Copier(tensors)

    def __call__(self) -> T:
        result = self._graph.replay()
        copies = iter(self._copy())
        return map_tensors(lambda _: next(copies), result)


def capture_step(
    step: Callable[[], Transition], device: torch.device, code: TaskCode, *, required: bool
) -> Replay[Transition] | None:
    """Run `step` twice and then capture it. If that fails, raise, or warn and return `None`."""
    step()  # compiles kernels and uploads constants; an error here is the task's own
    try:
        with no_waiting():  # a wait is found without a capture, which it would wreck
            step()
        graph = CudaGraph(device, step)
    except RuntimeError as error:
        problem = f"the step cannot be captured as a CUDA graph: {code.locate(error)}"
        if required:
            raise RuntimeError(f"{problem}\nChange that line, or pass graph=False.") from error
    else:
        return Replay(graph)
    warnings.warn(
        f"{problem}\nThe task runs eagerly around captured physics, which gives the same results "
        "more slowly. Change that line, or pass graph=False to silence this.",
        stacklevel=2,
    )
    return None


@contextmanager
def no_waiting() -> Iterator[None]:
    """Make each of torch's calls that would wait for the GPU raise instead."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
