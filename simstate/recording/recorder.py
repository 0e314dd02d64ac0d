"""The wrapper that records episodes for `simstate replay`."""

import copy
import warnings
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from simstate.buffers.selection import pick
from simstate.compute.options import flag, whole_number
from simstate.compute.tensors import CPU
from simstate.recording.chunks import ChunkBuilder, FaultFilter
from simstate.recording.folder import FolderWriter
from simstate.recording.setup import setup_of
from simstate.recording.step_buffer import StepBlock, StepBuffer
from simstate.storage.files import Arrays, PathLike
from simstate.storage.lock import FolderGoneError
from simstate.vector.env import TaskVectorEnv
from simstate.vector.results import Transition
from simstate.vector.wrapping import TaskWrapper

_PERIOD = 1000  # steps between the starts that `faults_only` stores, where episodes have no limit


class Recorder(TaskWrapper):
    """A vector wrapper that records episodes into a folder, so that each can be replayed alone.

    It stores each episode's starting state, and for each step the action, the parameters, the
    outcome, and hashes of the state and the observation. `simstate replay` reads the folder.

    It records what reaches the env itself, so other wrappers may lie on either side. It holds
    the folder until it is closed, and never writes into another that takes its place.

    Args:
        env: A simstate vector env, or a wrapper of one. It may be in mid-episode.
        path: A new or empty folder.
        env_ids: The envs to record, as positions in the batch, a slice, or a bool mask of shape
            `(num_envs,)`. By default it records all.
        faults_only: Whether to keep only the episodes that had a fault.
        states: Whether to store the state after each step too, for playback on another device.
        chunk_steps: The steps between two writes. There are fewer if they would take over 64 MiB
            on the device.
    """

    capturable = True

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
            buffer = StepBuffer(base, envs, whole_number("chunk_steps", chunk_steps), states)
        provenance = base.runner.state.provenance
        folder = FolderWriter(path, provenance, setup_of(base), envs, faults_only, states)
        self._runner = base.runner
        self._session = Session(base, envs, buffer, folder, faults_only)
        # A program that ends without `close`, or with an exception, still keeps its last steps.
        self._at_the_end = weakref.finalize(base, self._session.finish_unattended)
        # A forked worker of multiprocessing runs no `atexit` handlers, but only these.
        self._at_worker_exit = Finalize(None, self._at_the_end, exitpriority=0)

    def flush(self) -> None:
        """Write all the steps so far, which waits for the device.

        If a write fails or is interrupted, its steps stay in memory, and the next call writes them.
        """
        self._runner.refuse_in_rollout("flush()")
        self._session.flush()

    def close(self, **kwargs: Any) -> None:
        """Write the last steps, let go of the folder, and close the env.

        If the write fails, the env is still closed, and another call tries again.
        """
        self._runner.refuse_in_rollout("close()")
        try:
            self._finish()
        finally:
            super().close(**kwargs)

    def _finish(self) -> None:
        """End the recording, unless that is done, and leave the env open."""
        if self._at_the_end.alive:
            self._session.finish()
            self._at_the_end.detach()
            self._at_worker_exit.cancel()


@dataclass(frozen=True)
class _Progress:
    """How far the steps have come on their way from the device to the disk.

    Nothing in it is changed in place.
    """

    builder: ChunkBuilder
    fault_filter: FaultFilter | None
    sent: int = 0  # the time up to which the buffer has been read
    arriving: tuple[StepBlock, ...] = ()  # on their way to the host
    unwritten: tuple[tuple[Arrays, range], ...] = ()  # chunks, each with the times that it covers
    written: int = 0  # the number of chunks on disk


