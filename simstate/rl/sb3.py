"""The adapter for Stable-Baselines3."""

import time
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn
from torch import Tensor

from simstate.random.counters import resolve_seed
from simstate.rl.batch import Batch, Env, Step
from simstate.vector.results import map_tensors, named_leaves
from simstate.vector.spaces import infer_space, is_picture_shape


class Sb3Env(VecEnv):
    """An adapter that makes a simstate vector env into Stable-Baselines3's NumPy `VecEnv`.

    It reports episodes as a `Monitor` does. Observations are float32, but for uint8 pictures, and
    nested keys are joined by "/". Its critics see what its actors do, so they get the actor's
    groups alone. Every step waits for the device, and copies its results to the host.

    Args:
        env: A vector env with `autoreset_mode="SameStep"`. It is reset at once.
        seed: The seed of that reset. A model's own `seed` takes its place.

    Attributes:
        num_envs: The number of envs.
        observation_space: The observation space of one env.
        action_space: The action space of one env. Choices count from zero, and a `Dict` is flat.
    """

    def __init__(self, env: Env, *, seed: int | None = None) -> None:
        self._batch = Batch(env, seed, "Sb3Env")
        self._seed: int | None = None  # for the next reset
        self._actions = np.empty(0)
        self._start_time = time.time()
        observations = infer_space(self._features(self._batch.observation))
        super().__init__(env.num_envs, observations, self._batch.action_space)
        self.metadata["render_fps"] = env.metadata["render_fps"]

    def seed(self, seed: int | None = None) -> Sequence[int]:
        """Set the seed of the next `reset`, and return it once for each env.

        The whole batch has one seed, so runs with seeds 0 and 1 share no episode. Without `seed`,
        one is drawn from NumPy's global generator.
        """
        self._seed = resolve_seed(int(np.random.randint(2**31)) if seed is None else seed)
        return [self._seed] * self.num_envs

    def reset(self) -> Any:
        """Reset every env, with any seed and options that were set since the last reset.

        Without either, an env that has just been reset keeps that episode.

        Returns:
            The observation, as an array of shape `(num_envs, ...)` or a dict of them.
        """
        options, *others = self._options
        if any(not _equal(options, other) for other in others):
            raise ValueError("the envs reset as one batch, so give set_options one dict")
        if "reset_mask" in options:
            raise ValueError("a VecEnv resets every env, so set_options takes no reset_mask")
        if self._seed is not None or options:
            self._batch.restart(self._seed, options)
        self._seed = None
        self._reset_options()
        return _to_numpy(self._features(self._batch.reset()))

    def step_async(self, actions: np.ndarray) -> None:
        """Keep the actions for `step_wait`.

        Args:
            actions: The actions, of shape `(num_envs, *action_space.shape)`.
        """
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        """Step every env with the actions of `step_async`, and reset those whose episodes end.

        Returns:
            The observation as from `reset`; the rewards and the bools `done`, each `(num_envs,)`;
                and an info dict for each env. That has "TimeLimit.truncated" and, where an episode
                ended, "terminal_observation" and "episode".
        """
        actions = np.asarray(self._actions)
        if isinstance(self.action_space, gym.spaces.MultiBinary):  # policies give these as floats
            actions = actions.astype(np.int64)
        step = self._batch.step(actions)
        observation = _to_numpy(self._features(step.observation))
        reward = _to_numpy(step.reward)
        done = _to_numpy(step.done)
        entries = _to_numpy(step.info | {"TimeLimit.truncated": step.timed_out})
        infos = [_row(entries, i) for i in range(self.num_envs)]
        if done.any():
            self._add_endings(infos, step, np.flatnonzero(done))
        return observation, reward, done, infos

    def close(self) -> None:
        """Close the wrapped env."""
        self._batch.env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        """Render every env.

        Returns:
            For each env, an RGB picture as uint8 of shape `(height, width, 3)`, or `None` if the
                env has no `render_mode`.
        """
        images = self._batch.core.render()
        return [None] * self.num_envs if images is None else images

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return an attribute of the unwrapped vector env, once for each env in `indices`."""
        return [getattr(self._batch.core, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set an attribute of the unwrapped vector env. `indices` must select every env."""
        setattr(self._whole_batch("set_attr", indices), attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        """Call a method of the unwrapped vector env once, and repeat its result for each env.

        `indices` must select every env.
        """
        result = getattr(self._whole_batch("env_method", indices), method_name)(*args, **kwargs)
        return [result] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        """Return for each env whether `wrapper_class` is `Monitor`, whose work this does."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def _whole_batch(self, method: str, indices: VecEnvIndices) -> Any:
        """Return the unwrapped vector env, or raise if `indices` leaves out some envs."""
        if set(self._get_indices(indices)) != set(range(self.num_envs)):
            raise ValueError(f"{method} acts on the whole batch, so leave out indices")
        return self._batch.core

    def _add_endings(self, infos: list[dict[str, Any]], step: Step, ended: np.ndarray) -> None:
        """Add the final observation and the statistics to the infos of the envs in `ended`."""
        final = _to_numpy(self._features(step.final_observation))
        statistics = _to_numpy(step.episode)
        seconds = round(time.time() - self._start_time, 6)
        for i in ended:
            episode = {name: values[i].item() for name, values in statistics.items()}
            episode |= {"r": episode.pop("return"), "l": episode.pop("length"), "t": seconds}
            infos[i] |= {"terminal_observation": _row(final, i), "episode": episode}
            if "success" in statistics:
                infos[i].setdefault("is_success", episode["success"])

    def _features(self, observation: Any) -> Any:
        """Convert the actor's groups to float32, with no nested dict and an axis or more per env.

        Stable-Baselines3's policies take nothing else but pictures, which they know by their uint8.
        """

        def convert(rows: Tensor) -> Tensor:
            if is_picture_shape(rows.shape[1:]) and rows.dtype == torch.uint8:
                return rows
            return (rows[:, None] if rows.ndim == 1 else rows).to(torch.float32)

        if not isinstance(observation, dict):
            return convert(observation)
        seen = self._batch.groups["actor"]
        return {name: convert(x) for name, x in named_leaves(observation).items() if name in seen}


def _to_numpy(tree: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to("cpu", copy=True).numpy(), tree)


def _row(tree: Any, i: int) -> Any:
    return {key: _row(item, i) for key, item in tree.items()} if isinstance(tree, dict) else tree[i]


def _equal(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return one.keys() == other.keys() and all(np.array_equal(x, other[k]) for k, x in one.items())
