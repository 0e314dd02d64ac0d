"""Rotations as wxyz quaternions `(..., 4)`.

No function here uses a reduction, `matmul` or `atan2`, whose result for a row can depend on the
batch size. All but the Euler conversions give the same bits on a CPU and a GPU.
"""

import math

import torch
from torch import Tensor

# A quaternion whose squared length is this near to 1 counts as a unit one, and keeps its bits.
UNIT_TOLERANCE = 1e-5


def sqrt(x: Tensor) -> Tensor:
    """Return the correctly rounded square root, which torch's float32 root on a CPU is not."""
    return x.double().sqrt().to(x.dtype)


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Return the dot product over the last axis, summed left to right and kept with size 1."""
    total, *terms = (a * b).split(1, dim=-1)
    for term in terms:
        total = total + term
    return total


def normalize(x: Tensor) -> Tensor:
    """Scale vectors to unit length along the last axis."""
    return x / sqrt(dot(x, x))


def as_unit(q: Tensor) -> Tensor:
    """Normalise the quaternions that are not of unit length, unless they are zero or too large."""
    square = dot(q, q)
    is_off = ((square - 1).abs() > UNIT_TOLERANCE) & (square > 0) & (square < math.inf)
    return q / sqrt(torch.where(is_off, square, 1))


def cross(a: Tensor, b: Tensor) -> Tensor:
    """Return the cross product of vectors `(..., 3)`."""
    return (a * b.roll(-1, -1) - a.roll(-1, -1) * b).roll(-1, -1)


def conjugate(q: Tensor) -> Tensor:
    """Return the conjugate quaternions, which stand for the inverse rotations."""
    return torch.cat([q[..., :1], -q[..., 1:]], dim=-1)


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """Return the Hamilton product, which rotates by `b` and then by `a`."""
    aw = a[..., :1]
    av = a[..., 1:]
    bw = b[..., :1]
    bv = b[..., 1:]
    return torch.cat([aw * bw - dot(av, bv), aw * bv + bw * av + cross(av, bv)], dim=-1)


def rotate(q: Tensor, v: Tensor) -> Tensor:
    """Rotate vectors `(..., 3)` by quaternions of any length."""
    q = as_unit(q)
    t = 2 * cross(q[..., 1:], v)
    return v + q[..., :1] * t + cross(q[..., 1:], t)


def to_matrix(q: Tensor) -> Tensor:
    """Return the rotation matrices `(..., 3, 3)` of quaternions of any length."""
    w, x, y, z = as_unit(q).unbind(-1)
    rows = (
        (1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
        (2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
        (2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
    )
    return torch.stack([torch.stack(row, dim=-1) for row in rows], dim=-2)


def from_matrix(matrix: Tensor) -> Tensor:
    """Return the quaternions, with w >= 0, of rotation matrices `(..., 3, 3)`."""
    xx, xy, xz, yx, yy, yz, zx, zy, zz = matrix.flatten(-2).unbind(-1)
    # Row i is q times 4 q[i]. The row with the largest diagonal entry loses the least precision.
    rows = (
        (1 + xx + yy + zz, zy - yz, xz - zx, yx - xy),
        (zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx),
        (xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy),
        (yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz),
    )
    q = torch.stack(rows[0], dim=-1)
    largest = rows[0][0]
    for i in (1, 2, 3):
        q = torch.where((rows[i][i] > largest)[..., None], torch.stack(rows[i], dim=-1), q)
        largest = torch.maximum(largest, rows[i][i])
    return normalize(torch.where(q[..., :1] < 0, -q, q))


def from_euler(angles: Tensor) -> Tensor:
    """Return the quaternions of roll, pitch and yaw `(..., 3)` in radians.

    Those turn about the fixed x, y and z axes, in that order.
    """
    half = (angles * 0.5).contiguous()
    cr, cp, cy = half.cos().unbind(-1)
    sr, sp, sy = half.sin().unbind(-1)
    w = cr * cp * cy + sr * sp * sy
    x = sr * cp * cy - cr * sp * sy
    y = cr * sp * cy + sr * cp * sy
    z = cr * cp * sy - sr * sp * cy
    return torch.stack([w, x, y, z], dim=-1)


def to_euler(q: Tensor) -> Tensor:
    """Return the angles that `from_euler` takes, accurate even at a pitch of a quarter turn."""
    w, x, y, z = q.double().unbind(-1)
    a = w - y
    b = z + x
    c = w + y
    d = z - x
    half_sum = _atan2(b, a)  # of yaw and roll
    half_difference = _atan2(d, c)
    pitch = 2 * _atan2((c * c + d * d).sqrt(), (a * a + b * b).sqrt()) - math.pi / 2
    roll = _wrap(half_sum - half_difference)
    yaw = _wrap(half_sum + half_difference)
    return torch.stack([roll, pitch, yaw], dim=-1).to(q.dtype)


def heading(q: Tensor) -> Tensor:
    """Return the angle from the x axis to the rotated x axis, seen from above."""
    w, x, y, z = q.double().unbind(-1)
    return _atan2(2 * (x * y + w * z), w * w + x * x - y * y - z * z).to(q.dtype)


def angle_of(q: Tensor) -> Tensor:
    """Return the angle, from 0 to π, by which quaternions of any length rotate."""
    exact = q.double()
    sine = dot(exact[..., 1:], exact[..., 1:]).sqrt()[..., 0]
    return (2 * (sine / exact[..., 0].abs()).atan()).to(q.dtype)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    angle = torch.where(y == 0, y, y / x.abs()).atan()
    return torch.where(x >= 0, angle, torch.where(y >= 0, math.pi - angle, -math.pi - angle))


def _wrap(angle: Tensor) -> Tensor:
    """Bring angles that are at most one turn outside `[-π, π]` into it."""
    angle = torch.where(angle > math.pi, angle - math.tau, angle)
    return torch.where(angle < -math.pi, angle + math.tau, angle)