class Session:
    """The `Observer` behind a `Recorder`, which loses no step to a failed write or to Ctrl-C.

    Steps go from the buffer to the disk in three stages: `_send`, `_receive` and `_write`. Each
    works on copies, and ends with one assignment to `_progress`. So an exception at any point
    leaves a stage either done or still to do, and doing it again writes the same file.
    """

    def __init__(
        self,
        env: TaskVectorEnv,
        envs: list[int],
        buffer: StepBuffer,
        folder: FolderWriter,
        faults_only: bool,
    ) -> None:
        self._buffer = buffer
        self._folder = folder
        self._observers = env.runner.observers
        period = None
        fault_filter = None
        if faults_only:
            period = env.episode_length or _PERIOD
            window = env.episode_length or 2 * _PERIOD
            fault_filter = FaultFilter(window, last_kept=np.full(env.num_envs, -1))
        self._progress = _Progress(ChunkBuilder(envs, period), fault_filter)
        self._is_recording = True
        self._is_finished = False
        self._observers.append(self)

    def before_step(self) -> Any:
        """Have the buffer copy what precedes a step, unless the recording has stopped."""
        return self._buffer.before_step() if self._is_recording else None

    def after_step(self, before: Any, transition: Transition) -> Any:
        """Have the buffer complete the step's sample, unless the recording has stopped."""
        return self._buffer.after_step(before, transition) if self._is_recording else None

    def drain(self, samples: Sequence[Any]) -> None:
        """Keep the samples, send each full block to the host, and write those that have arrived."""
        if not self._is_recording:
            return
        self._buffer.drain(samples)
        self._send(least=self._buffer.capacity)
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
        """Write all the steps so far, which waits for the device."""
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
                self._folder.finish(self._progress.written, self._buffer.time)
            except FolderGoneError:
                self._stop()
                raise
            self._is_finished = True
        self._folder.release()
        with suppress(ValueError):
            self._observers.remove(self)

    def finish_unattended(self) -> None:
        """Finish when there is no caller who could try again, and warn of any steps lost."""
        try:
            self.finish()
        except KeyboardInterrupt:
            self.finish()
            raise
        except OSError as error:
            self._folder.release()
            progress = self._progress
            first = progress.unwritten[0][1].start if progress.unwritten else progress.builder.time
            if first < self._buffer.time:
                lost = f"steps {first + 1} to {self._buffer.time} of a recording are lost"
                cause = error.__cause__ or error  # without the advice to try again
                warnings.warn(f"{lost}: {cause}", RuntimeWarning, stacklevel=1)

    def _stop(self) -> None:
        """Record no more steps. Those in memory can still be written if the folder comes back."""
        self._is_recording = False
        self._folder.release()

    def _send(self, least: int = 1) -> None:
        """Start to copy blocks of steps to the host, for as long as `least` steps are waiting."""
        buffer = self._buffer
        while buffer.time - (progress := self._progress).sent >= least:
            until = min(progress.sent + buffer.capacity, buffer.time)
            arriving = (*progress.arriving, buffer.read(progress.sent, until))
            self._progress = replace(progress, sent=until, arriving=arriving)
            buffer.discard(until)

    def _receive(self) -> None:
        """Wait for the oldest block that was sent, and make a chunk of what is to be kept."""
        progress = self._progress
        builder = copy.deepcopy(progress.builder)
        chunk = builder.build(progress.arriving[0])
        fault_filter = progress.fault_filter
        if fault_filter is not None:
            chunk, fault_filter = fault_filter.apply(chunk, builder.time)
        unwritten = progress.unwritten
        if len(chunk["runs/env"]):
            unwritten += ((chunk, range(progress.builder.time, builder.time)),)
        self._progress = replace(
            progress,
            builder=builder,
            fault_filter=fault_filter,
            arriving=progress.arriving[1:],
            unwritten=unwritten,
        )

    def _write(self) -> None:
        """Write the chunks that are ready, in their order."""
        while (progress := self._progress).unwritten:
            self._folder.add(progress.written, *progress.unwritten[0])
            self._progress = replace(
                progress, unwritten=progress.unwritten[1:], written=progress.written + 1
            )
