"""Gives a folder to one writer, and keeps that writer out of any folder that takes its place."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from simstate.storage.files import DRAFTS, reworded, write_file

LOCK_FILE = ".lock"


class FolderGoneError(FileNotFoundError):
    """The error for a folder that a writer began in, and that is no longer at its path."""


class FolderLock:
    """A lock on a folder, which it makes if need be and holds until `release` or the process ends.

    The folder is known by its lock file. That file stays open, so no other can get its inode, and a
    folder that was made again under the same name is told apart.

    Args:
        path: The folder.
        activity: What the holder does, for errors, as in "training".
    """

    def __init__(self, path: Path, activity: str) -> None:
        self.path = path.resolve()
        self._activity = activity
        self._process = os.getpid()
        self._file = self.path / LOCK_FILE
        self._lock = FileLock(self._file, thread_local=False)
        with self._taking():
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=0)
            self._identity = self._file.stat()
            self.remove_drafts()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the one that holds the lock."""
        return os.getpid() != self._process

    def check(self) -> None:
        """Raise unless the folder at `path` is the one that this process locked."""
        if self.is_inherited:
            raise RuntimeError(f"only the process that began {self._activity} writes {self.path}")
        if not self._is_in_place():
            raise FolderGoneError(
                f"{self.path} was deleted, moved or replaced after {self._activity} began, so "
                "nothing more is written there"
            )

    def write(
        self, path: Path, content: bytes, before_replacing: Callable[[], None] = lambda: None
    ) -> None:
        """Write a file of the folder, as `write_file` does.

        The second check leaves no gap: a folder that is swapped in after it lacks the draft.
        """

        def check_again() -> None:
            self.check()
            before_replacing()

        self.check()
        write_file(path, content, check_again)

    def remove_drafts(self) -> None:
        """Delete what a write that was killed or interrupted has left."""
        for draft in self.path.glob(DRAFTS):
            draft.unlink(missing_ok=True)

    def release(self) -> None:
        """Give up the lock. In a forked child this does nothing."""
        if not self.is_inherited:
            self._lock.release()

    def _is_in_place(self) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):
            return os.path.samestat(self._file.stat(), self._identity)
        return False

    @contextmanager
    def _taking(self) -> Iterator[None]:
        """Make an error in taking the lock say which folder, and why."""
        try:
            yield
        except Timeout:
            raise BlockingIOError(
                f"another process is {self._activity} in {self.path}, or a Recorder there is still "
                "open; end that first, or use another folder"
            ) from None
        except OSError as error:
            self._lock.release()
            cause = error.strerror or error
            message = f"cannot write in {self.path}: {cause}. Nothing there was changed"
            raise reworded(error, message) from error
