"""The exchange of state between the scene's buffers and either engine, with no dirty flags.

The baseline is the engine's `qpos` and `qvel` after the last step or reset. What the engine gets
is a pure function of it and the buffers: a root or joint whose bits differ from what the baseline
would show is handed over, and the rest comes from the baseline. So reading changes nothing,
writing back what was read changes nothing, direct writes into the buffers count, and a float64
engine keeps its precision wherever nobody wrote.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import mujoco
import numpy as np
import torch
import warp as wp
from torch import Tensor

from simstate.compute import lanes
from simstate.compute.launch import EXACT_MODULE, Launcher, in_both_precisions
from simstate.engines import coordinates
from simstate.engines.protocol import Buffers

wp.set_module_options(EXACT_MODULE)

KINDS = 5
FREE, MOCAP, BALL, SCALAR, CTRL = range(KINDS)
# The items are sorted by kind. This has where each kind's start, and where the last ends.
_Starts: TypeAlias = wp.types.vector(KINDS + 1, int)  # type: ignore[valid-type]
# The fields of an `Item`, as kernels index them.
KIND, BUFFER_POS, BUFFER_VEL, ENGINE_POS, ENGINE_VEL, WIDTH = range(6)


class Item(NamedTuple):
    """One joint, mocap body or control, and where it lies in the buffers and in the engine.

    Attributes:
        kind: `FREE`, `MOCAP`, `BALL`, `SCALAR` or `CTRL`.
        buffer_pos: Its first column of the `qpos` or `ctrl` buffer, or else its body's row.
        buffer_vel: Its first column of the `qvel` buffer, or else of the body's row.
        engine_pos: Its address in the engine's `qpos` or `ctrl`, or else its mocap id.
        engine_vel: Its address in the engine's `qvel`.
        width: How many columns of a body's row it handles.
    """

    kind: int
    buffer_pos: int
    buffer_vel: int
    engine_pos: int
    engine_vel: int
    width: int


@dataclass(frozen=True)
class EngineArrays:
    """Live views of the engine's fields of these names, each leading with `num_envs`."""

    qpos: Tensor
    qvel: Tensor
    ctrl: Tensor
    mocap_pos: Tensor
    mocap_quat: Tensor
    xpos: Tensor
    xquat: Tensor
    cvel: Tensor
    subtree_com: Tensor


def start_engine(array: Callable[[str], Tensor], start: Mapping[str, np.ndarray]) -> EngineArrays:
    """Give every env the values in `start`, and return the engine's arrays.

    `array` returns a live view of a field of the engine's data.
    """
    for name, values in start.items():
        array(name).copy_(torch.from_numpy(values))
    return EngineArrays(*(array(field.name) for field in fields(EngineArrays)))


class Exchange:
    """The launches that copy state between the buffers and an engine.

    Making it fills the buffers from the engine.

    Attributes:
        baseline: The engine's `qpos` and `qvel` after the last step or reset.
        handed: The engine's live arrays that `push` writes the state into.
        push: Copies the buffers to the engine. It takes `None`, or a mask of envs to send as NaN.
        pull: Brings back roots and joints, and moves the baseline.
        pull_links: Brings back link rows, once the engine has run its kinematics.
        pull_poses: Brings back the links' poses alone.
    """

    def __init__(self, model: mujoco.MjModel, buffers: Buffers, engine: EngineArrays) -> None:
        self.baseline = {"qpos": engine.qpos.clone(), "qvel": engine.qvel.clone()}
        self.handed = {x: getattr(engine, x) for x in ("qpos", "qvel", "mocap_pos", "mocap_quat")}
        joints = joint_items(model, buffers.body_rows)
        mocaps = _mocap_items(model, buffers.body_rows)
        controls = [Item(CTRL, i, 0, i, 0, 0) for i in range(model.nu)]
        scene = (buffers.bodies, buffers.qpos, buffers.qvel)
        state = (*self.baseline.values(), engine.qpos, engine.qvel)
        inputs = (engine.ctrl, engine.mocap_pos, engine.mocap_quat)
        derived = (engine.xpos, engine.xquat, engine.cvel, engine.subtree_com)

        size = engine.qpos.element_size()
        links = _links(model, buffers.body_rows)
        push, pull, pull_links, pull_poses = (kernel[size] for kernel in KERNELS)
        items = joints + mocaps + controls
        self.push = _bind_items(push, items, *scene, buffers.ctrl, *state, *inputs)
        self.pull = _bind_items(pull, joints, *scene, *state)
        dim = (len(buffers.bodies), len(links))
        self.pull_links = _bind(pull_links, dim, links, buffers.bodies, *derived)
        self.pull_poses = _bind(
            pull_poses, (dim[0], 7 * len(links)), links, buffers.bodies, *derived[:2]
        )

        self.pull()
        buffers.ctrl.copy_(engine.ctrl)
        for item in mocaps:
            buffers.bodies[:, item.buffer_pos, :3] = engine.mocap_pos[:, item.engine_pos]
            buffers.bodies[:, item.buffer_pos, 3:7] = engine.mocap_quat[:, item.engine_pos]


