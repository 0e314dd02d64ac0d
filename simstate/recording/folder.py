"""A recording on disk: a manifest in JSON, and numbered chunks."""

import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from simstate.recording.setup import Setup
from simstate.scene.provenance import Provenance
from simstate.storage.files import DRAFTS, Arrays, PathLike, reworded, writing
from simstate.storage.formats import RECORDING
from simstate.storage.lock import LOCK_FILE, FolderGoneError, FolderLock

MANIFEST = "recording.json"


@dataclass(frozen=True)
class Manifest:
    """What a recording says of itself in `recording.json`.

    Attributes:
        provenance: The task, model and engine that its states belong to.
        setup: What the run was made with.
        envs: The positions of the recorded envs in their batch.
        faults_only: Whether it holds only the episodes that had a fault.
        states: Whether it holds the state after each step.
        token: A random name that each chunk repeats, which tells it from another recording's.
        chunks: The number of chunks, or `None` until the recorder is closed.
        steps: The number of steps that the recorder had seen by then.
        holds_success: Whether its steps and runs have the column `success`.
        chains_observations: Whether it hashed its observations in the way of its states.
    """

    provenance: Provenance
    setup: Setup
    envs: list[int]
    faults_only: bool
    states: bool
    token: str
    chunks: int | None = None
    steps: int | None = None
    holds_success: bool = True
    chains_observations: bool = False


class FolderWriter:
    """The writer of a recording into a new or empty folder, which it holds until `release`."""

    def __init__(
        self,
        path: PathLike,
        provenance: Provenance,
        setup: Setup,
        envs: list[int],
        faults_only: bool,
        states: bool,
    ) -> None:
        token = secrets.token_hex(8)
        self._manifest = Manifest(provenance, setup, envs, faults_only, states, token)
        _check_empty(Path(path))  # so that no lock file is left in a folder of the user's
        self._lock = FolderLock(Path(path), "recording")
        try:
            _check_empty(Path(path))  # another writer may have come and gone
            self._write_manifest(self._manifest)
        except BaseException:
            self._lock.release()
            raise

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the one that began the recording."""
        return self._lock.is_inherited

    def check(self) -> None:
        """Raise unless the folder still holds the recording that this process began."""
        self._lock.check()
        path = self._lock.path / MANIFEST
        if not path.exists() or self._manifest.token.encode() not in path.read_bytes():
            raise FolderGoneError(
                f"the recording in {self._lock.path} was deleted or replaced, so nothing more is "
                "written there"
            )

    def add(self, index: int, chunk: Arrays, times: range) -> None:
        """Write the chunk of this number, which covers the steps `times` of the recorder."""
        path = _chunk_path(self._lock.path, index)
        metadata = _identity(self._manifest, index) | {"times": [times.start, times.stop]}
        with writing(path):
            content = RECORDING.to_bytes(chunk, metadata)
        with self._guarded_write():
            self._lock.write(path, content)

    def finish(self, chunks: int, steps: int) -> None:
        """Mark the recording as closed, with its numbers of chunks and steps."""
        with self._guarded_write():
            self._write_manifest(replace(self._manifest, chunks=chunks, steps=steps))
        self._lock.remove_drafts()

    def release(self) -> None:
        """Let go of the folder. Its manifest keeps other writers out, so the lock file goes."""
        self._lock.release()
        with suppress(OSError):
            self.check()
            (self._lock.path / LOCK_FILE).unlink()

    def _write_manifest(self, manifest: Manifest) -> None:
        path = self._lock.path / MANIFEST
        with writing(path):
            fields = asdict(manifest)
            fields = {"origin": fields.pop("provenance"), **fields}  # as the format names it
            text = json.dumps(RECORDING.header | fields, indent=1, allow_nan=False)
        self._lock.write(path, text.encode())

    @contextmanager
    def _guarded_write(self) -> Iterator[None]:
        """Check the folder before a write, and add to its error that it can be tried again."""
        self.check()
        try:
            yield
        except FolderGoneError:
            raise
        except OSError as error:
            advice = "The earlier chunks are whole, and another flush() or close() writes the rest"
            raise reworded(error, f"{error}. {advice}") from error


def read_manifest(folder: Path) -> Manifest:
    """Read and check a recording's manifest, and migrate one of an older release."""
    path = folder / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(
            f"{folder} is no recording: give a Recorder's folder, which holds {MANIFEST}"
        )
    with RECORDING.reading(path):
        fields = json.loads(path.read_bytes())
        RECORDING.check(path, fields)
        RECORDING.migrate(fields, fields)
        fields = {name: value for name, value in fields.items() if name not in RECORDING.header}
        provenance = Provenance(**fields.pop("origin"))
        setup = Setup(**fields.pop("setup"))
        manifest = Manifest(provenance, setup, **fields)
        manifest.setup.env_options()  # raises if one cannot be decoded
        if not isinstance(manifest.chunks, int | None):
            raise TypeError(f"its number of chunks is {manifest.chunks!r}")
        return manifest


def count_chunks(folder: Path, manifest: Manifest) -> int:
    """Return how many chunks were written. In an unclosed recording the highest number tells."""
    if manifest.chunks is not None:
        return manifest.chunks
    numbers = (path.stem.removeprefix("chunk-") for path in folder.glob("chunk-*.safetensors"))
    return max((int(number) + 1 for number in numbers if number.isdecimal()), default=0)


def read_chunk(folder: Path, manifest: Manifest, index: int) -> tuple[Arrays, range | None]:
    """Return a chunk, and the times that it covers if the file says so."""
    path = _chunk_path(folder, index)
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing")
    arrays, metadata = RECORDING.load(path)
    times = metadata.pop("times", None)
    if metadata != _identity(manifest, index):
        raise ValueError(f"{path} belongs to another recording, or to another place in this one")
    return arrays, None if times is None else range(*times)


def _check_empty(path: Path) -> None:
    """Raise unless `path` is free or an empty folder.

    The lock file and drafts of a writer that never got to its manifest do not count.
    """
    if path.exists() and (
        not path.is_dir() or set(path.iterdir()) - {path / LOCK_FILE, *path.glob(DRAFTS)}
    ):
        raise FileExistsError(f"{path} already exists; record into a new or empty folder")


def _identity(manifest: Manifest, index: int) -> dict[str, object]:
    """Return what a chunk's file says of the recording and the place that it belongs to."""
    return {"recording": manifest.token, "chunk": index}


def _chunk_path(folder: Path, index: int) -> Path:
    return folder / f"chunk-{index:06d}.safetensors"
