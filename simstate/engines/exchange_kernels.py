"""Kernels between the scene's float32 buffers and MuJoCo's coordinates, in either precision.

Each thread handles one item of one env. An item is a row of a table: its kind, then its places.
"""

from typing import Any

import warp as wp

from simstate.compute.launch import EXACT_MODULE, in_both_precisions

# `push` must compute from the baseline the very bits that `pull` wrote.
wp.set_module_options(EXACT_MODULE)

FREE, MOCAP, BALL, SCALAR, CTRL = range(5)
# An item's columns. The buffer's places are a body row, or columns of qpos, qvel or ctrl.
KIND, BUFFER_POS, BUFFER_VEL, ENGINE_POS, ENGINE_VEL = range(5)


@wp.func
def _differs(written: wp.float32, baseline: Any) -> bool:
    return wp.cast(written, wp.int32) != wp.cast(wp.float32(baseline), wp.int32)


@wp.func
def _vector(values: wp.array[Any], start: int) -> Any:
    return wp.vector(values[start], values[start + 1], values[start + 2])


@wp.func
def _quaternion(wxyz: wp.array[Any], start: int) -> Any:
    return wp.quaternion(wxyz[start + 1], wxyz[start + 2], wxyz[start + 3], wxyz[start])


@wp.func
def _copy(source: wp.array[Any], start: int, count: int, out: wp.array[Any], to: int) -> None:
    for i in range(count):
        out[to + i] = out.dtype(source[start + i])


@wp.func
def _copy_unit(source: wp.array[float], start: int, out: wp.array[Any], to: int) -> None:
    """Normalises a quaternion. As in MuJoCo, all zeros mean no rotation."""
    square = out.dtype(0.0)
    for i in range(4):
        square += out.dtype(source[start + i]) * out.dtype(source[start + i])
    for i in range(4):
        if square == out.dtype(0.0):
            out[to + i] = out.dtype(wp.where(i == 0, 1.0, 0.0))
        else:
            out[to + i] = out.dtype(source[start + i]) / wp.sqrt(square)


@wp.func
def _any_differs(
    written: wp.array[float], start: int, count: int, baseline: wp.array[Any], at: int
) -> bool:
    for i in range(count):
        if _differs(written[start + i], baseline[at + i]):
            return True
    return False


@wp.func
def _world_spin(qpos: wp.array[Any], pos: int, qvel: wp.array[Any], vel: int) -> Any:
    """MuJoCo keeps a free joint's angular velocity in the body's axes."""
    return wp.quat_rotate(_quaternion(qpos, pos + 3), _vector(qvel, vel + 3))


@wp.func
def _root_was_written(
    row: wp.array[float], qpos: wp.array[Any], pos: int, qvel: wp.array[Any], vel: int
) -> bool:
    spin = _world_spin(qpos, pos, qvel, vel)
    for i in range(3):
        if _differs(row[10 + i], spin[i]):
            return True
    return _any_differs(row, 0, 7, qpos, pos) or _any_differs(row, 7, 3, qvel, vel)


@wp.func
def _push_root(
    row: wp.array[float], qpos: wp.array[Any], pos: int, qvel: wp.array[Any], vel: int
) -> None:
    _copy(row, 0, 3, qpos, pos)
    _copy_unit(row, 3, qpos, pos + 3)
    _copy(row, 7, 6, qvel, vel)
    spin = wp.quat_rotate_inv(_quaternion(qpos, pos + 3), _vector(qvel, vel + 3))
    for i in range(3):
        qvel[vel + 3 + i] = spin[i]


@wp.func
def _push_part(
    written: wp.array[float],
    start: int,
    count: int,
    baseline: wp.array[Any],
    out: wp.array[Any],
    to: int,
) -> None:
    """One joint's position or velocity."""
    if not _any_differs(written, start, count, baseline, to):
        _copy(baseline, to, count, out, to)
    elif count == 4:
        _copy_unit(written, start, out, to)
    else:
        _copy(written, start, count, out, to)


