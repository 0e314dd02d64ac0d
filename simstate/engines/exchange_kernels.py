"""Kernels between the scene's float32 buffers and MuJoCo's coordinates, in either precision.

Each thread handles one item of one env. An item is a row of a table: its kind, then its places.
On a GPU a root has an item for each float of its row, and on a CPU one for all.
"""

from typing import Any, TypeAlias

import warp as wp

from simstate.compute import lanes
from simstate.compute.launch import EXACT_MODULE, in_both_precisions
from simstate.engines import coordinates

# `push` must compute from the baseline the very bits that `pull` wrote.
wp.set_module_options(EXACT_MODULE)
# Two kernels keep `grid_stride`. Without it, NVRTC copies their array arguments to local memory.

KINDS = 5
FREE, MOCAP, BALL, SCALAR, CTRL = range(KINDS)
# The items are sorted by kind. This has where each kind's start, and where the last ends.
_Starts: TypeAlias = wp.types.vector(KINDS + 1, int)  # type: ignore[valid-type]
# An item's columns. The buffer's places are columns of qpos, qvel or ctrl; or a body's row, and the
# first of the `WIDTH` columns that the item handles.
KIND, BUFFER_POS, BUFFER_VEL, ENGINE_POS, ENGINE_VEL, WIDTH = range(6)


@wp.func
def _width(item: wp.array[int]) -> int:
    """A GPU's compiler is told that there is one column, or it would unroll a loop for it."""
    return wp.where(lanes.count() > 1, 1, item[WIDTH])


@wp.func
def _share_out(thread: int, num_envs: int, starts: _Starts) -> wp.vec3i:
    """A thread's env, item and kind. Each kind gets its own warps, which take no other branch."""
    kind, first, count = FREE, starts[0], starts[1]
    for later in range(1, KINDS):
        if thread >= num_envs * starts[later]:
            kind = later
            first = starts[later]
            count = starts[later + 1] - first
    rest = thread - num_envs * first
    return wp.vec3i(rest // count, first + rest % count, kind)


@wp.kernel(grid_stride=True)
def _push(
    dead_in: wp.array[wp.bool],
    items_in: wp.array2d[int],
    starts: _Starts,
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
    own = _share_out(wp.tid(), bodies_in.shape[0], starts)
    env, item = own[0], items_in[own[1]]
    kind, place, pos, vel = own[2], item[BUFFER_POS], item[ENGINE_POS], item[ENGINE_VEL]
    base_qpos, base_qvel = base_qpos_in[env], base_qvel_in[env]
    first, zero = item[BUFFER_VEL], qpos_out.dtype(0.0)
    if kind != MOCAP and kind != CTRL and dead_in and dead_in[env]:
        for i in range(wp.where(kind == FREE, 7, wp.where(kind == BALL, 4, 1))):
            qpos_out[env, pos + i] = qpos_out.dtype(wp.nan)
    elif kind == FREE:
        row = bodies_in[env, place]
        was_written = coordinates.root_was_written(row, base_qpos, pos, base_qvel, vel)
        for i in range(first, first + _width(item)):
            value = coordinates.root_part(base_qpos, pos, base_qvel, vel, i)
            if was_written:
                value = coordinates.handed_over(row, i, zero)
            coordinates.set_root_part(qpos_out[env], pos, qvel_out[env], vel, i, value)
    elif kind == MOCAP:
        for i in range(first, first + _width(item)):
            value = coordinates.handed_over(bodies_in[env, place], i, zero)
            if i < 3:
                mocap_pos_out[env, pos, i] = value
            else:
                mocap_quat_out[env, pos, i - 3] = value
    elif kind == CTRL:
        coordinates.copy(ctrl_in[env], place, 1, ctrl_out[env], pos)
    elif kind == SCALAR:
        position = coordinates.chosen(joint_qpos_in[env, place], base_qpos[pos])
        qvel_out[env, vel] = coordinates.chosen(joint_qvel_in[env, first], base_qvel[vel])
        qpos_out[env, pos] = position
    else:
        coordinates.push_part(joint_qpos_in[env], place, 4, base_qpos, qpos_out[env], pos)
        coordinates.push_part(joint_qvel_in[env], first, 3, base_qvel, qvel_out[env], vel)


@wp.kernel
def _pull(
    items_in: wp.array2d[int],
    starts: _Starts,
    bodies_out: wp.array3d[float],
    joint_qpos_out: wp.array2d[float],
    joint_qvel_out: wp.array2d[float],
    base_qpos_out: wp.array2d[Any],
    base_qvel_out: wp.array2d[Any],
    qpos_in: wp.array2d[Any],
    qvel_in: wp.array2d[Any],
) -> None:
    own = _share_out(wp.tid(), bodies_out.shape[0], starts)
    env, item = own[0], items_in[own[1]]
    kind, place, pos, vel = own[2], item[BUFFER_POS], item[ENGINE_POS], item[ENGINE_VEL]
    qpos, qvel = qpos_in[env], qvel_in[env]
    first = item[BUFFER_VEL]
    if kind == FREE:
        spin = coordinates.world_spin(qpos, pos, qvel, vel)
        for i in range(first, first + _width(item)):
            value = coordinates.root_part(qpos, pos, qvel, vel, i)
            coordinates.set_root_part(base_qpos_out[env], pos, base_qvel_out[env], vel, i, value)
            bodies_out[env, place, i] = wp.float32(
                wp.where(i < 10, value, coordinates.xyz(spin, i - 10))
            )
        return
    for k in range(wp.where(kind == BALL, 4, 1)):
        position, velocity = qpos[pos + k], qvel[vel + wp.min(k, 2)]
        base_qpos_out[env, pos + k] = position
        joint_qpos_out[env, place + k] = wp.float32(position)
        if k < 3:
            base_qvel_out[env, vel + k] = velocity
            joint_qvel_out[env, first + k] = wp.float32(velocity)


@wp.kernel(grid_stride=True)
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
    arm = coordinates.vector(xpos_in[env, body], 0) - coordinates.vector(
        subtree_com_in[env, root], 0
    )
    cvel = cvel_in[env, body]
    linear = coordinates.vector(cvel, 3) + wp.cross(coordinates.vector(cvel, 0), arm)
    coordinates.copy(xpos_in[env, body], 0, 3, row, 0)
    coordinates.copy(xquat_in[env, body], 0, 4, row, 3)
    for i in range(3):
        row[7 + i] = wp.float32(linear[i])
    coordinates.copy(cvel, 0, 3, row, 10)


@wp.kernel
def _pull_poses(
    links_in: wp.array2d[int],
    bodies_out: wp.array3d[float],
    xpos_in: wp.array3d[Any],
    xquat_in: wp.array3d[Any],
) -> None:
    env, place = wp.tid()
    index, i = place // 7, place % 7
    row, body = links_in[index, 0], links_in[index, 1]
    if i < 3:
        bodies_out[env, row, i] = wp.float32(xpos_in[env, body, i])
    else:
        bodies_out[env, row, i] = wp.float32(xquat_in[env, body, i - 3])


# Each by the size of the engine's floats.
KERNELS = [in_both_precisions(kernel) for kernel in (_push, _pull, _pull_links, _pull_poses)]
