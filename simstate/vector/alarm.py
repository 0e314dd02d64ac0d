"""Tells Python of faults, without ever waiting for the device."""

import warnings

import numpy as np
import torch

from simstate.compute.options import one_of
from simstate.scene.origin import some
from simstate.vector.faults import ENDING, EPISODE_SHIFT, Fault

_CAUSES = {
    Fault.STATE: "the state was not finite in {envs}, which ended the episode. Look for a write "
    "of NaN, or physics that needs a smaller timestep",
    Fault.ACTION: "the action was not finite in {envs}, which ended the episode",
    Fault.NCONMAX: "contacts overflowed the pool of {envs}, which voids the guarantee. "
    "Raise nconmax",
    Fault.NJMAX: "constraints overflowed in {envs}, which voids the guarantee. Raise njmax",
    Fault.MEMORY: "MuJoCo's arena overflowed in {envs}, which voids the guarantee. "
    'Raise <size memory="..."/> in a model file',
}


class Alarm:
    """The kernel that finds a fault writes it into `reports`, which lies in host memory."""

    def __init__(self, on_fault: str, num_envs: int, device: torch.device) -> None:
        self.on_fault = one_of("on_fault", on_fault, ("warn", "raise", "ignore"))
        self._device, on_gpu = device, device.type == "cuda"
        self.reports = torch.zeros(num_envs, dtype=torch.int64, device="cpu", pin_memory=on_gpu)
        # After such a copy, torch does not reuse the memory until the stream is done with it.
        self.reports.to(device, non_blocking=True)
        self._reports, self._muted = self.reports.numpy(), 0

    def forget(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        self._reports[:] = 0

    def poll(self) -> None:
        """Raises for the faults that have arrived, or warns of each kind once."""
        if self.on_fault == "ignore" or not self._reports.any():
            return
        envs = np.flatnonzero(self._reports)
        reports, self._reports[envs] = self._reports[envs], 0
        kinds = Fault(int(np.bitwise_or.reduce(reports)) % 2**EPISODE_SHIFT & ~self._muted)
        causes = {kind: _describe(kind, envs, reports) for kind in kinds}
        if self.on_fault == "raise":
            raise RuntimeError("; ".join(causes.values()))
        for kind, cause in causes.items():
            self._muted |= kind
            keep = " A Recorder with faults_only=True keeps such episodes." if kind & ENDING else ""
            warnings.warn(
                f"{cause}. This is said once: info['fault'] flags each case as Fault.{kind.name}, "
                f"and on_fault='raise' stops at it.{keep}",
                RuntimeWarning,
                stacklevel=3,
            )


def _describe(kind: Fault, envs: np.ndarray, reports: np.ndarray) -> str:
    hit = reports & int(kind) != 0
    pairs = zip(envs[hit].tolist(), (reports[hit] >> EPISODE_SHIFT).tolist(), strict=True)
    return _CAUSES[kind].format(envs=some([f"env {env} (episode {n})" for env, n in pairs]))
