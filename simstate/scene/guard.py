"""Keeps a scene without a task from handing over a step that the engine knows to be wrong."""

from collections.abc import Callable, Sequence

import numpy as np
import warp as wp
from torch import Tensor

from simstate.buffers.table import VALUE, Table, fill
from simstate.compute import lanes
from simstate.compute.launch import MODULE, Launcher
from simstate.compute.streams import is_capturing
from simstate.compute.tensors import host_mailbox
from simstate.engines.overflows import Overflows
from simstate.scene.origin import some

wp.set_module_options(MODULE)

_NAN = int(np.float32("nan").view(np.int32))


@wp.kernel
def _spoil(
    words_in: wp.array2d[wp.int64],
    overflowed: int,
    diverged: int,
    recent_out: wp.array[int],
    earlier_out: wp.array[int],
    reports_out: wp.array[wp.int64],
) -> None:
    env, lane = wp.tid()
    flags = lanes.bitwise_or(recent_out[env])  # so that every lane has read them before they go
    if flags & (overflowed | diverged) == 0:
        return
    fill(words_in, env, lane)
    if lane == 0:
        earlier_out[env] = earlier_out[env] | flags
        recent_out[env] = 0
        if flags & overflowed != 0:
            reports_out[env] = reports_out[env] | wp.int64(flags)


class Guard:
    """Makes the `motion` of an env NaN once it has overflowed or diverged, and tells Python."""

    def __init__(self, overflows: Overflows, motion: Sequence[Tensor]) -> None:
        self._overflows = overflows
        num_envs, device = len(overflows.recent), overflows.recent.device
        words = Table({str(i): x for i, x in enumerate(motion)}, num_envs, device).words()
        words[:, VALUE] = _NAN
        reports = host_mailbox(num_envs, device)
        flags = (sum(overflows.bits.values()), overflows.diverged)
        fixed = (words, *flags, overflows.recent, overflows.earlier, reports)
        self._launch, self._dim = Launcher(_spoil, device, fixed), (num_envs, lanes.lanes(device))
        self._reports = reports.numpy()

    def check(self, grow: Callable[[], None]) -> None:
        """Called after the engine has run. It does not wait for the device."""
        self._launch(self._dim)
        if not is_capturing(self._overflows.recent.device):
            self.poll(grow)

    def poll(self, grow: Callable[[], None] = lambda: None) -> None:
        """Raises for the overflows that have arrived, after making room where that is possible."""
        if not self._reports.any():
            return
        grow()  # waits, so that the steps still queued have reported too
        reports, self._reports[:] = self._reports.copy(), 0
        hit = {name: np.flatnonzero(reports & bits) for name, bits in self._overflows.bits.items()}
        causes = (
            self._overflows.describe(name, some([f"env {env}" for env in envs]))
            for name, envs in hit.items()
            if len(envs)
        )
        raise RuntimeError(
            f"{'; '.join(causes)}. Those envs read as NaN until they are reset or restored"
        )
