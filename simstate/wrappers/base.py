"""The base class of the wrappers for tensors."""

from typing import Any

import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from simstate.buffers.selection import as_mask
from simstate.vector.env import TaskVectorEnv
from simstate.vector.wrapping import NumpyOutput, TaskWrapper


class TensorWrapper(TaskWrapper):
    """A wrapper of a simstate vector env that gives tensors. Other wrappers may lie in between.

    Attributes:
        device: The device of the env's tensors, and of the wrapper's.
    """

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        name = type(self).__name__
        core = getattr(env, "unwrapped", None)
        if not isinstance(core, TaskVectorEnv):
            raise TypeError(
                f"simstate.wrappers.{name} wraps a simstate vector env, as from "
                f"gym.make_vec(id, num_envs); got {env!r}"
            )
        inner: Any = env
        while inner is not core:
            if isinstance(inner, NumpyOutput):
                raise TypeError(
                    f"simstate.wrappers.{name} takes tensors; with output='numpy', use "
                    f"gymnasium.wrappers.vector.{name}"
                )
            inner = inner.env
        super().__init__(env)
        self.device = core.device
        self._core = core
        self._resets_in_same_step = core.autoreset_mode is AutoresetMode.SAME_STEP

    def restore(
        self, snapshot: Any, *, mask: Any = None, env_ids: Any = None, **options: Any
    ) -> Any:
        """Restore the selected envs, or all, from a snapshot, and return the observation.

        It takes the arguments of the env's own `restore`. A snapshot holds no wrapper's sums, so
        those of the restored envs start from zero.
        """
        observation = super().restore(snapshot, mask=mask, env_ids=env_ids, **options)
        restored = self._core.scene.simulation.select("restore", mask, env_ids)
        self._forget_episodes(restored, restored & self._core.runner.episodes.awaits_reset)
        return observation

    def _forget_episodes(self, mask: Tensor, awaits_reset: Tensor) -> None:
        """Clear what is kept of the episodes in `mask`. Those in `awaits_reset` have ended."""

    def _zeros(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """Return a zero for each env."""
        return torch.zeros(self.num_envs, dtype=dtype, device=self.device)

    def _reset_mask(self, options: dict[str, Any] | None) -> Tensor:
        """Return the mask of the envs that a reset with these options restarts."""
        mask = (options or {}).get("reset_mask")
        if mask is None:
            return ~self._zeros(torch.bool)
        return as_mask(mask, (self.num_envs,), self.device)
