"""A chain of joints from a root to a frame, and its forward and inverse kinematics.

One thread solves each env, so no result depends on the batch. It needs none of the engine's data.
"""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import mujoco
import numpy as np
import torch
import warp as wp
from torch import Tensor

from simstate.compute.launch import MODULE, SMALL_BLOCK, shared_launcher
from simstate.compute.unfused import Access, unfused
from simstate.geometry.fused import vector_at
from simstate.structs.mimics import Mimic

wp.set_module_options(MODULE)

_HINGE = mujoco.mjtJoint.mjJNT_HINGE.value
_SLIDE = mujoco.mjtJoint.mjJNT_SLIDE.value
_BALL = mujoco.mjtJoint.mjJNT_BALL.value
# A row of a chain has a joint's type, its column in `qpos`, and the unknown that moves it or -1.
# Its floats are its pose in the frame of the row before, and then these. The last row is the frame.
_TYPE, _COLUMN, _UNKNOWN = range(3)
_AXIS, _ZERO, _OFFSET, _MULTIPLIER, _WIDTH = 7, 10, 11, 12, 13

_METRES_PER_RADIAN = 0.2  # what an error of orientation weighs
_LONGEST_STEP = 0.3  # m of error that one step tries to remove
_LEAST_DAMPING = 1e-5  # m²
_POLISH = 0.01  # the share of the tolerance at which a search stops
_PROGRESS = 0.85  # a step must leave no more of the squared error, or the search has stalled
_PATIENCE = 2  # stalled steps in a row, after which a search starts anew
_LAST_STEPS = 24  # are kept for the best of the searches
_GOLDEN = (5**0.5 - 1) / 2

_Vector6 = wp.types.vector(6, float)
_Matrix6 = wp.types.matrix((6, 6), float)


@wp.func
def _quat_at(values: wp.array[float], start: int) -> wp.quat:
    """Read a wxyz quaternion of any length. Zeros are the identity, as they are to the engine."""
    q = wp.quat(values[start + 1], values[start + 2], values[start + 3], values[start])
    return wp.where(wp.dot(q, q) == 0.0, wp.quat_identity(), q / wp.length(q))


@wp.func
def _pose_of(values: wp.array[float]) -> wp.transform:
    return wp.transform(vector_at(values, 0), _quat_at(values, 3))


@wp.func
def _moved(
    frame: wp.transform, kind: int, row: wp.array[float], position: float, ball: wp.quat
) -> wp.transform:
    """Return the frame after a joint, from the one before it."""
    axis = vector_at(row, _AXIS)
    if kind == _HINGE:
        return wp.transform(frame.p, frame.q * wp.quat_from_axis_angle(axis, position - row[_ZERO]))
    if kind == _SLIDE:
        shift = wp.quat_rotate(frame.q, axis) * (position - row[_ZERO])
        return wp.transform(frame.p + shift, frame.q)
    return wp.transform(frame.p, frame.q * ball)


@wp.func
def _ball_of(kind: int, qpos: wp.array[float], column: int) -> wp.quat:
    if kind == _BALL:
        return _quat_at(qpos, column)
    return wp.quat_identity()


@wp.func
def _turn_between(start: wp.quat, end: wp.quat) -> wp.vec3:
    """Return the rotation vector that takes `start` to `end` the short way."""
    turn = end * wp.quat_inverse(start)
    axis = wp.vec3(turn[0], turn[1], turn[2]) * wp.where(turn[3] < 0.0, -1.0, 1.0)
    sine = wp.length(axis)
    return axis * (2.0 * wp.atan2(sine, wp.abs(turn[3])) / wp.max(sine, 1e-12))


@wp.func
def _solve_positive(matrix: _Matrix6, right: _Vector6) -> _Vector6:  # type: ignore[valid-type]
    """Solve a positive definite system, of which the upper triangle is given."""
    a = _Matrix6(matrix)
    x = _Vector6(right)
    for k in range(6):
        a[k, k] = 1.0 / wp.max(a[k, k], _LEAST_DAMPING)
        for i in range(6):
            if i > k:
                factor = a[k, i] * a[k, k]
                x[i] = x[i] - factor * x[k]
                for j in range(6):
                    if j >= i:
                        a[i, j] = a[i, j] - factor * a[k, j]
    for back in range(6):
        for j in range(6):
            if j > 5 - back:
                x[5 - back] = x[5 - back] - a[5 - back, j] * x[j]
        x[5 - back] = x[5 - back] * a[5 - back, 5 - back]
    return x


