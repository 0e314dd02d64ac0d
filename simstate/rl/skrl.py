"""The adapter for skrl."""

import math
from functools import partial
from typing import Any

import gymnasium as gym
import torch
from skrl import config
from skrl.envs.wrappers.torch import Wrapper
from skrl.utils.spaces.torch import flatten_tensorized_space
from torch import Tensor

from simstate.compute.tensors import as_tensor
from simstate.rl.batch import Batch, Env
from simstate.rl.groups import select_groups
from simstate.vector.results import map_tensors


class SkrlEnv(Wrapper):
    """An adapter that makes a simstate vector env into skrl's `Wrapper`.

    Pass its agent to `connect` before the first step. A dict observation is flattened as skrl does
    it, so `unflatten_tensorized_space` undoes that. The actor's groups are skrl's observation, and
    the critic's are its state, if they differ.

    Args:
        env: A vector env with `autoreset_mode="SameStep"`, whose actions are not `MultiBinary`. It
            is reset at once.
        seed: The seed of that reset. By default it is that of skrl's `set_seed`.
    """

    def __init__(self, env: Env, *, seed: int | None = None) -> None:
        self._batch = Batch(env, config.torch.key if seed is None else seed, "SkrlEnv")
        refuse_multi_binary(env.single_action_space)
        super().__init__(env)
        self._unconnected = set(range(self.num_envs))
        self._has_state = set(self._batch.groups["critic"]) != set(self._batch.groups["actor"])

    @property
    def observation_space(self) -> gym.Space[Any]:
        """The space of the actor's groups in one env, before they are flattened."""
        return self._space_of("actor")

    @property
    def state_space(self) -> gym.Space[Any] | None:
        """The space of the critic's groups in one env, or `None` if they are the actor's."""
        return self._space_of("critic") if self._has_state else None

    @property
    def action_space(self) -> gym.Space[Any]:
        """The action space of one env. Choices count from zero, and a `Dict` is flat."""
        return self._batch.action_space

    def connect(self, agent: Any, envs: slice = slice(None)) -> None:
        """Make an agent record the final observation of each episode, and track its statistics.

        A trainer hands one tensor to the agent as this step's result and the next step's start, so
        no env can do that alone. It also turns on the agent's `time_limit_bootstrap`, or returns
        would run into the next episode.

        Args:
            agent: A skrl agent, or `None` for a loop of your own, which reads `infos["final_obs"]`
                or learns nothing.
            envs: The agent's envs, where a trainer has several agents.
        """
        check_learner(agent)
        self._unconnected -= set(range(self.num_envs)[envs])
        if agent is None:
            return
        if hasattr(agent.cfg, "time_limit_bootstrap"):
            agent.cfg.time_limit_bootstrap = True
        agent.record_transition = partial(record_transition, agent, envs)

    def reset(self) -> tuple[Tensor, dict[str, Any]]:
        """Reset every env, except that one that has just been reset keeps that episode.

        Returns:
            observations: The flattened observation, as float32 of shape `(num_envs, n)`.
            infos: An empty dict.
        """
        return self._flatten(self._batch.reset()), {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict[str, Any]]:
        """Step every env, and reset those whose episodes end.

        Args:
            actions: The actions, with one row for each env. They are not clipped.

        Returns:
            observations: The flattened observation, as float32 of shape `(num_envs, n)`. Where an
                episode ended, it is the next one's first.
            rewards: The rewards, of shape `(num_envs, 1)`.
            terminated: Whether the task ended each episode, as bools of shape `(num_envs, 1)`.
            truncated: Whether a limit or a fault cut it off, likewise.
            infos: A dict of "final_obs", its mask "_final_obs", "statistics" and "info", each with
                a row for every env. It has "final_state" too, if there is a state.
        """
        if self._unconnected:
            raise RuntimeError(
                f"env {min(self._unconnected)} has no agent, so a time-out would be recorded with "
                "the next episode's first observation; call env.connect(agent), or "
                "env.connect(None) if no agent learns from these steps"
            )
        step = self._batch.step(unflatten_actions(actions, self.action_space, self.num_envs))
        infos = {
            "final_obs": self._flatten(step.final_observation),
            "_final_obs": step.done,
            "statistics": step.episode,
            "info": step.info,
        }
        if self._has_state:
            infos["final_state"] = self._flatten(step.final_observation, "critic")
        reward, terminated, truncated = (
            x[:, None].clone() for x in (step.reward, step.terminated, step.timed_out)
        )
        return self._flatten(step.observation), reward, terminated, truncated, infos

    def state(self) -> Tensor | None:
        """Return the critic's groups, flattened, or `None` if they are the actor's."""
        return self._flatten(self._batch.observation, "critic") if self._has_state else None

    def render(self, *args: Any, **kwargs: Any) -> Any:
        """Return the wrapped env's pictures, or `None` if it has no `render_mode`."""
        return self._batch.env.render() if self._batch.core.render_mode else None

    def close(self) -> None:
        """Close the wrapped env."""
        self._batch.env.close()

    def _flatten(self, observation: Any, network: str = "actor") -> Tensor:
        return flatten(select_groups(observation, self._batch.groups[network]))

    def _space_of(self, network: str) -> gym.Space[Any]:
        seen = select_groups(self._batch.observation, self._batch.groups[network])
        return _part_of(self._batch.env.single_observation_space, seen)


