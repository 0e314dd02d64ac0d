"""Actors over another simulator's rigid bodies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import warp as wp
from torch import Tensor

from simstate.buffers.foreign import ForeignContext, ForeignView, Piece, adopt
from simstate.buffers.rows import Rows
from simstate.compute.options import one_of
from simstate.compute.tensors import as_tensor
from simstate.structs.base import Bindings, Views
from simstate.structs.bodies import Actor, Body, Pushable
from simstate.structs.foreign.buffer import ForeignBuffer, shape_hint
from simstate.structs.frames import PARTS, STATE_WIDTH, to_own_axes

BODY_PARTS = (*PARTS, "force", "torque")
_MOTION = ("pose", "linear_velocity", "angular_velocity")  # which make up the state
_COLUMNS_OF_XYZW = (0, 1, 2, 6, 3, 4, 5, 7, 8, 9, 10, 11, 12)
# The widths that a part may have. SAPIEN pads a force or a torque with an unused fourth column.
_WIDTHS = {
    "pose": (7,),
    "linear_velocity": (3,),
    "angular_velocity": (3,),
    "force": (3, 4),
    "torque": (3, 4),
}
# Where each vector lies in a `wp.spatial_vector`, as Newton orders it.
_HALVES = {
    "linear_velocity": slice(0, 3),
    "angular_velocity": slice(3, 6),
    "force": slice(0, 3),
    "torque": slice(3, 6),
}


@dataclass(frozen=True)
class BodyData:
    """Where one body of each env lies: the pieces of each of its quantities, and its rows."""

    context: ForeignContext
    pieces: Mapping[str, list[Piece]]
    rows: Rows

    def bind(self, views: Views, name: str, also_within: ForeignContext | None = None) -> None:
        """Put a view of each quantity into `views`, or else the reason that there is none."""
        for part in BODY_PARTS:
            if pieces := self.pieces.get(part):
                label = f"{name}.{part}"
                views[part] = ForeignView(self.context, label, pieces, self.rows, also_within)
            else:
                needed = [x for x in _MOTION if x not in self.pieces] if part == "state" else [part]
                views.lacking[part] = f"give RigidBodyBuffer.from_parts its {' and '.join(needed)}"


class ForeignBody(Body, Pushable):
    """A body in another simulator's buffer, which may hold only some quantities or envs."""

    _present: Tensor
    _has_body: Tensor  # an articulation's root may be absent where its joints are not

    @property
    def present(self) -> Tensor:
        """A mask of the envs that have it, of shape `(num_envs,)`.

        In the others, reads give zeros and writes do nothing.
        """
        return self._present.clone()

    @property
    def projected_gravity(self) -> Tensor:
        """The direction of the world's -z in this body's own axes, of shape `(num_envs, 3)`."""
        pose = self._read("pose")
        down = as_tensor([0, 0, -1], pose.device, pose.dtype).expand(len(pose), 3)
        return to_own_axes(pose, down, unit=True).masked_fill_(~self._has_body[:, None], 0)

    def _in_own_axes(self, part: str) -> Tensor:
        return to_own_axes(self._read("pose"), self._read(part))


class ForeignActor(ForeignBody, Actor):
    """An `Actor` of a `RigidBodyBuffer`, with the setters of the quantities that the buffer holds.

    Its values are that simulator's own, in its frames and units, but for the order of a quaternion.
    """

    def __init__(self, data: BodyData) -> None:
        super().__init__("actor", Bindings())
        self.data = data
        self._present = data.rows.present
        self._has_body = data.rows.present
        data.bind(self._views, self.name)


class _Parts(dict[str, Tensor]):
    """Checked tensors by the quantity that each holds, as `from_parts` hands them over."""