def joint_pusher(
    joints: list[Item], buffers: Buffers, baseline: Sequence[Tensor], out: Sequence[Tensor]
) -> Callable[[], None]:
    """Make a launch that fills `out` with the `qpos` and `qvel` that the engine would get."""
    scene = (buffers.bodies, buffers.qpos, buffers.qvel, buffers.ctrl)
    unused = out[0].new_empty(0, 0, 0)  # no item is a control or a mocap body
    push = KERNELS[0][out[0].element_size()]
    arrays = (*scene, *baseline, *out, unused.flatten(1), unused, unused)
    return partial(_bind_items(push, joints, *arrays), None)


def _bind_items(kernel: Any, items: list[Item], *arrays: Tensor) -> Callable[..., None]:
    """Bind a kernel that has one thread for each env and item."""
    if arrays[0].is_cuda:
        items = [part for item in items for part in _by_column(item)]
    starts = [sum(item.kind < kind for item in items) for kind in range(KINDS + 1)]
    return _bind(kernel, (len(arrays[0]) * len(items),), sorted(items), starts, *arrays)


def _by_column(item: Item) -> list[Item]:
    """Split a body's item into one for each column, so that a GPU has more threads."""
    return [item._replace(buffer_vel=i, width=1) for i in range(item.width)] or [item]


def _bind(
    kernel: Any, dim: tuple[int, ...], table: Sequence[tuple[int, ...]], *rest: Any
) -> Callable[..., None]:
    """Bind a kernel to its launch size, a table and its other last arguments."""
    if not table:
        return lambda *arguments: None
    device = rest[-1].device
    rows = torch.tensor(table, dtype=torch.int32, device=device)
    return partial(Launcher(kernel, device, fixed=(rows, *rest)), dim)


def joint_items(model: mujoco.MjModel, body_rows: tuple[int, ...]) -> list[Item]:
    """List the model's joints in its order. `body_rows` is that of `Buffers`."""
    items: list[Item] = []
    free = 0  # the joint buffers leave out free joints
    for joint in range(model.njnt):
        pos = int(model.jnt_qposadr[joint])
        vel = int(model.jnt_dofadr[joint])
        if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_FREE:
            items.append(Item(FREE, body_rows[model.jnt_bodyid[joint]], 0, pos, vel, 13))
            free += 1
        else:
            kind = BALL if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_BALL else SCALAR
            items.append(Item(kind, pos - 7 * free, vel - 6 * free, pos, vel, 0))
    return items


def _mocap_items(model: mujoco.MjModel, body_rows: tuple[int, ...]) -> list[Item]:
    pairs = zip(body_rows, model.body_mocapid.tolist(), strict=True)
    return [Item(MOCAP, row, 0, mocap, 0, 7) for row, mocap in pairs if mocap >= 0]