@wp.kernel
def _forward(
    qpos_in: wp.array2d[float],
    steps_in: wp.array2d[float],
    kinds_in: wp.array2d[int],
    rows_in: wp.array2d[float],
    pose_out: wp.array2d[float],
) -> None:
    env = wp.tid()
    frame = wp.transform_identity()
    last = rows_in.shape[0] - 1
    for j in range(last):
        kind = kinds_in[j, _TYPE]
        column = kinds_in[j, _COLUMN]
        ball = _ball_of(kind, qpos_in[env], column)
        frame = _moved(frame * _pose_of(rows_in[j]), kind, rows_in[j], qpos_in[env, column], ball)
    frame = frame * _pose_of(rows_in[last])
    if steps_in:
        turn = vector_at(steps_in[env], 3)
        rotation = wp.quat_from_axis_angle(wp.normalize(turn), wp.length(turn))
        frame = wp.transform(frame.p + vector_at(steps_in[env], 0), rotation * frame.q)
    pose_out[env, 3] = frame.q[3]
    for i in range(3):
        pose_out[env, i] = frame.p[i]
        pose_out[env, 4 + i] = frame.q[i]


@cache
def _solver(count: int) -> wp.Kernel:
    """Make the kernel that solves for `count` unknowns, which then fit into a thread."""
    Unknowns = wp.types.vector(count, float)
    Axes = wp.types.matrix((count, 3), float)

    @wp.func
    def locate(
        x: Unknowns,  # type: ignore[valid-type]
        qpos: wp.array[float],
        kinds: wp.array2d[int],
        rows: wp.array2d[float],
    ) -> tuple[wp.transform, Axes, Axes]:  # type: ignore[valid-type]
        """Return the frame, and how each unknown moves the root's origin and turns about it."""
        linear = Axes()
        angular = Axes()
        frame = wp.transform_identity()
        last = rows.shape[0] - 1
        for j in range(last):
            row = rows[j]
            kind = kinds[j, _TYPE]
            unknown = kinds[j, _UNKNOWN]
            frame = frame * _pose_of(row)
            position = wp.float32(qpos[kinds[j, _COLUMN]])
            if unknown >= 0:
                position = row[_OFFSET] + row[_MULTIPLIER] * x[unknown]  # type: ignore[index]
                axis = row[_MULTIPLIER] * wp.quat_rotate(frame.q, vector_at(row, _AXIS))
                if kind == _HINGE:
                    angular[unknown] = angular[unknown] + axis
                    axis = wp.cross(frame.p, axis)
                linear[unknown] = linear[unknown] + axis
            frame = _moved(frame, kind, row, position, _ball_of(kind, qpos, kinds[j, _COLUMN]))
        return frame * _pose_of(rows[last]), linear, angular

    @wp.kernel(module="unique", module_options=MODULE)
    def solve(
        qpos_in: wp.array2d[float],
        targets_in: wp.array2d[float],
        roots_in: wp.array2d[float],
        ranges_in: wp.array3d[float],
        steps: int,
        restarts: int,
        tolerance: wp.vec2,
        kinds_in: wp.array2d[int],
        rows_in: wp.array2d[float],
        unknowns_in: wp.array2d[int],
        room_in: wp.array2d[float],
        solution_out: wp.array2d[float],
        converged_out: wp.array[wp.bool],
    ) -> None:
        """Search from `qpos_in`, and then from other starts. The tables are as in `Chain`."""
        env = wp.tid()
        target = wp.transform(vector_at(targets_in[env], 0), wp.quat_identity())
        weight = wp.float32(0.0)
        if targets_in.shape[1] == 7:
            target = _pose_of(targets_in[env])
            weight = _METRES_PER_RADIAN
        if roots_in:
            target = wp.transform_inverse(_pose_of(roots_in[env])) * target
        low = Unknowns()
        high = Unknowns()
        first = Unknowns()
        for i in range(count):
            low[i] = wp.max(ranges_in[env, unknowns_in[i, 1], 0], room_in[i, 0])
            high[i] = wp.max(wp.min(ranges_in[env, unknowns_in[i, 1], 1], room_in[i, 1]), low[i])
            first[i] = wp.clamp(qpos_in[env, unknowns_in[i, 0]], low[i], high[i])

        x = Unknowns(first)
        kept = Unknowns(first)  # the best of this search
        best = Unknowns(first)  # the best of all
        kept_cost = wp.float32(wp.inf)
        best_cost = wp.float32(wp.inf)
        converged = wp.bool(False)
        stalls = wp.int32(0)
        search = wp.int32(0)
        for step in range(steps):
            frame, linear, angular = locate(x, qpos_in[env], kinds_in, rows_in)
            shift = target.p - frame.p
            turn = wp.where(weight > 0.0, _turn_between(frame.q, target.q), wp.vec3())
            cost = wp.dot(shift, shift) + weight * weight * wp.dot(turn, turn)
            miss = wp.max(wp.length(shift) / tolerance[0], wp.length(turn) / tolerance[1])
            stalls = wp.where(cost < _PROGRESS * kept_cost, 0, stalls + 1)
            is_better = cost <= kept_cost
            if is_better:
                kept = Unknowns(x)
                kept_cost = cost
            is_there = miss <= 1.0 and cost < wp.inf  # a maximum drops a NaN
            if wp.where(is_there == converged, cost < best_cost, is_there):
                best = Unknowns(x)
                best_cost = cost
                converged = is_there
            if miss <= _POLISH or not cost < wp.inf or (converged and stalls >= _PATIENCE):
                break

            steps_left = steps - 1 - step
            may_restart = restarts != 0 and not converged and steps_left >= _LAST_STEPS
            if may_restart and (steps_left == _LAST_STEPS or stalls >= _PATIENCE):
                search += 1
                for i in range(count):
                    reach = wp.where(unknowns_in[i, 2] == _HINGE, wp.pi, 0.0)
                    lower = wp.where(low[i] > -wp.inf, low[i], first[i] - reach)
                    upper = wp.where(high[i] < wp.inf, high[i], first[i] + reach)
                    share = wp.frac(0.5 + float(search - 1) * wp.sqrt(float(i) + 1.0 + _GOLDEN))
                    x[i] = wp.where(
                        steps_left == _LAST_STEPS, best[i], wp.lerp(lower, upper, share)
                    )
                kept_cost = wp.inf
            elif not is_better:
                x = 0.5 * (x + kept)
            else:
                scale = wp.min(1.0, _LONGEST_STEP / wp.sqrt(cost))
                shift *= scale
                turn *= scale * weight
                error = _Vector6(shift[0], shift[1], shift[2], turn[0], turn[1], turn[2])
                system = wp.identity(6, float) * (0.1 * wp.dot(error, error) + _LEAST_DAMPING)
                for i in range(count):
                    v = linear[i] + wp.cross(angular[i], frame.p)
                    w = weight * angular[i]
                    pull = wp.dot(v, shift) + wp.dot(w, turn)
                    is_stopped = (x[i] <= low[i] and pull < 0.0) or (x[i] >= high[i] and pull > 0.0)
                    linear[i] = wp.where(is_stopped, wp.vec3(), v)
                    angular[i] = wp.where(is_stopped, wp.vec3(), w)
                    column = _Vector6(v[0], v[1], v[2], w[0], w[1], w[2])
                    system += wp.outer(column, column) * wp.where(is_stopped, 0.0, 1.0)
                y = _solve_positive(system, error)
                for i in range(count):
                    change = wp.dot(linear[i], wp.vec3(y[0], y[1], y[2]))
                    change += wp.dot(angular[i], wp.vec3(y[3], y[4], y[5]))
                    x[i] = wp.clamp(x[i] + change, low[i], high[i])

        for i in range(count):
            nearest = best[i] - wp.tau * wp.round((best[i] - first[i]) / wp.tau)
            may_wrap = unknowns_in[i, 3] != 0 and nearest >= low[i] and nearest <= high[i]
            solution_out[env, i] = wp.where(may_wrap, nearest, best[i])
        converged_out[env] = converged

    return solve


