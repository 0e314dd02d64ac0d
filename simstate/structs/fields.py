"""A task's own state, kept where resets and graphs can see it."""

from typing import Any

import torch
from torch import Tensor

from simstate.compute.options import ShapeLike, resolve_shape
from simstate.compute.tensors import CPU, as_tensor
from simstate.structs.base import Bindings, Struct

DtypeLike = type | torch.dtype
_PYTHON_DTYPES: dict[Any, torch.dtype] = {float: torch.float32, int: torch.int64, bool: torch.bool}
_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64, torch.bool)


def _resolve_dtype(dtype: DtypeLike) -> torch.dtype:
    resolved = _PYTHON_DTYPES.get(dtype, dtype)
    if not isinstance(resolved, torch.dtype) or resolved not in _DTYPES:
        raise TypeError(f"dtype must be float, int, bool or one of {_DTYPES}, got {dtype!r}")
    return resolved


def field_default(name: str, shape: ShapeLike, dtype: DtypeLike, default: Any) -> Tensor:
    """Check the arguments of a field, and return one env's default value on the CPU."""
    shape = resolve_shape(shape)
    value = as_tensor(default, CPU, _resolve_dtype(dtype), what=f"the default of {name!r}")
    try:
        return value.expand(shape).clone()
    except RuntimeError:
        raise ValueError(
            f"the default of {name!r} must broadcast to shape {shape}, got {tuple(value.shape)}"
        ) from None


def parameter_default(name: str, dtype: DtypeLike, default: Any) -> Tensor:
    """Check the arguments of a parameter, and return its first value on the CPU."""
    return as_tensor(default, CPU, _resolve_dtype(dtype), what=name).clone()


class Field(Struct):
    """A value of a task's own for each env, which resets, snapshots and recordings cover.

    `SceneBuilder.add_field` returns one.

    Attributes:
        shape: The shape of one env's value.
        dtype: The torch dtype of the values.
        persistent: Whether only a seeded reset returns it to its default, and not every reset.
    """

    def __init__(self, name: str, bindings: Bindings, default: Tensor, persistent: bool) -> None:
        super().__init__(name, bindings)
        self.shape = tuple(default.shape)
        self.dtype = default.dtype
        self.persistent = persistent

    @property
    def value(self) -> Tensor:
        """A copy of every env's value, of shape `(num_envs, *shape)`."""
        return self._views["value"].read()

    def set(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Write the value of the envs in the bool `mask`, or those at `env_ids`, or else of all.

        Args:
            value: Values of shape `shape` or `(num_envs, *shape)`.
        """
        self._views["value"].write(value, mask, env_ids)


class Parameter(Struct):
    """One value for all envs, whose changes a captured step still sees. Resets leave it alone.

    `SceneBuilder.add_parameter` returns one.

    Attributes:
        shape: The shape of the value.
        dtype: The torch dtype of the value.
    """

    def __init__(self, name: str, bindings: Bindings, default: Tensor) -> None:
        super().__init__(name, bindings)
        self.shape = tuple(default.shape)
        self.dtype = default.dtype

    @property
    def value(self) -> Tensor:
        """A copy of the value, of shape `shape`."""
        return self._views["value"].matrix.view(self.shape).clone()

    def set(self, value: Any) -> None:
        """Write the value for all envs.

        Args:
            value: The new value, of shape `shape`.
        """
        view = self._views["value"]
        context = view.context
        if context.hook in ("reset", "end_episode", "observe"):
            raise RuntimeError(
                f"{context.hook}() set the parameter {self.name!r}, but it may run any "
                "number of times in a step; set it from outside the env, or use a field"
            )
        if context.hook is None and context.scope is not None:
            raise RuntimeError(
                f"the parameter {self.name!r} has one value for all envs, which only() cannot "
                "filter; set it outside the block, or use a field"
            )
        value = as_tensor(value, context.device, self.dtype, what=self.name)
        if value.shape != self.shape:
            raise ValueError(
                f"{self.name} takes one value of shape {self.shape} for all envs, "
                f"got {tuple(value.shape)}"
            )
        view.matrix.view(self.shape).copy_(value)
