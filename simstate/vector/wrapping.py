"""Fits the tensors of a vector env to Gymnasium's wrappers, which are written for NumPy."""

from dataclasses import replace
from types import FrameType
from typing import Any

import gymnasium as gym
from gymnasium.vector import (
    VectorActionWrapper,
    VectorObservationWrapper,
    VectorRewardWrapper,
    VectorWrapper,
)
from gymnasium.wrappers import vector
from torch import Tensor

from simstate.vector.results import Info, map_tensors

_FOR_NUMPY = (vector.NormalizeObservation, vector.NormalizeReward, vector.RecordEpisodeStatistics)


class TaskWrapper(VectorWrapper[Any, Any, Any, Any, Any]):
    """Passes on what Gymnasium's wrappers do not: `task`, `scene`, `snapshot` and the like."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.env, name)

    def restore(self, *arguments: Any, **options: Any) -> Any:
        """Restore the wrapped env from a snapshot, and return its observation."""
        return self.env.restore(*arguments, **options)  # type: ignore[attr-defined]


class NumpyOutput(TaskWrapper, gym.Env[Any, Any]):  # type: ignore[misc, override]
    """The vector env of `output="numpy"`. On a GPU, each call waits and copies to the host.

    It is also an `Env`, because `gym.make` returns nothing else.
    """

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        return _as_numpy(self.env.reset(seed=seed, options=options))

    def step(self, actions: Any) -> Any:
        self.runner.refuse_in_rollout("an env with output='numpy'", "make one that gives tensors")
        return _as_numpy(self.env.step(actions))

    def restore(self, *arguments: Any, **options: Any) -> Any:
        return _as_numpy(super().restore(*arguments, **options))

    def rollout(self, *arguments: Any, **options: Any) -> Any:
        """Play sequences of actions as the wrapped env does, and give arrays in the result."""
        result = self.env.rollout(*arguments, **options)  # type: ignore[attr-defined]
        tensors = {k: x for k, x in vars(result).items() if isinstance(x, Tensor | dict)}
        return replace(result, **_as_numpy(tensors))


_PASS_FLAGS_ON = (TaskWrapper, VectorActionWrapper, VectorObservationWrapper, VectorRewardWrapper)


def refuse_numpy_wrappers(reset: FrameType | None) -> None:
    """Raise if the caller of the frame `reset` is a wrapper that would crash on tensors.

    A wrapper never tells the env that it wraps, so only the stack shows it. The search goes out
    through the wrappers that are known to leave `terminated` a tensor.
    """
    caller = reset and reset.f_back
    suspects: tuple[type, ...] = _FOR_NUMPY
    while caller is not None and caller.f_code.co_name == "reset":
        wrapper = caller.f_locals.get("self")
        if type(wrapper) in suspects:
            name = type(wrapper).__name__
            raise TypeError(
                f"Gymnasium's {name} needs NumPy arrays, and this env gives tensors. Use "
                f"simstate.wrappers.{name}, or make the env with output='numpy'"
            )
        if isinstance(wrapper, NumpyOutput) or not isinstance(wrapper, _PASS_FLAGS_ON):
            return
        if isinstance(wrapper, VectorObservationWrapper):  # which may give arrays
            suspects = (vector.NormalizeReward, vector.RecordEpisodeStatistics)
        caller = caller.f_back


def _as_numpy(tree: Any) -> Any:
    return map_tensors(lambda tensor: tensor.cpu().numpy(), tree)
