"""Captures a whole step as one CUDA graph, or says which line of the task prevents it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from simstate.compute.streams import CudaGraph
from simstate.vector.results import Transition
from simstate.vector.task_code import TaskCode


def capture_step(
    step: Callable[[], Transition], device: torch.device, code: TaskCode, *, required: bool
) -> CudaGraph[Transition] | None:
    """Runs `step` twice and then captures it. If that fails: raises, or warns and gives `None`."""
    step()  # compiles kernels and uploads constants; an error here is the task's own
    try:
        with _no_waiting():  # a wait is found without a capture, which it would wreck
            step()
        return CudaGraph(device, step)
    except RuntimeError as error:
        problem = f"the step cannot be captured as a CUDA graph: {code.locate(error)}"
        if required:
            raise RuntimeError(f"{problem}\nChange that line, or pass graph=False.") from error
    warnings.warn(
        f"{problem}\nThe task runs eagerly around captured physics, which gives the same results "
        "more slowly. Change that line, or pass graph=False to silence this.",
        stacklevel=2,
    )
    return None


@contextmanager
def _no_waiting() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
