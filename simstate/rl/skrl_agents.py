"""The adapter for skrl's multi-agent learners."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from skrl import config
from skrl.envs.wrappers.torch import MultiAgentEnvWrapper
from torch import Tensor

from simstate.rl.actions import best_choices, for_each_agent
from simstate.rl.agents import AgentViews
from simstate.rl.batch import Batch, Env
from simstate.rl.skrl import (
    check_learner,
    flatten,
    record_transition,
    refuse_multi_binary,
    unflatten_actions,
)
from simstate.vector.agents import AGENTS

Rows = dict[str, Tensor]  # by agent


class SkrlMultiAgentEnv(MultiAgentEnvWrapper):
    """An adapter that makes a batch of a task with several agents into skrl's wrapper for such.

    It serves IPPO and MAPPO, and keeps all data on the device. Pass the learner to `connect` before
    the first step. Every agent has a row for every env, so one that has left an episode stays
    terminated there, with no reward, until that episode ends.

    Args:
        env: A vector env with `autoreset_mode="SameStep"`, of a task that has `possible_agents`. It
            is reset at once.
        seed: The seed of that reset. By default it is that of skrl's `set_seed`.
    """

    def __init__(self, env: Env, *, seed: int | None = None) -> None:
        name = "SkrlMultiAgentEnv"
        self._batch = Batch(env, config.torch.key if seed is None else seed, name, by_agent=True)
        self._views = AgentViews(self._batch.core.task, env.single_observation_space, name)
        for space in self._batch.action_space.values():
            refuse_multi_binary(space)
        super().__init__(env)
        self._is_connected = False

    @property
    def possible_agents(self) -> list[str]:
        """The names of all agents."""
        return list(self._views.agents)

    @property
    def agents(self) -> list[str]:
        """The names of all agents, since the envs reset themselves."""
        return self.possible_agents

    @property
    def observation_spaces(self) -> dict[str, gym.Space[Any]]:
        """Each agent's observation space in one env, before it is flattened."""
        return self._views.spaces

    @property
    def state_spaces(self) -> dict[str, gym.Space[Any]]:
        """For each agent, the one `Box` of the critic's groups side by side."""
        return dict.fromkeys(self.agents, self._views.state_space)

    @property
    def action_spaces(self) -> dict[str, gym.Space[Any]]:
        """Each agent's action space in one env. Choices count from zero, and a `Dict` is flat."""
        return {name: self._batch.action_space[name] for name in self.agents}

    def connect(self, learner: Any) -> None:
        """Make a learner record the final observations of each episode, and track its statistics.

        It also turns on the learner's `time_limit_bootstrap`, as `SkrlEnv.connect` does.

        Args:
            learner: A skrl `MultiAgent`, or `None` for a loop of your own, which reads
                `infos["final_obs"]` or learns nothing.
        """
        check_learner(learner)
        self._is_connected = True
        if learner is None:
            return
        if hasattr(learner.cfg, "time_limit_bootstrap"):
            learner.cfg.time_limit_bootstrap = dict.fromkeys(self.agents, True)
        learner.record_transition = partial(record_transition, learner, slice(None))

    def make_policy(self, learner: Any) -> Callable[[Any], dict[str, Any]]:
        """Make a learner's agents into one policy of the task, as `simstate.evaluate` takes it.

        Each agent takes its mean action, or its likeliest choice. The policy follows the learner's
        weights and preprocessors as they change, and never changes them.

        Args:
            learner: A skrl `MultiAgent` for this env's agents and spaces.

        Returns:
            A function from the task's observation, with any number of rows, to its dict of actions.
        """
        to_env = for_each_agent(self._batch.env.single_action_space, self.device).to_env

        @torch.no_grad()
        def policy(observation: Any) -> dict[str, Any]:
            learner.enable_models_training_mode(False)  # as skrl has them outside of an update
            seen, states = self._observations(observation), self._states(observation)
            drawn, outputs = learner.act(seen, states, timestep=0, timesteps=0)
            spaces = self.action_spaces
            actions = {x: _likeliest(drawn[x], outputs[x], spaces[x]) for x in self.agents}
            return to_env(self._unflatten(actions, len(states[self.agents[0]])))

        return policy

    def reset(self) -> tuple[Rows, dict[str, Any]]:
        """Reset every env, except that one that has just been reset keeps that episode.

        Returns:
            observations: Each agent's flattened observation, as float32 of shape `(num_envs, n)`.
            infos: An empty dict.
        """
        return self._observations(self._batch.reset()), {}

    def step(self, actions: Mapping[str, Tensor]) -> tuple[Rows, Rows, Rows, Rows, dict[str, Any]]:
        """Step every env, and reset those that no agent is left in.

        Args:
            actions: Each agent's actions, with one row for each env. They are not clipped.

        Returns:
            observations: Each agent's flattened observation, as float32 of shape `(num_envs, n)`.
                Where an episode ended, it is the next one's first.
            rewards: Each agent's rewards, of shape `(num_envs, 1)`.
            terminated: Where the task has ended an agent's part, as bools of that shape.
            truncated: Where a limit or a fault cut it off, likewise.
            infos: A dict of "final_obs" and "final_state" by agent, their mask "_final_obs",
                "statistics" and "info", each with a row for every env.
        """
        if not self._is_connected:
            raise RuntimeError(
                "no learner is connected, so a time-out would be recorded with the next episode's "
                "first observation; call env.connect(learner), or env.connect(None) if nothing "
                "learns from these steps"
            )
        if not isinstance(actions, Mapping) or set(actions) != set(self.agents):
            given = list(actions) if isinstance(actions, Mapping) else type(actions).__name__
            raise ValueError(
                f"the actions must be a dict for the agents {self.agents}, got {given}"
            )
        step = self._batch.step(self._unflatten(actions, self.num_envs))
        failed = step.episode["fault"]
        rewards, terminated, truncated = {}, {}, {}
        for name, own in step.info[AGENTS].items():
            rewards[name] = own["reward"][:, None].clone()  # a learner adds to it in place
            terminated[name] = (~own["active"] | (own["terminated"] & ~failed))[:, None]
            is_cut = own["active"] & (own["truncated"] | failed)
            truncated[name] = is_cut[:, None] & ~terminated[name]
        infos = {
            "final_obs": self._observations(step.final_observation),
            "final_state": self._states(step.final_observation),
            "_final_obs": step.done,
            "statistics": step.episode,
            "info": step.info,
        }
        return self._observations(step.observation), rewards, terminated, truncated, infos

    def state(self) -> Rows:
        """Return the critic's groups for each agent, as float32 of shape `(num_envs, n)`."""
        return self._states(self._batch.observation)

    def render(self, *args: Any, **kwargs: Any) -> Any:
        """Return the wrapped env's pictures, or `None` if it has no `render_mode`."""
        return self._batch.env.render() if self._batch.core.render_mode else None

    def close(self) -> None:
        """Close the wrapped env."""
        self._batch.env.close()

    def _unflatten(self, actions: Mapping[str, Tensor], rows: int) -> Rows:
        return {
            name: unflatten_actions(actions[name], space, rows, f"the action[{name!r}]")
            for name, space in self.action_spaces.items()
        }

    def _observations(self, observation: Any) -> Rows:
        return {name: flatten(x) for name, x in self._views.observations(observation).items()}

    def _states(self, observation: Any) -> Rows:
        state = torch.cat([flatten(x) for x in self._views.state_groups(observation)], dim=1)
        return dict.fromkeys(self.agents, state)


def _likeliest(drawn: Tensor, outputs: Rows, space: Any) -> Tensor:
    """Return the mode of the distribution from which one of skrl's models has drawn an action."""
    if isinstance(space, gym.spaces.Box):
        return outputs.get("mean_actions", drawn)
    return best_choices(outputs["net_output"], space)
