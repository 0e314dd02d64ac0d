"""A run's folder. Its checkpoint is the run, and the other files follow from that."""

import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from simstate.storage.files import writing
from simstate.storage.lock import FolderGoneError, FolderLock
from simstate.train.checkpoint import Checkpoint, weights_hash
from simstate.train.curve import HASH, Curve

CHECKPOINT_FILE = "checkpoint.safetensors"
_EVENTS = "events.out.tfevents.{}.simstate"


class Folder:
    """The files of one run. Anyone may read them, but it must be `locked` to write them.

    Its path is resolved at once, so a later `chdir` or a changed link does not move the run.
    """

    _lock: FolderLock

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"--out must be a folder, but {path} is a file")
        path = path.resolve()
        self.path = path
        self.checkpoint = path / CHECKPOINT_FILE
        self.manifest = path / "manifest.json"
        self.curve = path / "curve.csv"
        self.picture = path / "curve.png"
        self.evaluation = path / "evaluation.json"
        self.video = path / "play.mp4"
        self.policy = path / "policy.onnx"
        results = (self.evaluation, self.video, self.policy)
        self._derived = (self.manifest, self.curve, self.picture, *results)
        self.saved: int | None = None  # the iterations in this run's checkpoint, once it has one

    @property
    def has_run(self) -> bool:
        """Whether any of a run's files exists."""
        return any(file.exists() for file in (self.checkpoint, *self._derived))

    def event_files(self) -> list[Path]:
        """Return the run's TensorBoard files, one for each time that it was started or resumed."""
        return sorted(self.path.glob(_EVENTS.format("*")))

    def new_event_file(self) -> Path:
        """Return the path for another TensorBoard file, which sorts after those so far."""
        self._lock.check()
        return self.path / _EVENTS.format(f"{time.time():017.6f}")

    def check_free(self) -> None:
        """Raise if the folder already holds a run."""
        if self.has_run:
            raise FileExistsError(
                f"{self.path} already holds a run; go on with --resume, replace it with "
                "--overwrite, or give another --out"
            )

    def check_holds(self, checkpoint: Checkpoint) -> None:
        """Raise unless the folder holds the run of `checkpoint`, which may have gone on since."""
        if not (self.checkpoint.exists() and self.load().continues(checkpoint)):
            raise FolderGoneError(
                f"the run in {self.path} was deleted or replaced meanwhile, so nothing more is "
                "written there"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder, and hold it. The lock ends with its process, however that ends."""
        self._lock = FolderLock(self.path, "training")
        try:
            yield
        finally:
            self._lock.release()

    def load(self) -> Checkpoint:
        """Read the folder's checkpoint."""
        return Checkpoint.load(self.checkpoint)

    def resume(self) -> Checkpoint:
        """Load the checkpoint, as that of the run which `save` will go on with."""
        checkpoint = self.load()
        self.saved = len(checkpoint.curve)
        return checkpoint

    def save(self, checkpoint: Checkpoint, metadata: dict[str, Any]) -> None:
        """Write the checkpoint, and then the curve and the manifest, which also gets `about`.

        A run's first checkpoint replaces any other run. That one's files go when the new checkpoint
        is on disk and before it takes its place, so the folder never holds files of both.
        Likewise an exported policy goes when newer weights come.
        One Ctrl-C does not leave that half done.
        """
        try:
            self._save(checkpoint, metadata)
        except KeyboardInterrupt:
            self._save(checkpoint, metadata)
            raise

    def _save(self, checkpoint: Checkpoint, metadata: dict[str, Any]) -> None:
        with writing(self.checkpoint):
            content = checkpoint.to_bytes()
        stale: tuple[Path, ...] = () if self.saved == len(checkpoint.curve) else (self.policy,)
        if self.saved is None:
            stale = (*self._derived, *self.event_files())
        self._lock.write(self.checkpoint, content, lambda: _remove(stale))
        self.saved = len(checkpoint.curve)
        self._write(self.curve, lambda: checkpoint.curve.to_csv(for_spreadsheets=True).encode())
        manifest = {
            **vars(checkpoint.plan),
            **metadata,
            "networks": vars(checkpoint.networks),
            "conditions": checkpoint.conditions,
            "iterations_done": self.saved,
            "seconds": checkpoint.seconds,
            HASH: weights_hash(checkpoint.learner),
        }
        self._write(self.manifest, lambda: to_json(manifest))

    def draw(self, curve: Curve, title: str) -> None:
        """Plot as much of the curve as the checkpoint holds."""
        if self.saved:
            self._write(self.picture, lambda: Curve(curve.rows[: self.saved]).draw(title))

    def save_policy(self, content: bytes) -> None:
        """Write the exported policy, which must be that of the checkpoint."""
        self._lock.write(self.policy, content)

    def _write(self, path: Path, make: Callable[[], bytes]) -> None:
        with writing(path):
            content = make()
        self._lock.write(path, content)


def to_json(value: Any) -> bytes:
    """Return strict JSON, for people and their tools. What JSON lacks, such as NaN, is a string."""
    return f"{json.dumps(_jsonable(value), indent=1, default=str, allow_nan=False)}\n".encode()


def _jsonable(value: Any) -> Any:
    """Return `value` with strings for its keys and for its floats that are not finite."""
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_jsonable, value))
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _remove(files: tuple[Path, ...]) -> None:
    for file in files:
        file.unlink(missing_ok=True)
