"""Shows a run's curve as it grows, in TensorBoard and in Weights & Biases."""

import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from simstate.compute.installation import needs_extra
from simstate.rl.batch import prefix_taken_names
from simstate.storage.files import writing
from simstate.train.curve import HASH, Curve
from simstate.train.folder import Folder


def require_logger(logger: str) -> None:
    """Raise, and say what to install, if a logger's library is missing."""
    if logger != "none":
        with needs_extra("--logger tensorboard", "rsl-rl"):
            import_module("tensorboard")
    if logger == "wandb":
        with needs_extra("--logger wandb", "wandb"):
            import_module("wandb")


class Logs:
    """The logs of one run, to which rank 0 adds each iteration. Use it as a context manager.

    Args:
        logger: The value of `--logger`. With "wandb" there are event files too.
        folder: The run's folder.
        about: The run's options, for Weights & Biases.
    """

    def __init__(self, logger: str, folder: Folder, about: Mapping[str, Any]) -> None:
        self._logger = logger
        self._folder = folder
        self._about = about
        self._events: _EventFile | None = None
        self._wandb: Any = None
        self._stack = ExitStack()

    def __enter__(self) -> "Logs":
        if self._logger == "wandb":
            self._wandb = self._stack.enter_context(_wandb_writer(self._folder.path.name))
            self._wandb.store_config({}, dict(self._about))
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def add(self, curve: Curve, seconds: float) -> None:
        """Log the last row of the curve, whose iteration took `seconds`."""
        if self._logger == "none":
            return
        step = len(curve)
        numbers = _numbers(curve.rows[-1])
        rate = {"steps_per_second": curve.env_steps_in_last / seconds}
        numbers |= prefix_taken_names(rate, "time/", taken=set(numbers))
        (self._events or self._open_events(curve)).add(step, numbers)
        if self._wandb is not None:
            for name, value in numbers.items():
                self._wandb.add_scalar(name, value, step)

    def _open_events(self, curve: Curve) -> "_EventFile":
        """Start a new event file. If the folder has none, it gets the earlier rows too."""
        earlier = [] if self._folder.event_files() else curve.rows[:-1]
        self._events = events = _EventFile(self._folder.new_event_file())
        self._stack.callback(events.close)
        events.restart(len(curve) - len(earlier))
        for step, row in enumerate(earlier, 1):
            events.add(step, _numbers(row))
        return events


class _EventFile:
    """A TensorBoard event file that stays open, so that it never follows its path elsewhere.

    torch's `SummaryWriter` opens the path anew at each write, which would put events into a folder
    that has replaced the run's.
    """

    def __init__(self, path: Path) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._path = path
        self._event: Any = Event
        with writing(path):
            self._records = RecordWriter(path.open("xb", buffering=0))
        self._write(file_version="brain.Event:2")

    def restart(self, step: int) -> None:
        """Have TensorBoard drop what a stopped run logged from `step` on, after its checkpoint."""
        self._write(step=step, session_log={"status": "START"})

    def add(self, step: int, numbers: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": x} for name, x in numbers.items()]
        self._write(step=step, summary={"value": values})

    def close(self) -> None:
        self._records.close()

    def _write(self, **fields: Any) -> None:
        with writing(self._path):
            self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())


@contextmanager
def _wandb_writer(name: str) -> Iterator[Any]:
    """Yield rsl-rl's writer for a run of this name, and tell it how the run ended."""
    from rsl_rl.utils.wandb_log_writer import WandbLogWriter

    project = os.environ.get("WANDB_PROJECT", "simstate")
    with tempfile.TemporaryDirectory() as scratch:
        # The writer names the run after its folder, where it also writes event files of its own.
        writer = WandbLogWriter(str(Path(scratch, name)), project)
        with closing(writer):
            try:
                yield writer
            except BaseException:
                writer.abort()
                raise
            writer.stop()


def _numbers(row: Mapping[str, str]) -> dict[str, float]:
    return {name: float(x) for name, x in row.items() if x and name not in ("iteration", HASH)}
