"""Rigid bodies: one row of 13 floats per env, in world axes at the body's origin."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.quaternions import QuaternionView
from simstate.buffers.view import View
from simstate.compute.tensors import as_tensor
from simstate.geometry.pose import Pose
from simstate.structs.frames import PARTS, Frame
from simstate.structs.physics import Solid

_COLUMNS_OF_XYZW = (0, 1, 2, 6, 3, 4, 5, 7, 8, 9, 10, 11, 12)


class Body(Frame):
    def _bind(self, context: WriteContext, matrix: Tensor) -> None:
        for part, span in PARTS.items():
            kind = partial(QuaternionView, starts=[3]) if span.start == 0 else View
            self._views[part] = kind(context, f"{self.name}.{part}", matrix[:, span])

    def _bind_foreign(
        self, context: WriteContext, matrix: Tensor, rows: Tensor, xyzw: bool
    ) -> None:
        """Its setters copy bits, as the other simulator's own writes do."""
        for part, span in PARTS.items():
            columns = _COLUMNS_OF_XYZW[: span.stop] if xyzw and span.start == 0 else None
            name = f"{self.name}.{part}"
            block = matrix[:, span]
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
        """Only the velocities of the selected envs count, and they must be zero."""
        value = value.raw_pose if isinstance(value, Pose) else value
        given = as_tensor(value, None, torch.float32, what=view.name)
        view.check(given, mask, env_ids)
        state = view.preview(given, mask, env_ids)
        moving = state[:, 7:].any(dim=1)
        may_wait = state.is_cpu or (given.is_cpu and given[..., 7:].any())
        if may_wait and moving.any():
            self._refuse_velocity()
        self._views["pose"].write(state[:, :7], ~moving)
        refusals = view.context.refusals
        problem = f"{self!r} takes no velocity, and got one for env "
        refusals.post(refusals.code(ValueError, problem, "; move it with set_pose"), moving)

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
        with self._views["state"].context.lock:
            return self._jacobian_at(self.pose.p)

    def _read(self, part: str) -> Tensor:
        with self._views[part].context.lock:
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
    """Shares its articulation's row, which is always current."""

    def _refresh(self, part: str) -> None:
        pass
