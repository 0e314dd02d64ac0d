"""The adapter for PettingZoo."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from pettingzoo import ParallelEnv  # type: ignore[import-untyped]

from simstate.compute.tensors import CPU
from simstate.rl.agents import AgentViews
from simstate.vector.actions import nearest_actions
from simstate.vector.agents import AGENTS
from simstate.vector.results import Info
from simstate.vector.single import TaskEnv

_PROBE = "options"  # PettingZoo's API test resets with an option of this name, which no task has


class PettingZooEnv(ParallelEnv[str, Any, Any]):
    """An adapter that makes one env of a task with several agents into a PettingZoo `ParallelEnv`.

    It takes and gives NumPy arrays. An agent that ends before others leaves `agents`, and is in no
    later step's dicts. As with PettingZoo's own envs, a pickled or copied one is made anew with the
    same options and wrappers, and needs a reset.

    Args:
        env: A single env, as from `gym.make(id)`, of a task that has `possible_agents`.

    Attributes:
        env: The wrapped env.
        possible_agents: The names of all agents.
        agents: Those that are still in the episode. There are none before a reset or after its end.
        observation_spaces: Each agent's observation space.
        action_spaces: Each agent's action space.
        state_space: The space of `state`.
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        core = getattr(env, "unwrapped", None)
        if not isinstance(core, TaskEnv):
            raise TypeError(
                "PettingZooEnv wraps a single simstate env, as from gym.make(id) without num_envs; "
                f"got {env!r}"
            )
        self.env = env
        self._views = AgentViews(core.task, env.observation_space, "PettingZooEnv")
        self.possible_agents = list(self._views.agents)
        self.agents: list[str] = []
        self.observation_spaces = {name: copy.deepcopy(x) for name, x in self._views.spaces.items()}
        actions: Any = env.action_space
        if not (isinstance(actions, gym.spaces.Dict) and set(actions) == set(self.possible_agents)):
            raise TypeError(
                f"PettingZooEnv needs an action for each of {self.possible_agents}, but a wrapper "
                f"has made the action space into {actions!r}"
            )
        self.action_spaces = {name: copy.deepcopy(actions[name]) for name in self.possible_agents}
        self.state_space = self._views.state_space
        self.render_mode = env.render_mode
        name = type(core.task).__name__ if env.spec is None else env.spec.id
        self.metadata = env.metadata | {"name": name, "is_parallelizable": True}
        self._idle = nearest_actions(actions, 0, (), CPU)
        self._observation: Any = None

    def __getstate__(self) -> dict[str, Any]:
        """Return what a copy needs, with the wrapped env as the spec that makes it again."""
        spec = self.env.spec
        if spec is None:
            raise TypeError("a PettingZooEnv can be copied only if its env is from gym.make")
        for wrapper in spec.additional_wrappers:
            if wrapper.kwargs is None:
                raise TypeError(
                    f"a PettingZooEnv cannot be copied with the wrapper {wrapper.name}, unless "
                    "that keeps its arguments with gymnasium.utils.RecordConstructorArgs"
                )
        return vars(self) | {"env": spec, "agents": [], "_observation": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, env=gym.make(state["env"]))

    def observation_space(self, agent: str) -> gym.Space[Any]:
        """Return an agent's observation space."""
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> gym.Space[Any]:
        """Return an agent's action space."""
        return self.action_spaces[agent]

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Info]]:
        """Start episode 0 of a seed, or without one the next episode, with every agent in it.

        Args:
            seed: The seed of this and all later episodes.
            options: Those of the env's own `reset`.

        Returns:
            Each agent's observation, and its empty info.
        """
        options = {key: value for key, value in (options or {}).items() if key != _PROBE}
        self._observation, _ = self.env.reset(seed=seed, options=options)
        self.agents = list(self.possible_agents)
        return self._observations(), {name: {} for name in self.agents}

    def step(self, actions: Mapping[str, Any]) -> tuple[Any, Any, Any, Any, Any]:
        """Advance the env by one step.

        Args:
            actions: An action for each of `agents`. One for an agent that has left is ignored.

        Returns:
            The observations, rewards, terminations, truncations and infos, each as a dict over the
                agents that took part. A fault truncates them all, at their last good observations.
        """
        self._observation, info = self._step_env(actions)
        results = info.pop(AGENTS)
        failed = bool(info["fault"])
        rewards = {name: results[name]["reward"] for name in self.agents}
        terminations = {name: results[name]["terminated"] and not failed for name in self.agents}
        truncations = {name: results[name]["truncated"] or failed for name in self.agents}
        infos = {name: self._info_of(name, info) for name in self.agents}
        observations = self._observations()
        self.agents = [x for x in self.agents if not (terminations[x] or truncations[x])]
        return observations, rewards, terminations, truncations, infos

    def state(self) -> np.ndarray:
        """Return the critic's groups of the latest observation, as one float32 vector."""
        if self._observation is None:
            raise gym.error.ResetNeeded("call reset() before state()")
        groups = self._views.state_groups(self._observation)
        return np.concatenate([np.ravel(x) for x in groups], dtype=np.float32)

    def render(self) -> Any:
        """Return the wrapped env's picture, if it has a `render_mode`."""
        return self.env.render()

    def close(self) -> None:
        """Close the wrapped env."""
        self.env.close()

    def _step_env(self, actions: Mapping[str, Any]) -> tuple[Any, Info]:
        """Step the wrapped env, and return its last good observation and its info."""
        if not self.agents:
            raise gym.error.ResetNeeded("no agent is in an episode; call reset() before step()")
        if not isinstance(actions, Mapping):
            raise TypeError(f"the actions must be a dict by agent, got {type(actions).__name__}")
        if not set(self.agents) <= set(actions) <= set(self.possible_agents):
            raise ValueError(
                f"the actions must be for the agents {self.agents}, got {list(actions)}"
            )
        given = {name: actions[name] for name in self.agents}
        observation, _, terminated, truncated, info = self.env.step(self._idle | given)
        for results in info[AGENTS].values():  # a wrapper, such as `TimeLimit`, may end it too
            if not (results["terminated"] or results["truncated"]):
                results.update(terminated=bool(terminated), truncated=bool(truncated))
        return self._observation if info["fault"] else observation, info

    def _observations(self) -> dict[str, Any]:
        shares = self._views.observations(self._observation)
        return {name: copy.deepcopy(shares[name]) for name in self.agents}

    def _info_of(self, agent: str, info: Info) -> Info:
        """Return the entries that are not under an agent's name, and those under this one's."""
        shared = {key: x for key, x in info.items() if key not in self.possible_agents}
        own = info.get(agent, {})
        return copy.deepcopy(shared | (own if isinstance(own, dict) else {agent: own}))
