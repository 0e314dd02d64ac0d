"""Captures a whole step as one CUDA graph, or says which line of the task prevents it."""

import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import warp as wp

from simstate.compute.streams import CudaGraph
from simstate.vector.results import Transition

_LIBRARIES = (
    Path(__file__).parents[1],
    Path(torch.__file__).parent,
    Path(wp.__file__).parent,
    Path(contextmanager.__code__.co_filename),
)


def capture_step(
    step: Callable[[], Transition], device: torch.device, *, required: bool
) -> CudaGraph[Transition] | None:
    """Runs `step` twice and then captures it. If that fails: raises, or warns and gives `None`."""
    step()  # compiles kernels and uploads constants; an error here is the task's own
    try:
        with _no_waiting():  # a wait is found without a capture, which it would wreck
            step()
        return CudaGraph(device, step)
    except RuntimeError as error:
        problem = f"the step cannot be captured as a CUDA graph: {_blame(error)}"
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


def _blame(error: BaseException) -> str:
    """The innermost line of task code behind `error`, or behind the error that it followed."""
    while error.__context__ is not None and not _task_frames(error):
        error = error.__context__
    cause = str(error).partition("\n")[0]
    for frame in _task_frames(error)[-1:]:
        return f"{frame.filename}:{frame.lineno}, `{frame.line}`: {cause}"
    return cause


def _task_frames(error: BaseException) -> list[traceback.FrameSummary]:
    return [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(Path(frame.filename).is_relative_to(library) for library in _LIBRARIES)
    ]
