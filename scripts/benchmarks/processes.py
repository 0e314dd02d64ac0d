"""Runs each measurement in a process of its own, because earlier graphs would slow it down.

Building an env takes longer than timing it. So a group of processes builds side by side, and then
they take turns: while one is timed, the others wait idle or have ended.
"""

import multiprocessing
import subprocess
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import warp as wp

from benchmarks.results import Table, failure
from simstate.compute.compiling import usable_cores

# Imported once, and inherited. None of them may start CUDA, which does not survive a fork.
_PRELOADED = ["torch", "warp", "mujoco", "mujoco_warp", "gymnasium"]
_LARGEST_GROUP = 12  # all of a group are on the device at once
_parent: Connection | None = None


def run_isolated(jobs: Sequence[partial[Table]], *, share_device: bool = True) -> Iterator[Table]:
    """Run each job in a process of its own, and yield their tables in order.

    A table comes after its process has ended, and before the next one's turn. Without
    `share_device`, no job starts before the last has ended.
    """
    size = min(max(usable_cores() - 2, 1), _LARGEST_GROUP) if share_device else 1
    for first in range(0, len(jobs), size):
        group = [_Worker(job) for job in jobs[first : first + size]]
        try:
            for worker in group:
                worker.receive()
            for worker in group:
                yield worker.finish()
        finally:
            for worker in group:
                worker.stop()


def wait_for_turn() -> None:
    """Wait until this job is the only one that runs.

    A job calls this once, between building and timing, with no work left on the device.
    """
    if _parent is not None:
        _parent.send(None)
        _parent.recv()


def output_of(command: Sequence[str], **keywords: Any) -> str:
    """Run a command and return its stdout, or raise with the end of its stderr."""
    done = subprocess.run(command, capture_output=True, text=True, **keywords)
    if done.returncode:
        raise RuntimeError(
            f"{command[0]} ended with code {done.returncode}:\n{done.stderr[-4000:]}"
        )
    return done.stdout


class _Worker:
    """The process of one job, which starts at once."""

    def __init__(self, job: partial[Table]) -> None:
        named = ", ".join(str(each) for each in job.args if isinstance(each, str | int))
        self._name = f"{job.func.__name__}({named})"
        self._table: Table | None = None
        context = _context()
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_work, args=(job, self._name, other_end))
        self._process.start()
        other_end.close()

    def receive(self) -> None:
        """Wait until the job asks for its turn, or ends."""
        try:
            self._table = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            self._table = failure(f"{self._name} died with code {self._process.exitcode}")
        if self._table is not None:
            self._process.join()

    def finish(self) -> Table:
        """Give the job its turn, and return its table."""
        while self._table is None:
            if self._process.is_alive():
                self._pipe.send(None)
            self.receive()
        return self._table

    def stop(self) -> None:
        """End the process, if it still runs."""
        if self._process.is_alive():
            self._process.kill()
        self._process.join()
        self._pipe.close()


def _context() -> Any:
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    return context


def _work(job: Callable[[], Table], name: str, parent: Connection) -> None:
    global _parent
    _parent = parent
    wp.config.log_level = wp.LOG_WARNING
    try:
        table = job()
    except Exception:
        table = failure(f"{name}: {traceback.format_exc()}")
    parent.send(table)
