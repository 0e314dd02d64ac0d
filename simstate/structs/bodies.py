"""Rigid bodies. Each has one row of 13 floats per env, in world axes at the body's origin.

Every setter writes the envs in the bool `mask`, or those at the positions `env_ids`, or else all.
"""

from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from simstate.buffers.context import LINKS, POSES, WriteContext
from simstate.buffers.quaternions import QuaternionView
from simstate.buffers.view import DerivedView, View
from simstate.compute.tensors import as_tensor
from simstate.geometry.pose import Pose, in_wxyz
from simstate.structs.base import Bindings, Struct
from simstate.structs.frames import PARTS, Frame


def root_views(context: WriteContext, name: str, rows: Tensor) -> dict[str, View]:
    """Make the views of a body whose `(num_envs, 13)` rows are state of its own."""
    views = {}
    for part, span in PARTS.items():
        kind = partial(QuaternionView, starts=[3]) if span.start == 0 else View
        views[part] = kind(context, f"{name}.{part}", rows[:, span])
    return views


def link_views(context: WriteContext, name: str, rows: Tensor) -> dict[str, View]:
    """Make the views of a body whose rows follow from its articulation's root and joints."""
    views: dict[str, View] = {}
    for part, span in PARTS.items():
        source = POSES if part == "pose" else LINKS
        views[part] = DerivedView(context, f"{name}.{part}", rows[:, span], source)
    return views


