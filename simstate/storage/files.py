"""Writes files whole or not at all, and groups the arrays of a file by prefixes of their names."""

import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

import numpy as np
from safetensors import SafetensorError

PathLike: TypeAlias = str | os.PathLike[str]
Arrays = dict[str, np.ndarray]
DRAFTS = f".{'[0-9a-f]' * 16}.partial"  # matches the hidden files that `write_file` fills first


def check_destination(path: Path) -> None:
    """Raise if `path` has no folder, or is something other than a regular file."""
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
    """Return the arrays with `prefix` in front of each name."""
    return {prefix + name: array for name, array in arrays.items()}


def under(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    """Return the arrays whose names start with `prefix`, by the rest of their names."""
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}
