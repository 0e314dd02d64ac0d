"""Decides what each of a task's agents observes, for the adapters that serve several agents."""

from typing import Any

import gymnasium as gym
import numpy as np

from simstate.rl.groups import as_groups, assign_groups, select_groups
from simstate.vector.task import Task


class AgentViews:
    """Each agent's share of an observation, and the groups of the state that all critics share.

    Args:
        task: A task with several agents.
        space: The observation space of one env.
        adapter: The name of the adapter that asks, for errors.

    Attributes:
        agents: The agents' names.
        spaces: The observation space of each.
        state_space: That of the critic's groups side by side, as one float32 vector.
    """

    def __init__(self, task: Task, space: gym.Space[Any], adapter: str) -> None:
        self.agents = list(task.possible_agents)
        if not self.agents:
            raise TypeError(
                f"{adapter} needs a task with several agents, but {type(task).__name__} names no "
                "possible_agents"
            )
        tree = _as_tree(space)
        self._groups = assign_groups(task, tree)
        self.spaces = {name: _as_space(x) for name, x in self.observations(tree).items()}
        width = sum(map(gym.spaces.flatdim, self.state_groups(tree)))
        self.state_space = gym.spaces.Box(-np.inf, np.inf, (width,), np.float32)

    def observations(self, observation: Any) -> dict[str, Any]:
        """Give each agent the actor's groups, but for those under another agent's name.

        If that leaves only what is under its own name, it gets that without the name.
        """
        seen = select_groups(observation, self._groups["actor"])
        if not isinstance(seen, dict):
            return dict.fromkeys(self.agents, seen)
        shares = {}
        for name in self.agents:
            share = {key: x for key, x in seen.items() if key == name or key not in self.agents}
            if not share:
                raise ValueError(
                    f"the agent {name!r} would see nothing; give the observation a key of that "
                    f"name, or one for all agents. The actor's groups are {self._groups['actor']}"
                )
            shares[name] = share[name] if list(share) == [name] else share
        return shares

    def state_groups(self, observation: Any) -> list[Any]:
        """Return the critic's groups of an observation, in the order of the state."""
        groups = as_groups(observation)
        return [groups[name] for name in self._groups["critic"]]


def _as_tree(space: Any) -> Any:
    """Return a space as an observation is laid out, with plain dicts."""
    is_dict = isinstance(space, gym.spaces.Dict)
    return {key: _as_tree(inner) for key, inner in space.items()} if is_dict else space


def _as_space(tree: Any) -> gym.Space[Any]:
    if isinstance(tree, dict):
        return gym.spaces.Dict([(key, _as_space(inner)) for key, inner in tree.items()])
    return tree