def _links(model: mujoco.MjModel, body_rows: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """List each link's row, body and root. Top-level bodies are free or mocap, and not links."""
    return [
        (body_rows[body], body, int(model.body_rootid[body]))
        for body in range(model.nbody)
        if model.body_parentid[body] != 0
    ]


# `push` must compute from the baseline the very bits that `pull` wrote.
# Two kernels keep `grid_stride`. Without it, NVRTC copies their array arguments to local memory.


@wp.func
def _width(item: wp.array[int]) -> int:
    """Return the number of columns that an item handles.

    A GPU's compiler is told that there is one, or it would unroll a loop for it.
    """
    return wp.where(lanes.count() > 1, 1, item[WIDTH])


@wp.func
def _assign_thread(thread: int, num_envs: int, starts: _Starts) -> wp.vec3i:
    """Return a thread's env, item and kind. Each kind gets its own warps, which take one branch."""
    kind = FREE
    first = starts[0]
    count = starts[1]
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
    """Give the engine each item, from the buffers where they changed and else from the baseline."""
    own = _assign_thread(wp.tid(), bodies_in.shape[0], starts)
    env = own[0]
    item = items_in[own[1]]
    kind = own[2]
    # One statement binds references, which are read at each use. Four would take more registers.
    place, first, pos, vel = item[BUFFER_POS], item[BUFFER_VEL], item[ENGINE_POS], item[ENGINE_VEL]
    base_qpos = base_qpos_in[env]
    base_qvel = base_qvel_in[env]
    zero = qpos_out.dtype(0.0)
    if kind != MOCAP and kind != CTRL and dead_in and dead_in[env]:
        for i in range(wp.where(kind == FREE, 7, wp.where(kind == BALL, 4, 1))):
            qpos_out[env, pos + i] = qpos_out.dtype(wp.nan)
    elif kind == FREE:
        row = bodies_in[env, place]
        was_written = coordinates.root_was_written(row, base_qpos, pos, base_qvel, vel)
        for i in range(first, first + _width(item)):
            value = coordinates.root_part(base_qpos, pos, base_qvel, vel, i)
            if was_written:
                value = coordinates.in_engine_coordinates(row, i, zero)
            coordinates.set_root_part(qpos_out[env], pos, qvel_out[env], vel, i, value)
    elif kind == MOCAP:
        for i in range(first, first + _width(item)):
            value = coordinates.in_engine_coordinates(bodies_in[env, place], i, zero)
            if i < 3:
                mocap_pos_out[env, pos, i] = value
            else:
                mocap_quat_out[env, pos, i - 3] = value
    elif kind == CTRL:
        coordinates.copy(ctrl_in[env], place, 1, ctrl_out[env], pos)
    elif kind == SCALAR:
        position = coordinates.written_or_baseline(joint_qpos_in[env, place], base_qpos[pos])
        qvel_out[env, vel] = coordinates.written_or_baseline(
            joint_qvel_in[env, first], base_qvel[vel]
        )
        qpos_out[env, pos] = position
    else:
        coordinates.push_ball_joint(joint_qpos_in[env], place, 4, base_qpos, qpos_out[env], pos)
        coordinates.push_ball_joint(joint_qvel_in[env], first, 3, base_qvel, qvel_out[env], vel)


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
    """Copy each joint from the engine into the baseline and the buffers."""
    own = _assign_thread(wp.tid(), bodies_out.shape[0], starts)
    env = own[0]
    item = items_in[own[1]]
    kind = own[2]
    place = item[BUFFER_POS]
    pos = item[ENGINE_POS]
    vel = item[ENGINE_VEL]
    qpos = qpos_in[env]
    qvel = qvel_in[env]
    first = item[BUFFER_VEL]
    if kind == FREE:
        angular = coordinates.world_angular_velocity(qpos, pos, qvel, vel)
        for i in range(first, first + _width(item)):
            value = coordinates.root_part(qpos, pos, qvel, vel, i)
            coordinates.set_root_part(base_qpos_out[env], pos, base_qvel_out[env], vel, i, value)
            bodies_out[env, place, i] = wp.float32(
                wp.where(i < 10, value, coordinates.xyz(angular, i - 10))
            )
        return
    for k in range(wp.where(kind == BALL, 4, 1)):
        position = qpos[pos + k]
        velocity = qvel[vel + wp.min(k, 2)]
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
    """Fill each link's row. `links_in` has its row, its body and the root of its tree."""
    env, index = wp.tid()
    row = bodies_out[env, links_in[index, 0]]
    body = links_in[index, 1]
    root = links_in[index, 2]
    # cvel is (angular, linear), taken about the centre of mass of the whole tree.
    position = coordinates.vector(xpos_in[env, body], 0)
    arm = position - coordinates.vector(subtree_com_in[env, root], 0)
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
    """Fill the pose in each link's row, with a thread for each of its 7 numbers."""
    env, place = wp.tid()
    index = place // 7
    i = place % 7
    row = links_in[index, 0]
    body = links_in[index, 1]
    if i < 3:
        bodies_out[env, row, i] = wp.float32(xpos_in[env, body, i])
    else:
        bodies_out[env, row, i] = wp.float32(xquat_in[env, body, i - 3])


# Each by the size of the engine's floats.
KERNELS = [in_both_precisions(kernel) for kernel in (_push, _pull, _pull_links, _pull_poses)]