class Body(Frame):
    """A rigid body, or the root of an articulation."""

    @property
    def pose(self) -> Pose:
        """The pose in the world frame, as a `Pose` of shape `(num_envs,)` in metres.

        Assigning it is the same as calling `set_pose`.
        """
        return super().pose

    @pose.setter
    def pose(self, value: Any) -> None:
        self.set_pose(value)

    def set_pose(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Move the body in the selected envs, and leave its velocities as they are.

        Args:
            value: A `Pose` in the world frame, or its position in metres and wxyz quaternion, of
                shape `(7,)` or `(num_envs, 7)`.
        """
        self._write("pose", in_wxyz(value), mask, env_ids)

    def set_linear_velocity(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Set the velocity of the body's origin in the selected envs.

        Args:
            value: Velocities in m/s and world axes, of shape `(3,)` or `(num_envs, 3)`.
        """
        self._write("linear_velocity", value, mask, env_ids)

    def set_angular_velocity(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Set the body's angular velocity in the selected envs.

        Args:
            value: Velocities in rad/s and world axes, of shape `(3,)` or `(num_envs, 3)`.
        """
        self._write("angular_velocity", value, mask, env_ids)

    def set_state(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Set the body's pose and velocities at once in the selected envs.

        For a body that physics does not move, the velocities must be zero.

        Args:
            value: Rows as `state` gives them, in the world frame and SI units, of shape `(13,)` or
                `(num_envs, 13)`.
        """
        self._write("state", value, mask, env_ids)

    def _peek(self) -> Tensor:
        return self._views["state"].peek()

    def _write(self, part: str, value: Any, mask: Any, env_ids: Any) -> None:
        self._views[part].write(value, mask, env_ids)


class Root(Body):
    """A body whose pose is state of its own. A kinematic one moves only when it is written."""

    def __init__(self, name: str, bindings: Bindings, *, kinematic: bool = False) -> None:
        super().__init__(name, bindings)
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
        """Write a kinematic body's pose, and refuse a velocity in any of the selected envs."""
        value = value.raw_pose if isinstance(value, Pose) else value
        rows = as_tensor(value, None, torch.float32, what=view.name)
        view.check(rows, mask, env_ids)
        state = view.preview(rows, mask, env_ids)
        moving = state[:, 7:].any(dim=1)
        may_wait = state.is_cpu or (rows.is_cpu and rows[..., 7:].any())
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


class Pushable(Struct):
    """Something that takes an applied force and torque, after `builder.enable("force", it)`."""

    @property
    def force(self) -> Tensor:
        """The applied force as last written, of shape `(num_envs, 3)`, in N and world axes."""
        return self._views["force"].read()

    @property
    def torque(self) -> Tensor:
        """The applied torque as last written, of shape `(num_envs, 3)`, in N m and world axes."""
        return self._views["torque"].read()

    def set_force(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Apply a force at the centre of mass, until the next write or reset.

        It needs `builder.enable("force", ...)`.

        Args:
            value: Forces in N and world axes, of shape `(3,)` or `(num_envs, 3)`.
        """
        self._views["force"].write(value, mask, env_ids)

    def set_torque(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Apply a torque, until the next write or reset.

        It needs `builder.enable("force", ...)`.

        Args:
            value: Torques in N m and world axes, of shape `(3,)` or `(num_envs, 3)`.
        """
        self._views["torque"].write(value, mask, env_ids)


class Solid(Pushable):
    """A body with a mass and a surface. Each setter needs its `SceneBuilder.enable`."""

    @property
    def mass(self) -> Tensor:
        """The mass in kg, of shape `(num_envs,)`."""
        return self._views["mass"].read()

    @property
    def inertia(self) -> Tensor:
        """The inertia about the centre of mass, `(num_envs, 3, 3)`, in kg m² and its own axes."""
        scale = self.mass * self.inertia_scale
        return scale[:, None, None] * self._views.compute("inertia_per_kg")

    @property
    def inertia_scale(self) -> Tensor:
        """The factor on the inertia that the body's mass alone would give it, `(num_envs,)`."""
        return self._views["inertia_scale"].read()

    @property
    def center_of_mass(self) -> Tensor:
        """The centre of mass, of shape `(num_envs, 3)`, in metres in the body's frame."""
        return self._views["center_of_mass"].read()

    @property
    def friction(self) -> Tensor:
        """The sliding friction coefficient, `(num_envs,)`. Where geoms differ it is the largest."""
        return self._views["friction"].read()

    @property
    def softness(self) -> Tensor:
        """The time constant in seconds with which its contacts push back, of shape `(num_envs,)`.

        Where geoms differ it is the largest.
        """
        return self._views["softness"].read()

    @property
    def color(self) -> Tensor:
        """The RGBA from 0 to 1, `(num_envs, 4)`. Until it is set, it is its first geom's."""
        return self._views.compute("color")

    @property
    def segmentation_id(self) -> int:
        """The number that it has in a camera's `segmentation`: 1 more than its row in the scene."""
        return self._views.compute("segmentation_id")

    def set_color(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Give all the body's geoms one colour in the selected envs, in place of any texture.

        Args:
            value: Red, green, blue and optional alpha from 0 to 1, for all envs or for each. An
                alpha of 0 hides the body from all pictures, and any other is opaque. A geom that
                was built with an alpha of 0 never shows.
        """
        view = self._views["color"]
        rgba = as_tensor(value, None, torch.float32, what=view.name)
        if rgba.shape[-1:] == (3,):
            rgba = torch.cat([rgba, torch.ones_like(rgba[..., :1])], dim=-1)
        view.write(rgba, mask, env_ids)

    def set_mass(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Set the mass in the selected envs, and change the inertia in proportion.

        Args:
            value: Positive masses in kg, as one number or of shape `(num_envs,)`.
        """
        self._views["mass"].write(value, mask, env_ids)

    def set_inertia_scale(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Scale the inertia in the selected envs, and leave the mass as it is.

        It needs `builder.enable("inertia", ...)`.

        Args:
            value: Positive factors, as one number or of shape `(num_envs,)`.
        """
        self._views["inertia_scale"].write(value, mask, env_ids)

    def set_center_of_mass(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Move the centre of mass in the selected envs.

        Args:
            value: Positions in metres in the body's frame, of shape `(3,)` or `(num_envs, 3)`.
        """
        self._views["center_of_mass"].write(value, mask, env_ids)

    def set_friction(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Set the sliding friction of all the body's geoms in the selected envs.

        Contacts are unstable below 0.01, so a smaller value acts as that.

        Args:
            value: Coefficients that are not negative, as one number or of shape `(num_envs,)`.
        """
        self._views["friction"].write(value, mask, env_ids)

    def set_softness(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Set the time constant of all the body's contacts in the selected envs.

        A body at rest sinks in by its square. Less than two timesteps acts as two.

        Args:
            value: Positive times in seconds, as one number or of shape `(num_envs,)`.
        """
        self._views["softness"].write(value, mask, env_ids)


class Actor(Root, Solid):
    """One rigid body, which is either free or kinematic.

    `SceneBuilder.add_box` and its siblings return one, and so does `RigidBodyBuffer.actor`. Every
    read is a copy. Every setter writes the envs in the bool `mask` of shape `(num_envs,)`, or those
    at the positions `env_ids`, or else all.
    """

    @property
    def kinematic(self) -> bool:
        """Whether only `set_pose` moves the actor, and physics never does."""
        return self._kinematic

    @property
    def size(self) -> Tensor:
        """The size of its primitive in metres, as `set_size` takes it."""
        return self._views["size"].read()

    @property
    def variant(self) -> Tensor:
        """The index of its shape among those of `add_variants`, as int64 of shape `(num_envs,)`."""
        return self._views["variant"].read().long()

    def set_size(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Resize the actor's primitive in the selected envs.

        Its density stays, so its mass and inertia change with it. It needs
        `builder.enable("size", ...)`.

        Args:
            value: Positive sizes in metres, for all envs or for each. They are a box's three half
                sizes, a sphere's radius, or the radius and half length of a capsule or cylinder.
                One Python number stands for all of a box's.
        """
        view = self._views["size"]
        is_cube = view.row_shape == (3,) and isinstance(value, int | float)
        view.write([value] * 3 if is_cube else value, mask, env_ids)

    def set_variant(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Give the actor another of the shapes of `add_variants`, in the selected envs.

        Its mass, centre of mass and inertia become that shape's. If its mass was set, it keeps its
        ratio to that of the shape.

        Args:
            value: Indices from 0, as one number or of shape `(num_envs,)`.
        """
        self._views["variant"].write(value, mask, env_ids)


class Link(Body, Solid):
    """A body of an articulation, whose pose and velocities follow from the root and the joints.

    Those can be read and not set. Its force, mass and friction are set as an `Actor`'s are.

    Attributes:
        parent: The body that it hangs from, or `None` at the top of its tree.
        joint_names: The names of the joints between it and its parent.
    """

    def __init__(
        self, name: str, bindings: Bindings, parent: "Link | Actor | None", joint_names: list[str]
    ) -> None:
        super().__init__(name, bindings)
        self.parent = parent
        self.joint_names = joint_names

    @property
    def jacobian(self) -> Tensor:
        """The Jacobian that takes the articulation's velocities to the link's, `(num_envs, 6, n)`.

        Its rows give `linear_velocity` and then `angular_velocity`, in world axes. Its columns are
        those of `Articulation.mass_matrix`.
        """
        with self._views.context.lock:
            return self._views.compute("jacobian_at", self.pose.p)

    def _write(self, part: str, value: Any, mask: Any, env_ids: Any) -> NoReturn:
        raise TypeError(
            f"the {part} of link {self.name!r} follows from its articulation and cannot be set; "
            "use the articulation's set_pose, set_qpos or set_qvel"
        )
