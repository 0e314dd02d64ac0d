"""Keeps a scene without a task from handing over a step that the engine knows to be wrong."""

from collections.abc import Callable, Sequence

import mujoco
import numpy as np
import torch
import warp as wp
from torch import Tensor

from simstate.buffers.table import VALUE, Table, bits_of, fill, scan
from simstate.compute import lanes
from simstate.compute.launch import MODULE, Launcher
from simstate.compute.streams import is_capturing
from simstate.compute.tensors import host_mailbox
from simstate.engines.overflows import Overflows
from simstate.structs.names import list_briefly

wp.set_module_options(MODULE)


@wp.kernel
def _set_failed_to_nan(
    has_stepped: int,
    controls_in: wp.array2d[wp.int64],
    limits_in: wp.array2d[int],
    words_in: wp.array2d[wp.int64],
    overflowed: int,
    diverged: int,
    recent_out: wp.array[int],
    earlier_out: wp.array[int],
    reports_out: wp.array[wp.int64],
) -> None:
    """Fill an env's words with NaN if it overflowed, diverged or was stepped with a bad control.

    Its flags then move from `recent_out` to `earlier_out`, and after an overflow also go to the
    host in `reports_out`.
    """
    env, lane = wp.tid()
    flags = lanes.bitwise_or(recent_out[env])  # so that every lane has read them before they go
    has_bad_control = has_stepped * lanes.bitwise_or(scan(controls_in, limits_in, env, lane))
    if flags & (overflowed | diverged) == 0 and has_bad_control == 0:
        return
    fill(words_in, env, lane)
    if lane == 0:
        earlier_out[env] = earlier_out[env] | flags
        recent_out[env] = 0
        if flags & overflowed != 0:
            reports_out[env] = reports_out[env] | wp.int64(flags)


class Guard:
    """A check that makes an env NaN once it has overflowed or diverged, and raises for overflows.

    An env also diverges in a step whose `ctrl` holds a NaN, or too large a value for MuJoCo.

    Args:
        overflows: The engine's flags.
        motion: The tensors to make NaN, each of shape `(num_envs, ...)`.
        ctrl: The controls, of shape `(num_envs, n)`.
        may_be_huge: A bool mask of shape `(n,)`, of the controls that no clamp keeps small enough.
    """

    def __init__(
        self, overflows: Overflows, motion: Sequence[Tensor], ctrl: Tensor, may_be_huge: np.ndarray
    ) -> None:
        self._overflows = overflows
        num_envs = len(overflows.recent)
        device = overflows.recent.device
        words = Table({str(i): x for i, x in enumerate(motion)}, num_envs, device).words()
        words[:, VALUE] = bits_of(np.nan)
        controls = Table({"ctrl": ctrl}, num_envs, device).words()
        limits = np.ones((len(controls), 2), np.int32)
        limits[:, 0] = np.where(may_be_huge, bits_of(mujoco.mjMAXVAL), bits_of(np.inf) + 1)
        reports = host_mailbox(num_envs, device)
        overflowed = sum(overflows.bits.values())
        inputs = (
            controls,
            torch.from_numpy(limits).to(device),
            words,
            overflowed,
            overflows.diverged,
        )
        outputs = (overflows.recent, overflows.earlier, reports)
        self._launch = Launcher(_set_failed_to_nan, device, (*inputs, *outputs))
        self._dim = (num_envs, lanes.lanes(device))
        self._reports = reports.numpy()

    def check(self, grow: Callable[[], None], has_stepped: bool = False) -> None:
        """Make the failed envs NaN after the engine has run, and `poll` unless a graph is captured.

        It does not wait for the device. The controls count only if the engine `has_stepped`.
        """
        self._launch(self._dim, int(has_stepped))
        if not is_capturing(self._overflows.recent.device):
            self.poll(grow)

    def poll(self, grow: Callable[[], None] = lambda: None) -> None:
        """Raise for the overflows that have arrived, after `grow` has made what room it can."""
        if not self._reports.any():
            return
        grow()  # waits, so that the steps still queued have reported too
        reports = self._reports.copy()
        self._reports[:] = 0
        hit = {name: np.flatnonzero(reports & bits) for name, bits in self._overflows.bits.items()}
        causes = (
            self._overflows.describe(name, list_briefly([f"env {env}" for env in envs]))
            for name, envs in hit.items()
            if len(envs)
        )
        raise RuntimeError(
            f"{'; '.join(causes)}. Those envs read as NaN until they are reset or restored"
        )
