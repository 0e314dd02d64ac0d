"""Tells Python of faults and their causes. It waits for the device only after an overflow."""

import math
import warnings
from collections.abc import Iterator, Mapping

import numpy as np
import torch
import warp as wp

from simstate.compute.options import one_of
from simstate.compute.tensors import host_mailbox
from simstate.scene.simulation import Simulation
from simstate.structs.names import list_briefly
from simstate.vector.faults import CAUSE_SHIFT, EPISODE_SHIFT, GROWING, NOT_FINITE, Fault

REWARD = 0  # Writes have the odd numbers, and the columns of an observation the other even ones.


@wp.func
def of_column(column: int) -> int:
    """Return the number of a column of an observation whose float tensors lie side by side."""
    return 2 + 2 * column


class Causes:
    """Turns a cause of `Fault.TASK` into a number, and that back into words.

    `shapes` has the shape of one env's row of each float tensor of the observation, by its path.
    """

    def __init__(self) -> None:
        self.shapes: Mapping[str, tuple[int, ...]] = {}
        self._writes: dict[tuple[str | None, str], int] = {}

    def of_write(self, hook: str | None, field: str) -> int:
        """Return the number of a write to `field` by `hook`, which is `None` outside the hooks."""
        return 1 + 2 * self._writes.setdefault((hook, field), len(self._writes))

    def describe(self, number: int) -> tuple[str, str]:
        """Say what happened, and at which index of an observation's tensor, if it has any."""
        if number == REWARD:
            return "evaluate() returned a reward that is not finite", ""
        if number % 2:
            hook, field = list(self._writes)[number // 2]
            writer = "code outside the hooks" if hook is None else f"{hook.partition('[')[0]}()"
            return f"{writer} wrote NaN to the field {field!r}", ""
        column = number // 2 - 1
        for path, shape in self.shapes.items():
            if column < math.prod(shape):
                index = ", ".join(map(str, np.unravel_index(column, shape) if shape else ()))
                return f"observe() returned NaN as {path}", index and f" at index {index}"
            column -= math.prod(shape)
        return "observe() returned NaN", ""


_CAUSES = {
    Fault.STATE: "the state was not finite in {envs}, which ended the episode. Look for a write "
    "of NaN, a control of 1e10 or more, or physics that needs a smaller timestep",
    Fault.ACTION: "the action was not finite{or_no_choice} in {envs}, which ended the episode",
}


class FaultReporter:
    """Warns or raises for the faults that kernels write into `reports`, in host memory.

    `has_choices` says whether a part of the action is discrete.
    """

    def __init__(self, on_fault: str, simulation: Simulation, has_choices: bool) -> None:
        self._or_no_choice = ", or was no choice of its space," * has_choices
        self.on_fault = one_of("on_fault", on_fault, ("warn", "raise", "ignore"))
        self.reports = host_mailbox(simulation.num_envs, simulation.device)
        self.causes = Causes()
        self._overflows = simulation.engine.overflows
        self._stepper = simulation.stepper
        self._device = simulation.device
        self._reports = self.reports.numpy()
        self._latest = np.zeros_like(self._reports)
        self._muted = set[tuple[Fault, str]]()
        self._polled = np.zeros(0, np.int64)  # the latest reports that `poll` took

    def latest(self) -> np.ndarray:
        """Return the last report that has arrived of each env, or 0. Any thread may call it."""
        return np.where(self._reports, self._reports, self._latest)

    def forget(self) -> None:
        """Wait for the device, and drop the faults that were not yet reported."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        self._reports[:] = 0
        self._polled = self._polled[:0]

    def task_cause(self) -> str | None:
        """Say what caused a `Fault.TASK` among the latest faults that were polled, if any did."""
        numbers = _cause_numbers(self._polled[self._polled & int(Fault.TASK) != 0])
        return "".join(self.causes.describe(int(numbers[0]))) if len(numbers) else None

    def poll(self) -> None:
        """Act on the faults that have arrived. A warning points at the caller's caller.

        A capacity that overflowed grows, with a warning each time. One that cannot grow is an
        error, since it would go on ending episodes. Any other cause gets one warning.
        """
        if not self._reports.any():
            return
        arrived = self._reports.copy()  # the GPU goes on writing
        if (arrived & GROWING).any():
            self._stepper.grow()  # waits, so that the steps still queued have reported too
            arrived = self._reports.copy()
        envs = np.flatnonzero(arrived)
        self._polled = reports = arrived[envs]
        self._reports[envs] = 0
        self._latest[envs] = reports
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
        """Yield a sentence for each kind of fault, and each place of a `Fault.TASK`, not muted."""

        def named(hit: np.ndarray) -> str:
            pairs = zip(envs[hit].tolist(), (reports[hit] >> EPISODE_SHIFT).tolist(), strict=True)
            return list_briefly([f"env {env} (episode {n})" for env, n in pairs])

        for kind in Fault(int(np.bitwise_or.reduce(reports)) % 2**CAUSE_SHIFT):
            hit = reports & int(kind) != 0
            if kind is Fault.TASK:
                numbers = _cause_numbers(reports)
                said = set(self._muted)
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
                yield (
                    (kind, ""),
                    _CAUSES[kind].format(envs=named(hit), or_no_choice=self._or_no_choice),
                )


def _cause_numbers(reports: np.ndarray) -> np.ndarray:
    return reports % 2**EPISODE_SHIFT >> CAUSE_SHIFT