def refuse_multi_binary(space: gym.Space[Any]) -> None:
    """Raise for the one kind of action space that skrl lacks."""
    if isinstance(space, gym.spaces.MultiBinary):
        raise TypeError("skrl has no MultiBinary actions; use a MultiDiscrete of twos")


def check_learner(learner: Any) -> None:
    """Raise unless `connect` can take this."""
    if learner is not None and not hasattr(learner, "record_transition"):
        raise TypeError(
            "connect takes one of skrl's agents, such as a Runner's .agent, or None; "
            f"got a {type(learner).__name__}"
        )


def unflatten_actions(
    actions: Any, space: gym.Space[Any], rows: int, what: str = "the action"
) -> Tensor:
    """Give skrl's flat actions the shape of their space, and round them for a `Box` of integers."""
    tensor = as_tensor(actions, what=what)
    shape = (rows, *(space.shape or ()))
    flat = (rows, math.prod(shape[1:]))
    if tensor.shape not in (shape, flat) and (*tensor.shape, 1) != flat:
        raise ValueError(f"{what} must have shape {flat}, got {tuple(tensor.shape)}")
    if isinstance(space, gym.spaces.Box) and space.low.dtype.kind != "f":
        tensor = tensor.round().long() if tensor.is_floating_point() else tensor
    return tensor.reshape(shape)


def flatten(observation: Any) -> Tensor:
    """Lay an observation out as skrl does, as float32 of shape `(num_envs, n)`."""
    rows = map_tensors(lambda x: x.reshape(len(x), -1).to(torch.float32), observation)
    return flatten_tensorized_space(rows)


def _part_of(space: Any, observation: Any) -> gym.Space[Any]:
    """Return a space without the keys that `observation` lacks."""
    if not isinstance(observation, dict):
        return space
    kept = (key for key in space if key in observation)
    return gym.spaces.Dict([(key, _part_of(space[key], observation[key])) for key in kept])


def record_transition(agent: Any, envs: slice, *, infos: Any, **transition: Any) -> None:
    """Call the agent's own `record_transition`, with the final observations as the next ones."""
    if "statistics" in infos:  # or else the agent has moved on to another kind of env
        transition["next_observations"] = map_tensors(lambda x: x[envs], infos["final_obs"])
        if "final_state" in infos:
            transition["next_states"] = map_tensors(lambda x: x[envs], infos["final_state"])
        if agent.write_interval > 0:
            _track(agent, infos["statistics"], infos["_final_obs"], envs)
    type(agent).record_transition(agent, infos=infos, **transition)


def _track(agent: Any, statistics: dict[str, Tensor], done: Tensor, envs: slice) -> None:
    """Log the statistics of the agent's episodes that ended, one value at a time.

    skrl's own way takes one number a step, which would weigh episodes wrongly.
    """
    if len(ids := done[envs].nonzero()[:, 0]):
        for name, values in statistics.items():
            for value in values[envs][ids].float().tolist():
                agent.track_data(f"Episode / {name}", value)
