"""The report that `evaluate` returns."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from simstate.evaluation.intervals import CONFIDENCE, mean_interval, rate_interval
from simstate.storage.text import format_table


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """The statistics of the episodes that `evaluate` played. It prints as a table.

    Attributes:
        task: The task's id.
        seed: The seed of the episodes.
        env_offset: The global id of the first episode. Row `i` is episode 0 of the env whose global
            id is `env_offset + i`.
        policy_batch: The number of rows in each call of the policy.
        episodes: Each statistic by its name, as a CPU tensor of shape `(episodes,)`: "return",
            "length", "terminated", "fault", and the entries of the task's `info`.
        notes: Remarks on faults, and on anything that may make the numbers depend on `num_envs`.
    """

    task: str
    seed: int
    env_offset: int
    policy_batch: int
    episodes: dict[str, Tensor]
    notes: list[str]

    @property
    def means(self) -> dict[str, float]:
        """The mean of each statistic over all the episodes. That of a bool is a rate."""
        return {name: float(x.double().numpy().mean()) for name, x in self.episodes.items()}

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """Each mean's 95% confidence interval: Wilson's for a bool, and otherwise Student's."""
        return {
            name: rate_interval(int(x.sum()), len(x))
            if x.dtype == torch.bool
            else mean_interval(x.numpy())
            for name, x in self.episodes.items()
        }

    def cells(self) -> dict[str, tuple[str, str]]:
        """Return each statistic's mean and interval as text, with rates in percent."""
        means = self.means
        cells = {}
        for name, (low, high) in self.intervals.items():
            show = _percent if self.episodes[name].dtype == torch.bool else "{:.5g}".format
            is_bounded = math.isfinite(low) and math.isfinite(high)
            cells[name] = show(means[name]), f"{show(low)} to {show(high)}" if is_bounded else ""
        return cells

    def __repr__(self) -> str:
        returns = self.episodes["return"]
        what = "1 episode" if len(returns) == 1 else f"{len(returns):,} episodes"
        start = f", from env_offset={self.env_offset}" if self.env_offset else ""
        rows = [(name, *cells) for name, cells in self.cells().items()]
        table = format_table([("", "mean", f"{CONFIDENCE:.0%} interval"), *rows])
        lines = [f"{self.task}: {what} of seed {self.seed}{start}", "", table]
        remarks = list(self.notes)
        if len(returns) > 1:
            remarks.append(
                f"The lowest return is {returns.min():.5g}. To play that episode alone, pass "
                f"episodes=1, seed={self.seed}, "
                f"env_offset={self.env_offset + int(returns.argmin())}."
            )
        return "\n".join([*lines, "", *remarks] if remarks else lines)


def _percent(rate: float) -> str:
    """Format a rate, with enough decimals that only none shows as 0%, and only all as 100%."""
    gap = min(rate, 1 - rate)
    return f"{rate:.{max(1, -2 - math.floor(math.log10(gap))) if gap else 0}%}"
