"""What a task's author writes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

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


class Task:
    """A scene, and the hooks that make it an RL problem. Every hook works on all envs at once.

    Attributes cannot be assigned after `build`, because a captured step would not see the change.
    """

    timestep: float = 0.005
    """Seconds per physics step."""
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
            raise AttributeError(
                f"{type(self).__name__}.{name} cannot change after build(), because a CUDA graph "
                "would not see it; keep per-env state in builder.add_field(), and a value for all "
                "envs in builder.add_parameter()"
            )


def _missing(task: Task, signature: str) -> NotImplementedError:
    return NotImplementedError(f"{type(task).__name__} must define {signature}")


def _too_early(name: str) -> RuntimeError:
    return RuntimeError(f"a task has no {name} until build() has returned; use it in another hook")
