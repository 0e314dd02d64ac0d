"""Moves a recorder's steps from its tape to its folder."""

import copy
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace

from simstate.repro.lock import FolderGoneError
from simstate.repro.recording.chunks import Cutter
from simstate.repro.recording.folder import FolderWriter
from simstate.repro.recording.sieve import FaultSieve
from simstate.repro.recording.tape import Stretch, Tape
from simstate.scene.storage import Arrays
from simstate.vector.env import TaskVectorEnv
from simstate.vector.results import Transition

_PERIOD = 1000  # steps between the starts that `faults_only` stores, where episodes have no limit


@dataclass(frozen=True)
class _Progress:
    """Where each step is that has left the tape. Nothing in it is changed in place."""

    cutter: Cutter
    sieve: FaultSieve | None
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
        tape: Tape,
        folder: FolderWriter,
        faults_only: bool,
    ) -> None:
        self._tape, self._folder, self._observers = tape, folder, env._observers
        cutter = Cutter(envs, (env.episode_length or _PERIOD) if faults_only else None)
        window = env.episode_length or 2 * _PERIOD
        self._progress = _Progress(
            cutter, FaultSieve(env.num_envs, window) if faults_only else None
        )
        self._is_taping, self._is_finished = True, False
        self._observers.append(self)

    def before_step(self) -> None:
        if self._is_taping:
            if self._tape.length == self._tape.capacity:  # the last step was interrupted
                self._send()
            self._tape.before_step()

    def after_step(self, transition: Transition) -> None:
        if not self._is_taping:
            return
        self._tape.after_step(transition)
        if self._tape.length == self._tape.capacity:
            self._send()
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
        """Tape no more steps. Those in memory can still be written if the folder comes back."""
        self._is_taping = False
        self._folder.release()

    def _send(self) -> None:
        progress, tape = self._progress, self._tape
        if progress.sent < tape.time:
            arriving = (*progress.arriving, tape.read(progress.sent))
            self._progress = replace(progress, sent=tape.time, arriving=arriving)
        tape.clear()

    def _receive(self) -> None:
        progress = self._progress
        cutter, sieve = copy.deepcopy(progress.cutter), progress.sieve and progress.sieve.copy()
        chunk, unwritten = cutter.cut(progress.arriving[0]), progress.unwritten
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
