"""The public reader of a recording, and its episodes."""

from typing import Any

import numpy as np

from simstate.recording.chunks import tree_of
from simstate.recording.contents import Contents
from simstate.storage.files import PathLike
from simstate.vector.actions import ACTION
from simstate.vector.agents import AGENTS
from simstate.vector.faults import Fault


class Episode:
    """One episode of a `Recording`. All its arrays are NumPy's, and are read when asked for.

    Attributes:
        env_id: The position of its env in the recorded batch.
        global_id: That env's global id.
        number: Its number among that env's episodes. A seeded reset or a restore can repeat one.
        first_step: The number of steps that it had taken before those that are here. That is 0,
            unless the recording began later, or lost or dropped them.
        length: The number of its steps that are here.
        terminated: Whether the task or a fault ended it.
        truncated: Whether it was cut off. If neither is true, it was left unfinished.
        fault: The `Fault` of its last step, which is false if there was none.
    """

    def __init__(self, contents: Contents, row: int) -> None:
        self._contents = contents
        self._row = row
        table = contents.table
        self.env_id = int(table["env"][row])
        self.global_id = int(table["global_id"][row])
        self.number = int(table["episode"][row])
        self.first_step = int(table["first_start"][row])
        self.length = int(contents.lengths[row])
        self.terminated = bool(table["terminated"][row])
        self.truncated = bool(table["truncated"][row])
        self.fault = Fault(int(table["fault"][row]))

    def __repr__(self) -> str:
        return f"<Episode {self.number} of env {self.env_id}, {self.length} steps>"

    @property
    def actions(self) -> Any:
        """The actions that reached the env, of shape `(length, *single_action_space.shape)`.

        For a `Dict` space they are a dict of such.
        """
        return tree_of(ACTION, self._contents.steps(self._row))

    @property
    def agents(self) -> dict[str, dict[str, np.ndarray]]:
        """Each agent's "reward", "terminated", "truncated" and "active", of shape `(length,)`.

        It is empty unless the task has several agents.
        """
        return tree_of(AGENTS, self._contents.steps(self._row))

    @property
    def rewards(self) -> np.ndarray:
        """The float32 rewards, of shape `(length,)`."""
        return self._contents.steps(self._row)["reward"]

    @property
    def success(self) -> bool | None:
        """The `info["success"]` of its last step, or `None` if the task gives none.

        A recording of format version 1 or 2 does not hold it, so there it takes a replay.
        """
        return self._contents.success(self._row)

    def observations(self, **options: Any) -> Any:
        """Replay the episode, and return its observations. Every step's physics is checked.

        Args:
            **options: Options of the task or the env in place of the recorded ones, such as
                `obs_mode="rgb"` or `camera_size=(256, 256)`.

        Returns:
            An array of shape `(length + 1, ...)`, or a dict of such. Row `t` is what the policy saw
                before action `t`, and the last is the episode's final observation.

        Raises:
            ValueError: If the episode does not repeat. It names any option that is the cause.
        """
        return self._contents.observations(self._row, options)


class Recording:
    """The episodes that a `Recorder` wrote into a folder.

    Opening it checks every file, and imports and simulates nothing. A damaged chunk gives a
    warning, and the episodes around it are kept.

    Args:
        path: The folder.
        task: For replays, the task as `module:Id`, if it is neither installed nor imported.

    Attributes:
        path: The folder.
        task_id: The id of the recorded task, or `None` if it was not registered.
        options: The options that the env and its task were made with.
        episodes: A tuple of the episodes, in the order in which they began, and then by `env_id`.
    """

    def __init__(self, path: PathLike, *, task: str | None = None) -> None:
        contents = Contents(path, task)
        manifest = contents.reader.manifest
        self.path = contents.reader.path
        self.task_id = manifest.provenance.task_id
        self.options = manifest.setup.env_options()
        self.episodes = tuple(Episode(contents, row) for row in range(len(contents.lengths)))

    def __repr__(self) -> str:
        return f"<Recording of {len(self.episodes)} episodes of {self.task_id}, in {self.path}>"
