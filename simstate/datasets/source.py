"""What the writer of a data set knows beside its episodes."""

import inspect
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from simstate.recording.batches import Rerun
from simstate.vector.env import TaskVectorEnv


@dataclass(frozen=True)
class Source:
    """Where a data set comes from.

    Attributes:
        env: The batch that replays its episodes.
        path: The absolute path that its folder will have.
        instruction: The task in the user's words, if any.
    """

    env: TaskVectorEnv
    path: Path
    instruction: str | None

    @property
    def task_in_words(self) -> str:
        """The instruction, or else the first line of the task's docstring, or else its id."""
        if self.instruction is not None:
            return self.instruction
        summary = inspect.cleandoc(type(self.env.task).__doc__ or "").partition("\n")[0]
        return summary or str(self.env.runner.spec.id)


def truncations(episode: Rerun) -> np.ndarray:
    """Return which steps were truncated. So is the last of an episode that never ended."""
    truncated = episode.steps["truncated"].copy()
    truncated[-1] |= ~episode.steps["terminated"][-1]
    return truncated
