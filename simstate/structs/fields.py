"""A task's own state, kept where resets and graphs can see it."""

from typing import Any

import torch
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.view import View
from simstate.compute.options import ShapeLike, resolve_shape
from simstate.compute.tensors import CPU, as_tensor
from simstate.structs.base import Struct, not_built

DtypeLike = type | torch.dtype
_PYTHON_DTYPES: dict[Any, torch.dtype] = {float: torch.float32, int: torch.int64, bool: torch.bool}
_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64, torch.bool)


def _resolve_dtype(dtype: DtypeLike) -> torch.dtype:
    resolved = _PYTHON_DTYPES.get(dtype, dtype)
    if not isinstance(resolved, torch.dtype) or resolved not in _DTYPES:
        raise TypeError(f"dtype must be float, int, bool or one of {_DTYPES}, got {dtype!r}")
    return resolved


class Field(Struct):
    """A value per env. A reset returns it to its default; if persistent, only a seeded one does."""

    def __init__(
        self, name: str, *, shape: ShapeLike, dtype: DtypeLike, default: Any, persistent: bool
    ) -> None:
        super().__init__(name)
        self.shape = resolve_shape(shape)
        self.dtype = _resolve_dtype(dtype)
        self.persistent = bool(persistent)
        default = as_tensor(default, CPU, self.dtype, what=f"the default of {name!r}")
        try:
            self._default = default.expand(self.shape).clone()
        except RuntimeError:
            raise ValueError(
                f"the default of {name!r} must broadcast to shape {self.shape}, "
                f"got {tuple(default.shape)}"
            ) from None

    def _bind(self, context: WriteContext, num_envs: int) -> None:
        self._default = self._default.to(context.device)
        storage = self._default.expand(num_envs, *self.shape)
        self._storage = storage.clone(memory_format=torch.contiguous_format)
        self._views["value"] = View.over(context, self.name, self._storage)

    def _reset(self, mask: Tensor) -> None:
        self.set(self._default, mask=mask)

    @property
    def value(self) -> Tensor:
        """A copy, `(num_envs, *shape)`."""
        return self._views["value"].read()

    def set(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        self._views["value"].write(value, mask, env_ids)


class Parameter(Struct):
    """One value for all envs, which a captured step still sees change. Resets leave it alone."""

    def __init__(self, name: str, value: Any, *, dtype: DtypeLike) -> None:
        super().__init__(name)
        self.dtype = _resolve_dtype(dtype)
        self._storage = as_tensor(value, CPU, self.dtype, what=name).clone()
        self.shape = tuple(self._storage.shape)
        self._context: WriteContext | None = None

    def _bind(self, context: WriteContext) -> None:
        self._storage = self._storage.to(context.device, copy=True)
        self._context = context

    @property
    def value(self) -> Tensor:
        """A copy, of shape `shape`."""
        if self._context is None:
            raise not_built(self.name)
        return self._storage.clone()

    def set(self, value: Any) -> None:
        if self._context is None:
            raise not_built(self.name)
        if self._context.hook in ("reset", "observe"):
            raise RuntimeError(
                f"{self._context.hook}() set the parameter {self.name!r}, but it may run any "
                "number of times in a step; set it from outside the env, or use a field"
            )
        if self._context.hook is None and self._context.scope is not None:
            raise RuntimeError(
                f"the parameter {self.name!r} has one value for all envs, which only() cannot "
                "filter; set it outside the block, or use a field"
            )
        value = as_tensor(value, self._context.device, self.dtype, what=self.name)
        if value.shape != self.shape:
            raise ValueError(
                f"{self.name} takes one value of shape {self.shape} for all envs, "
                f"got {tuple(value.shape)}"
            )
        self._storage.copy_(value)
