"""Writes the Parquet and MP4 files of a LeRobot data set, each of which holds several episodes."""

from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
from pyarrow import parquet

from simstate.datasets.lerobot_features import is_video
from simstate.storage.files import Arrays

FILES_PER_CHUNK = 1000
MEGABYTES = 100
_PLACE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
DATA_PATH = f"data/{_PLACE}.parquet"
VIDEO_PATH = f"videos/{{video_key}}/{_PLACE}.mp4"
_EPISODES_PATH = f"meta/episodes/{_PLACE}.parquet"
_MOST_SECONDS = 500  # LeRobot finds a frame by a float32 time, which must be right to 0.1 ms
_MOST_EPISODES = 256
CODEC = "h264"
PIXEL_FORMAT = "yuv444p"  # which keeps the colours of small pictures sharp, and allows odd sides
# As in LeRobot's own videos, every second frame is a key frame, so that any is quick to fetch.
_CODEC_OPTIONS = {"g": "2", "bf": "0", "crf": "18", "preset": "veryfast"}


class FileSet(ExitStack):
    """The files that have one number: a table of frames, a table of episodes, and the videos.

    Leaving its `with` block completes them.
    """

    def __init__(self, folder: Path, number: int, fps: Fraction) -> None:
        super().__init__()
        self._folder = folder
        chunk, file = divmod(number, FILES_PER_CHUNK)
        self._place = {"chunk_index": chunk, "file_index": file}
        self._fps = fps
        self._frames: parquet.ParquetWriter | None = None
        self._videos: dict[str, Any] = {}
        self._episodes: list[dict[str, Any]] = []
        self._length = 0
        self._bytes = 0
        self.push(self._finish)

    @property
    def is_full(self) -> bool:
        """Whether the next episode should go into new files."""
        return (
            self._length / self._fps >= _MOST_SECONDS
            or self._bytes >= MEGABYTES * 2**20
            or len(self._episodes) >= _MOST_EPISODES
        )

    def add(self, features: Arrays, about: dict[str, Any]) -> None:
        """Append an episode's frames, and a row that says where they are and has `about`."""
        table = pa.table({key: _column(x) for key, x in features.items() if not is_video(x)})
        if self._frames is None:
            writer = parquet.ParquetWriter(self._path(DATA_PATH), table.schema)
            self._frames = self.enter_context(writer)
        self._frames.write_table(table)
        span = (self._length, self._length + len(table))
        row = about | self._place_of("data") | self._place_of("meta/episodes")
        for key in (key for key, frames in features.items() if is_video(frames)):
            self._encode(key, features[key])
            row |= self._place_of(f"videos/{key}")
            for end, frame in zip(("from", "to"), span, strict=True):
                row[f"videos/{key}/{end}_timestamp"] = float(frame / self._fps)
        self._episodes.append(row)
        self._length += len(table)
        self._bytes += table.nbytes

    def _encode(self, key: str, frames: np.ndarray) -> None:
        if key not in self._videos:
            file = self.enter_context(av.open(self._path(VIDEO_PATH, video_key=key), "w"))
            stream: Any = file.add_stream(CODEC, self._fps, _CODEC_OPTIONS)
            stream.height, stream.width = frames.shape[1:3]
            stream.pix_fmt = PIXEL_FORMAT
            self._videos[key] = stream
            self.push(lambda failed, *_: None if failed else file.mux(stream.encode()))
        stream = self._videos[key]
        for frame in frames:
            stream.container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))

    def _finish(self, failed: object, *_: object) -> None:
        if not failed:
            parquet.write_table(pa.Table.from_pylist(self._episodes), self._path(_EPISODES_PATH))

    def _place_of(self, prefix: str) -> dict[str, int]:
        return {f"{prefix}/{name}": index for name, index in self._place.items()}

    def _path(self, pattern: str, **names: str) -> Path:
        path = self._folder / pattern.format(**self._place, **names)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def _column(values: np.ndarray) -> pa.Array:
    """Return a feature as the column that LeRobot reads, where a vector of one is a number."""
    column = pa.array(values.ravel())
    if values.ndim == 2 and values.shape[1] > 1:
        return pa.FixedSizeListArray.from_arrays(column, values.shape[1])
    for size in reversed(values.shape[1:]) if values.ndim > 2 else ():
        column = pa.ListArray.from_arrays(np.arange(0, len(column) + 1, size), column)
    return column
