"""Carries state between the scene's buffers and either engine, with no dirty flags.

The baseline is the engine's `qpos` and `qvel` after the last step or reset. What the engine gets
is a pure function of it and the buffers: a root or joint whose bits differ from what the baseline
would show is handed over, and the rest comes from the baseline. So reading changes nothing,
writing back what was read changes nothing, direct writes into the buffers count, and a float64
engine keeps its precision wherever nobody wrote.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import mujoco
import numpy as np
import torch
from torch import Tensor

from simstate.compute.launch import Launcher
from simstate.engines.exchange_kernels import BALL, CTRL, FREE, KERNELS, KINDS, MOCAP, SCALAR
from simstate.engines.protocol import Buffers

Table = list[tuple[int, ...]]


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
    """Gives every env the values in `start`. `array` is a live view of a field of the data."""
    for name, values in start.items():
        array(name).copy_(torch.from_numpy(values))
    return EngineArrays(*(array(field.name) for field in fields(EngineArrays)))


class Exchange:
    """Starts by filling the buffers from the engine.

    `push` goes to the engine. It takes `None`, or a mask of envs to hand over as NaN.
    `pull` brings back roots and joints, and moves the baseline.
    `pull_links` brings back link rows, once the engine has run its kinematics, and `pull_poses`
    their poses alone.
    """

    def __init__(self, model: mujoco.MjModel, buffers: Buffers, engine: EngineArrays) -> None:
        self.baseline = {"qpos": engine.qpos.clone(), "qvel": engine.qvel.clone()}
        self.handed = {x: getattr(engine, x) for x in ("qpos", "qvel", "mocap_pos", "mocap_quat")}
        joints = _joint_items(model, buffers.body_rows)
        mocaps = _mocap_items(model, buffers.body_rows)
        controls = [(CTRL, i, 0, i, 0, 0) for i in range(model.nu)]
        scene = (buffers.bodies, buffers.qpos, buffers.qvel)
        state = (*self.baseline.values(), engine.qpos, engine.qvel)
        inputs = (engine.ctrl, engine.mocap_pos, engine.mocap_quat)
        derived = (engine.xpos, engine.xquat, engine.cvel, engine.subtree_com)

        size, links = engine.qpos.element_size(), _links(model, buffers.body_rows)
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
        for _, row, _, mocap, *_ in mocaps:
            buffers.bodies[:, row, :3] = engine.mocap_pos[:, mocap]
            buffers.bodies[:, row, 3:7] = engine.mocap_quat[:, mocap]


def _bind_items(kernel: Any, items: Table, *arrays: Tensor) -> Callable[..., None]:
    """One thread for each env and item."""
    if arrays[0].is_cuda:
        items = [part for item in items for part in _by_column(item)]
    starts = [sum(item[0] < kind for item in items) for kind in range(KINDS + 1)]
    return _bind(kernel, (len(arrays[0]) * len(items),), sorted(items), starts, *arrays)


def _by_column(item: tuple[int, ...]) -> Table:
    kind, row, _, pos, vel, width = item
    return [(kind, row, i, pos, vel, 1) for i in range(width)] or [item]


def _bind(kernel: Any, dim: tuple[int, ...], table: Table, *rest: Any) -> Callable[..., None]:
    if not table:
        return lambda *arguments: None
    device = rest[-1].device
    rows = torch.tensor(table, dtype=torch.int32, device=device)
    return partial(Launcher(kernel, device, fixed=(rows, *rest)), dim)


def _joint_items(model: mujoco.MjModel, body_rows: tuple[int, ...]) -> Table:
    items: Table = []
    free = 0  # the joint buffers leave out free joints
    for joint in range(model.njnt):
        pos, vel = int(model.jnt_qposadr[joint]), int(model.jnt_dofadr[joint])
        if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_FREE:
            items.append((FREE, body_rows[model.jnt_bodyid[joint]], 0, pos, vel, 13))
            free += 1
        else:
            kind = BALL if model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_BALL else SCALAR
            items.append((kind, pos - 7 * free, vel - 6 * free, pos, vel, 0))
    return items


def _mocap_items(model: mujoco.MjModel, body_rows: tuple[int, ...]) -> Table:
    pairs = zip(body_rows, model.body_mocapid.tolist(), strict=True)
    return [(MOCAP, row, 0, mocap, 0, 7) for row, mocap in pairs if mocap >= 0]


def _links(model: mujoco.MjModel, body_rows: tuple[int, ...]) -> Table:
    """Every top-level body is free or mocap, so the links are the rest."""
    return [
        (body_rows[body], body, int(model.body_rootid[body]))
        for body in range(model.nbody)
        if model.body_parentid[body] != 0
    ]
