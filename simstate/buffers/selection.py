"""The `mask` and `env_ids` that select envs, checked and brought to the device."""

from collections.abc import Collection
from typing import Any

import torch

from simstate.compute.tensors import CPU, as_tensor, is_integer


def as_mask(
    mask: Any, sizes: Collection[int], device: torch.device, what: str = "mask"
) -> torch.Tensor:
    """Return a mask as a bool vector on `device`, whose length must be among any `sizes`."""
    tensor = as_tensor(mask, what=what)
    if tensor.dtype != torch.bool:
        raise TypeError(
            f"{what} must have dtype bool, got {tensor.dtype}; "
            "make it with a comparison, or select by position with env_ids"
        )
    shape = tensor.shape
    if len(shape) != 1 or (sizes and shape[0] not in sizes):
        expected = " or ".join(f"({size},)" for size in sorted(sizes)) or "(num_envs,)"
        raise ValueError(
            f"{what} must have shape {expected}, one entry per env, got {tuple(shape)}"
        )
    return tensor if tensor.device == device else as_tensor(tensor, device)


def as_ids(env_ids: Any, num_envs: int, device: torch.device) -> torch.Tensor:
    """Return an int, a list or a slice of positions as an int64 vector on `device`.

    The range is checked here only for ids that the host can see.
    """
    if isinstance(env_ids, slice):
        start, stop, step = env_ids.indices(num_envs)
        count = len(range(start, stop, step))
        return torch.arange(start, start + count * step, step, device=device)
    ids = as_tensor(env_ids, what="env_ids")
    if ids.ndim > 1:
        raise ValueError(f"env_ids must be an int or a flat list, got shape {tuple(ids.shape)}")
    if ids.numel() and not is_integer(ids):
        raise TypeError(f"env_ids must be integers, got {ids.dtype}; pass bools as mask=")
    if ids.is_cpu or device == CPU:
        _check_range(ids, num_envs)
    return as_tensor(ids.reshape(-1), device, torch.int64)


def pick(index: Any, count: int, device: torch.device) -> torch.Tensor:
    """Return the positions that ids, a slice or a mask select, as `as_ids` does.

    It checks everything on the host, and so waits for the device.
    """
    if not isinstance(index, slice):
        index = as_tensor(index, CPU, what="env_ids")
        if index.dtype == torch.bool:
            index = as_mask(index, (count,), CPU).nonzero()[:, 0]
    return as_ids(index, count, device)


def _check_range(ids: torch.Tensor, num_envs: int) -> None:
    values = as_tensor(ids, CPU, torch.float64)  # exact near the bounds, and nothing wraps
    outside = values[(values < -num_envs) | (values >= num_envs)]
    if len(outside):
        raise IndexError(
            f"env_ids holds {int(outside[0])}, out of range for {num_envs} envs; "
            f"ids are positions in this batch, from {-num_envs} to {num_envs - 1}"
        )
