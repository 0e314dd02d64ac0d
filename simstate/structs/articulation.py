"""A tree of links: a root, joints and actuators."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from simstate.buffers.view import View
from simstate.geometry.pose import Pose
from simstate.structs.base import not_built
from simstate.structs.bodies import Actor, Link, Root, RootLink
from simstate.structs.mimics import CoupledWrite, Mimic, coupled_to
from simstate.structs.names import Columns, Names, Selection
from simstate.structs.physics import Pushable
from simstate.structs.sensors import Sensor, Site


@dataclass(frozen=True)
class Joint:
    """A joint other than a free one. Its limits are infinite where it has none."""

    qpos_width: int
    qvel_width: int
    limits: tuple[float, float]


@dataclass(frozen=True)
class Parts:
    """All by name, in the model's order."""

    joints: Mapping[str, Joint]
    mimics: Mapping[str, Mimic]
    ctrl_widths: Mapping[str, int]
    links: Mapping[str, Link]
    actors: Mapping[str, Actor]
    sites: Mapping[str, Site]
    sensors: Mapping[str, Sensor]
    on_the_world: list[str]  # describes what the file fixes there, which no env can move
    default_qpos: list[float]
    keyframes: Mapping[str, list[float]]


class Articulation(Root, Pushable):
    """A robot or mechanism. Its pose, velocities and force are those of its root.

    `joints=`, `actuators=` and `links=` take a name or a regular expression, or a list of them.
    """

    def __init__(self, name: str, parts: Parts, *, fixed_base: bool, device: torch.device) -> None:
        super().__init__(name, kinematic=fixed_base)
        owner = repr(self)
        joints = parts.joints
        self.links_map: Mapping[str, Link] = Names(owner, "link", parts.links)
        self.actors_map: Mapping[str, Actor] = Names(owner, "actor", parts.actors)
        self.sites_map: Mapping[str, Site] = Names(owner, "site", parts.sites)
        self.sensors_map: Mapping[str, Sensor] = Names(owner, "sensor", parts.sensors)
        self._columns = {
            "qpos": Columns(owner, "joint", {key: joints[key].qpos_width for key in joints}),
            "qvel": Columns(owner, "joint", {key: joints[key].qvel_width for key in joints}),
            "ctrl": Columns(owner, "actuator", parts.ctrl_widths),
            "actuators": Columns(owner, "actuator", dict.fromkeys(parts.ctrl_widths, 1)),
            "links": Columns(owner, "link", dict.fromkeys(parts.links, 1)),
        }
        self._parts = parts
        self._coupled_writes: dict[View, CoupledWrite | None] = {}
        self._root_link = next((x for x in parts.links.values() if isinstance(x, RootLink)), None)
        self._mass_matrix: Callable[[], Tensor] | None = None
        self._place_constants(device)

    def _place_constants(self, device: torch.device) -> None:
        def tensor(rows: list[Any], *shape: int) -> Tensor:
            return torch.tensor(rows, dtype=torch.float32, device=device).view(len(rows), *shape)

        parts = self._parts
        self._limits = tensor([joint.limits for joint in parts.joints.values()], 2)
        self._poses = tensor([parts.default_qpos, *parts.keyframes.values()], self._width("qpos"))

    def _add_actuator(self, name: str) -> None:
        self._columns["ctrl"].widths[name] = self._columns["actuators"].widths[name] = 1

    def _width(self, part: str) -> int:
        return self._columns[part].width

    def _ball_starts(self) -> list[int]:
        """The first column in `qpos` of each ball joint."""
        widths = [joint.qpos_width for joint in self._parts.joints.values()]
        return [sum(widths[:i]) for i, width in enumerate(widths) if width == 4]

    def _select(self, part: str, columns: str, selection: Selection) -> View:
        return self._columns[columns].select(self._views[part], selection)

    def _select_coupled(self, part: str, joints: Selection) -> View | CoupledWrite:
        """What writes these joints' `qpos` or `qvel`, and that of the joints coupled to them."""
        view = self._select(part, part, joints)
        if joints is None or not self._parts.mimics:
            return view
        if view not in self._coupled_writes:
            self._coupled_writes[view] = self._couple(part, view, self.find_joints(joints))
        return self._coupled_writes[view] or view

    def _couple(self, part: str, view: View, joints: list[str]) -> CoupledWrite | None:
        if not (coupled := coupled_to(joints, self._parts.mimics)):
            return None
        widths = self._columns[part].widths
        starts = dict(zip(widths, accumulate(widths.values(), initial=0), strict=False))
        return CoupledWrite(
            view,
            leaders=self._views[part].subset([starts[x.leader] for x in coupled.values()]),
            followers=self._select(part, part, list(coupled)),
            offsets=[x.offset if part == "qpos" else 0.0 for x in coupled.values()],
            multipliers=[x.multiplier for x in coupled.values()],
        )

    def _write(self, part: str, value: Any, mask: Any, env_ids: Any) -> None:
        """The rest of a fixed model's file moves with its root."""
        moves_file = self.fixed_base and part in ("pose", "state")
        if moves_file and (fixed := self._parts.on_the_world):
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

    # Names and constants, which need no build.

    @property
    def fixed_base(self) -> bool:
        return self._kinematic

    @property
    def dof(self) -> int:
        """The width of `qvel`."""
        return self._width("qvel")

    @property
    def joint_names(self) -> list[str]:
        """In the order of `qpos` and `qvel`. A free root is not a joint."""
        return self.find_joints(None)

    @property
    def actuator_names(self) -> list[str]:
        """In the order of `ctrl`."""
        return self._columns["ctrl"].find(None)

    @property
    def root_link(self) -> Link:
        if self._root_link is None:
            raise ValueError(
                f"the root of {self!r} is its file's origin, not a link; use links_map"
            )
        return self._root_link

    @property
    def joint_limits(self) -> Tensor:
        """`(len(joint_names), 2)`, one row per joint, infinite where it has no limit."""
        return self._limits.clone()

    @property
    def default_qpos(self) -> Tensor:
        """`(n,)`: the `qpos` of a new env."""
        return self._poses[0].clone()

    @property
    def keyframes(self) -> Mapping[str, Tensor]:
        """The `qpos`, `(n,)`, of each of the file's keyframes."""
        poses = zip(self._parts.keyframes, self._poses[1:].clone(), strict=True)
        return Names(repr(self), "keyframe", dict(poses))

    def find_joints(self, joints: Selection) -> list[str]:
        """The names that `joints=` would select, in its order."""
        return self._columns["qpos"].find(joints)

    def find_links(self, links: Selection) -> list[Link]:
        return [self.links_map[name] for name in self._columns["links"].find(links)]

    # State.

    @property
    def qpos(self) -> Tensor:
        """`(num_envs, n)`, in radians or metres. A ball joint is a wxyz quaternion."""
        return self._read("qpos")

    @property
    def qvel(self) -> Tensor:
        """`(num_envs, dof)`. A ball joint has three entries, in its link's axes."""
        return self._read("qvel")

    @property
    def ctrl(self) -> Tensor:
        """`(num_envs, n)`: the actuators' inputs as last written."""
        return self._read("ctrl")

    @property
    def actuator_forces(self) -> Tensor:
        """`(num_envs, n)`: each actuator's output in the last substep, before its gear."""
        return self._read("actuator_forces")

    @property
    def mass_matrix(self) -> Tensor:
        """`(num_envs, n, n)`, armature included, for the velocities in `qvel`.

        A free root's six come first: linear in world axes, then angular in the root's own.
        """
        if self._mass_matrix is None:
            raise not_built(self.name)
        with self._views["state"].context.lock:
            return self._mass_matrix()

    def get_qpos(self, joints: Selection) -> Tensor:
        return self._select("qpos", "qpos", joints).read()

    def get_qvel(self, joints: Selection) -> Tensor:
        return self._select("qvel", "qvel", joints).read()

    def set_qpos(
        self, value: Any, *, joints: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Writes the selected joints, in the order given, or all. Values are not clamped.

        A mimic joint and its leader move together, unless both are selected.
        """
        self._select_coupled("qpos", joints).write(value, mask, env_ids)

    def set_qvel(
        self, value: Any, *, joints: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """As `set_qpos`, for the joints' velocities."""
        self._select_coupled("qvel", joints).write(value, mask, env_ids)

    def set_ctrl(
        self, value: Any, *, actuators: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Controls hold until the next write or reset."""
        self._select("ctrl", "ctrl", actuators).write(value, mask, env_ids)

    # Per-env physics. Each setter needs its `SceneBuilder.enable`.

    @property
    def link_masses(self) -> Tensor:
        """`(num_envs, len(links_map))`: every link's `mass`."""
        return self._read("link_masses")

    @property
    def link_frictions(self) -> Tensor:
        return self._read("link_frictions")

    @property
    def damping(self) -> Tensor:
        """`(num_envs, dof)`: the joints' own, in N m s/rad or N s/m."""
        return self._read("damping")

    @property
    def armature(self) -> Tensor:
        """`(num_envs, dof)`: the inertia of each joint's rotor, in kg m² or kg."""
        return self._read("armature")

    @property
    def kp(self) -> Tensor:
        """`(num_envs, len(actuator_names))`: a position servo's stiffness, and otherwise 0."""
        return self._read("kp")

    @property
    def kd(self) -> Tensor:
        """As `kp`: a position servo's damping, or a velocity servo's gain."""
        return self._read("kd")

    def set_link_masses(
        self, value: Any, *, links: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        self._select("link_masses", "links", links).write(value, mask, env_ids)

    def set_link_frictions(
        self, value: Any, *, links: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        self._select("link_frictions", "links", links).write(value, mask, env_ids)

    def set_damping(
        self, value: Any, *, joints: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        self._select("damping", "qvel", joints).write(value, mask, env_ids)

    def set_armature(
        self, value: Any, *, joints: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        self._select("armature", "qvel", joints).write(value, mask, env_ids)

    def set_kp(
        self, value: Any, *, actuators: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        self._select("kp", "actuators", actuators).write(value, mask, env_ids)

    def set_kd(
        self, value: Any, *, actuators: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        self._select("kd", "actuators", actuators).write(value, mask, env_ids)
