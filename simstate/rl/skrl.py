"""The adapter for skrl."""

from functools import partial
from typing import Any

import gymnasium as gym
import torch
from skrl import config
from skrl.envs.wrappers.torch import Wrapper
from skrl.utils.spaces.torch import flatten_tensorized_space
from torch import Tensor

from simstate.rl.batch import Batch, Env
from simstate.vector.results import map_tensors


class SkrlEnv(Wrapper):
    """skrl's `Wrapper` over an env that resets in the same step. Give its agent to `connect`.

    `env` is reset at once, with `seed`, or else with that of skrl's `set_seed`. A dict observation
    is flattened as skrl does it, so `unflatten_tensorized_space` undoes that.
    """

    def __init__(self, env: Env, *, seed: int | None = None) -> None:
        self._batch = Batch(env, config.torch.key if seed is None else seed, "SkrlEnv")
        if isinstance(env.single_action_space, gym.spaces.MultiBinary):
            raise TypeError("skrl has no MultiBinary actions; use a MultiDiscrete of twos")
        super().__init__(env)
        self._unconnected = set(range(self.num_envs))

    @property
    def observation_space(self) -> gym.Space[Any]:
        return self._batch.env.single_observation_space

    @property
    def action_space(self) -> gym.Space[Any]:
        return self._batch.action_space

    def connect(self, agent: Any, envs: slice = slice(None)) -> None:
        """Makes `agent` record the final observation of each episode, and track its statistics.

        A trainer hands one tensor to the agent as this step's result and the next step's start, so
        no env can do that alone. `envs` is the agent's scope, where a trainer has several. It also
        turns on the agent's `time_limit_bootstrap`, or returns would run into the next episode.
        A loop of your own, which reads `infos["final_obs"]` or learns nothing, connects `None`.
        """
        self._unconnected -= set(range(self.num_envs)[envs])
        if agent is None:
            return
        if hasattr(agent.cfg, "time_limit_bootstrap"):
            agent.cfg.time_limit_bootstrap = True
        agent.record_transition = partial(_record_transition, agent, envs)

    def reset(self) -> tuple[Tensor, dict[str, Any]]:
        return self._flatten(self._batch.reset()), {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Any]]:
        if self._unconnected:
            raise RuntimeError(
                f"env {min(self._unconnected)} has no agent, so a time-out would be recorded with "
                "the next episode's first observation; call env.connect(agent), or "
                "env.connect(None) if no agent learns from these steps"
            )
        step = self._batch.step(actions.reshape(self.num_envs, *self.action_space.shape or ()))
        infos = {
            "final_obs": self._flatten(step.final_observation),
            "_final_obs": step.done,
            "statistics": step.episode,
            "info": step.info,
        }
        reward, terminated, truncated = (
            x[:, None].clone() for x in (step.reward, step.terminated, step.timed_out)
        )
        return self._flatten(step.observation), reward, terminated, truncated, infos

    def state(self) -> None:
        return None

    def render(self, *args: Any, **kwargs: Any) -> Any:
        return self._batch.env.render() if self._batch.core.render_mode else None

    def close(self) -> None:
        self._batch.env.close()

    def _flatten(self, observation: Any) -> Tensor:
        rows = map_tensors(lambda x: x.reshape(self.num_envs, -1).to(torch.float32), observation)
        return flatten_tensorized_space(rows)


def _record_transition(agent: Any, envs: slice, *, infos: Any, **transition: Any) -> None:
    if "statistics" in infos:  # or else the agent has moved on to another kind of env
        transition["next_observations"] = infos["final_obs"][envs]
        if agent.write_interval > 0:
            _track(agent, infos["statistics"], infos["_final_obs"], envs)
    type(agent).record_transition(agent, infos=infos, **transition)


def _track(agent: Any, statistics: dict[str, Tensor], done: Tensor, envs: slice) -> None:
    """One by one: skrl's own way takes one number a step, which would weigh episodes wrongly."""
    if len(ids := done[envs].nonzero()[:, 0]):
        for name, values in statistics.items():
            for value in values[envs][ids].float().tolist():
                agent.track_data(f"Episode / {name}", value)
