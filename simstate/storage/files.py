"""Files that are written whole or not at all, and that say what they are and when they are hurt."""

import json
import os
import secrets
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

PathLike: TypeAlias = str | os.PathLike[str]
Arrays = dict[str, np.ndarray]
DRAFTS = f".{'[0-9a-f]' * 16}.partial"  # matches the hidden files that `write_file` fills first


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

    def to_bytes(self, arrays: Mapping[str, np.ndarray], about: Any) -> bytes:
        """Return the content of a safetensors file that has `about` as JSON in its metadata."""
        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        text = json.dumps(about, allow_nan=False)
        sums = [zlib.crc32(text.encode()), {name: _checksum(a) for name, a in arrays.items()}]
        metadata = {**self.header, "about": text, "checksums": json.dumps(sums)}
        return safetensors.numpy.save(arrays, metadata)

    def save(self, path: PathLike, arrays: Mapping[str, np.ndarray], about: Any) -> None:
        with writing(path):
            content = self.to_bytes(arrays, about)
        write_file(path, content)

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
    if path.exists() and not path.is_file():
        raise OSError(f"cannot write {path}: it is a device or a pipe, and not a regular file")


def write_file(
    path: PathLike, content: bytes, before_replacing: Callable[[], None] = lambda: None
) -> None:
    """Write a file whole, or else leave what was at `path` as it is.

    The content goes into a hidden draft, which then takes the file's place. `before_replacing` is
    called between the two, when the draft is safely on disk, and can raise to call the write off.
    """
    path = Path(path)
    check_destination(path)
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with writing(path):
            draft.write_bytes(content)
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
        before_replacing()
        with writing(path):
            draft.replace(path)
    finally:
        with suppress(OSError):  # it is gone, or a read-only disk refuses even to look for it
            draft.unlink()


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Make an error in encoding or writing a file's content say which file, and what is left."""

    def message(cause: object) -> str:
        left = "The earlier file is whole" if os.path.isfile(path) else "No part of it was written"
        return f"cannot write {path}: {cause}. {left}"

    try:
        yield
    except OSError as error:
        raise reworded(error, message(error.strerror or error)) from error
    except TypeError as error:
        raise TypeError(message(error)) from error
    except (ValueError, SafetensorError) as error:
        raise ValueError(message(error)) from error


def reworded(error: OSError, message: str) -> OSError:
    """Return an error with another message, and the same `errno` and built-in class."""
    new = type(OSError(error.errno, ""))(message)
    new.errno = error.errno
    return new


def with_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    return {prefix + name: array for name, array in arrays.items()}


def under(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    """Undoes `with_prefix`, and drops the other arrays."""
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.tobytes(), zlib.crc32(f"{array.dtype.name}{array.shape}".encode()))
