"""Tells Python of faults. It waits for the device only once a capacity has overflowed."""

import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch

from simstate.compute.options import one_of
from simstate.compute.tensors import host_mailbox
from simstate.engines.overflows import Overflows
from simstate.scene.origin import some
from simstate.vector.causes import Causes
from simstate.vector.faults import CAUSE_SHIFT, EPISODE_SHIFT, GROWING, NOT_FINITE, Fault

_CAUSES = {
    Fault.STATE: "the state was not finite in {envs}, which ended the episode. Look for a write "
    "of NaN, a control of 1e10 or more, or physics that needs a smaller timestep",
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
        self.causes = Causes()
        self._reports, self._muted = self.reports.numpy(), set[tuple[Fault, str]]()

    def forget(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        self._reports[:] = 0

    def poll(self, grow: Callable[[], None] = lambda: None) -> None:
        """Acts on the faults that have arrived.

        A capacity that overflowed grows, with a warning each time. One that cannot grow is an
        error, since it would go on ending episodes. Any other cause gets one warning.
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
        found = dict(self._describe(envs, reports))
        if self.on_fault == "raise" or any(kind & ~(NOT_FINITE | GROWING) for kind, _ in found):
            raise RuntimeError("; ".join(found.values()))
        for (kind, place), cause in found.items():
            if kind & NOT_FINITE:
                self._muted.add((kind, place))
            said = "This is said once" if kind & NOT_FINITE else "Any later step has that room"
            warnings.warn(
                f"{cause}. {said}: info['fault'] flags each case as Fault.{kind.name}, and "
                "on_fault='raise' stops at it. A Recorder with faults_only=True keeps such "
                "episodes.",
                RuntimeWarning,
                stacklevel=3,
            )

    def _describe(
        self, envs: np.ndarray, reports: np.ndarray
    ) -> Iterator[tuple[tuple[Fault, str], str]]:
        """Gives a sentence for each kind of fault, and each place of a `Fault.TASK`, not muted."""

        def named(hit: np.ndarray) -> str:
            pairs = zip(envs[hit].tolist(), (reports[hit] >> EPISODE_SHIFT).tolist(), strict=True)
            return some([f"env {env} (episode {n})" for env, n in pairs])

        for kind in Fault(int(np.bitwise_or.reduce(reports)) % 2**CAUSE_SHIFT):
            hit = reports & int(kind) != 0
            if kind is Fault.TASK:
                numbers, said = reports % 2**EPISODE_SHIFT >> CAUSE_SHIFT, set(self._muted)
                for number in np.unique(numbers[hit]).tolist():
                    place, index = self.causes.describe(number)
                    if (kind, place) not in said:
                        said.add((kind, place))
                        where = named(hit & (numbers == number))
                        yield (kind, place), f"{place}{index} in {where}, which ended the episode"
            elif kind not in _CAUSES:
                where = f"{named(hit)}, which ended the episode"
                yield (kind, ""), self._overflows.describe(str(kind.name).lower(), where)
            elif (kind, "") not in self._muted:
                yield (kind, ""), _CAUSES[kind].format(envs=named(hit))
