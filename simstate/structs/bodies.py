"""Rigid bodies: one row of 13 floats per env, in world axes at the body's origin."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.view import View
from simstate.compute.tensors import as_tensor
from simstate.geometry import rotations
from simstate.geometry.pose import Pose
from simstate.structs.frames import PARTS, Frame
from simstate.structs.physics import Solid

_COLUMNS_OF_XYZW = (0, 1, 2, 6, 3, 4, 5, 7, 8, 9, 10, 11, 12)


class Body(Frame):
    def _bind(
        self, context: WriteContext, matrix: Tensor, rows: Tensor | None = None, xyzw: bool = False
    ) -> None:
        for part, span in PARTS.items():
            columns = _COLUMNS_OF_XYZW[: span.stop] if xyzw and span.start == 0 else None
            name, block = f"{self.name}.{part}", matrix[:, span]
            self._views[part] = View(context, name, block, rows=rows, columns=columns)

    def _peek(self, part: str = "state") -> Tensor:
        return self._views["state"].peek()

    def _write(self, part: str, value: Any, mask: Any, env_ids: Any) -> None:
        self._views[part].write(value, mask, env_ids)

    @property
    def pose(self) -> Pose:
        return super().pose

    @pose.setter
    def pose(self, value: Any) -> None:
        self.set_pose(value)

    def set_pose(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Takes a `Pose`, or rows of 7. Velocities stay as they are."""
        self._write("pose", value, mask, env_ids)

    def set_linear_velocity(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        self._write("linear_velocity", value, mask, env_ids)

    def set_angular_velocity(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        self._write("angular_velocity", value, mask, env_ids)

    def set_state(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Takes rows of 13. For a body that physics does not move, the velocities must be zero."""
        self._write("state", value, mask, env_ids)


class Root(Body):
    """A body whose pose is state of its own. A kinematic one moves only when it is written."""

    def __init__(self, name: str, *, kinematic: bool = False) -> None:
        super().__init__(name)
        self._kinematic = kinematic

    def _write(self, part: str, value: Any, mask: Any, env_ids: Any) -> None:
        view = self._views[part]
        if not self._kinematic or part == "pose":
            view.write(value, mask, env_ids)
        elif part == "state":
            self._write_still_state(view, value, mask, env_ids)
        else:
            self._refuse_velocity()

    def _write_still_state(self, view: View, value: Any, mask: Any, env_ids: Any) -> None:
        """Writes into a copy first, so that only the velocities of the selected envs count."""
        given = as_tensor(value.raw_pose if isinstance(value, Pose) else value, what=view.name)
        state = view.read()
        View(view.context, view.name, state).write(given, mask, env_ids)
        moving = (state[:, 7:] != 0).sum()
        may_wait = state.is_cpu or (given.is_cpu and given[..., 7:].any())
        if may_wait and moving:
            self._refuse_velocity()
        self._views["pose"].write(state[:, :7])
        view.context.dropped_velocities.add_(moving)

    def _refuse_velocity(self) -> NoReturn:
        raise ValueError(
            f"{self!r} is kinematic or has a fixed base, so it takes no velocity; "
            "move it with set_pose, or add a robot with fixed_base=False to let it float"
        )


class Actor(Root, Solid):
    """One rigid body, free or kinematic."""

    @property
    def kinematic(self) -> bool:
        return self._kinematic


class Link(Body, Solid):
    """A body of an articulation. Its state follows from the root and the joints."""

    _jacobian_at: Callable[[Tensor], Tensor]  # of world points on it; the build sets this

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.parent: Link | Actor | None = None  # `None` at the top of its tree
        self.joint_names: list[str] = []  # of the joints to its parent

    @property
    def jacobian(self) -> Tensor:
        """`(num_envs, 6, n)`: takes the articulation's velocities to the link's.

        The rows give `linear_velocity`, then `angular_velocity`. The columns are `mass_matrix`'s.
        """
        origin = self.pose.p
        return self._jacobian_at(origin)

    def _read(self, part: str) -> Tensor:
        self._refresh(part)
        return super()._read(part)

    def _peek(self, part: str = "state") -> Tensor:
        self._refresh(part)
        return super()._peek(part)

    def _refresh(self, part: str) -> None:
        self._views[part].context.make_current("poses" if part == "pose" else "links")

    def _write(self, part: str, value: Any, mask: Any, env_ids: Any) -> NoReturn:
        raise TypeError(
            f"the {part} of link {self.name!r} follows from its articulation and cannot be set; "
            "use the articulation's set_pose, set_qpos or set_qvel"
        )


class RootLink(Link):
    """Shares its articulation's row, which holds a quaternion as it was written."""

    def _read(self, part: str) -> Tensor:
        values = self._views[part].read()
        if part in ("pose", "state"):
            q = values[:, 3:7]
            square = rotations.dot(q, q)
            # Like the other links it shows the engine's rotation. A unit one keeps its bits.
            q.copy_(torch.where((square - 1).abs() > 1e-6, q / rotations.sqrt(square), q))
            q.masked_fill_(square == 0, 0)[:, :1].masked_fill_(square == 0, 1)
        return values

    def _peek(self, part: str = "state") -> Tensor:
        return self._read("state")
