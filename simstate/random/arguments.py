"""The arguments of a draw, checked and broadcast to one value per env and element."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simstate.compute.options import ShapeLike, resolve_shape
from simstate.compute.tensors import as_tensor, is_integer

Condition = Callable[..., Any]
Rule = tuple[str, Condition]  # a condition on the arguments, in words and as a function

_MOST_REMEMBERED = 256
_remembered: dict[Any, "Arguments"] = {}


def require(name: str, rule: str, values: Mapping[str, Any], holds: Condition) -> None:
    """Raise unless the numbers, lists and arrays in `values` are finite and satisfy `holds`.

    Tensors are not checked, on any device: that would wait for a GPU, and a reset hook computes
    them for envs whose draws it then discards.
    """
    if any(map(_holds_tensor, values.values())):
        return
    arrays = [np.asarray(value) for value in values.values()]
    with np.errstate(over="ignore"):
        valid = all(np.isfinite(array).all() for array in arrays) and np.all(holds(*arrays))
    if not valid:
        found = ", ".join(f"{key}={value}" for key, value in values.items())
        raise ValueError(f"draw {name!r} needs finite arguments with {rule}, got {found}")


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (int, float)


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_tensor, value))
    return isinstance(value, Tensor)


class Arguments:
    """The bounds or parameters of one draw, whose shapes and types it checks.

    Attributes:
        shape: The shape of one env's draw.
        full_shape: That shape, after `num_envs`.
    """

    def __init__(
        self,
        name: str,
        values: Mapping[str, Any],
        shape: ShapeLike | None,
        dtype: torch.dtype,
        num_envs: int,
        device: torch.device,
    ) -> None:
        self._name = name
        self._rows: list[Tensor] | None = None
        self._dtype = dtype
        self._device = device
        self._tensors = {key: as_tensor(value, what=key) for key, value in values.items()}
        self.shape = self._common_shape() if shape is None else resolve_shape(shape)
        self.full_shape = (num_envs, *self.shape)
        for key, tensor in self._tensors.items():
            self._check(key, tensor)

    @classmethod
    def checked(
        cls,
        name: str,
        values: Mapping[str, Any],
        shape: ShapeLike | None,
        dtype: torch.dtype,
        rule: Rule,
        num_envs: int,
        device: torch.device,
    ) -> "Arguments":
        """Make the arguments, and raise unless they keep to `rule`.

        Those of Python's own numbers are remembered, since checking takes longer than drawing.
        """
        is_plain = all(map(_is_plain, (shape, *values.values())))
        key = (rule[0], repr(values), repr(shape), dtype, num_envs, device) if is_plain else None
        if (arguments := _remembered.get(key)) is None:
            arguments = cls(name, values, shape, dtype, num_envs, device)
            require(name, rule[0], values, rule[1])
            if is_plain:
                if len(_remembered) >= _MOST_REMEMBERED:
                    _remembered.clear()
                _remembered[key] = arguments
        return arguments

    def rows(self) -> list[Tensor]:
        """Return each argument as `(num_envs, width)`, on the device."""
        if self._rows is not None:
            return self._rows
        flat = (self.full_shape[0], math.prod(self.shape))
        rows = [
            as_tensor(tensor, self._device, self._dtype).expand(self.full_shape).reshape(flat)
            for tensor in self._tensors.values()
        ]
        if all(x.is_cpu and x.stride(0) == 0 for x in rows):  # a GPU has a copy for each stream
            self._rows = rows
        return rows

    def shaped(self, rows: Tensor) -> Tensor:
        """Reshape drawn `(num_envs, width)` rows to `full_shape`."""
        return rows.contiguous().view(self.full_shape)

    def _common_shape(self) -> tuple[int, ...]:
        shapes = {key: tuple(tensor.shape) for key, tensor in self._tensors.items()}
        try:
            return np.broadcast_shapes(*shapes.values())
        except ValueError:
            raise ValueError(
                f"draw {self._name!r}: the shapes {shapes} must broadcast against each other"
            ) from None

    def _check(self, key: str, tensor: Tensor) -> None:
        if self._dtype == torch.int64 and not is_integer(tensor):
            raise TypeError(f"draw {self._name!r}: {key} must be integers, got {tensor.dtype}")
        sizes = zip(reversed(tensor.shape), reversed(self.shape), strict=False)
        shared = tensor.ndim <= len(self.shape) and all(a in (1, b) for a, b in sizes)
        if not shared and tensor.shape != self.full_shape:
            raise ValueError(
                f"draw {self._name!r}: {key} must broadcast to shape {self.shape}, or have shape "
                f"{self.full_shape} to differ between envs; got {tuple(tensor.shape)}"
            )
