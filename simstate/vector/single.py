"""An ordinary NumPy env: a batch of one, without autoreset."""

from typing import Any

import gymnasium as gym

from simstate.scene.snapshot import Snapshot
from simstate.vector.env import TaskVectorEnv
from simstate.vector.results import Info, map_tensors


class TaskEnv(gym.Env[Any, Any]):
    """One env of a task with NumPy arrays, as `gym.make(id)` returns it without `num_envs`.

    It is a batch of one that never resets itself, and takes the options of `TaskVectorEnv`.

    Attributes:
        task: The `Task`, whose tensors have one row.
        scene: Its `Scene`.
    """

    def __init__(self, batch: TaskVectorEnv) -> None:
        self._batch = batch
        self.render_mode = batch.render_mode
        self.metadata = {key: batch.metadata[key] for key in ("render_modes", "render_fps")}
        self.task = self._batch.task
        self.scene = self._batch.scene
        self.action_space = self._batch.single_action_space
        self.observation_space = self._batch.single_observation_space
        super().reset(seed=self._batch.np_random_seed)

    @property
    def episode(self) -> int:
        """The episode's number, from 0. It is -1 before the first reset."""
        return int(self._batch.episode)

    @property
    def episode_step(self) -> int:
        """The number of steps that the episode has finished."""
        return int(self._batch.episode_step)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        """Start episode 0 of a seed, or without one the next episode.

        Args:
            seed: The seed of this and all later episodes.
            options: "episode" names the episode to start. The task may take more, such as a goal.

        Returns:
            The observation, as an array or a dict of them in `observation_space`, and no info.
        """
        observation, _ = self._batch.reset(seed=seed, options=options)
        if isinstance(seed, int):
            super().reset(seed=seed)
        return _first_row(observation), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        """Advance the env by one step.

        Args:
            action: One action, of the shape of `action_space`, or a dict for a `Dict` space.

        Returns:
            The observation, the reward, `terminated`, `truncated` and the info.
        """
        checked = self._batch.runner.episodes.actions.check(action, leading=())
        actions = map_tensors(lambda tensor: tensor[None], checked)
        observation, reward, terminated, truncated, info = self._batch.step(actions)
        flags = bool(terminated), bool(truncated)
        return _first_row(observation), float(reward), *flags, _plain_info(info)

    def snapshot(self) -> Snapshot:
        """Copy all that the env's future depends on."""
        return self._batch.snapshot()

    def restore(self, snapshot: Snapshot, *, rng: str = "snapshot", only: str | None = None) -> Any:
        """Go back to a snapshot of one row, as `TaskVectorEnv.restore` does.

        Returns:
            The observation, as an array or a dict of them in `observation_space`.
        """
        return _first_row(self._batch.restore(snapshot, rng=rng, only=only))

    def render(self) -> Any:
        """Draw the env, if it has a `render_mode`.

        Returns:
            An RGB picture as uint8 of shape `(height, width, 3)`, or with "rgb_array_list" a list
                of those since the last call or reset. With "human" it is `None`.
        """
        frames = self._batch.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        """Free the engine, and report the faults of the last steps."""
        self._batch.close()


def _first_row(tree: Any) -> Any:
    return map_tensors(lambda rows: rows[0].cpu().numpy(), tree)


def _plain_info(info: Info) -> Info:
    """Drop the masks, and give Python numbers, which Gymnasium's vector envs batch best."""
    return {
        key: _plain_info(value) if isinstance(value, dict) else _plain_value(value)
        for key, value in info.items()
        if f"_{key}" in info
    }


def _plain_value(rows: Any) -> Any:
    return rows.item() if rows.ndim == 1 else _first_row(rows)
