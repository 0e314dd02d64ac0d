"""The wrapper that records episodes for `simstate replay`."""

import copy
import warnings
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.util import Finalize
from typing import Any

import torch
from gymnasium.vector import VectorEnv

from simstate.buffers.selection import pick
from simstate.compute.options import flag, whole_number
from simstate.compute.tensors import CPU
from simstate.recording.chunks import Cutter
from simstate.recording.fault_filter import FaultFilter
from simstate.recording.folder import FolderWriter
from simstate.recording.setup import describe
from simstate.recording.step_buffer import StepBuffer, Stretch
from simstate.storage.files import Arrays, PathLike
from simstate.storage.lock import FolderGoneError
from simstate.vector.env import TaskVectorEnv
from simstate.vector.results import Transition
from simstate.vector.wrapping import TaskWrapper


class Recorder(TaskWrapper):
    """Records the envs at the positions `env_ids`, or all, into the new or empty folder `path`.

    `faults_only` keeps only the episodes that had a fault. `states` also stores the state after
    each step, for playback on another device. A chunk is written every `chunk_steps` steps, or
    sooner if it would take over 64 MiB on the device.

    It records what reaches the env itself, so other wrappers may lie on either side. It holds
    the folder until it is closed, and never writes into another that takes its place.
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
        base.runner.check_usable("Recorder")
        super().__init__(env)
        ids = pick(slice(None) if env_ids is None else env_ids, base.num_envs, CPU)
        envs = (ids % base.num_envs).unique().tolist()
        if not envs:
            raise ValueError("a Recorder needs at least one env, but env_ids is empty")
        faults_only = flag("faults_only", faults_only)
        states = flag("states", states)
        with torch.inference_mode(False):
            tape = StepBuffer(base, envs, whole_number("chunk_steps", chunk_steps), states)
        folder = FolderWriter(
            path, base.runner.state.provenance, describe(base), envs, faults_only, states
        )
        self._session = Session(base, envs, tape, folder, faults_only)
        # A program that ends without `close`, or with an exception, still keeps its last steps.
        self._at_the_end = weakref.finalize(base, self._session.finish_unattended)
        # A forked worker of multiprocessing runs no `atexit` handlers, but only these.
        self._at_worker_exit = Finalize(None, self._at_the_end, exitpriority=0)

    def flush(self) -> None:
        """Write all the steps so far, which waits for the device.

        If a write fails or is interrupted, its steps stay in memory, and the next call writes them.
        """
        self._session.flush()

    def close(self, **kwargs: Any) -> None:
        """Write the last steps, let go of the folder, and close the env.

        If the write fails, the env is still closed, and another call tries again.
        """
        try:
            self._finish()
        finally:
            super().close(**kwargs)

    def _finish(self) -> None:
        if self._at_the_end.alive:
            self._session.finish()
            self._at_the_end.detach()
            self._at_worker_exit.cancel()


_PERIOD = 1000  # steps between the starts that `faults_only` stores, where episodes have no limit


@dataclass(frozen=True)
class _Progress:
    """Where each step is that has left the tape. Nothing in it is changed in place."""

    cutter: Cutter
    sieve: FaultFilter | None
    sent: int = 0  # the tape's time up to which it has been read
    arriving: tuple[Stretch, ...] = ()  # on their way to the host
    unwritten: tuple[tuple[Arrays, range], ...] = ()  # chunks, each with the times that it covers
    written: int = 0  # chunks


class Session:
    """An observer of `env`, which loses no step to a failed write or to Ctrl-C.

    Each stage works on copies, and ends with one assignment to `_progress`. So an exception at any
    point leaves a stage either done or still to do, and doing it again writes the same file.
    """

    def __init__(
        self,
        env: TaskVectorEnv,
        envs: list[int],
        tape: StepBuffer,
        folder: FolderWriter,
        faults_only: bool,
    ) -> None:
        self._tape = tape
        self._folder = folder
        self._observers = env.runner.observers
        cutter = Cutter(envs, (env.episode_length or _PERIOD) if faults_only else None)
        window = env.episode_length or 2 * _PERIOD
        self._progress = _Progress(
            cutter, FaultFilter(env.num_envs, window) if faults_only else None
        )
        self._is_taping = True
        self._is_finished = False
        self._observers.append(self)

    def before_step(self) -> Any:
        return self._tape.before_step() if self._is_taping else None

    def after_step(self, before: Any, transition: Transition) -> Any:
        return self._tape.after_step(before, transition) if self._is_taping else None

    def drain(self, samples: Sequence[Any]) -> None:
        if not self._is_taping:
            return
        self._tape.drain(samples)
        self._send(least=self._tape.capacity)
        # It waits only if the host is a whole chunk ahead of the device.
        while (arriving := self._progress.arriving) and (arriving[1:] or arriving[0].has_arrived()):
            self._receive()
            try:
                self._write()
            except FolderGoneError as error:  # the env may by now serve another recording
                self._stop()
                warnings.warn(f"{error}. Its Recorder has stopped", RuntimeWarning, stacklevel=2)
                return

    def flush(self) -> None:
        if self._is_finished:
            return
        self._folder.check()
        self._send()
        while self._progress.arriving:
            self._receive()
        self._write()

    def finish(self) -> None:
        """Write the last steps and mark the recording as closed. A forked child does neither."""
        if self._folder.is_inherited:
            return
        if not self._is_finished:
            try:
                self.flush()
                self._folder.finish(self._progress.written, self._tape.time)
            except FolderGoneError:
                self._stop()
                raise
            self._is_finished = True
        self._folder.release()
        with suppress(ValueError):
            self._observers.remove(self)

    def finish_unattended(self) -> None:
        """Finish for the last time, when there is no caller who could try again."""
        try:
            self.finish()
        except KeyboardInterrupt:
            self.finish()
            raise
        except OSError as error:
            self._folder.release()
            progress = self._progress
            first = progress.unwritten[0][1].start if progress.unwritten else progress.cutter.time
            if first < self._tape.time:
                lost = f"steps {first + 1} to {self._tape.time} of a recording are lost"
                cause = error.__cause__ or error  # without the advice to try again
                warnings.warn(f"{lost}: {cause}", RuntimeWarning, stacklevel=1)

    def _stop(self) -> None:
        """Record no more steps. Those in memory can still be written if the folder comes back."""
        self._is_taping = False
        self._folder.release()

    def _send(self, least: int = 1) -> None:
        """Start to copy a chunk's steps to the host, for as long as `least` steps are waiting."""
        tape = self._tape
        while tape.time - (progress := self._progress).sent >= least:
            until = min(progress.sent + tape.capacity, tape.time)
            arriving = (*progress.arriving, tape.read(progress.sent, until))
            self._progress = replace(progress, sent=until, arriving=arriving)
            tape.discard(until)

    def _receive(self) -> None:
        progress = self._progress
        cutter = copy.deepcopy(progress.cutter)
        sieve = progress.sieve and progress.sieve.copy()
        chunk = cutter.cut(progress.arriving[0])
        unwritten = progress.unwritten
        if sieve is not None:
            chunk = sieve.sift(chunk, cutter.time)
        if len(chunk["runs/env"]):
            unwritten += ((chunk, range(progress.cutter.time, cutter.time)),)
        self._progress = replace(
            progress,
            cutter=cutter,
            sieve=sieve,
            arriving=progress.arriving[1:],
            unwritten=unwritten,
        )

    def _write(self) -> None:
        while (progress := self._progress).unwritten:
            self._folder.add(progress.written, *progress.unwritten[0])
            self._progress = replace(
                progress, unwritten=progress.unwritten[1:], written=progress.written + 1
            )
