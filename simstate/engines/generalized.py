"""Reads and writes a scene's state as MuJoCo's generalized coordinates, `qpos` and `qvel`.

A read gives what the engine would get at the next step. A write moves the baseline together with
the buffers, so the engine gets the very numbers written, and in float64 if it has that. Only the
joints whose numbers change are written, so writing back what was read changes nothing.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import mujoco
import torch
import warp as wp
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.refusals import refuse
from simstate.buffers.view import View
from simstate.compute.launch import EXACT_MODULE, Launcher, in_both_precisions
from simstate.compute.tensors import as_tensor
from simstate.compute.unfused import Access, unfused
from simstate.engines import coordinates
from simstate.engines.exchange import (
    BALL,
    BUFFER_POS,
    BUFFER_VEL,
    ENGINE_POS,
    ENGINE_VEL,
    FREE,
    KIND,
    SCALAR,
    joint_items,
    joint_pusher,
)
from simstate.engines.protocol import Buffers
from simstate.geometry.rotations import UNIT_TOLERANCE

wp.set_module_options(EXACT_MODULE)

_ZERO_QUATERNION = "qpos needs quaternions that are not zero, and got zeros for env "


@wp.func
def _squared_length(values: wp.array[Any], start: int) -> Any:
    xyz = coordinates.vector(values, start + 1)
    return values[start] * values[start] + wp.dot(xyz, xyz)


@wp.func
def _bits(value: Any, is_rounded: int) -> wp.int64:
    """Return the bits of a number as a float64, after rounding it to float32 if `is_rounded`."""
    wide = wp.where(is_rounded != 0, wp.float64(wp.float32(value)), wp.float64(value))
    return wp.cast(wide, wp.int64)


@wp.func
def _changes(
    new: wp.array[Any], old: wp.array[Any], start: int, count: int, is_rounded: int
) -> bool:
    """Tell whether any of `count` numbers has other bits, in the precision that it was given in."""
    for i in range(start, start + count):
        if _bits(new[i], is_rounded) != _bits(old[i], is_rounded):
            return True
    return False


@wp.func
def _normalize(values: wp.array[Any], start: int) -> None:
    """Scale the quaternion at `start` to unit length in place, unless it is about that long."""
    square = _squared_length(values, start)
    if wp.abs(wp.float32(square) - 1.0) > UNIT_TOLERANCE and wp.isfinite(square):
        for i in range(start, start + 4):
            values[i] = values[i] / wp.sqrt(square)


@wp.kernel
def _find_zero_quaternions(
    code: int,
    qpos_in: wp.array2d[Any],
    starts_in: wp.array[int],
    is_bad_out: wp.array[wp.bool],
    mailbox_out: wp.array[wp.int64],
) -> None:
    """Mark the envs that have a zero quaternion, and refuse them unless `code` is 0."""
    env = wp.tid()
    is_bad_out[env] = False
    for i in range(starts_in.shape[0]):
        if _squared_length(qpos_in[env], starts_in[i]) == qpos_in.dtype(0.0):
            is_bad_out[env] = True
            if code != 0:
                refuse(mailbox_out, code, wp.int64(env))


@wp.kernel
def _commit(
    rounded_qpos: int,
    rounded_qvel: int,
    items_in: wp.array2d[int],
    is_bad_in: wp.array[wp.bool],
    old_qpos_in: wp.array2d[Any],
    old_qvel_in: wp.array2d[Any],
    qpos_in: wp.array2d[Any],
    qvel_in: wp.array2d[Any],
    base_qpos_out: wp.array2d[Any],
    base_qvel_out: wp.array2d[Any],
    bodies_out: wp.array3d[float],
    joint_qpos_out: wp.array2d[float],
    joint_qvel_out: wp.array2d[float],
) -> None:
    """Put one joint into the baseline if it changed, and into the buffers as a step would."""
    env, index = wp.tid()
    if is_bad_in[env]:
        return
    item = items_in[index]
    kind = item[KIND]
    pos = item[ENGINE_POS]
    vel = item[ENGINE_VEL]
    positions = wp.where(kind == FREE, 7, wp.where(kind == BALL, 4, 1))
    velocities = wp.where(kind == SCALAR, 1, positions - 1)
    moves = _changes(qpos_in[env], old_qpos_in[env], pos, positions, rounded_qpos)
    speeds_up = _changes(qvel_in[env], old_qvel_in[env], vel, velocities, rounded_qvel)
    takes_root = kind == FREE and (moves or speeds_up)  # its row is handed over whole
    qpos = base_qpos_out[env]
    qvel = base_qvel_out[env]
    if moves or takes_root:
        coordinates.copy(qpos_in[env], pos, positions, qpos, pos)
        if kind != SCALAR:
            _normalize(qpos, pos + positions - 4)
    if speeds_up or takes_root:
        coordinates.copy(qvel_in[env], vel, velocities, qvel, vel)

    if takes_root:
        row = bodies_out[env, item[BUFFER_POS]]
        coordinates.copy(qpos, pos, 7, row, 0)
        coordinates.copy(qvel, vel, 3, row, 7)
        angular = coordinates.world_angular_velocity(qpos, pos, qvel, vel)
        for i in range(3):
            row[10 + i] = wp.float32(angular[i])
        return
    if moves:
        coordinates.copy(qpos, pos, positions, joint_qpos_out[env], item[BUFFER_POS])
    if speeds_up:
        coordinates.copy(qvel, vel, velocities, joint_qvel_out[env], item[BUFFER_VEL])


# Each by the size of the engine's floats.
_FIND_ZERO_QUATERNIONS = in_both_precisions(_find_zero_quaternions)
_COMMIT = in_both_precisions(_commit)


@dataclass(frozen=True)
class _Draft:
    """The memory and the launches of a write. Both matrices hold `qpos` and then `qvel`.

    Attributes:
        present: The state, which `read` fills.
        wanted: A copy of it, into which the `views` write the caller's rows.
        is_bad: A mask of the envs whose wanted rows have a zero quaternion, which `check` fills.
    """

    present: Tensor
    wanted: Tensor
    is_bad: Tensor
    views: tuple[View, View]
    read: Callable[[], None]
    check: Callable[[int], None]
    commit: Callable[[int, int], None]


class GeneralizedCoordinates:
    """A scene's roots and joints in MuJoCo's order and frames. It takes memory at its first use.

    `baseline` holds the engine's carried "qpos" and "qvel". `contents` lists in words what they
    consist of, for the errors of a wrong shape.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        buffers: Buffers,
        baseline: Mapping[str, Tensor],
        context: WriteContext,
        contents: Mapping[str, str],
    ) -> None:
        self._items = joint_items(model, buffers.body_rows)
        self._widths = [model.nq, model.nv]
        self._buffers = buffers
        self._baseline = (baseline["qpos"], baseline["qvel"])
        self._context = context
        self._contents = contents
        offsets = {FREE: 3, BALL: 0}  # where in such a joint's `qpos` its quaternion starts
        self._quaternions = [
            x.engine_pos + offsets[x.kind] for x in self._items if x.kind in offsets
        ]

    @unfused(Access.READS)
    def read(self) -> tuple[Tensor, Tensor]:
        """Return float32 copies of every env's `qpos` and `qvel`."""
        self._draft.read()
        qpos, qvel = (
            x.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            for x in self._draft.present.split(self._widths, dim=1)
        )
        return qpos, qvel

    @unfused(Access.ANYTHING)
    def write(self, qpos: Any, qvel: Any, mask: Any, env_ids: Any, scope: Tensor | None) -> None:
        """Write both as a setter would within `scope`, once both have passed all the checks.

        The scope is an argument since a compiled hook repeats this call outside `scene.only`.
        """
        context = self._context
        draft = self._draft
        values = (as_tensor(qpos, what="qpos"), as_tensor(qvel, what="qvel"))
        draft.read()
        draft.wanted.copy_(draft.present)
        outer = context.scope
        context.scope = scope
        try:
            for view, value in zip(draft.views, values, strict=True):
                view.write(value, mask, env_ids)
        finally:
            context.scope = outer
        if draft.is_bad.is_cpu or self._shows_zero_quaternion(values[0]):
            draft.check(0)
            if draft.is_bad.any():
                raise ValueError(f"{_ZERO_QUATERNION}{int(draft.is_bad.nonzero()[0, 0])}")
        else:
            draft.check(context.refusals.code(ValueError, _ZERO_QUATERNION))
        draft.commit(*(int(value.dtype != torch.float64) for value in values))

    def _shows_zero_quaternion(self, qpos: Tensor) -> bool:
        """Tell whether a value on the host has one in any row, which is then worth a wait."""
        if not qpos.is_cpu or not qpos.numel():
            return False
        return any(not qpos[..., i : i + 4].any(dim=-1).all() for i in self._quaternions)

    @cached_property
    def _draft(self) -> _Draft:
        context = self._context
        device = context.device
        buffers = self._buffers
        num_envs = len(buffers.bodies)
        with torch.inference_mode(False):
            present, wanted = self._baseline[0].new_zeros(2, num_envs, sum(self._widths))
            is_bad = torch.zeros(num_envs, dtype=torch.bool, device=device)
            starts = torch.tensor(self._quaternions, dtype=torch.int32, device=device)
            items = torch.tensor(self._items, dtype=torch.int32, device=device)
            old = present.split(self._widths, dim=1)
            new = wanted.split(self._widths, dim=1)
            push = joint_pusher(self._items, buffers, self._baseline, old)
        views = View(context, "qpos", new[0]), View(context, "qvel", new[1])
        for view in views:
            view.shape_hint = f". In order, it holds: {self._contents[view.name] or 'nothing'}"
        size = present.element_size()
        fixed = (new[0], starts, is_bad, context.refusals.mailbox)
        check = partial(Launcher(_FIND_ZERO_QUATERNIONS[size], device, fixed), (num_envs,))
        outputs = (*self._baseline, buffers.bodies, buffers.qpos, buffers.qvel)
        launch = Launcher(_COMMIT[size], device, (items, is_bad, *old, *new, *outputs))
        commit = partial(launch, (num_envs, len(items)))
        return _Draft(present, wanted, is_bad, views, push, check, commit)
