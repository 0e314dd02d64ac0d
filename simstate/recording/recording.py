"""The public reader of a recording."""

from simstate.recording.reader import Reader
from simstate.storage.files import PathLike


class Recording:
    """The episodes that a `Recorder` wrote into a folder.

    Args:
        path: The folder.

    Attributes:
        path: The folder.
    """

    def __init__(self, path: PathLike) -> None:
        self._reader = Reader(path)
        self.path = self._reader.path

    def __len__(self) -> int:
        return len(self._reader.trajectories().get("env", ()))