class RigidBodyBuffer(ForeignBuffer):
    """Another simulator's buffer of rigid bodies, adopted without a copy.

    Its actors' setters copy bits, as that simulator's own writes do.

    Args:
        tensor: The float32 buffer, of shape `(rows, 13)`. A row holds the position, quaternion,
            linear velocity and angular velocity, in the other simulator's frame and units.
        backend: "warp" or "torch", for the setters.
        quat_order: The order in the tensor: "wxyz" for SAPIEN, or "xyzw" for Isaac Gym. Actors
            read and take wxyz either way.
    """

    def __init__(
        self, tensor: Any, *, backend: str | None = None, quat_order: str = "wxyz"
    ) -> None:
        whole = None if isinstance(tensor, _Parts) else _adopt_state(tensor)
        parts = tensor if whole is None else {part: whole[:, PARTS[part]] for part in _MOTION}
        super().__init__(parts, backend)
        order = {"pose": _in_our_order(quat_order, 7)}
        self._pieces = {part: [Piece(each, order.get(part))] for part, each in parts.items()}
        if whole is not None:
            self._pieces["state"] = [Piece(whole, _in_our_order(quat_order, STATE_WIDTH))]
        elif all(part in parts for part in _MOTION):
            self._pieces["state"] = [self._pieces[part][0] for part in _MOTION]

    @classmethod
    def from_parts(
        cls,
        *,
        pose: Any = None,
        linear_velocity: Any = None,
        angular_velocity: Any = None,
        force: Any = None,
        torque: Any = None,
        quat_order: str | None = None,
        backend: str | None = None,
    ) -> Self:
        """Adopt bodies whose quantities lie in separate tensors, views or Warp arrays.

        Give any of them, each float32 and with the same rows. Of an array of `wp.spatial_vector`,
        a linear velocity or a force is the first half, and an angular velocity or a torque the
        second, as in Newton.

        Args:
            pose: Positions and quaternions, of shape `(rows, 7)`, or an array of `wp.transform`.
            linear_velocity: Velocities of shape `(rows, 3)`.
            angular_velocity: Angular velocities of shape `(rows, 3)`.
            force: Forces of shape `(rows, 3)`, or `(rows, 4)` whose last column is left alone.
            torque: Torques, in the same form.
            quat_order: The order in `pose`, "wxyz" or "xyzw". By default it is "xyzw" for an array
                of `wp.transform`, and otherwise "wxyz". Actors read and take wxyz either way.
            backend: "warp" or "torch", for the setters.
        """
        given = zip(_WIDTHS, (pose, linear_velocity, angular_velocity, force, torque), strict=True)
        parts = {part: _adopt_part(part, memory) for part, memory in given if memory is not None}
        if not parts:
            raise ValueError(f"from_parts needs at least one of {', '.join(_WIDTHS)}")
        if quat_order is None:
            quat_order = "xyzw" if getattr(pose, "dtype", None) is wp.transform else "wxyz"
        return cls(_Parts(parts), backend=backend, quat_order=quat_order)

    def actor(self, rows: Any) -> ForeignActor:
        """Return the actor whose state in env `i` is row `rows[i]` of the buffer.

        Args:
            rows: Distinct row numbers, of shape `(num_envs,)`, with -1 where an env lacks it.
        """
        data = BodyData(self._context, self._pieces, self._rows(rows))
        self._context.batch_sizes.add(len(data.rows))
        return ForeignActor(data)


def _in_our_order(quat_order: str, width: int) -> tuple[int, ...] | None:
    """Return the columns that give a pose or a state in wxyz, or `None` if it already is."""
    is_xyzw = one_of("quat_order", quat_order, ("wxyz", "xyzw")) == "xyzw"
    return _COLUMNS_OF_XYZW[:width] if is_xyzw else None


def _adopt_state(memory: Any) -> Tensor:
    tensor = adopt(memory, "the buffer")
    if tensor.ndim != 2 or tensor.shape[1] != STATE_WIDTH:
        raise ValueError(
            f"the buffer must have shape (rows, 13), got {tuple(tensor.shape)}; "
            "RigidBodyBuffer.from_parts takes other layouts"
        )
    return tensor


def _adopt_part(part: str, memory: Any) -> Tensor:
    """Return the columns of `memory` that hold a part."""
    tensor = adopt(memory, part)
    if memory.dtype is wp.spatial_vector and part in _HALVES and tensor.ndim == 2:
        return tensor[:, _HALVES[part]]
    widths = _WIDTHS[part]
    if tensor.ndim != 2 or tensor.shape[1] not in widths:
        shapes = " or ".join(f"(rows, {width})" for width in widths)
        hint = shape_hint(tensor) or "; pass a view of just its columns"
        raise ValueError(f"{part} must have shape {shapes}, got {tuple(tensor.shape)}{hint}")
    return tensor[:, : widths[0]]
