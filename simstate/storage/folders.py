"""Writes a folder of many files whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from simstate.storage.files import PathLike, reworded
from simstate.storage.lock import FolderLock


def check_new_folder(path: PathLike) -> None:
    """Raise unless `path` is free or an empty folder."""
    path = Path(path)
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} already exists; give a new or empty folder")
    if path.exists() and (path.is_mount() or path.samefile(".")):
        raise FileExistsError(f"{path} is in use, and cannot be replaced; name a new folder in it")


@contextmanager
def new_folder(path: PathLike, activity: str) -> Iterator[Path]:
    """Yield a hidden draft beside `path`, which takes that name once the block has ended well.

    An error deletes the draft. A process that is killed leaves it to the next writer to delete.

    Args:
        path: A new or empty folder.
        activity: What the writer does, for errors, as in "exporting".
    """
    check_new_folder(path)
    target = Path(path).resolve()
    lock = FolderLock(target.with_name(f".{target.name}.partial"), activity)
    draft = lock.path / "draft"
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            with file.open("r+b") as opened:
                os.fsync(opened.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        message = f"cannot write {path}: {error}. No part of it was written"
        raise reworded(error, message) from error
    finally:
        shutil.rmtree(lock.path, ignore_errors=True)
        lock.release()
