"""A run's folder. The checkpoint is the run: every other file can be written again from it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from simstate.scene.storage import remove_drafts, replacing
from simstate.train.checkpoint import Checkpoint, weights_hash


class Folder:
    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"--out must be a folder, but {path} is a file")
        self.path = path
        self.checkpoint, self.manifest = path / "checkpoint.safetensors", path / "manifest.json"
        self.curve, self.picture = path / "curve.csv", path / "curve.png"
        self.evaluation, self.video = path / "evaluation.json", path / "play.mp4"
        self._derived = (self.manifest, self.curve, self.picture, self.evaluation, self.video)

    @property
    def has_run(self) -> bool:
        return any(file.exists() for file in (self.checkpoint, *self._derived))

    def check_free(self) -> None:
        if self.has_run:
            raise FileExistsError(
                f"{self.path} already holds a run; go on with --resume, replace it with "
                "--overwrite, or give another --out"
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder. The lock ends with its process, however that ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise BlockingIOError(f"another process is training in {self.path}") from None
        with lock:
            remove_drafts(self.path)
            yield

    def load(self) -> Checkpoint:
        return Checkpoint.load(self.checkpoint)

    def save(self, checkpoint: Checkpoint, about: dict[str, Any]) -> None:
        checkpoint.save(self.checkpoint)
        if not checkpoint.curve:  # what is there is of the run that this one replaces
            for file in self._derived:
                file.unlink(missing_ok=True)
        write_text(self.curve, checkpoint.curve.to_csv())
        progress = {"iterations_done": len(checkpoint.curve), "seconds": checkpoint.seconds}
        manifest = {**asdict(checkpoint.plan), **about, "conditions": checkpoint.conditions}
        manifest |= {**progress, "weights_sha256": weights_hash(checkpoint.learner)}
        write_json(self.manifest, manifest)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, default=str) + "\n")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_bytes(text.encode())
