"""Rigid bodies: one row of 13 floats per env, in world axes at the body's origin."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.view import View
from simstate.compute.tensors import as_tensor
from simstate.geometry import rotations
from simstate.geometry.pose import Pose
from simstate.structs.base import Struct

STATE_WIDTH = 13
_PARTS = {
    "pose": (0, 7),
    "linear_velocity": (7, 10),
    "angular_velocity": (10, 13),
    "state": (0, STATE_WIDTH),
}
_COLUMNS_OF_XYZW = (0, 1, 2, 6, 3, 4, 5, 7, 8, 9, 10, 11, 12)


class Body(Struct):
    """Reads are copies, and agree with every write so far."""

    def _bind(
        self, context: WriteContext, matrix: Tensor, rows: Tensor | None = None, xyzw: bool = False
    ) -> None:
        for part, (start, stop) in _PARTS.items():
            columns = _COLUMNS_OF_XYZW[:stop] if xyzw and start == 0 else None
            name, block = f"{self.name}.{part}", matrix[:, start:stop]
            self._views[part] = View(context, name, block, rows=rows, columns=columns)

    def _read(self, part: str) -> Tensor:
        return self._views[part].read()

    def _write(self, part: str, value: Any, mask: Any, env_ids: Any) -> None:
        self._views[part].write(value, mask, env_ids)

    @property
    def pose(self) -> Pose:
        return Pose.from_raw(self._read("pose"))

    @pose.setter
    def pose(self, value: Any) -> None:
        self.set_pose(value)

    @property
    def linear_velocity(self) -> Tensor:
        """`(num_envs, 3)`, m/s: the velocity of the body's origin, not of its centre of mass."""
        return self._read("linear_velocity")

    @property
    def angular_velocity(self) -> Tensor:
        """`(num_envs, 3)`, rad/s."""
        return self._read("angular_velocity")

    @property
    def state(self) -> Tensor:
        """`(num_envs, 13)`: position, wxyz quaternion, linear velocity, angular velocity."""
        return self._read("state")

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
            "move it with set_pose"
        )


class Actor(Root):
    """One rigid body, free or kinematic."""

    @property
    def kinematic(self) -> bool:
        return self._kinematic


class Link(Body):
    """A body of an articulation. Its state follows from the root and the joints."""

    def _read(self, part: str) -> Tensor:
        view = self._views[part]
        view.context.make_links_current()
        return view.read()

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
