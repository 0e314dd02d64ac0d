"""The wrapper that records episodes for `simstate replay`."""

import weakref
from multiprocessing.util import Finalize
from typing import Any

import torch
from gymnasium.vector import VectorEnv

from simstate.buffers.selection import pick
from simstate.compute.options import flag, whole_number
from simstate.compute.tensors import CPU
from simstate.repro.recording.folder import FolderWriter
from simstate.repro.recording.session import Session
from simstate.repro.recording.setup import describe
from simstate.repro.recording.tape import Tape
from simstate.scene.importing.files import PathLike
from simstate.vector.env import TaskVectorEnv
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
