"""Warp functions that convert between float32 rows and MuJoCo's coordinates in either precision."""

from typing import Any

import warp as wp


@wp.func
def _differs(written: wp.float32, baseline: Any) -> bool:
    """Tell whether a buffer's value has other bits than the baseline has as a float32."""
    return wp.cast(written, wp.int32) != wp.cast(wp.float32(baseline), wp.int32)


@wp.func
def vector(values: wp.array[Any], start: int) -> Any:
    """Return the three values from `start` on, in their own precision."""
    return wp.vector(values[start], values[start + 1], values[start + 2])


@wp.func
def _quaternion(wxyz: wp.array[Any], start: int) -> Any:
    """Return the wxyz quaternion at `start` as one of Warp's, which have w last."""
    return wp.quaternion(wxyz[start + 1], wxyz[start + 2], wxyz[start + 3], wxyz[start])


@wp.func
def copy(source: wp.array[Any], start: int, count: int, out: wp.array[Any], to: int) -> None:
    """Copy `count` values from `source[start:]` to `out[to:]`, in the precision of `out`."""
    for i in range(count):
        out[to + i] = out.dtype(source[start + i])


@wp.func
def _unit(wxyz: wp.array[float], start: int, zero: Any) -> Any:
    """Normalise a quaternion, in the precision of `zero`. As in MuJoCo, zeros mean no rotation."""
    w = type(zero)(wxyz[start])
    x = type(zero)(wxyz[start + 1])
    y = type(zero)(wxyz[start + 2])
    z = type(zero)(wxyz[start + 3])
    length = wp.sqrt(w * w + x * x + y * y + z * z)
    if length == zero:
        return wp.quaternion(zero, zero, zero, type(zero)(1.0))
    return wp.quaternion(x / length, y / length, z / length, w / length)


@wp.func
def _wxyz(q: Any, i: int) -> Any:
    """Return component `i` of one of Warp's quaternions, counted in wxyz order."""
    return wp.where(i == 0, q[3], xyz(q, i - 1))


@wp.func
def xyz(v: Any, i: int) -> Any:
    """Return component `i` of a vector, by selecting it rather than by indexing."""
    return wp.where(i == 0, v[0], wp.where(i == 1, v[1], v[2]))


@wp.func
def _any_differs(
    written: wp.array[float], start: int, count: int, baseline: wp.array[Any], at: int
) -> bool:
    for i in range(count):
        if _differs(written[start + i], baseline[at + i]):
            return True
    return False


@wp.func
def world_angular_velocity(qpos: wp.array[Any], pos: int, qvel: wp.array[Any], vel: int) -> Any:
    """Return a free joint's angular velocity in world axes. MuJoCo keeps it in the body's."""
    return wp.quat_rotate(_quaternion(qpos, pos + 3), vector(qvel, vel + 3))


@wp.func
def written_or_baseline(written: wp.float32, baseline: Any) -> Any:
    """Return the buffer's value if it was changed, and else the baseline in its full precision."""
    return wp.where(_differs(written, baseline), type(baseline)(written), baseline)


@wp.func
def root_part(qpos: wp.array[Any], pos: int, qvel: wp.array[Any], vel: int, i: int) -> Any:
    """Return number `i` of a free joint's 7 positions and 6 velocities."""
    if i < 7:
        return qpos[pos + i]
    return qvel[vel + i - 7]


@wp.func
def set_root_part(
    qpos: wp.array[Any], pos: int, qvel: wp.array[Any], vel: int, i: int, value: Any
) -> None:
    """Set number `i` of a free joint's 7 positions and 6 velocities."""
    if i < 7:
        qpos[pos + i] = value
    else:
        qvel[vel + i - 7] = value


@wp.func
def root_was_written(
    row: wp.array[float], qpos: wp.array[Any], pos: int, qvel: wp.array[Any], vel: int
) -> bool:
    """Tell whether a root's row differs from what `qpos` and `qvel` would show.

    It counts, and never returns early, so that all its loads can start at once.
    """
    angular = world_angular_velocity(qpos, pos, qvel, vel)
    changes = 0
    for i in range(7):
        changes += int(_differs(row[i], qpos[pos + i]))
    for i in range(3):
        changes += int(_differs(row[7 + i], qvel[vel + i])) + int(_differs(row[10 + i], angular[i]))
    return changes > 0


@wp.func
def in_engine_coordinates(row: wp.array[float], i: int, zero: Any) -> Any:
    """Return column `i` of a root's row in MuJoCo's coordinates, and the precision of `zero`."""
    if i < 3 or (i >= 7 and i < 10):
        return type(zero)(row[i])
    q = _unit(row, 3, zero)
    if i < 7:
        return _wxyz(q, i - 3)
    angular = wp.vector(type(zero)(row[10]), type(zero)(row[11]), type(zero)(row[12]))
    return xyz(wp.quat_rotate_inv(q, angular), i - 10)


@wp.func
def push_ball_joint(
    written: wp.array[float],
    start: int,
    count: int,
    baseline: wp.array[Any],
    out: wp.array[Any],
    to: int,
) -> None:
    """Copy a ball joint's position or velocity to `out`, from the buffer if it was changed.

    Otherwise it comes from the baseline. A changed quaternion is normalised.
    """
    if not _any_differs(written, start, count, baseline, to):
        copy(baseline, to, count, out, to)
    elif count == 4:
        q = _unit(written, start, out.dtype(0.0))
        for i in range(4):
            out[to + i] = _wxyz(q, i)
    else:
        copy(written, start, count, out, to)
