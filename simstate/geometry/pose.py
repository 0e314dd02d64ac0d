"""A batch of rigid transforms."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from simstate.compute.tensors import as_tensor, device_of
from simstate.geometry import fused, rotations


class Pose:
    """Positions `p` `(..., 3)` in metres, and quaternions `q` `(..., 4)` in wxyz order.

    Each may be a tensor, array or list, and they broadcast against each other. The default is the
    identity. A pose holds a float32 copy, on the GPU if either part is there. A quaternion of any
    length stands for the rotation of the unit one.
    """

    __slots__ = ("_raw",)

    def __init__(self, p: Any = None, q: Any = None) -> None:
        device = device_of(p, q)
        p = _vectors("p", (0.0, 0.0, 0.0) if p is None else p, 3, device)
        q = _vectors("q", (1.0, 0.0, 0.0, 0.0) if q is None else q, 4, device)
        batch = _common_batch(p, q)
        self._raw = torch.cat([p.expand(*batch, 3), q.expand(*batch, 4)], dim=-1)

    @classmethod
    def from_raw(cls, raw_pose: Any) -> Pose:
        """From rows `(..., 7)` of position and wxyz quaternion. A float32 tensor is not copied."""
        pose: Pose = cls.__new__(cls)
        pose._raw = _vectors("raw_pose", raw_pose, 7)
        return pose

    @classmethod
    def from_matrix(cls, matrix: Any) -> Pose:
        """From homogeneous transforms `(..., 4, 4)` or rotations `(..., 3, 3)`."""
        matrix = as_tensor(matrix, dtype=torch.float32, what="matrix")
        if matrix.shape[-2:] not in ((3, 3), (4, 4)):
            raise ValueError(
                f"matrix must have shape (..., 4, 4) or (..., 3, 3), got {tuple(matrix.shape)}"
            )
        p = matrix[..., :3, 3] if matrix.shape[-1] == 4 else None
        return cls(p, rotations.from_matrix(matrix[..., :3, :3]))

    @classmethod
    def from_euler(cls, p: Any, euler: Any) -> Pose:
        """From roll, pitch and yaw `(..., 3)` in radians, about the fixed x, y and z axes."""
        return cls(p, rotations.from_euler(_vectors("euler", euler, 3)))

    @classmethod
    def from_xyzw(cls, p: Any, xyzw: Any) -> Pose:
        """From quaternions `(..., 4)` that have w last."""
        return cls(p, _vectors("xyzw", xyzw, 4).roll(1, -1))

    @property
    def raw_pose(self) -> Tensor:
        """`(..., 7)`: `p`, then `q`."""
        return self._raw

    @property
    def p(self) -> Tensor:
        return self._raw[..., :3]

    @property
    def q(self) -> Tensor:
        return self._raw[..., 3:]

    def to_matrix(self) -> Tensor:
        """Homogeneous transforms `(..., 4, 4)`."""
        matrix = self._raw.new_zeros((*self._raw.shape[:-1], 4, 4))
        matrix[..., :3, :3] = rotations.to_matrix(self.q)
        matrix[..., :3, 3] = self.p
        matrix[..., 3, 3].fill_(1)
        return matrix

    def to_euler(self) -> Tensor:
        """Roll, pitch and yaw `(..., 3)`, as `from_euler` takes them."""
        return rotations.to_euler(self.q)

    def to_xyzw(self) -> Tensor:
        """The quaternions `(..., 4)` with w last."""
        return self.q.roll(-1, -1)

    def inv(self) -> Pose:
        q = rotations.conjugate(self.q)
        return Pose(-fused.rotate(q, self.p), q)

    def rotate(self, v: Any) -> Tensor:
        """Turns vectors `(..., 3)` from this pose's axes into its parent's. `p` plays no part."""
        device = device_of(self._raw, v)
        q = as_tensor(self.q, device)
        v = _vectors("v", v, 3, device)
        _common_batch(q, v)
        return fused.rotate(q, v)

    def __mul__(self, other: Pose) -> Pose:
        """`world_from_a * a_from_b` is `world_from_b`."""
        if not isinstance(other, Pose):
            return NotImplemented
        device = device_of(self._raw, other._raw)
        a = Pose.from_raw(as_tensor(self._raw, device))
        b = Pose.from_raw(as_tensor(other._raw, device))
        return Pose(a.p + a.rotate(b.p), fused.multiply(a.q, b.q))

    def __getitem__(self, index: Any) -> Pose:
        """Indexes the batch axes, as a tensor would."""
        index = index if isinstance(index, tuple) else (index,)
        return Pose.from_raw(self._raw[(*index, slice(None))])

    def __len__(self) -> int:
        if self._raw.ndim == 1:
            raise TypeError("a single Pose has no length")
        return len(self._raw)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Pose(p={self.p}, q={self.q})"


def _vectors(what: str, value: Any, width: int, device: torch.device | None = None) -> Tensor:
    tensor = as_tensor(value, device, torch.float32, what=what)
    if tensor.shape[-1:] != (width,):
        raise ValueError(f"{what} must have shape (..., {width}), got {tuple(tensor.shape)}")
    return tensor


def _common_batch(a: Tensor, b: Tensor) -> torch.Size:
    if a.shape[:-1] == b.shape[:-1]:
        return a.shape[:-1]
    try:
        return torch.broadcast_tensors(a[..., 0], b[..., 0])[0].shape
    except RuntimeError:
        raise ValueError(
            f"shapes {tuple(a.shape)} and {tuple(b.shape)} do not broadcast; "
            "give the same number of rows, or one row"
        ) from None
