"""MuJoCo's C engine, in float64, on a pool of CPU threads."""

import copy
import dataclasses
import os

import mujoco
import numpy as np
import torch
from mujoco.batch import Batch
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.defaults import Defaults
from simstate.engines.exchange import EngineArrays, Exchange
from simstate.engines.guarantee import Guarantee
from simstate.engines.protocol import Buffers, Settings

_OVERFLOW_WARNINGS = [
    mujoco.mjtWarning.mjWARN_CONTACTFULL.value,
    mujoco.mjtWarning.mjWARN_CNSTRFULL.value,
]


class MujocoEngine:
    """It sizes contacts and constraints as it goes, so `settings` has nothing to change."""

    guarantee = Guarantee.BATCH_INVARIANT
    guarantee_reason = "MuJoCo's C engine steps each env on its own"

    def __init__(
        self, model: mujoco.MjModel, buffers: Buffers, context: WriteContext, settings: Settings
    ) -> None:
        num_envs = len(buffers.bodies)
        model = copy.copy(model)
        # Otherwise a NaN silently restarts its env, and leaves a log file in the working folder.
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_AUTORESET
        log = mujoco.MjLogConfig.get()
        log.logto_file = False
        log.set()

        self._batch = Batch(model, num_envs, nthread=min(num_envs, _usable_cores()))
        names = (field.name for field in dataclasses.fields(EngineArrays))
        arrays = EngineArrays(*(_share(self._batch.bind(name)) for name in names))
        self._exchange = Exchange(model, buffers, arrays)
        self._defaults = Defaults(context, [_share(self._batch.state), *self._exchange.baseline])
        self._state_bits = self._batch.state.view(np.int64)
        self._refreshed_bits: np.ndarray | None = None

    def step(self, substeps: int) -> None:
        self._exchange.push()
        self._refreshed_bits = None
        self._batch.step(nstep=substeps)
        self._exchange.pull()

    def refresh_links(self) -> None:
        """Runs the kinematics only of the envs whose state changed since they last ran."""
        self._exchange.push()
        stale = None
        if self._refreshed_bits is not None:
            stale = np.flatnonzero((self._state_bits != self._refreshed_bits).any(axis=1))
        if stale is None or len(stale):
            self._batch.forward(stale, stage=mujoco.mjtStage.mjSTAGE_VEL)
            self._refreshed_bits = self._state_bits.copy()
        self._exchange.pull_links()

    def reset(self, mask: Tensor) -> None:
        self._defaults.restore(mask)

    def time(self) -> Tensor:
        return _share(self._batch.bind("time")).float()

    def overflows(self) -> dict[str, list[int]]:
        counts = self._batch.warning[:, _OVERFLOW_WARNINGS, -1]
        envs = np.flatnonzero(counts.any(axis=1)).tolist()
        return {"memory": envs} if envs else {}

    def forget_overflows(self) -> None:
        _share(self._batch.warning).zero_()


def _share(array: np.ndarray) -> Tensor:
    view = array.view()
    view.flags.writeable = True  # torch has no read-only tensors; outputs are only ever read
    return torch.from_numpy(view)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
