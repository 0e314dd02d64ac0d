"""The adapter for rsl-rl."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeVar

import gymnasium as gym
from rsl_rl.env import VecEnv
from tensordict import TensorDict
from torch import Tensor

from simstate.random.counters import as_counter
from simstate.rl.batch import Batch, Env, Step
from simstate.rl.capture import capture_batch
from simstate.rl.groups import groups_for_rsl_rl

T = TypeVar("T")

_NO_LIMIT = 2**31 - 1


def check_action_space(space: Any) -> None:
    """Raise unless `space` is a `Box` of floats, which rsl-rl needs, or a `Dict` to make one of."""
    is_floats = isinstance(space, gym.spaces.Box) and space.low.dtype.kind == "f"
    if not (is_floats or isinstance(space, gym.spaces.Dict)):
        raise TypeError(f"rsl-rl needs a Box of floats as the action space, got {space}")


class RslRlEnv(VecEnv):
    """An adapter that makes a simstate vector env into rsl-rl's `VecEnv`.

    A step never waits for the device. A tensor observation is the group "policy", and a dict has a
    group for each key.

    Args:
        env: A vector env with `autoreset_mode="SameStep"`, whose actions are a `Box` of floats or a
            `Dict`. It is reset at once.
        seed: The seed of that reset.

    Attributes:
        env: The wrapped env.
        num_envs: The number of envs.
        num_actions: The number of entries in one env's action.
        device: The device of every tensor.
        step_dt: The seconds in an env step.
        max_episode_length: The time limit in env steps, or `2**31 - 1` if there is none.
        obs_groups: The names of the groups that the "actor" sees, and those that the "critic" does,
            for the entry "obs_groups" of rsl-rl's configuration.
        cfg: The task's id, the number of envs and the seed, for rsl-rl's loggers.
    """

    def __init__(self, env: Env, *, seed: int | None = None) -> None:
        self.batch = Batch(env, seed, "RslRlEnv")
        check_action_space(env.single_action_space)
        self._action_shape = self.batch.action_space.shape or ()
        self.env = env
        core = self.batch.core
        self.num_envs = core.num_envs
        self.num_actions = math.prod(self._action_shape)
        self.device = core.device
        self.step_dt = core.task.dt
        self.max_episode_length = core.episode_length or _NO_LIMIT
        self.obs_groups = self.batch.groups
        self.cfg = {
            "task": core.runner.spec.id,
            "num_envs": core.num_envs,
            "seed": core.task.rng.seed,
        }

    @property
    def unwrapped(self) -> "RslRlEnv":
        """The adapter itself, which is where rsl-rl's curiosity reward looks for `step_dt`."""
        return self

    @property
    def episode_length_buf(self) -> Tensor:
        """A copy of the number of steps in each env's episode so far, of shape `(num_envs,)`.

        Assigning it, as `init_at_random_ep_len` does, sets the env's `episode_step`.
        """
        return self.batch.core.episode_step

    @episode_length_buf.setter
    def episode_length_buf(self, steps: Tensor) -> None:
        steps = as_counter("episode_length_buf", steps, self.num_envs, self.device)
        self.batch.core.runner.episodes.counters.step.copy_(steps)

    def get_observations(self) -> TensorDict:
        """Return the latest observation.

        Returns:
            The float32 groups, each of shape `(num_envs, n)`. One with three axes per env keeps
                them, for a CNN. A picture, of shape `(num_envs, H, W, C)`, keeps its dtype too.
        """
        return self._groups(self.batch.observation)

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        """Step every env, and reset those whose episodes end.

        Args:
            actions: The actions, of shape `(num_envs, num_actions)`. They are not clipped.

        Returns:
            observations: The groups, as from `get_observations`. Where an episode ended, they are
                the next one's first.
            rewards: The rewards, of shape `(num_envs,)`.
            dones: Whether each episode ended, as bools of shape `(num_envs,)`.
            extras: A dict whose "time_outs", "final_obs", "statistics" and "info" have a row for
                every env, and whose "log" has the statistics of the episodes that ended.
        """
        if actions.shape == (self.num_envs, self.num_actions):
            actions = actions.reshape(self.num_envs, *self._action_shape)
        step = self.batch.step(actions)
        extras = {
            "time_outs": step.timed_out,
            "final_obs": self._groups(step.final_observation),
            "log": _EndedEpisodes(step),
            "statistics": step.episode,
            "info": step.info,
        }
        return self._groups(step.observation), step.reward, step.done, extras

    def capture(self, function: Callable[[], T]) -> Callable[[], T]:
        """Make one CUDA graph of a function that steps this adapter, as an env's `capture` does.

        With a wrapper whose class does not say `capturable = True`, the function just runs.
        """
        return capture_batch(self.batch, function)

    def close(self) -> None:
        """Close the wrapped env."""
        self.env.close()

    def _groups(self, observation: Any) -> TensorDict:
        """Convert an observation to rsl-rl's groups."""
        groups: dict[Any, Tensor] = groups_for_rsl_rl(observation)
        return TensorDict(groups, batch_size=[self.num_envs], device=self.device)


class _EndedEpisodes(Mapping[str, Tensor]):
    """The statistics of the episodes that a step ended, one number for each.

    Picking them waits for the device, so that is left until the logger reads them, after a rollout.
    """

    def __init__(self, step: Step) -> None:
        self._done = step.done
        self._episode = step.episode

    @cached_property
    def _picked(self) -> dict[str, Tensor]:
        ids = self._done.nonzero()[:, 0]
        statistics = self._episode.items() if len(ids) else ()
        return {f"Episode/{name}": values[ids].float() for name, values in statistics}

    def __getitem__(self, name: str) -> Tensor:
        return self._picked[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._picked)

    def __len__(self) -> int:
        return len(self._picked)
