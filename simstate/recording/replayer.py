"""Reruns a recording's episodes under other options, and refuses those that change the episodes."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import gymnasium as gym
from gymnasium.vector.utils import create_empty_array

from simstate.recording.batches import MismatchError, Rerun, rerun_together, sharing_parameters
from simstate.recording.reader import Key, Reader
from simstate.recording.remake import remake_env
from simstate.recording.replay import likely_causes
from simstate.storage.files import Arrays
from simstate.vector.env import TaskVectorEnv
from simstate.vector.results import named_leaves

_MOST_ENVS = 256
_MOST_BYTES = 256 * 2**20  # of a batch's observations


class Replayer:
    """A batch of a recording's task, in which its episodes run again.

    Args:
        reader: The recording.
        task_id: Its task, which must be registered.
        options: Options of the env or the task, in place of the recorded ones.
        num_envs: The number of episodes that run at once.

    Attributes:
        env: The batch.
    """

    def __init__(
        self, reader: Reader, task_id: str, options: Mapping[str, Any], num_envs: int = 1
    ) -> None:
        if "num_envs" in options:
            raise ValueError(
                "num_envs is no option of a replay, whose episodes do not depend on it"
            )
        self._reader = reader
        self._task_id = task_id
        self._options = dict(options)
        self.env = self._make_env(options, num_envs)

    def fit_batch(self, count: int, longest: int) -> None:
        """Resize the batch for `count` episodes of up to `longest` steps, within a fixed memory."""
        row = named_leaves({"": create_empty_array(self.env.single_observation_space)})
        episode_bytes = (longest + 1) * sum(array.nbytes for array in row.values())
        most = max(min(_MOST_ENVS, _MOST_BYTES // max(episode_bytes, 1)), 1)
        num_envs = math.ceil(count / math.ceil(count / most))  # so that the last batch is full too
        if num_envs != self.env.num_envs:
            self.env.close()
            self.env = self._make_env(self._options, num_envs)

    def rerun(self, keys: Sequence[Key]) -> Iterator[Rerun]:
        """Yield some trajectories in their order, and raise at a batch in which one differs."""
        size = self.env.num_envs
        for first in range(0, len(keys), size):
            read = self._reader.read(keys[first : first + size])
            for group in sharing_parameters(read):
                try:
                    reruns = rerun_together(self.env, self._reader.manifest, group)
                except MismatchError as error:
                    raise ValueError(self._explain(error)) from None
                if not all(each.is_as_seen for each in reruns):
                    self._warn_of_other_observations()
                yield from reruns

    def close(self) -> None:
        """Free the batch."""
        self.env.close()

    def _make_env(self, options: Mapping[str, Any], num_envs: int) -> TaskVectorEnv:
        return remake_env(self._reader.manifest, self._task_id, num_envs, options)

    def _warn_of_other_observations(self) -> None:
        """Say so if they differ for another reason than the user's options."""
        setup = self._reader.manifest.setup
        lost = set(setup.unrecorded) - gym.spec(self._task_id).kwargs.keys() - self._options.keys()
        if lost or self._options.keys() <= {"device"}:
            causes = "; ".join(setup.differences(self.env)) or "the task or its files have changed"
            warnings.warn(
                f"{self._reader.path} replays with other observations than its policy saw. "
                f"Likely causes: {causes}",
                stacklevel=1,
            )

    def _explain(self, error: MismatchError) -> str:
        """Name the options that keep a trajectory from repeating, or else the other causes."""
        options = self._options
        trajectory = error.trajectory
        if options and not self._differs(trajectory, {}):
            names = [k for k, value in options.items() if self._differs(trajectory, {k: value})]
            names = names or list(options)
            return (
                f"the option{'s' * (len(names) > 1)} {' and '.join(names)} would change the "
                f"recorded physics or outcomes: {error}. A replay may change only what is observed"
            )
        message = f"{self._reader.path} does not replay here: {error}"
        if error.__cause__ is not None:  # it does not fit the scene, which the error explains
            return message
        causes = likely_causes(self.env, self._reader.manifest, trajectory)
        advice = "The set-up is as recorded, so suspect the task; `simstate verify` tests it"
        return (
            f"{message}. Likely causes: {'; '.join(causes)}" if causes else f"{message}. {advice}"
        )

    def _differs(self, trajectory: Arrays, options: Mapping[str, Any]) -> bool:
        """Return whether an env can be made with these options, and fails to repeat the steps."""
        try:
            with closing(self._make_env(options, 1)) as env:
                rerun_together(env, self._reader.manifest, [trajectory])
        except (ValueError, TypeError, OSError) as error:  # it may need one of the other options
            return isinstance(error, MismatchError)
        return False
