"""Tells Python of faults. It waits for the device only once a capacity has overflowed."""

import warnings
from collections.abc import Callable

import numpy as np
import torch

from simstate.compute.options import one_of
from simstate.compute.tensors import host_mailbox
from simstate.engines.overflows import Overflows
from simstate.scene.origin import some
from simstate.vector.faults import EPISODE_SHIFT, GROWING, NOT_FINITE, Fault

_CAUSES = {
    Fault.STATE: "the state was not finite in {envs}, which ended the episode. Look for a write "
    "of NaN, or physics that needs a smaller timestep",
    Fault.ACTION: "the action was not finite in {envs}, which ended the episode",
}


class Alarm:
    """The kernel that finds a fault writes it into `reports`, which lies in host memory."""

    def __init__(
        self, on_fault: str, overflows: Overflows, num_envs: int, device: torch.device
    ) -> None:
        self.on_fault = one_of("on_fault", on_fault, ("warn", "raise", "ignore"))
        self._overflows, self._device = overflows, device
        self.reports = host_mailbox(num_envs, device)
        self._reports, self._muted = self.reports.numpy(), 0

    def forget(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        self._reports[:] = 0

    def poll(self, grow: Callable[[], None] = lambda: None) -> None:
        """Acts on the faults that have arrived.

        A capacity that overflowed grows, with a warning each time. One that cannot grow is an
        error, since it would go on ending episodes. Any other kind gets one warning.
        """
        if not self._reports.any():
            return
        arrived = self._reports.copy()  # the GPU goes on writing
        if (arrived & GROWING).any():
            grow()  # waits, so that the steps still queued have reported too
            arrived = self._reports.copy()
        envs = np.flatnonzero(arrived)
        reports, self._reports[envs] = arrived[envs], 0
        if self.on_fault == "ignore":
            return
        kinds = Fault(int(np.bitwise_or.reduce(reports)) % 2**EPISODE_SHIFT & ~self._muted)
        causes = {kind: self._describe(kind, envs, reports) for kind in kinds}
        if self.on_fault == "raise" or kinds & ~(NOT_FINITE | GROWING):
            raise RuntimeError("; ".join(causes.values()))
        for kind, cause in causes.items():
            self._muted |= kind & NOT_FINITE
            said = "This is said once" if kind & NOT_FINITE else "Any later step has that room"
            warnings.warn(
                f"{cause}. {said}: info['fault'] flags each case as Fault.{kind.name}, and "
                "on_fault='raise' stops at it. A Recorder with faults_only=True keeps such "
                "episodes.",
                RuntimeWarning,
                stacklevel=3,
            )

    def _describe(self, kind: Fault, envs: np.ndarray, reports: np.ndarray) -> str:
        hit = reports & int(kind) != 0
        pairs = zip(envs[hit].tolist(), (reports[hit] >> EPISODE_SHIFT).tolist(), strict=True)
        named = some([f"env {env} (episode {n})" for env, n in pairs])
        if kind in _CAUSES:
            return _CAUSES[kind].format(envs=named)
        return self._overflows.describe(str(kind.name).lower(), f"{named}, which ended the episode")
