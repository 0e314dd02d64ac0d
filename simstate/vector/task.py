"""What a task's author writes."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import gymnasium as gym
import torch
from torch import Tensor

from simstate.assets.options import DEFAULT_TIMESTEP
from simstate.compute.options import positive_number, whole_number
from simstate.random.generator import Random
from simstate.scene.builder import SceneBuilder
from simstate.scene.scene import Scene

Observation = Tensor | Mapping[str, Any]


@dataclass(frozen=True)
class Outcome:
    """The result of a step. Each of the first three is `(num_envs,)`, or one value for all.

    `truncated` adds to the env's own time limit. `info` holds tensors that lead with `num_envs`,
    or dicts of them, under the same keys at every step.
    """

    reward: Tensor | float = 0.0
    terminated: Tensor | bool = False
    truncated: Tensor | bool = False
    info: Mapping[str, Any] | None = None


class _Timestep:
    """Stands for the timestep of a task that sets none, which its model files may then state."""

    def __get__(self, task: Task | None, _: type) -> float:
        if task is None:
            return DEFAULT_TIMESTEP
        value = DEFAULT_TIMESTEP if task._builder is None else task._builder.option.timestep
        task._timesteps_read += (value,)
        return float(value)


class Task:
    """A scene, and the hooks that make it an RL problem. Every hook works on all envs at once.

    Attributes cannot change after `build`, because a captured step would not see the change.
    """

    timestep: float = cast(float, _Timestep())
    """Seconds per physics step. Unless it is set, it is the model file's, or else 0.005."""
    substeps: int = 1
    """Physics steps per env step."""
    episode_length: int | None = None
    """Env steps until truncation."""
    action_space: gym.Space[Any]
    """Of one env: a Box, Discrete, MultiDiscrete or MultiBinary."""
    nconmax: int | None = None
    """Each env's room for contacts, in MuJoCo Warp."""
    njmax: int | None = None
    """Each env's room for constraint rows, in MuJoCo Warp."""

    # Set by the env before `build`.
    device: torch.device
    num_envs: int

    _scene: Scene | None = None
    _rng: Random | None = None
    _builder: SceneBuilder | None = None  # while `build` runs
    _timesteps_read: tuple[float, ...] = ()  # before `build` had returned

    def build(self, builder: SceneBuilder) -> None:
        """Adds the bodies, fields and parameters of one env, and keeps their handles."""
        raise _missing(self, "build(self, builder)")

    def reset(self) -> None:
        """Starts an episode. It runs on all rows; writes land only in the envs being reset."""

    def act(self, action: Tensor) -> None:
        """Applies actions `(num_envs, ...)`, which are not clipped."""
        raise _missing(self, "act(self, action)")

    def before_substep(self, i: int) -> None:
        """Runs before physics step `i` of an env step."""

    def after_substep(self, i: int) -> None:
        """Runs after physics step `i` of an env step."""

    def evaluate(self) -> Outcome:
        """Scores the step that was just taken."""
        raise _missing(self, "evaluate(self)")

    def observe(self) -> Observation:
        """A tensor `(num_envs, ...)`, or a dict of them. It may run often, and must not write."""
        raise _missing(self, "observe(self)")

    @property
    def dt(self) -> float:
        """Seconds per env step."""
        return self.timestep * self.substeps

    @property
    def scene(self) -> Scene:
        if self._scene is None:
            raise _too_early("scene")
        return self._scene

    @property
    def rng(self) -> Random:
        if self._rng is None:
            raise _too_early("rng")
        return self._rng

    @property
    def episode(self) -> Tensor:
        """A copy of each env's episode number, from 0."""
        return self.rng._cursor.episode.clone()

    @property
    def episode_step(self) -> Tensor:
        """A copy of the steps that each env has finished in its episode."""
        return self.rng._cursor.step.clone()

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse_if_frozen(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._refuse_if_frozen(name)
        super().__delattr__(name)

    def _refuse_if_frozen(self, name: str) -> None:
        # A property may forward to a field or parameter. If it assigns, that is refused in turn.
        if self._scene is not None and not isinstance(getattr(type(self), name, None), property):
            raise frozen_error(f"{type(self).__name__}.{name}")


class FrozenError(AttributeError, TypeError):
    """It is what Python raises for a read-only attribute, and for a read-only container."""


def frozen_error(path: str) -> FrozenError:
    return FrozenError(
        f"{path} cannot change after build(), because a CUDA graph would not see it; keep per-env "
        "state in builder.add_field(), and a value for all envs in builder.add_parameter()"
    )


def describe(task: Task) -> SceneBuilder:
    """Runs the build hook, which may set the timestep on the task or on the builder."""

    def own_timestep() -> Any:
        is_set = not isinstance(inspect.getattr_static(task, "timestep"), _Timestep)
        return task.timestep if is_set else None

    before = own_timestep()
    task._builder = builder = SceneBuilder(timestep=before)
    builder._device = task.device
    task.build(builder)
    if (after := own_timestep()) != before:
        builder.option.timestep = positive_number("timestep", after)
    task.timestep = builder.option.timestep
    task._builder = None
    if stale := set(task._timesteps_read) - {task.timestep}:
        raise ValueError(
            f"{type(task).__name__} read its timestep or dt while that was {stale.pop()}, and it "
            f"then became {task.timestep}; set timestep on the class, or read it after adding the "
            "model whose file states it"
        )
    whole_number("substeps", task.substeps)
    return builder


def _missing(task: Task, signature: str) -> NotImplementedError:
    return NotImplementedError(f"{type(task).__name__} must define {signature}")


def _too_early(name: str) -> RuntimeError:
    return RuntimeError(f"a task has no {name} until build() has returned; use it in another hook")
