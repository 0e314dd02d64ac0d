"""Gives each of a task's agents its own reward and end, and makes those of the env from them.

An agent that is terminated or truncated while others go on has left its episode. A field remembers
that, so resets, snapshots and recordings cover it.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

from simstate.scene.builder import SceneBuilder
from simstate.vector.actions import ActionBuffer, nearest_actions
from simstate.vector.results import Info, named_leaves, per_env
from simstate.vector.task import Outcome, Task

AGENTS = "agents"  # the key of the info that holds each agent's `AGENT_RESULTS`
AGENT_RESULTS = {
    "reward": torch.float32,
    "terminated": torch.bool,
    "truncated": torch.bool,
    "active": torch.bool,
}


def agents_of(task: Task, space: gym.Space[Any]) -> tuple[str, ...]:
    """Return the names of a task's agents, and raise unless its action space has one key each."""
    names = task.possible_agents
    what = f"{type(task).__name__}.possible_agents"
    if not (isinstance(names, list | tuple) and all(isinstance(x, str) for x in names)):
        raise TypeError(
            f"{what} must be a tuple of names, such as ('left', 'right'); got {names!r}"
        )
    if names and not (isinstance(space, gym.spaces.Dict) and sorted(space) == sorted(names)):
        raise ValueError(
            f"{what} is {tuple(names)}, so action_space must be a Dict with one key for each of "
            f"them, got {space!r}"
        )
    for name in names:
        if name.startswith("_"):
            raise ValueError(f"{what} cannot have {name!r}, since a '_' marks Gymnasium's masks")
    return tuple(names)


class Agents:
    """The agents of a task that has some. Make it before the scene is built.

    Attributes:
        names: Their names, in the order of the columns of all `(num_envs, agents)` tensors here.
    """

    def __init__(
        self, names: tuple[str, ...], task: Task, space: gym.Space[Any], builder: SceneBuilder
    ) -> None:
        self.names = names
        self._task = task
        self._active = builder.add_field("active_agents", len(names), dtype=bool, default=True)
        builder.blueprint.contents.control_fields.add(self._active.name)
        self._idle = nearest_actions(space, 0, (), task.device)

    def is_active(self, name: str) -> Tensor:
        """Return a mask of the envs whose episode an agent has not left."""
        return self._active.value[:, self.names.index(name)]

    def idle_those_who_left(self, actions: ActionBuffer) -> None:
        """Replace the action of each agent that has left, so that it has no say in the episode."""
        for name, active in zip(self.names, self._active.value.unbind(1), strict=True):
            given, idle = (named_leaves({name: x[name]}) for x in (actions.value, self._idle))
            for path, tensor in given.items():
                mask = active.view(-1, *[1] * (tensor.ndim - 1))
                torch.where(mask, tensor, idle[path], out=tensor)

    def combine(self, outcome: Outcome) -> tuple[Outcome, dict[str, Tensor]]:
        """Note who leaves in this step. It must run within the hook `evaluate`.

        Returns:
            The outcome of each env as a whole, and `AGENT_RESULTS` as `(num_envs, agents)`.
        """
        if isinstance(outcome.info, Mapping) and AGENTS in outcome.info:
            raise ValueError(
                f"Outcome.info cannot have the key {AGENTS!r}, which the env adds; rename it"
            )
        active = self._active.value
        reward = torch.where(active, self._columns(outcome, "reward"), 0)
        terminated = active & self._columns(outcome, "terminated")
        truncated = active & (self._columns(outcome, "truncated") | self._task.timed_out[:, None])
        stays = active & ~(terminated | truncated)
        goes_on = stays.any(dim=1)
        self._active.set(stays, mask=goes_on)  # the last ones stay, as an env can be stepped on
        is_shared = not isinstance(outcome.reward, Mapping)
        whole = replace(
            outcome,
            reward=outcome.reward if is_shared else reduce(torch.add, reward.unbind(1)),
            terminated=(terminated == active).all(dim=1),
            truncated=truncated.any(dim=1) & ~goes_on,
        )
        return whole, dict(zip(AGENT_RESULTS, (reward, terminated, truncated, active), strict=True))

    def report(self, columns: dict[str, Tensor], void: Tensor, terminated: Tensor) -> Info:
        """Return each agent's results as new tensors, once the step's faults are known.

        Args:
            columns: The results from `combine`.
            void: A mask of the envs that have failed, or that this step has only reset.
            terminated: A mask of the envs that have terminated, as all that failed have.
        """
        void = void[:, None]
        failed = columns["active"] & terminated[:, None]
        if_void: dict[str, Any] = {"reward": 0, "truncated": False}
        results = {
            key: torch.where(void, if_void.get(key, failed), x) for key, x in columns.items()
        }
        return {
            name: {key: x[:, i].clone() for key, x in results.items()}
            for i, name in enumerate(self.names)
        }

    def _columns(self, outcome: Outcome, field: str) -> Tensor:
        """Check a field of the outcome, and return it with a column for each agent, or for all."""
        value = getattr(outcome, field)
        form = (AGENT_RESULTS[field], self._task.scene)
        if not isinstance(value, Mapping):
            return per_env(field, value, *form)[:, None]
        if set(value) != set(self.names):
            raise ValueError(
                f"Outcome.{field} must have a key for each of the agents {self.names}, "
                f"got {list(value)}"
            )
        return torch.stack([per_env(f"{field}[{x!r}]", value[x], *form) for x in self.names], dim=1)
