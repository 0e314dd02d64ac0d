"""An ordinary NumPy env: a batch of one, without autoreset."""

from typing import Any

import gymnasium as gym

from simstate.scene.snapshot import Snapshot
from simstate.vector import spaces
from simstate.vector.env import TaskVectorEnv
from simstate.vector.results import Info, map_tensors


class TaskEnv(gym.Env[Any, Any]):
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
        return int(self._batch.episode)

    @property
    def episode_step(self) -> int:
        return int(self._batch.episode_step)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        observation, _ = self._batch.reset(seed=seed, options=options)
        if isinstance(seed, int):
            super().reset(seed=seed)
        return _first_row(observation), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Info]:
        buffer = self._batch.runner.episodes.actions
        actions = spaces.check_actions(action, buffer.shape[1:], buffer.dtype)[None]
        observation, reward, terminated, truncated, info = self._batch.step(actions)
        flags = bool(terminated), bool(truncated)
        return _first_row(observation), float(reward), *flags, _plain_info(info)

    def snapshot(self) -> Snapshot:
        return self._batch.snapshot()

    def restore(self, snapshot: Snapshot, *, rng: str = "snapshot") -> Any:
        return _first_row(self._batch.restore(snapshot, rng=rng))

    def render(self) -> Any:
        frames = self._batch.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        self._batch.close()


def _first_row(tree: Any) -> Any:
    return map_tensors(lambda rows: rows[0].cpu().numpy(), tree)


def _plain_info(info: Info) -> Info:
    """Without the masks, and with Python numbers, which Gymnasium's vector envs batch best."""
    return {
        key: _plain_info(value) if isinstance(value, dict) else _plain_value(value)
        for key, value in info.items()
        if f"_{key}" in info
    }


def _plain_value(rows: Any) -> Any:
    return rows.item() if rows.ndim == 1 else _first_row(rows)
