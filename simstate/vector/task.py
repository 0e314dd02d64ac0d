"""What a task's author writes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, cast

import gymnasium as gym
import torch
from torch import Tensor

from simstate.assets.options import DEFAULT_TIMESTEP
from simstate.compute.options import positive_number, whole_number
from simstate.random.counters import Counters
from simstate.random.generator import Random
from simstate.scene.builder import SceneBuilder
from simstate.scene.scene import Scene

Observation = Tensor | Mapping[str, Any]


@dataclass(frozen=True)
class Outcome:
    """The result of a step, which `Task.evaluate` returns.

    In a task with `possible_agents`, each of the first three is either shared by all agents, or a
    dict with such a value for each.

    Attributes:
        reward: The rewards, of shape `(num_envs,)`, or one number for all.
        terminated: Whether each episode has reached its end, as bools of shape `(num_envs,)` or one
            for all.
        truncated: Whether each is cut off, likewise. It adds to the env's own time limit.
        info: Tensors that lead with `num_envs`, or dicts of them, with the same keys at every step.
    """

    reward: Tensor | float | Mapping[str, Tensor | float] = 0.0
    terminated: Tensor | bool | Mapping[str, Tensor | bool] = False
    truncated: Tensor | bool | Mapping[str, Tensor | bool] = False
    info: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Attachment:
    """What an env gives its task once the scene is built. Its functions serve their namesakes."""

    scene: Scene
    rng: Random
    counters: Counters
    timed_out: Callable[[], Tensor]
    reset_option: Callable[[str, Any], Any]
    is_active: Callable[[str], Tensor] | None


@dataclass(frozen=True)
class _EnvLink:
    """What a task knows of its env. Its constructor is its author's, so it cannot take this."""

    builder: SceneBuilder | None = None  # while `build` runs
    timesteps_read: tuple[float, ...] = ()  # before `build` had returned
    attachment: Attachment | None = None


def _env_link(task: Task) -> _EnvLink:
    """Return a task's link, or an empty one that it does not hold yet."""
    return vars(task).get("_env_link") or _EnvLink()


def _change_link(task: Task, **changes: Any) -> None:
    vars(task)["_env_link"] = replace(_env_link(task), **changes)


class _Timestep:
    """Stands for the timestep of a task that sets none, which its model files may then state."""

    def __get__(self, task: Task | None, _: type) -> float:
        if task is None:
            return DEFAULT_TIMESTEP
        link = _env_link(task)
        value = DEFAULT_TIMESTEP if link.builder is None else link.builder.option.timestep
        _change_link(task, timesteps_read=(*link.timesteps_read, value))
        return float(value)


