"""Files that are written whole or not at all, and that say what they are and when they are hurt."""

import json
import os
import secrets
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from simstate.scene.importing.files import PathLike

Arrays = dict[str, np.ndarray]


class DamagedFileError(ValueError):
    def __init__(self, path: Path, kind: str, cause: object) -> None:
        super().__init__(f"{path} is truncated or damaged, or is no simstate {kind}: {cause}")


@dataclass(frozen=True)
class Format:
    """Each of `migrations` changes a file's `about` from one version to the next, from 1 on."""

    kind: str
    migrations: Sequence[Callable[[Any], None]]

    @property
    def version(self) -> int:
        """The newest, which is the one written."""
        return len(self.migrations) + 1

    @property
    def header(self) -> dict[str, str]:
        return {"format": f"simstate {self.kind}", "format_version": str(self.version)}

    def check(self, path: Path, header: Mapping[str, Any]) -> None:
        if (found := header.get("format")) != self.header["format"]:
            what = f"a {found}" if str(found).startswith("simstate ") else "something else"
            raise ValueError(f"{path} is not a simstate {self.kind}, but {what}")
        version = str(header.get("format_version"))
        if not version.isdecimal() or not int(version):
            raise DamagedFileError(path, self.kind, f"its format version is {version!r}")
        if int(version) > self.version:
            raise ValueError(
                f"{path} has the newer format version {version}, and this simstate reads up to "
                f"{self.version}; upgrade simstate"
            )

    def migrate(self, header: Mapping[str, Any], about: Any) -> Any:
        """Brings `about` up to the newest version. The `header` must have passed `check`."""
        for migration in self.migrations[int(header["format_version"]) - 1 :]:
            migration(about)
        return about

    def save(self, path: PathLike, arrays: Mapping[str, np.ndarray], about: Any) -> None:
        """A safetensors file, with `about` as JSON in its metadata."""
        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        text = json.dumps(about)
        sums = [zlib.crc32(text.encode()), {name: _checksum(a) for name, a in arrays.items()}]
        metadata = {**self.header, "about": text, "checksums": json.dumps(sums)}
        with replacing(path) as draft:
            draft.write_bytes(safetensors.numpy.save(arrays, metadata))

    def load(
        self, path: PathLike, prefix: str = "", decode: Callable[[Any, Arrays], Any] | None = None
    ) -> tuple[Arrays, Any]:
        """The arrays whose names start with `prefix`, and `about`, decoded and then migrated."""
        path = Path(path)
        if not path.is_file():
            folder = ": it is a folder" if path.is_dir() else ""
            raise FileNotFoundError(f"there is no {self.kind} file {path}{folder}")
        with self.reading(path), safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            self.check(path, metadata)
            of_about, of_arrays = json.loads(metadata["checksums"])
            if zlib.crc32(metadata["about"].encode()) != of_about:
                raise DamagedFileError(path, self.kind, "its metadata fails its checksum")
            arrays = {name: file.get_tensor(name) for name in of_arrays if name.startswith(prefix)}
            for name, array in arrays.items():
                if _checksum(array) != of_arrays[name]:
                    raise DamagedFileError(path, self.kind, f"{name!r} fails its checksum")
            about = json.loads(metadata["about"])
            return arrays, self.migrate(
                metadata, about if decode is None else decode(about, arrays)
            )

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Gives one error for all that malformed content can raise."""
        try:
            yield
        except KeyError as error:
            raise DamagedFileError(path, self.kind, f"it lacks {error}") from error
        except (
            SafetensorError,
            json.JSONDecodeError,
            UnicodeError,
            TypeError,
            AttributeError,
        ) as error:
            raise DamagedFileError(path, self.kind, error) from error


def check_destination(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a hidden file to write, which takes the place of `path` if all goes well."""
    path = Path(path)
    check_destination(path)
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    """Those that a killed `replacing` left."""
    for draft in folder.glob(f".{'[0-9a-f]' * 16}.partial"):
        draft.unlink(missing_ok=True)


def with_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    return {prefix + name: array for name, array in arrays.items()}


def under(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    """Undoes `with_prefix`, and drops the other arrays."""
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.tobytes(), zlib.crc32(f"{array.dtype.name}{array.shape}".encode()))