@wp.func
def _share_out(thread: int, num_envs: int, items: int, roots: int) -> wp.vec2i:
    """A thread's env and item. The roots come first, each in warps that take no other branch."""
    rest = thread - num_envs * roots
    if rest < 0:
        return wp.vec2i(thread % num_envs, thread // num_envs)
    return wp.vec2i(rest // (items - roots), roots + rest % (items - roots))


@wp.kernel
def _push(
    items_in: wp.array2d[int],
    roots: int,
    bodies_in: wp.array3d[float],
    joint_qpos_in: wp.array2d[float],
    joint_qvel_in: wp.array2d[float],
    ctrl_in: wp.array2d[float],
    base_qpos_in: wp.array2d[Any],
    base_qvel_in: wp.array2d[Any],
    qpos_out: wp.array2d[Any],
    qvel_out: wp.array2d[Any],
    ctrl_out: wp.array2d[Any],
    mocap_pos_out: wp.array3d[Any],
    mocap_quat_out: wp.array3d[Any],
) -> None:
    own = _share_out(wp.tid(), bodies_in.shape[0], items_in.shape[0], roots)
    env, item = own[0], items_in[own[1]]
    kind, place, pos, vel = item[KIND], item[BUFFER_POS], item[ENGINE_POS], item[ENGINE_VEL]
    base_qpos, base_qvel = base_qpos_in[env], base_qvel_in[env]
    if kind == CTRL:
        _copy(ctrl_in[env], place, 1, ctrl_out[env], pos)
    elif kind == MOCAP:
        _copy(bodies_in[env, place], 0, 3, mocap_pos_out[env, pos], 0)
        _copy_unit(bodies_in[env, place], 3, mocap_quat_out[env, pos], 0)
    elif kind != FREE:
        nq, nv = wp.where(kind == BALL, 4, 1), wp.where(kind == BALL, 3, 1)
        _push_part(joint_qpos_in[env], place, nq, base_qpos, qpos_out[env], pos)
        _push_part(joint_qvel_in[env], item[BUFFER_VEL], nv, base_qvel, qvel_out[env], vel)
    elif _root_was_written(bodies_in[env, place], base_qpos, pos, base_qvel, vel):
        _push_root(bodies_in[env, place], qpos_out[env], pos, qvel_out[env], vel)
    else:
        _copy(base_qpos, pos, 7, qpos_out[env], pos)
        _copy(base_qvel, vel, 6, qvel_out[env], vel)


@wp.kernel
def _pull(
    items_in: wp.array2d[int],
    roots: int,
    bodies_out: wp.array3d[float],
    joint_qpos_out: wp.array2d[float],
    joint_qvel_out: wp.array2d[float],
    base_qpos_out: wp.array2d[Any],
    base_qvel_out: wp.array2d[Any],
    qpos_in: wp.array2d[Any],
    qvel_in: wp.array2d[Any],
) -> None:
    own = _share_out(wp.tid(), bodies_out.shape[0], items_in.shape[0], roots)
    env, item = own[0], items_in[own[1]]
    kind, place, pos, vel = item[KIND], item[BUFFER_POS], item[ENGINE_POS], item[ENGINE_VEL]
    qpos, qvel = qpos_in[env], qvel_in[env]
    nq = wp.where(kind == FREE, 7, wp.where(kind == BALL, 4, 1))
    nv = wp.where(kind == FREE, 6, wp.where(kind == BALL, 3, 1))
    _copy(qpos, pos, nq, base_qpos_out[env], pos)
    _copy(qvel, vel, nv, base_qvel_out[env], vel)
    if kind == FREE:
        row = bodies_out[env, place]
        _copy(qpos, pos, 7, row, 0)
        _copy(qvel, vel, 3, row, 7)
        spin = _world_spin(qpos, pos, qvel, vel)
        for i in range(3):
            row[10 + i] = wp.float32(spin[i])
    else:
        _copy(qpos, pos, nq, joint_qpos_out[env], place)
        _copy(qvel, vel, nv, joint_qvel_out[env], item[BUFFER_VEL])


@wp.kernel
def _pull_links(
    links_in: wp.array2d[int],
    bodies_out: wp.array3d[float],
    xpos_in: wp.array3d[Any],
    xquat_in: wp.array3d[Any],
    cvel_in: wp.array3d[Any],
    subtree_com_in: wp.array3d[Any],
) -> None:
    """A link is its row, its body and the root of its tree."""
    env, index = wp.tid()
    row = bodies_out[env, links_in[index, 0]]
    body, root = links_in[index, 1], links_in[index, 2]
    # cvel is (angular, linear), taken about the centre of mass of the whole tree.
    arm = _vector(xpos_in[env, body], 0) - _vector(subtree_com_in[env, root], 0)
    cvel = cvel_in[env, body]
    linear = _vector(cvel, 3) + wp.cross(_vector(cvel, 0), arm)
    _copy(xpos_in[env, body], 0, 3, row, 0)
    _copy(xquat_in[env, body], 0, 4, row, 3)
    for i in range(3):
        row[7 + i] = wp.float32(linear[i])
    _copy(cvel, 0, 3, row, 10)


@wp.kernel
def _pull_poses(
    links_in: wp.array2d[int],
    bodies_out: wp.array3d[float],
    xpos_in: wp.array3d[Any],
    xquat_in: wp.array3d[Any],
) -> None:
    env, index, i = wp.tid()
    row, body = links_in[index, 0], links_in[index, 1]
    if i < 3:
        bodies_out[env, row, i] = wp.float32(xpos_in[env, body, i])
    else:
        bodies_out[env, row, i] = wp.float32(xquat_in[env, body, i - 3])


# Each by the size of the engine's floats.
KERNELS = [in_both_precisions(kernel) for kernel in (_push, _pull, _pull_links, _pull_poses)]
