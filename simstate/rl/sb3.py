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
from simstate.vector.spaces import infer_space


class Sb3Env(VecEnv):
    """Stable-Baselines3's NumPy `VecEnv` over an env that resets in the same step.

    `env` is reset at once, with `seed`. A model's own `seed` takes its place. It reports episodes
    as a `Monitor` does. Observations are float32, and nested keys are joined by "/".
    """

    def __init__(self, env: Env, *, seed: int | None = None) -> None:
        self._batch = Batch(env, seed, "Sb3Env")
        self._seed: int | None = None  # for the next reset
        self._actions = np.empty(0)
        self._start = time.time()
        observations = infer_space(_features(self._batch.observation))
        super().__init__(env.num_envs, observations, self._batch.action_space)
        self.metadata["render_fps"] = env.metadata["render_fps"]

    def seed(self, seed: int | None = None) -> Sequence[int]:
        """One seed for the whole batch, so runs with seeds 0 and 1 share no episode."""
        self._seed = resolve_seed(int(np.random.randint(2**31)) if seed is None else seed)
        return [self._seed] * self.num_envs

    def reset(self) -> Any:
        options, *others = self._options
        if any(not _equal(options, other) for other in others):
            raise ValueError("the envs reset as one batch, so give set_options one dict")
        if "reset_mask" in options:
            raise ValueError("a VecEnv resets every env, so set_options takes no reset_mask")
        if self._seed is not None or options:
            self._batch.restart(self._seed, options)
        self._seed = None
        self._reset_options()
        return _to_numpy(_features(self._batch.reset()))

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        actions = np.asarray(self._actions)
        if isinstance(self.action_space, gym.spaces.MultiBinary):  # it samples these as floats
            actions = actions.astype(np.int64)
        step = self._batch.step(actions)
        observation, reward, done = _to_numpy((_features(step.observation), step.reward, step.done))
        entries = _to_numpy(step.info | {"TimeLimit.truncated": step.timed_out})
        infos = [_row(entries, i) for i in range(self.num_envs)]
        if done.any():
            self._add_endings(infos, step, np.flatnonzero(done))
        return observation, reward, done, infos

    def close(self) -> None:
        self._batch.env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        images = self._batch.core.render()
        return [None] * self.num_envs if images is None else images

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """The batch's attribute, once for each env."""
        return [getattr(self._batch.core, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        setattr(self._whole("set_attr", indices), attr_name, value)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        """Calls the batch's method once, and repeats its result for each env."""
        result = getattr(self._whole("env_method", indices), method_name)(*args, **kwargs)
        return [result] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def _whole(self, method: str, indices: VecEnvIndices) -> Any:
        if set(self._get_indices(indices)) != set(range(self.num_envs)):
            raise ValueError(f"{method} acts on the whole batch, so leave out indices")
        return self._batch.core

    def _add_endings(self, infos: list[dict[str, Any]], step: Step, ended: np.ndarray) -> None:
        final, statistics = _to_numpy((_features(step.final_observation), step.episode))
        seconds = round(time.time() - self._start, 6)
        for i in ended:
            episode = {name: values[i].item() for name, values in statistics.items()}
            episode |= {"r": episode.pop("return"), "l": episode.pop("length"), "t": seconds}
            infos[i] |= {"terminal_observation": _row(final, i), "episode": episode}
            if "success" in statistics:
                infos[i].setdefault("is_success", episode["success"])


def _features(observation: Any) -> Any:
    """Its policies take neither nested dicts nor observations without an axis."""

    def convert(rows: Tensor) -> Tensor:
        return (rows[:, None] if rows.ndim == 1 else rows).to(torch.float32)

    is_dict = isinstance(observation, dict)
    return map_tensors(convert, named_leaves(observation) if is_dict else observation)


def _to_numpy(tree: Any) -> Any:
    return map_tensors(lambda tensor: tensor.to("cpu", copy=True).numpy(), tree)


def _row(tree: Any, i: int) -> Any:
    return {key: _row(item, i) for key, item in tree.items()} if isinstance(tree, dict) else tree[i]


def _equal(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return one.keys() == other.keys() and all(np.array_equal(x, other[k]) for k, x in one.items())