class Task:
    """A scene, and the hooks that make it an RL problem. Every hook works on all envs at once.

    Subclass it, and pass the class to `register`. Its attributes cannot change after `build`,
    because a captured step would not see the change.
    """

    timestep: float = cast(float, _Timestep())
    """The seconds in a physics step. Unless it is set, it is the model file's, or else 0.005."""
    substeps: int = 1
    """The number of physics steps in an env step."""
    episode_length: int | None = None
    """The number of env steps after which an episode is truncated. The hooks see any override."""
    action_space: gym.Space[Any]
    """One env's action space: a Box, Discrete, MultiDiscrete, MultiBinary, or a Dict of them."""
    possible_agents: Sequence[str] = ()
    """The names of its agents, if it has several. They are the keys of `action_space`."""
    actor_groups: Sequence[str] | None = None
    """The keys of the observation that a policy sees. By default they are all but "critic"."""
    critic_groups: Sequence[str] | None = None
    """The keys of the observation that a value function sees. By default they are all."""
    reset_options: Mapping[str, Any] = MappingProxyType({})
    """The options that `env.reset` may give to `reset`: each a Box, a Discrete or `Pose`."""
    nconmax: int | None = None
    """Each env's room for contacts, in MuJoCo Warp."""
    njmax: int | None = None
    """Each env's room for constraint rows, in MuJoCo Warp."""
    device: torch.device
    """The device of every tensor, which the env sets before `build`."""
    num_envs: int
    """The number of envs, which the env sets before `build`."""

    def build(self, builder: SceneBuilder) -> None:
        """Add the bodies, fields and parameters of one env, and keep their handles."""
        raise _missing(self, "build(self, builder)")

    def reset(self) -> None:
        """Start an episode. It runs on all rows, and writes land only in the envs being reset."""

    def act(self, action: Any) -> None:
        """Apply the step's actions, usually by writing controls.

        Args:
            action: The actions, not clipped, of shape `(num_envs, *action_space.shape)`. For a
                `Dict` space they are a dict of such tensors.
        """
        raise _missing(self, "act(self, action)")

    def before_substep(self, i: int) -> None:
        """Do what must come before physics step `i` of an env step."""

    def after_substep(self, i: int) -> None:
        """Do what must come after physics step `i` of an env step."""

    def evaluate(self) -> Outcome:
        """Score the step that was just taken."""
        raise _missing(self, "evaluate(self)")

    def end_episode(self) -> None:
        """Take stock of an episode, as a curriculum does, while its last state can still be read.

        It runs on all rows, and writes land only in the envs whose episode this step has ended,
        unless a fault ended it.
        """

    def observe(self) -> Observation:
        """Compute the observation. It may run several times in a step, and must not write.

        Returns:
            A tensor of shape `(num_envs, ...)`, or a dict of them.
        """
        raise _missing(self, "observe(self)")

    def reset_option(self, name: str, default: Any) -> Any:
        """Return the value that `env.reset` was given for one of `reset_options`, within `reset`.

        Args:
            name: The option's name.
            default: What to return if it was not given, as in every autoreset. It is usually drawn.

        Returns:
            A `Pose` or a float32 or int64 tensor with one row for each env, or else `default`.
        """
        return _attachment(self, "reset_option").reset_option(name, default)

    @property
    def dt(self) -> float:
        """The seconds in an env step."""
        return self.timestep * self.substeps

    @property
    def scene(self) -> Scene:
        """The scene that `build` described, once that has returned."""
        return _attachment(self, "scene").scene

    @property
    def rng(self) -> Random:
        """The source of the task's draws, which follow each env's seed, id, episode and step."""
        return _attachment(self, "rng").rng

    @property
    def episode(self) -> Tensor:
        """A copy of each env's episode number, from 0, of shape `(num_envs,)`."""
        return _attachment(self, "episode").counters.episode.clone()

    @property
    def episode_step(self) -> Tensor:
        """A copy of the number of steps that each env has finished, of shape `(num_envs,)`."""
        return _attachment(self, "episode_step").counters.step.clone()

    @property
    def timed_out(self) -> Tensor:
        """Whether each env has reached its time limit, as bools of shape `(num_envs,)`.

        With `stagger`, that of a first episode is shorter than `episode_length`.
        """
        return _attachment(self, "timed_out").timed_out()

    def is_active(self, agent: str) -> Tensor:
        """Tell where an agent is still in the episode, which it leaves by ending before others do.

        Args:
            agent: One of `possible_agents`.

        Returns:
            Bools of shape `(num_envs,)`.
        """
        is_active = _attachment(self, "is_active").is_active
        if is_active is None or agent not in self.possible_agents:
            raise ValueError(
                f"{type(self).__name__} has no agent {agent!r}; its possible_agents are "
                f"{tuple(self.possible_agents)}"
            )
        return is_active(agent)

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse_if_frozen(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._refuse_if_frozen(name)
        super().__delattr__(name)

    def _refuse_if_frozen(self, name: str) -> None:
        # A property may forward to a field or parameter. If it assigns, that is refused in turn.
        if _env_link(self).attachment is not None and not isinstance(
            getattr(type(self), name, None), property
        ):
            raise frozen_error(f"{type(self).__name__}.{name}")


class FrozenError(AttributeError, TypeError):
    """Both of the errors that Python raises for a read-only attribute and a read-only container."""


def frozen_error(path: str) -> FrozenError:
    """Make the error for a change to the attribute at `path`."""
    return FrozenError(
        f"{path} cannot change after build(), because a CUDA graph would not see it; keep per-env "
        "state in builder.add_field(), and a value for all envs in builder.add_parameter()"
    )


def run_build_hook(task: Task, num_envs: int, device: torch.device) -> SceneBuilder:
    """Have a task describe its scene. It may set the timestep on itself or on the builder."""

    def own_timestep() -> Any:
        is_set = not isinstance(inspect.getattr_static(task, "timestep"), _Timestep)
        return task.timestep if is_set else None

    task.device = device
    task.num_envs = num_envs
    before = own_timestep()
    builder = SceneBuilder(timestep=before)
    _change_link(task, builder=builder)
    builder.blueprint.device = device
    task.build(builder)
    if (after := own_timestep()) != before:
        builder.option.timestep = positive_number("timestep", after)
    task.timestep = builder.option.timestep
    _change_link(task, builder=None)
    if stale := set(_env_link(task).timesteps_read) - {task.timestep}:
        raise ValueError(
            f"{type(task).__name__} read its timestep or dt while that was {stale.pop()}, and it "
            f"then became {task.timestep}; set timestep on the class, or read it after adding the "
            "model whose file states it"
        )
    whole_number("substeps", task.substeps)
    return builder


def attach(task: Task, attachment: Attachment) -> None:
    """Give a task its scene and its draws. From then on its attributes cannot be assigned."""
    _change_link(task, attachment=attachment)


def _attachment(task: Task, name: str) -> Attachment:
    if (attachment := _env_link(task).attachment) is None:
        raise RuntimeError(
            f"a task has no {name} until build() has returned; use it in another hook"
        )
    return attachment


def _missing(task: Task, signature: str) -> NotImplementedError:
    return NotImplementedError(f"{type(task).__name__} must define {signature}")
