"""Articulations over another simulator's joints."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from simstate.buffers.foreign import ForeignContext, ForeignView, Piece, adopt
from simstate.buffers.rows import ABSENT, Rows
from simstate.buffers.view import View
from simstate.compute.options import whole_number
from simstate.structs.base import Bindings
from simstate.structs.foreign.bodies import BODY_PARTS, BodyData, ForeignActor, ForeignBody
from simstate.structs.foreign.buffer import ForeignBuffer, shape_hint
from simstate.structs.names import as_patterns, find

_PARTS = ("qpos", "qvel", "qf", "target_qpos", "target_qvel")


class ForeignArticulation(ForeignBody):
    """An articulation of a `JointBuffer`, whose pose, velocities and force are those of its root.

    Its values are that simulator's own, in its units, and every read is a copy. Every setter writes
    the envs in the bool `mask`, or those at the positions `env_ids`, or else all. `joints=` takes a
    column number, a name or a regular expression, a list of them, or a slice, and selects columns
    in that order. A value has the shape `(k,)` or `(num_envs, k)` for `k` selected columns.

    Attributes:
        dof: The number of its columns.
    """

    def __init__(
        self,
        context: ForeignContext,
        parts: Mapping[str, Tensor],
        rows: Rows,
        dof: int,
        names: Sequence[str] | None,
        root: BodyData | None,
    ) -> None:
        super().__init__("articulation", Bindings())
        self.dof = dof
        self._names = names
        self._present = rows.present
        self._subsets: dict[tuple[Any, ...], View] = {}
        views = self._views
        for part, tensor in parts.items():
            views[part] = ForeignView(
                context, f"{self.name}.{part}", [Piece(tensor[:, :dof])], rows
            )
        views.lacking |= {part: f"give JointBuffer its {part}" for part in _PARTS}
        if root is None:
            views.lacking |= dict.fromkeys(BODY_PARTS, "give JointBuffer.articulation its root")
        else:
            self._has_body = root.rows.present
            root.bind(views, self.name, also_within=context)

    @property
    def joint_names(self) -> list[str] | None:
        """The name of each column, if `names` was given."""
        return None if self._names is None else list(self._names)

    @property
    def qpos(self) -> Tensor:
        """The joints' positions, of shape `(num_envs, dof)`."""
        return self._read("qpos")

    @property
    def qvel(self) -> Tensor:
        """The joints' velocities, of shape `(num_envs, dof)`."""
        return self._read("qvel")

    @property
    def qf(self) -> Tensor:
        """The forces and torques applied to the joints, of shape `(num_envs, dof)`."""
        return self._read("qf")

    @property
    def target_qpos(self) -> Tensor:
        """The positions at which the joints' drives aim, of shape `(num_envs, dof)`."""
        return self._read("target_qpos")

    @property
    def target_qvel(self) -> Tensor:
        """The velocities at which the joints' drives aim, of shape `(num_envs, dof)`."""
        return self._read("target_qvel")

    def get_qpos(self, joints: Any) -> Tensor:
        """Read the positions of some joints, of shape `(num_envs, k)` for `k` selected columns."""
        return self._select("qpos", joints).read()

    def get_qvel(self, joints: Any) -> Tensor:
        """Read the velocities of some joints, of shape `(num_envs, k)` for `k` selected columns."""
        return self._select("qvel", joints).read()

    def set_qpos(
        self, value: Any, *, joints: Any = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Set the positions of the selected joints, or of all."""
        self._select("qpos", joints).write(value, mask, env_ids)

    def set_qvel(
        self, value: Any, *, joints: Any = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Set the velocities of the selected joints, or of all."""
        self._select("qvel", joints).write(value, mask, env_ids)

    def set_qf(
        self, value: Any, *, joints: Any = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Set the forces and torques applied to the selected joints, or to all."""
        self._select("qf", joints).write(value, mask, env_ids)

    def set_target_qpos(
        self, value: Any, *, joints: Any = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Set the position targets of the selected joints' drives, or of all."""
        self._select("target_qpos", joints).write(value, mask, env_ids)

    def set_target_qvel(
        self, value: Any, *, joints: Any = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Set the velocity targets of the selected joints' drives, or of all."""
        self._select("target_qvel", joints).write(value, mask, env_ids)

    def _select(self, part: str, joints: Any) -> View:
        """Return the view of the selected columns, which is made once for each selection."""
        view = self._views[part]
        if joints is None:
            return view
        items = self._items_of(joints)
        key = (part, items)
        if key not in self._subsets:
            columns = [column for item in items for column in self._columns_of(item)]
            self._subsets[key] = view.subset(checked_columns(columns, self.dof))
        return self._subsets[key]

    def _items_of(self, joints: Any) -> tuple[int | str, ...]:
        """Return any form of `joints=` as a tuple of column numbers and names."""
        if isinstance(joints, slice):
            return tuple(range(self.dof)[joints])
        if hasattr(joints, "tolist"):
            joints = joints.tolist()
        is_list = isinstance(joints, Sequence | set | frozenset)
        items = as_patterns("joint", joints) if is_list else (joints,)
        for item in items:
            if isinstance(item, bool) or not isinstance(item, str | int | Integral):
                raise TypeError(f"joints must be column numbers or names, got {item!r}")
        return items

    def _columns_of(self, item: int | str) -> list[int]:
        if not isinstance(item, str):
            return [int(item)]
        if self._names is None:
            raise ValueError(
                f"joint {item!r} is a name, and this articulation has none; pass names= to "
                "JointBuffer.articulation, or select joints by their column numbers"
            )
        return [self._names.index(name) for name in find(repr(self), "joint", item, self._names)]


class JointBuffer(ForeignBuffer):
    """Another simulator's buffers of joints, adopted without a copy.

    Give any of them, each a float32 tensor, view or Warp array of shape `(articulations, max_dof)`.
    An articulation with fewer joints uses the first columns, and the rest are never written.

    Args:
        qpos: The joints' positions.
        qvel: Their velocities.
        qf: The forces and torques applied to them.
        target_qpos: The position targets of their drives.
        target_qvel: The velocity targets of their drives.
        backend: "warp" or "torch", for the setters.
    """

    def __init__(
        self,
        *,
        qpos: Any = None,
        qvel: Any = None,
        qf: Any = None,
        target_qpos: Any = None,
        target_qvel: Any = None,
        backend: str | None = None,
    ) -> None:
        given = zip(_PARTS, (qpos, qvel, qf, target_qpos, target_qvel), strict=True)
        self._parts = {part: adopt(memory, part) for part, memory in given if memory is not None}
        self._max_dof = _common_width(self._parts)
        super().__init__(self._parts, backend)

    def articulation(
        self,
        rows: Any,
        dof: int,
        root: ForeignActor | None = None,
        *,
        names: Sequence[str] | None = None,
    ) -> ForeignArticulation:
        """Return the articulation whose joints in env `i` are in row `rows[i]` of the buffers.

        Args:
            rows: Distinct row numbers, of shape `(num_envs,)`, with -1 where an env lacks it.
            dof: The number of its joints' columns, which are the first ones.
            root: An actor of a `RigidBodyBuffer`, whose reads and setters the articulation then has
                too. The `only` of either buffer confines those setters.
            names: A name for each column, which `joints=` then takes.
        """
        checked = self._rows(rows)
        if whole_number("dof", dof, least=0) > self._max_dof:
            raise ValueError(f"dof is {dof}, but the buffers have only {self._max_dof} columns")
        names = None if names is None else _checked_names(names, dof)
        body = None if root is None else self._body_of(root, checked)
        self._context.batch_sizes.add(len(checked))
        if body is not None:
            self._checked[body.context] = None
        return ForeignArticulation(self._context, self._parts, checked, int(dof), names, body)

    def _body_of(self, root: Any, rows: Rows) -> BodyData:
        """Return where the root lies, in the envs that have the articulation."""
        if not isinstance(root, ForeignActor):
            raise TypeError(f"root must be an actor of a RigidBodyBuffer, got {root!r}")
        body = root.data
        device = self._context.device
        if len(body.rows) != len(rows):
            raise ValueError(f"root has {len(body.rows)} envs, but rows lists {len(rows)}")
        if body.context.device != device:
            raise ValueError(f"root is on {body.context.device}, but the joints are on {device}")
        if rows.envs is None:
            return body
        numbers = torch.where(rows.present, body.rows.numbers, ABSENT)
        return replace(body, rows=Rows(numbers, body.rows.total, device))


def checked_columns(columns: Sequence[int], dof: int) -> list[int]:
    """Return distinct columns among the first `dof`, where a negative one counts from the end."""
    for column in columns:
        if not -dof <= column < dof:
            raise IndexError(f"joint {column} is out of range for {dof} degrees of freedom")
    columns = [column % dof for column in columns]
    for column in columns:
        if columns.count(column) > 1:
            raise ValueError(f"joint {column} is repeated in joints=; select each once")
    return columns


def _common_width(parts: Mapping[str, Tensor]) -> int:
    if not parts:
        raise ValueError(f"JointBuffer needs at least one of {', '.join(_PARTS)}")
    for part, tensor in parts.items():
        if tensor.ndim != 2:
            hint = shape_hint(tensor) or "; for a flat array, pass array.reshape((worlds, -1))"
            raise ValueError(
                f"{part} must have shape (articulations, max_dof), got {tuple(tensor.shape)}{hint}"
            )
    widths = {part: tensor.shape[1] for part, tensor in parts.items()}
    if len(set(widths.values())) > 1:
        raise ValueError(
            f"the buffers must have the same columns, got widths {widths}. A free or ball joint "
            "has more positions than velocities: pass views that leave it out, or give the "
            "positions a JointBuffer of their own"
        )
    return max(widths.values())


def _checked_names(names: Sequence[str], dof: int) -> list[str]:
    names = list(as_patterns("name", names))
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"names must be strings, got {names}")
    if len(names) != dof or len(set(names)) != dof:
        raise ValueError(f"names must have {dof} distinct names, one per column, got {names}")
    return names
