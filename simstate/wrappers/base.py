"""What the wrappers for tensors share."""

from typing import Any

import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from simstate.buffers.selection import as_mask
from simstate.vector.env import TaskVectorEnv
from simstate.vector.wrapping import NumpyOutput, TaskWrapper


class TensorWrapper(TaskWrapper):
    """Wraps a simstate vector env that gives tensors, under any other wrappers."""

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
        self._resets_at_once = core.autoreset_mode is AutoresetMode.SAME_STEP

    def restore(
        self, snapshot: Any, *, mask: Any = None, env_ids: Any = None, **options: Any
    ) -> Any:
        """Restores the env. A snapshot holds no wrapper's sums, so those envs' start from zero."""
        observation = super().restore(snapshot, mask=mask, env_ids=env_ids, **options)
        restored = self._core.scene.simulation.select("restore", mask, env_ids)
        self._start(restored, restored & self._core.runner.episodes.awaits_reset)
        return observation

    def _start(self, mask: Tensor, awaits_reset: Tensor) -> None:
        """Forgets the episodes of the envs in `mask`. Some of them may await a reset."""

    def _zeros(self, dtype: torch.dtype = torch.float64) -> Tensor:
        with torch.inference_mode(False):
            return torch.zeros(self.num_envs, dtype=dtype, device=self.device)

    def _reset_mask(self, options: dict[str, Any] | None) -> Tensor:
        """The envs that a reset with these options has started."""
        mask = (options or {}).get("reset_mask")
        if mask is None:
            return ~self._zeros(torch.bool)
        return as_mask(mask, (self.num_envs,), self.device)
