"""The wrapper that records episodes for `simstate replay`."""

import weakref
from collections import deque
from typing import Any

import torch
from gymnasium.vector import VectorEnv, VectorWrapper

from simstate.buffers.selection import pick
from simstate.compute.options import flag, whole_number
from simstate.compute.tensors import CPU
from simstate.repro.recording.chunks import Cutter
from simstate.repro.recording.folder import FolderWriter
from simstate.repro.recording.setup import describe
from simstate.repro.recording.sieve import FaultSieve
from simstate.repro.recording.tape import Stretch, Tape
from simstate.scene.importing.files import PathLike
from simstate.scene.storage import Arrays
from simstate.vector.env import TaskVectorEnv
from simstate.vector.results import Transition

_PERIOD = 1000  # steps between the starts that `faults_only` stores, where episodes have no limit


class Recorder(VectorWrapper[Any, Any, Any, Any, Any]):
    """Records the envs at the positions `env_ids`, or all, into the new or empty folder `path`.

    `faults_only` keeps only the episodes that had a fault. `states` also stores the state after
    each step, for playback on another device. A chunk is written every `chunk_steps` steps, or
    sooner if it would take over 64 MiB on the device.

    It records what reaches the env itself, so other wrappers may lie on either side.
    """

    def __init__(
        self,
        env: VectorEnv[Any, Any, Any],
        path: PathLike,
        env_ids: Any = None,
        *,
        faults_only: bool = False,
        states: bool = False,
        chunk_steps: int = 256,
    ) -> None:
        base = getattr(env, "unwrapped", None)
        if not isinstance(base, TaskVectorEnv):
            raise TypeError(
                f"Recorder wraps a simstate vector env, as from gym.make(id, num_envs=N); got {env}"
            )
        base._check_usable("Recorder")
        super().__init__(env)
        ids = pick(slice(None) if env_ids is None else env_ids, base.num_envs, CPU)
        envs = (ids % base.num_envs).unique().tolist()
        if not envs:
            raise ValueError("a Recorder needs at least one env, but env_ids is empty")
        faults_only, states = flag("faults_only", faults_only), flag("states", states)
        with torch.inference_mode(False):
            tape = Tape(base, envs, whole_number("chunk_steps", chunk_steps), states)
        folder = FolderWriter(path, base._state.origin, describe(base), envs, faults_only, states)
        self._session = _Session(base, envs, tape, folder, faults_only)
        # A program that ends without `close`, or with an exception, still keeps its last steps.
        self._at_the_end = weakref.finalize(base, self._session.finish)

    def flush(self) -> None:
        """Writes all the steps so far. Waits for the device."""
        self._session.flush()

    def close(self, **kwargs: Any) -> None:
        """If the write fails, the env is still closed, and another call tries again."""
        try:
            self._finish()
        finally:
            super().close(**kwargs)

    def _finish(self) -> None:
        if self._at_the_end.alive:
            self._session.finish()
            self._at_the_end.detach()

    def __getattr__(self, name: str) -> Any:
        """Passes on what Gymnasium's wrappers do not: `task`, `scene`, `snapshot` and the like."""
        if name.startswith("_") or name == "env":
            raise AttributeError(f"'Recorder' object has no attribute {name!r}")
        return getattr(self.env, name)


class _Session:
    """Moves steps from the tape to the folder. What a failed write held stays for the next try."""

    def __init__(
        self,
        env: TaskVectorEnv,
        envs: list[int],
        tape: Tape,
        folder: FolderWriter,
        faults_only: bool,
    ) -> None:
        self._tape, self._folder, self._observers = tape, folder, env._observers
        self._observers.append(self)
        period = env.episode_length or _PERIOD
        self._cutter = Cutter(envs, period if faults_only else None)
        window = env.episode_length or 2 * _PERIOD
        self._sieve = FaultSieve(env.num_envs, window) if faults_only else None
        self._arriving: Stretch | None = None
        self._unwritten: deque[Arrays] = deque()

    def before_step(self) -> None:
        self._tape.before_step()

    def after_step(self, transition: Transition) -> None:
        self._tape.after_step(transition)
        if self._tape.length == self._tape.capacity:
            self._send()
        if self._arriving is not None and self._arriving.has_arrived():
            self._receive()
            self._write()

    def flush(self) -> None:
        self._send()
        self._receive()
        self._write()

    def finish(self) -> None:
        self.flush()
        self._folder.finish()
        self._observers.remove(self)

    def _send(self) -> None:
        if self._tape.length:
            stretch = self._tape.take()
            self._receive()  # it waits only if the host is a whole chunk ahead of the device
            self._arriving = stretch

    def _receive(self) -> None:
        if self._arriving is None:
            return
        chunk, self._arriving = self._cutter.cut(self._arriving), None
        if self._sieve is not None:
            chunk = self._sieve.sift(chunk, self._cutter.time)
        if len(chunk["runs/env"]):
            self._unwritten.append(chunk)

    def _write(self) -> None:
        while self._unwritten:
            self._folder.add(self._unwritten[0])
            self._unwritten.popleft()
