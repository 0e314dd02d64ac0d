"""Actors over another simulator's buffer."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from simstate.buffers.context import WriteContext
from simstate.buffers.view import View
from simstate.compute.options import one_of, resolve_backend, resolve_device
from simstate.compute.tensors import CPU, as_tensor, is_integer
from simstate.structs.base import Bindings
from simstate.structs.bodies import Actor
from simstate.structs.frames import PARTS, STATE_WIDTH

_COLUMNS_OF_XYZW = (0, 1, 2, 6, 3, 4, 5, 7, 8, 9, 10, 11, 12)


class RigidBodyBuffer:
    """Another simulator's buffer of rigid bodies, adopted without a copy.

    Its actors' setters copy bits, as that simulator's own writes do.

    Args:
        tensor: The float32 buffer, of shape `(rows, 13)`. A row holds the position, quaternion,
            linear velocity and angular velocity, in the other simulator's frame and units.
        backend: "warp" or "torch", for the setters.
        quat_order: The order in the tensor: "wxyz" for SAPIEN, or "xyzw" for Isaac Gym. Actors
            read and take wxyz either way.
    """

    def __init__(
        self, tensor: torch.Tensor, *, backend: str | None = None, quat_order: str = "wxyz"
    ) -> None:
        if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.float32:
            found = tensor.dtype if isinstance(tensor, torch.Tensor) else type(tensor).__name__
            raise TypeError(f"the buffer must be a float32 torch tensor, got {found}")
        if tensor.ndim != 2 or tensor.shape[1] != STATE_WIDTH:
            raise ValueError(f"the buffer must have shape (rows, 13), got {tuple(tensor.shape)}")
        if len(tensor) > 1 and 0 in tensor.stride():
            raise ValueError("the buffer is expanded, so its rows share memory; pass a real one")
        self._tensor = _writable_alias(tensor)
        self._xyzw = one_of("quat_order", quat_order, ("wxyz", "xyzw")) == "xyzw"
        self._context = WriteContext(resolve_device(tensor.device), resolve_backend(backend))

    def actor(self, rows: Any) -> Actor:
        """Return the actor whose state in env `i` is row `rows[i]` of the buffer.

        Args:
            rows: Distinct row numbers, of shape `(num_envs,)`.
        """
        indices = self._check_rows(as_tensor(rows, CPU, what="rows"))
        bindings = Bindings()
        actor = Actor("actor", bindings)
        with torch.inference_mode(False):
            indices = indices.to(self._context.device, copy=True)
            for part, span in PARTS.items():
                block = self._tensor[:, span]
                columns = _COLUMNS_OF_XYZW[: span.stop] if self._xyzw and span.start == 0 else None
                view = View(self._context, f"actor.{part}", block, rows=indices, columns=columns)
                bindings[actor][part] = view
        self._context.batch_sizes.add(len(indices))
        return actor

    def only(self, mask: Any) -> AbstractContextManager[None]:
        """Confine the writes inside a `with` block to some envs.

        Args:
            mask: A bool for each env, of shape `(num_envs,)`, true where writes may land.
        """
        return self._context.only(mask)

    def check(self) -> None:
        """Wait for the device, and raise for a bad id in a CUDA tensor as a later write would."""
        self._context.refusals.poll(wait=True)

    def _check_rows(self, rows: torch.Tensor) -> torch.Tensor:
        if rows.ndim != 1 or len(rows) == 0:
            raise ValueError(f"rows must list one row per env, got shape {tuple(rows.shape)}")
        if not is_integer(rows):
            raise TypeError(f"rows must be integers, got {rows.dtype}")
        rows = rows.long()
        outside = rows[(rows < 0) | (rows >= len(self._tensor))]
        if len(outside):
            raise IndexError(
                f"row {int(outside[0])} is out of range; use rows 0 to {len(self._tensor) - 1}"
            )
        distinct, counts = rows.unique(return_counts=True)
        if len(distinct) < len(rows):
            repeated = int(distinct[counts > 1][0])
            raise ValueError(f"row {repeated} is repeated; give each env a distinct row")
        return rows


def _writable_alias(tensor: torch.Tensor) -> torch.Tensor:
    """Alias the memory outside autograd and inference mode, which would refuse torch's writes."""
    if not tensor.is_inference():
        return tensor.detach()
    with torch.inference_mode(False):
        return torch.from_dlpack(tensor)
