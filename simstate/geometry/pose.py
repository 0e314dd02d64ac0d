"""A batch of rigid transforms."""

from __future__ import annotations

from typing import Any

import torch
import warp as wp
from torch import Tensor

from simstate.compute.tensors import as_tensor, device_of
from simstate.geometry import fused, rotations


class Pose:
    """A batch of rigid transforms, each of which places a frame in its parent frame.

    A pose holds a float32 copy of its parts, on the GPU if either part is there. Each part may be a
    tensor, array or list, and their batch axes broadcast against each other. `a * b` composes two
    poses, and indexing and `len` work on the batch axes.

    Args:
        p: Positions in metres in the parent frame, of shape `(..., 3)`. The default is zero.
        q: Quaternions in wxyz order, of shape `(..., 4)`. One of any length stands for the rotation
            of the unit one. The default is no rotation.
    """

    __slots__ = ("_raw",)

    def __init__(self, p: Any = None, q: Any = None) -> None:
        q = in_wxyz(q)
        device = device_of(p, q)
        p = _vectors("p", (0.0, 0.0, 0.0) if p is None else p, 3, device)
        q = _vectors("q", (1.0, 0.0, 0.0, 0.0) if q is None else q, 4, device)
        batch = _common_batch(p, q)
        self._raw = torch.cat([p.expand(*batch, 3), q.expand(*batch, 4)], dim=-1)

    @classmethod
    def from_raw(cls, raw_pose: Any) -> Pose:
        """Make a pose from rows of position and quaternion.

        Args:
            raw_pose: Positions in metres and then wxyz quaternions, of shape `(..., 7)`. A float32
                tensor is not copied.

        Returns:
            A pose with the batch axes of the rows.
        """
        pose: Pose = cls.__new__(cls)
        pose._raw = _vectors("raw_pose", in_wxyz(raw_pose), 7)
        return pose

    @classmethod
    def from_matrix(cls, matrix: Any) -> Pose:
        """Make a pose from transformation or rotation matrices.

        Args:
            matrix: Homogeneous transforms in metres, of shape `(..., 4, 4)`, or rotations of shape
                `(..., 3, 3)`, which leave the position at zero.

        Returns:
            A pose whose quaternions have unit length and `w >= 0`.
        """
        matrix = as_tensor(matrix, dtype=torch.float32, what="matrix")
        if matrix.shape[-2:] not in ((3, 3), (4, 4)):
            raise ValueError(
                f"matrix must have shape (..., 4, 4) or (..., 3, 3), got {tuple(matrix.shape)}"
            )
        p = matrix[..., :3, 3] if matrix.shape[-1] == 4 else None
        return cls(p, rotations.from_matrix(matrix[..., :3, :3]))

    @classmethod
    def from_euler(cls, p: Any, euler: Any) -> Pose:
        """Make a pose from positions and Euler angles.

        Args:
            p: Positions in metres, of shape `(..., 3)`, or `None` for zero.
            euler: Roll, pitch and yaw in radians, of shape `(..., 3)`. They turn about the parent's
                fixed x, y and z axes, in that order.

        Returns:
            A pose with the broadcast batch axes of the two.
        """
        return cls(p, rotations.from_euler(_vectors("euler", euler, 3)))

    @classmethod
    def from_xyzw(cls, p: Any, xyzw: Any) -> Pose:
        """Make a pose from positions and quaternions that have w last.

        Args:
            p: Positions in metres, of shape `(..., 3)`, or `None` for zero.
            xyzw: Quaternions in xyzw order, of shape `(..., 4)`.

        Returns:
            A pose with the broadcast batch axes of the two.
        """
        return cls(p, _vectors("xyzw", xyzw, 4).roll(1, -1))

    @property
    def raw_pose(self) -> Tensor:
        """The rows of `p` and then `q`, of shape `(..., 7)`, not copied."""
        return self._raw

    @property
    def p(self) -> Tensor:
        """The positions in metres in the parent frame, of shape `(..., 3)`, not copied."""
        return self._raw[..., :3]

    @property
    def q(self) -> Tensor:
        """The quaternions in wxyz order, of shape `(..., 4)`, not copied."""
        return self._raw[..., 3:]

    @property
    def heading(self) -> Tensor:
        """The direction of the x axis seen from above, of shape `(...)`, in radians within ±π.

        It is 0 along the parent's x axis, and π/2 along its y axis. Roll and pitch leave it alone.
        """
        return fused.heading(self.q)

    def angle_to(self, other: Pose) -> Tensor:
        """Measure the smallest rotation that takes this pose's axes to another's.

        Args:
            other: A pose whose batch axes broadcast against this one's.

        Returns:
            Angles in radians from 0 to π, of shape `(...)`.
        """
        if not isinstance(other, Pose):
            raise TypeError(f"angle_to takes a Pose, got {type(other).__name__}; use Pose(q=...)")
        device = device_of(self._raw, other._raw)
        own, others = (as_tensor(pose.q, device) for pose in (self, other))
        _common_batch(own, others)
        return rotations.angle_of(fused.multiply(rotations.conjugate(own), others))

    def to_matrix(self) -> Tensor:
        """Convert the pose to matrices that take points from its frame into its parent's.

        Returns:
            Homogeneous transforms in metres, of shape `(..., 4, 4)`.
        """
        matrix = self._raw.new_zeros((*self._raw.shape[:-1], 4, 4))
        matrix[..., :3, :3] = rotations.to_matrix(self.q)
        matrix[..., :3, 3] = self.p
        matrix[..., 3, 3].fill_(1)
        return matrix

    def to_euler(self) -> Tensor:
        """Convert the rotations to the angles that `from_euler` takes.

        Returns:
            Roll, pitch and yaw in radians, of shape `(..., 3)`. Pitch is within ±π/2, and the
            others are within ±π.
        """
        return rotations.to_euler(self.q)

    def to_xyzw(self) -> Tensor:
        """Reorder the quaternions to have w last.

        Returns:
            Quaternions in xyzw order, of shape `(..., 4)`.
        """
        return self.q.roll(-1, -1)

    def inv(self) -> Pose:
        """Invert the transforms.

        Returns:
            The pose of the parent frame in this pose's frame, with the same batch axes.
        """
        q = rotations.conjugate(self.q)
        return Pose(-fused.rotate(q, self.p), q)

    def rotate(self, v: Any) -> Tensor:
        """Rotate vectors from this pose's axes into its parent's. `p` plays no part.

        Args:
            v: Vectors of shape `(..., 3)`, whose batch axes broadcast against the pose's.

        Returns:
            The vectors in the parent's axes, as float32 of shape `(..., 3)`, in the unit of `v`.
        """
        device = device_of(self._raw, v)
        q = as_tensor(self.q, device)
        v = _vectors("v", v, 3, device)
        _common_batch(q, v)
        return fused.rotate(q, v)

    def __mul__(self, other: Pose) -> Pose:
        """Compose two poses, so that `world_from_a * a_from_b` is `world_from_b`."""
        if not isinstance(other, Pose):
            return NotImplemented
        device = device_of(self._raw, other._raw)
        a = Pose.from_raw(as_tensor(self._raw, device))
        b = Pose.from_raw(as_tensor(other._raw, device))
        return Pose(a.p + a.rotate(b.p), fused.multiply(a.q, b.q))

    def __getitem__(self, index: Any) -> Pose:
        """Index the batch axes, as a tensor would."""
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