class Chain:
    """The joints between the top of a tree and a frame on one of its bodies.

    Args:
        model: An articulation's own model.
        body: The id of the frame's body.
        offset: The frame's position and wxyz quaternion on that body.
        joints: The hinges and slides that are solved for.
        followers: The joints that move with those.

    Attributes:
        joints: As given.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        body: int,
        offset: tuple[np.ndarray, np.ndarray],
        joints: Sequence[str],
        followers: Mapping[str, Mimic],
    ) -> None:
        self.joints = list(joints)
        own = np.flatnonzero(model.jnt_type != mujoco.mjtJoint.mjJNT_FREE.value)
        widths = np.where(model.jnt_type[own] == _BALL, 4, 1)
        columns = dict(zip(own.tolist(), (widths.cumsum() - widths).tolist(), strict=True))
        drivers = {name: Mimic(name, 0.0, 1.0) for name in joints} | dict(followers)
        kinds = []
        rows: list[Any] = []
        pending = _compose()  # from the last joint's frame to the body's
        for link in ancestry(model, body):
            if model.body_parentid[link]:
                pending = _compose(pending, (model.body_pos[link], model.body_quat[link]))
            for joint in (model.joint(i) for i in own if model.jnt_bodyid[i] == link):
                driver = drivers.get(joint.name, Mimic("", 0.0, 0.0))
                unknown = self.joints.index(driver.leader) if driver.leader else -1
                kinds.append((joint.type[0], columns[joint.id], unknown))
                pose = np.concatenate(_compose(pending, (joint.pos, _compose()[1])))
                rows.append([*pose, *joint.axis, joint.qpos0[0], driver.offset, driver.multiplier])
                pending = (-joint.pos, _compose()[1])
        rows.append(np.pad(np.concatenate(_compose(pending, offset)), (0, _WIDTH - _AXIS)))
        # An unknown has its column in `qpos`, its place among the joints, its type, and whether a
        # whole turn of it changes nothing.
        leaders = {mimic.leader for mimic in followers.values()}
        unknowns = [
            (
                columns[x.id],
                list(columns).index(x.id),
                x.type[0],
                x.type[0] == _HINGE and x.name not in leaders,
            )
            for x in map(model.joint, joints)
        ]
        room = np.full((len(joints), 2), [-np.inf, np.inf], np.float32)  # that followers leave
        for name, mimic in followers.items():
            if model.joint(name).limited[0]:
                ends = np.sort((model.joint(name).range - mimic.offset) / mimic.multiplier)
                own = room[self.joints.index(mimic.leader)]
                own[:] = own.clip(*ends)
        moved = [model.joint(name).id for name in drivers]
        couplings = [
            (self.joints.index(x.leader), x.offset, x.multiplier) for x in drivers.values()
        ]
        sources, offsets, multipliers = np.transpose(couplings)
        self._host = [
            *(np.array(kinds, np.int32), np.array(rows, np.float32), np.array(unknowns, np.int32)),
            room,
            *(np.array([columns[i] for i in moved]), sources.astype(int)),
            *(offsets.astype(np.float32), multipliers.astype(np.float32)),
        ]
        self._tables: dict[torch.device, list[Tensor]] = {}

    @unfused(Access.NOTHING)
    def pose(self, qpos: Tensor, steps: Tensor | None = None) -> Tensor:
        """Return the frame's raw pose `(num_envs, 7)` in the root's frame, for a whole `qpos`.

        `steps` then shift it and turn it about its origin, each by a vector in the root's axes.
        """
        out = qpos.new_empty(len(qpos), 7)
        launch = shared_launcher(_forward, qpos.device, SMALL_BLOCK)
        launch((len(qpos),), qpos, steps, *self._tables_on(qpos.device)[:2], out)
        return out

    @unfused(Access.NOTHING)
    def solve(
        self,
        qpos: Tensor,
        targets: Tensor,
        roots: Tensor | None,
        ranges: Tensor,
        steps: int,
        restarts: bool,
        tolerance: tuple[float, float],
    ) -> tuple[Tensor, Tensor]:
        """Return the positions of `joints` that bring the frame nearest, and whether it got there.

        Args:
            qpos: The whole `qpos` to start from, of shape `(num_envs, n)`.
            targets: Raw poses `(num_envs, 7)`, or positions `(num_envs, 3)`.
            roots: The root's raw pose in the frame of the targets, unless that is its own.
            ranges: The limits of all the articulation's joints, `(num_envs, joints, 2)`.
            steps: The most steps that it takes.
            restarts: Whether a search that stalls starts anew from elsewhere.
            tolerance: The metres and radians within which it has got there.
        """
        solution = qpos.new_empty(len(qpos), len(self.joints))
        converged = qpos.new_empty(len(qpos), dtype=torch.bool)
        launch = shared_launcher(_solver(len(self.joints)), qpos.device, SMALL_BLOCK)
        settings: Any = (steps, int(restarts), list(tolerance), *self._tables_on(qpos.device)[:4])
        launch((len(qpos),), qpos, targets, roots, ranges, *settings, solution, converged)
        return solution, converged

    def insert(self, solution: Tensor, qpos: Tensor) -> Tensor:
        """Return a whole `qpos` with a solution in it, and with the joints that follow that."""
        columns, sources, offsets, multipliers = self._tables_on(qpos.device)[4:]
        moved = offsets + multipliers * solution.index_select(1, sources)
        return qpos.index_copy(1, columns, moved)

    def _tables_on(self, device: torch.device) -> list[Tensor]:
        if device not in self._tables:
            with torch.inference_mode(False):
                self._tables[device] = [torch.from_numpy(x).to(device) for x in self._host]
        return self._tables[device]


def ancestry(model: mujoco.MjModel, body: int) -> list[int]:
    """Return the ids of the bodies from the top of a body's tree down to itself."""
    return [*ancestry(model, model.body_parentid[body]), int(body)] if body else []


def _compose(*poses: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the product of some pairs of a position and a wxyz quaternion."""
    p = np.zeros(3)
    q = np.array([1.0, 0, 0, 0])
    for pose in poses:
        mujoco.mju_mulPose(p, q, p.copy(), q.copy(), *pose)
    return p, q
