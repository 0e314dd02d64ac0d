"""A recording on disk: a manifest in JSON, and numbered chunks."""

import json
import secrets
import warnings
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from simstate.repro.recording import chunks
from simstate.repro.recording.setup import Setup
from simstate.scene.importing.files import PathLike
from simstate.scene.migrations.formats import RECORDING
from simstate.scene.origin import Origin
from simstate.scene.storage import Arrays, DamagedFileError, replacing, under

_MANIFEST = "recording.json"


@dataclass(frozen=True)
class Manifest:
    origin: Origin
    setup: Setup
    envs: list[int]
    faults_only: bool
    states: bool
    token: str  # each chunk repeats it
    chunks: int | None = None  # set when the recorder is closed


class FolderWriter:
    def __init__(
        self,
        path: PathLike,
        origin: Origin,
        setup: Setup,
        envs: list[int],
        faults_only: bool,
        states: bool,
    ) -> None:
        self._path, self._count = Path(path).absolute(), 0
        if self._path.exists() and (not self._path.is_dir() or any(self._path.iterdir())):
            raise FileExistsError(f"{path} already exists; record into a new or empty folder")
        self._path.mkdir(parents=True, exist_ok=True)
        self._manifest = Manifest(origin, setup, envs, faults_only, states, secrets.token_hex(8))
        self._write(self._manifest)

    def add(self, chunk: Arrays) -> None:
        about = _about(self._manifest, self._count)
        RECORDING.save(_chunk_path(self._path, self._count), chunk, about)
        self._count += 1

    def finish(self) -> None:
        self._write(replace(self._manifest, chunks=self._count))

    def _write(self, manifest: Manifest) -> None:
        with replacing(self._path / _MANIFEST) as draft:
            draft.write_text(json.dumps(RECORDING.header | asdict(manifest), indent=1), "utf-8")


class Recording:
    """Opening it reads the manifest and each chunk's runs. It imports and runs nothing."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.manifest = _read_manifest(self.path)
        count = self.manifest.chunks
        if count is None:
            count = len(list(self.path.glob("chunk-*.safetensors")))
        self._runs: list[Arrays] = []
        for index in range(count):
            try:
                self._runs.append(under("runs/", self._load(index, "runs/")))
            except DamagedFileError as error:
                if self.manifest.chunks is not None or index < count - 1:
                    raise
                warnings.warn(f"{error}. The recording is read up to that chunk.", stacklevel=2)

    def takes(self) -> Arrays:
        """The columns of `runs`, with one row for each take, ordered by env and time."""
        if not self._runs:
            return {}
        runs = {name: np.concatenate([x[name] for x in self._runs]) for name in self._runs[0]}
        order = np.lexsort((runs["take"], runs["env"]))
        runs = {name: column[order] for name, column in runs.items()}
        first = np.flatnonzero(np.diff(runs["env"], prepend=-1) | np.diff(runs["take"], prepend=-1))
        last = np.append(first[1:], len(order)) - 1
        takes = {name: column[last] for name, column in runs.items()}
        sums = {name: np.add.reduceat(runs[name], first) for name in ("length", "reward")}
        return takes | sums | {"step": runs["step"][first]}

    def read(self, env: int, take: int) -> Arrays:
        masks = ((runs["env"] == env) & (runs["take"] == take) for runs in self._runs)
        return chunks.join(
            [chunks.select(self._load(i), mask) for i, mask in enumerate(masks) if mask.any()]
        )

    def _load(self, index: int, prefix: str = "") -> Arrays:
        path = _chunk_path(self.path, index)
        if not path.exists():
            raise FileNotFoundError(f"the recording is incomplete: {path} is missing")
        arrays, about = RECORDING.load(path, prefix)
        if about != _about(self.manifest, index):
            raise ValueError(
                f"{path} belongs to another recording, or to another place in this one"
            )
        return arrays


def _about(manifest: Manifest, index: int) -> dict[str, object]:
    return {"recording": manifest.token, "chunk": index}


def _chunk_path(folder: Path, index: int) -> Path:
    return folder / f"chunk-{index:06d}.safetensors"


def _read_manifest(folder: Path) -> Manifest:
    path = folder / _MANIFEST
    if not path.is_file():
        raise FileNotFoundError(
            f"{folder} is no recording: give a Recorder's folder, which holds {_MANIFEST}"
        )
    with RECORDING.reading(path):
        fields = json.loads(path.read_text("utf-8"))
        RECORDING.check(path, fields)
        RECORDING.migrate(fields, fields)
        fields = {name: value for name, value in fields.items() if name not in RECORDING.header}
        origin, setup = Origin(**fields.pop("origin")), Setup(**fields.pop("setup"))
        manifest = Manifest(origin, setup, **fields)
        manifest.setup.env_options()
        return manifest
