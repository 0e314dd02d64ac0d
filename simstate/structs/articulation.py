"""A tree of links with a root, joints and actuators."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from simstate.geometry.pose import Pose
from simstate.structs.base import Bindings
from simstate.structs.bodies import Actor, Link, Pushable, Root
from simstate.structs.joint_physics import JointPhysics
from simstate.structs.layout import ArticulationLayout
from simstate.structs.links import Links
from simstate.structs.names import Names, Selection

if TYPE_CHECKING:
    from simstate.sensors.mjcf import Sensor
    from simstate.sensors.site import Site


class Articulation(Root, Pushable, JointPhysics):
    """A robot or mechanism, whose pose, velocities and force are those of its root.

    `SceneBuilder.add_articulation` returns one. Every read is a copy. Every setter writes the envs
    in the bool `mask` of shape `(num_envs,)`, or those at the positions `env_ids`, or else all.
    `joints=`, `actuators=` and `links=` take a name or a regular expression, or a list of them, and
    select columns in that order. Each setter of a physical value needs its `SceneBuilder.enable`.

    Attributes:
        links_map: Its `Link`s, by their names in the model file.
        actors_map: The file's other free and mocap bodies, as `Actor`s.
        sites_map: The file's `Site`s.
        sensors_map: The file's `Sensor`s.
    """

    def __init__(self, name: str, bindings: Bindings, layout: ArticulationLayout) -> None:
        super().__init__(name, bindings, kinematic=layout.fixed_base)
        owner = repr(self)
        self.links_map: Mapping[str, Link] = Names(owner, "link", layout.links)
        self.actors_map: Mapping[str, Actor] = Names(owner, "actor", layout.actors)
        self.sites_map: Mapping[str, Site] = Names(owner, "site", layout.sites)
        self.sensors_map: Mapping[str, Sensor] = Names(owner, "sensor", layout.sensors)
        self._layout = layout
        self._bindings = bindings

    # Names and constants, which need no build.

    @property
    def fixed_base(self) -> bool:
        """Whether only `set_pose` moves the root, and physics never does."""
        return self._kinematic

    @property
    def dof(self) -> int:
        """The number of the joints' degrees of freedom, which is the width of `qvel`."""
        return self._layout.columns["qvel"].width

    @property
    def joint_names(self) -> list[str]:
        """The joints' names, in the order of `qpos` and `qvel`. A free root is not a joint."""
        return self.find_joints(None)

    @property
    def actuator_names(self) -> list[str]:
        """The actuators' names, in the order of `ctrl`."""
        return self._layout.columns["ctrl"].find(None)

    @property
    def root_link(self) -> Link:
        """The link whose pose is the articulation's."""
        if self._layout.root_link is None:
            raise ValueError(
                f"the root of {self!r} is its file's origin, not a link; use links_map"
            )
        return self._layout.root_link

    @property
    def joint_limits(self) -> Tensor:
        """Each joint's lower and upper limit in radians or metres, `(len(joint_names), 2)`.

        They are infinite where a joint has none.
        """
        return self._layout.limits.clone()

    @property
    def default_qpos(self) -> Tensor:
        """The `qpos` of a new env, of shape `(n,)`, in radians or metres."""
        return self._layout.poses[0].clone()

    @property
    def keyframes(self) -> Mapping[str, Tensor]:
        """The `qpos` of each of the file's keyframes, of shape `(n,)`, in radians or metres."""
        poses = zip(self._layout.keyframes, self._layout.poses[1:].clone(), strict=True)
        return Names(repr(self), "keyframe", dict(poses))

    def find_joints(self, joints: Selection) -> list[str]:
        """Return the names that `joints=` would select, in its order."""
        return self._layout.columns["qpos"].find(joints)

    def find_links(self, links: Selection) -> Links:
        """Return the links that `links=` would select, as a list that also reads them at once."""
        found = [self.links_map[name] for name in self._layout.columns["links"].find(links)]
        return Links(found, self._views)

    def set_color(
        self, value: Any, *, links: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Give some links, or all, one colour in the selected envs, as `Link.set_color` does.

        Args:
            value: Red, green, blue and optional alpha from 0 to 1, for all envs or for each.
        """
        found = self.find_links(links)
        for link in found:
            self._bindings[link]["color"]  # raises if it was not enabled, before any is written
        for link in found:
            link.set_color(value, mask=mask, env_ids=env_ids)

    # State.

    @property
    def qpos(self) -> Tensor:
        """The joints' positions, of shape `(num_envs, n)`, in radians or metres.

        A ball joint has four columns, which are a wxyz quaternion.
        """
        return self._read("qpos")

    @property
    def qvel(self) -> Tensor:
        """The joints' velocities, of shape `(num_envs, dof)`, in rad/s or m/s.

        A ball joint has three columns, in its link's axes.
        """
        return self._read("qvel")

    @property
    def ctrl(self) -> Tensor:
        """The actuators' inputs as last written, `(num_envs, n)`, each in its actuator's unit."""
        return self._read("ctrl")

    @property
    def actuator_forces(self) -> Tensor:
        """Each actuator's output in the last substep, of shape `(num_envs, n)`, in N m or N.

        It is the output before the actuator's gear.
        """
        return self._read("actuator_forces")

    @property
    def mass_matrix(self) -> Tensor:
        """The joint-space inertia with the armature, of shape `(num_envs, n, n)`, in SI units.

        Its columns are those of `qvel`. A free root's six come first: linear in world axes, and
        then angular in the root's own.
        """
        return self._views.compute("mass_matrix")

    def get_qpos(self, joints: Selection) -> Tensor:
        """Read the positions of some joints.

        Returns:
            Positions in radians or metres, of shape `(num_envs, k)` for `k` selected columns.
        """
        return self._select("qpos", "qpos", joints).read()

    def get_qvel(self, joints: Selection) -> Tensor:
        """Read the velocities of some joints.

        Returns:
            Velocities in rad/s or m/s, of shape `(num_envs, k)` for `k` selected columns.
        """
        return self._select("qvel", "qvel", joints).read()

    def set_qpos(
        self, value: Any, *, joints: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Set the positions of the selected joints, or of all, without clamping them.

        A mimic joint and its leader move together, unless both are selected.

        Args:
            value: Positions in radians or metres, of shape `(k,)` or `(num_envs, k)` for `k`
                selected columns.
        """
        self._layout.select_coupled("qpos", self._views["qpos"], joints).write(value, mask, env_ids)

    def set_qvel(
        self, value: Any, *, joints: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Set the velocities of the selected joints, or of all.

        A mimic joint and its leader move together, unless both are selected.

        Args:
            value: Velocities in rad/s or m/s, of shape `(k,)` or `(num_envs, k)` for `k` selected
                columns.
        """
        self._layout.select_coupled("qvel", self._views["qvel"], joints).write(value, mask, env_ids)

    def set_ctrl(
        self, value: Any, *, actuators: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Set the inputs of the selected actuators, or of all, until the next write or reset.

        Args:
            value: Inputs of shape `(k,)` or `(num_envs, k)` for `k` selected columns. A position
                servo takes radians or metres, and a velocity servo rad/s or m/s.
        """
        self._select("ctrl", "ctrl", actuators).write(value, mask, env_ids)

    def solve_ik(
        self,
        site: Any,
        pose: Any,
        *,
        joints: Selection = None,
        start: Any = None,
        tolerance: float = 1e-3,
        angle_tolerance: float = math.radians(1),
        iterations: int = 200,
        restarts: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """Find joint positions that bring a site to a pose, and leave the scene as it is.

        It takes damped least-squares steps within each env's joint limits, and ignores collisions.
        For a pose out of reach it gives the nearest that it found, where a radian counts as 0.2 m.

        Args:
            site: A site or a link of this articulation, or the name of one.
            pose: The target in the world frame, as a `Pose` or of shape `(7,)` or `(num_envs, 7)`.
                A position of shape `(3,)` or `(num_envs, 3)` leaves the orientation free.
            joints: The joints that may move. By default they are all that move the site.
            start: The whole `qpos` to search from. By default it is the present one.
            tolerance: The metres within which the site counts as there. It is mostly far nearer.
            angle_tolerance: The radians within which it does.
            iterations: The most steps that an env takes.
            restarts: Whether a search that is stuck starts anew from other positions. That finds
                more targets, but the answer may then be far from `start`.

        Returns:
            A whole `qpos` of shape `(num_envs, n)`, with the other joints as in `start`, and bools
            of shape `(num_envs,)` that say which envs reached their target.
        """
        arguments = (joints, start, (tolerance, angle_tolerance), iterations, restarts)
        return self._views.compute("solve_ik", site, pose, *arguments)

    def _write(self, part: str, value: Any, mask: Any, env_ids: Any) -> None:
        """Write the root, and move the rest of a fixed model's file with it."""
        moves_file = self.fixed_base and part in ("pose", "state")
        if moves_file and (fixed := self._layout.on_the_world):
            raise ValueError(
                f"{self!r} cannot be moved: its file fixes {fixed[0]}"
                f"{f' and {len(fixed) - 1} more' if fixed[1:] else ''} to the world, which would "
                "stay behind. Place it with add_articulation(pose=), or fix those to a body in "
                "the file, or load them from a file of their own"
            )
        before = self.pose if moves_file and self.actors_map else None
        super()._write(part, value, mask, env_ids)
        if before is not None:
            self._carry_actors(before, self.pose)

    def _carry_actors(self, before: Pose, after: Pose) -> None:
        moved = (after.raw_pose != before.raw_pose).any(dim=1)
        motion = after * before.inv()
        for actor in self.actors_map.values():
            actor.set_pose(motion * actor.pose, mask=moved)
            if not actor.kinematic:
                actor.set_linear_velocity(motion.rotate(actor.linear_velocity), mask=moved)
                actor.set_angular_velocity(motion.rotate(actor.angular_velocity), mask=moved)
