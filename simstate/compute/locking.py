"""The locks that make threads take turns at the scenes, and keep a forked process out."""

import os
import threading

import torch

from simstate.compute.torch_private import current_raw_stream

# There is one for all scenes, because Warp's device, stream and capture are the whole process's.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):  # or a child could inherit it held, by a thread that it lacks
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )
_builder_pids: list[int] = []  # the processes that have built a scene, this one and its ancestors


def note_build() -> None:
    """Record a build, and give torch one thread if an ancestor process built a scene too.

    Torch's thread pool does not survive a fork, and the child would hang at its first large op.
    """
    if os.getpid() not in _builder_pids:
        if _builder_pids:
            torch.set_num_threads(1)
        _builder_pids.append(os.getpid())


class SceneLock:
    """The lock held by whatever runs a scene's engine: a step, a reset, or a read of a link.

    All of those use the same arrays of the engine. On a GPU their work must not overlap either, so
    a stream waits for the one that was used before it. A plain read or write of a buffer runs no
    engine, and holds only `LOCK`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._process = os.getpid()
        self._stream: torch.cuda.Stream | None = None
        self._raw_stream: int | None = None

    @property
    def is_inherited(self) -> bool:
        """Whether this process was forked from the one that built the scene."""
        return os.getpid() != self._process

    def __enter__(self) -> None:
        if self.is_inherited:
            raise RuntimeError(
                "this env or scene was inherited through fork, which copies neither its threads "
                "nor its GPU. Make it in the process that uses it, and start that with 'spawn', "
                "as in multiprocessing.get_context('spawn') or AsyncVectorEnv(context='spawn')"
            )
        LOCK.acquire()
        try:
            if self._device.type == "cuda":
                self._follow_last_stream()
        except BaseException:
            LOCK.release()
            raise

    def __exit__(self, *_: object) -> None:
        LOCK.release()

    def _follow_last_stream(self) -> None:
        """Make the current stream wait for the one that last held the lock, outside a capture."""
        raw_stream = current_raw_stream(self._device.index)
        if raw_stream != self._raw_stream and not torch.cuda.is_current_stream_capturing():
            stream = torch.cuda.current_stream(self._device)
            if self._stream is not None:
                stream.wait_stream(self._stream)
            self._stream = stream
            self._raw_stream = raw_stream
