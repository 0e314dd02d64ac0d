"""Encodes pictures as a video."""

import io
import os
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from simstate.storage.files import PathLike, check_destination

_SHORTEST_GIF_FRAME = 20  # ms; viewers slow down anything shorter


def check_video_path(path: PathLike) -> None:
    """Refuse a path that no video can be written to, before the work of making one."""
    if Path(path).suffix.lower() not in (".mp4", ".gif"):
        raise ValueError(f"a video's name must end in .mp4 or .gif, got {path}")
    check_destination(Path(path))
    if not os.access(Path(path).parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: its folder is read-only")


def encode_video(path: PathLike, frames: Iterable[np.ndarray], seconds_each: float) -> bytes:
    """Return the content of a video file, in the format that the suffix of `path` names.

    Args:
        path: A name that ends in .mp4 or .gif. Nothing is written there.
        frames: Pictures as uint8 RGB, all of one shape `(height, width, 3)`.
        seconds_each: How long each picture shows. A GIF shows one for at least 0.02 seconds.
    """
    write = _write_gif if Path(path).suffix.lower() == ".gif" else _write_mp4
    out = io.BytesIO()
    write(out, frames, seconds_each)
    return out.getvalue()


def _write_gif(out: io.BytesIO, frames: Iterable[np.ndarray], seconds_each: float) -> None:
    images = map(Image.fromarray, frames)
    duration = max(round(1000 * seconds_each), _SHORTEST_GIF_FRAME)
    next(images).save(out, "GIF", save_all=True, append_images=images, duration=duration, loop=0)


def _write_mp4(out: io.BytesIO, frames: Iterable[np.ndarray], seconds_each: float) -> None:
    import av  # slow to load

    with av.open(out, "w", format="mp4") as file:
        stream = file.add_stream("h264", rate=Fraction(1 / seconds_each).limit_denominator(1000))
        for index, frame in enumerate(frames):
            # H.264 needs even sides.
            frame = np.pad(frame, [(0, len(frame) % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")
            if index == 0:
                stream.height, stream.width = frame.shape[:2]
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        file.mux(stream.encode())