def in_wxyz(value: Any) -> Any:
    """Return Warp's quaternions or transforms, which are xyzw, as a tensor in our order.

    They may be an array, a list or a single one. Any other value is returned as it is.
    """
    if isinstance(value, (Pose, Tensor)):
        return value
    first = value[0] if isinstance(value, list | tuple) and value else value
    kind = first.dtype if isinstance(first, wp.array) else type(first)
    if not (wp.types.type_is_quaternion(kind) or wp.types.type_is_transformation(kind)):
        return value
    tensor = as_tensor(value)
    return torch.cat([tensor[..., :-4], tensor[..., -1:], tensor[..., -4:-1]], dim=-1)


def _vectors(what: str, value: Any, width: int, device: torch.device | None = None) -> Tensor:
    tensor = as_tensor(value, device, torch.float32, what=what)
    if tensor.shape[-1:] != (width,):
        raise ValueError(f"{what} must have shape (..., {width}), got {tuple(tensor.shape)}")
    return tensor


def _common_batch(a: Tensor, b: Tensor) -> torch.Size:
    """Return the shape to which all but the last axes of two tensors broadcast."""
    if a.shape[:-1] == b.shape[:-1]:
        return a.shape[:-1]
    try:
        return torch.broadcast_tensors(a[..., 0], b[..., 0])[0].shape
    except RuntimeError:
        raise ValueError(
            f"shapes {tuple(a.shape)} and {tuple(b.shape)} do not broadcast; "
            "give the same number of rows, or one row"
        ) from None
