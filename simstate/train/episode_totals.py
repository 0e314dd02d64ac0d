"""Sums up the episodes that end in an iteration, over all ranks."""

import numpy as np
import torch

from simstate.rl.batch import Step
from simstate.train.ranks import Ranks


class EpisodeTotals:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._done: list[torch.Tensor] = []
        self._episodes: list[dict[str, torch.Tensor]] = []

    def add(self, step: Step) -> None:
        self._done.append(step.done)
        self._episodes.append(step.episode)

    def take(self) -> tuple[int, int, dict[str, float | None]]:
        """The numbers of env steps and of episodes, and the means of the episodes' statistics."""
        if not self._done:
            raise RuntimeError("an iteration must step the env that `build` returned")
        done = torch.stack(self._done)
        episodes = self._episodes
        self._done = []
        self._episodes = []
        names = list(episodes[0])
        columns = [torch.stack([each[name] for each in episodes]).double() for name in names]
        table = torch.stack([torch.ones_like(columns[0]), *columns])
        sums = torch.where(done, table, 0).sum(dim=(1, 2)).cpu().numpy()
        count, *totals = np.sum(self._ranks.gather(sums), axis=0).tolist()
        means = [total / count if count else None for total in totals]
        return done.numel() * self._ranks.size, int(count), dict(zip(names, means, strict=True))
