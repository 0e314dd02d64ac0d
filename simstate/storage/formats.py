"""Defines the formats of stored files, each with a step from every released version to the next.

A file says what it is, and has checksums that show when it is damaged.
"""

import csv
import io
import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from simstate.storage.files import Arrays, PathLike, write_file, writing


class DamagedFileError(ValueError):
    """The error for a file that is cut off, corrupted, or not of the expected structure."""

    def __init__(self, path: Path, kind: str, cause: object) -> None:
        super().__init__(f"{path} is truncated or damaged, or is no simstate {kind}: {cause}")


@dataclass(frozen=True)
class Format:
    """A kind of stored file, which holds named arrays and JSON metadata.

    Attributes:
        kind: What files and errors call it, such as "snapshot".
        migrations: Functions that each change a file's metadata in place from one version to the
            next, from version 1 on.
    """

    kind: str
    migrations: Sequence[Callable[[Any], None]]

    @property
    def version(self) -> int:
        """The newest version, which is the one that is written."""
        return len(self.migrations) + 1

    @property
    def header(self) -> dict[str, str]:
        """The entries by which a file states its format and version."""
        return {"format": f"simstate {self.kind}", "format_version": str(self.version)}

    def check(self, path: Path, header: Mapping[str, Any]) -> None:
        """Raise unless a file's header states this format, in a version that can be read."""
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

    def migrate(self, header: Mapping[str, Any], metadata: Any) -> Any:
        """Bring `metadata` up to the newest version in place, and return it.

        The `header` must have passed `check`.
        """
        for migration in self.migrations[int(header["format_version"]) - 1 :]:
            migration(metadata)
        return metadata

    def to_bytes(self, arrays: Mapping[str, np.ndarray], metadata: Any) -> bytes:
        """Return the content of a safetensors file with `metadata` as JSON in its header."""
        arrays = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        text = json.dumps(metadata, allow_nan=False)
        sums = [zlib.crc32(text.encode()), {name: _checksum(a) for name, a in arrays.items()}]
        header = {**self.header, "about": text, "checksums": json.dumps(sums)}
        return safetensors.numpy.save(arrays, header)

    def save(self, path: PathLike, arrays: Mapping[str, np.ndarray], metadata: Any) -> None:
        """Write a file of this format, whole or not at all."""
        with writing(path):
            content = self.to_bytes(arrays, metadata)
        write_file(path, content)

    def load(
        self, path: PathLike, prefix: str = "", decode: Callable[[Any, Arrays], Any] | None = None
    ) -> tuple[Arrays, Any]:
        """Read and check a file, and return its arrays and its metadata in the newest version.

        Args:
            path: The file.
            prefix: The start of the names of the arrays to read. By default all are read.
            decode: A function of the metadata and the arrays, which returns the metadata to
                migrate.
        """
        path = Path(path)
        if not path.is_file():
            folder = ": it is a folder" if path.is_dir() else ""
            raise FileNotFoundError(f"there is no {self.kind} file {path}{folder}")
        with self.reading(path), safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            self.check(path, header)
            metadata_sum, array_sums = json.loads(header["checksums"])
            if zlib.crc32(header["about"].encode()) != metadata_sum:
                raise DamagedFileError(path, self.kind, "its metadata fails its checksum")
            arrays = {name: file.get_tensor(name) for name in array_sums if name.startswith(prefix)}
            for name, array in arrays.items():
                if _checksum(array) != array_sums[name]:
                    raise DamagedFileError(path, self.kind, f"{name!r} fails its checksum")
            metadata = json.loads(header["about"])
            if decode is not None:
                metadata = decode(metadata, arrays)
            return arrays, self.migrate(header, metadata)

    @contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Turn all that malformed content can raise into a `DamagedFileError`."""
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


def _checksum(array: np.ndarray) -> int:
    """Return a CRC-32 of an array's dtype, shape and bytes."""
    return zlib.crc32(array.tobytes(), zlib.crc32(f"{array.dtype.name}{array.shape}".encode()))


def _snapshot_to_2(metadata: dict[str, Any]) -> None:
    metadata["origin"]["corrections"] = []


def _recording_to_2(metadata: dict[str, Any]) -> None:
    if "origin" in metadata:  # a chunk's metadata has none
        _snapshot_to_2(metadata)
        _drop_own_on_fault(metadata["setup"]["options"])


def _recording_to_3(metadata: dict[str, Any]) -> None:
    if "origin" in metadata:
        metadata |= {"holds_success": False, "chains_observations": True}


def _recording_to_4(metadata: dict[str, Any]) -> None:
    """Change nothing. Version 4 only adds columns, for `Dict` actions and for agents."""


def _checkpoint_to_2(metadata: dict[str, Any]) -> None:
    for rank in metadata["ranks"]:
        _snapshot_to_2(rank["about"])
    _drop_own_on_fault(metadata["plan"]["options"])
    metadata["curve"] = _quote_carriage_returns(metadata["curve"])


def _checkpoint_to_3(metadata: dict[str, Any]) -> None:
    """Say that each network sees every group, and that nothing else is known of them."""
    metadata["networks"] = {
        "obs_groups": None,
        "obs_shapes": {},
        "num_actions": None,
        "configs": {},
    }


def _checkpoint_to_4(metadata: dict[str, Any]) -> None:
    """Say that nothing is known of the env around the policy."""
    metadata["interface"] = None


def _quote_carriage_returns(table: str) -> str:
    """Quote the carriage returns in a version 1 CSV table, whose rows end in a line feed."""
    escaped = table.replace("\\", "\\\\").replace("\r", "\\\r")
    text = io.StringIO()
    csv.writer(text).writerows(csv.reader(io.StringIO(escaped), escapechar="\\"))
    return text.getvalue()


def _drop_own_on_fault(options: dict[str, Any]) -> None:
    """Drop a task's own option named `on_fault`, which the env would take for its own."""
    if options.get("on_fault") not in ("warn", "raise", "ignore"):
        options.pop("on_fault", None)


SNAPSHOT = Format("snapshot", (_snapshot_to_2,))
RECORDING = Format("recording", (_recording_to_2, _recording_to_3, _recording_to_4))
CHECKPOINT = Format("checkpoint", (_checkpoint_to_2, _checkpoint_to_3, _checkpoint_to_4))
