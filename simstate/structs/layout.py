"""The parts of an articulation, and the columns that each has in its buffers."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from simstate.buffers.view import View
from simstate.structs.bodies import Actor, Link
from simstate.structs.mimics import CoupledWrite, Mimic, coupled_to
from simstate.structs.names import Columns, Selection


@dataclass(frozen=True)
class Joint:
    """A joint other than a free one. Its limits are infinite where it has none."""

    qpos_width: int
    qvel_width: int
    limits: tuple[float, float]


@dataclass
class ArticulationLayout:
    """What an articulation consists of, by name and in the model's order.

    The builder and the articulation share it, since servos can be added after the handle is made.

    Attributes:
        owner: The articulation, as error messages call it.
        root_link: The link on the articulation's own row, unless that is its file's origin.
        on_the_world: Descriptions of what the file fixes to the world, which no env can move.
        columns: The spans of "qpos", "qvel" and "ctrl", and one for each of the "joints",
            "actuators" and "links".
        limits: The joints' limits, of shape `(len(joints), 2)`.
        poses: The default `qpos` and then each keyframe's, as rows.
    """

    owner: str
    fixed_base: bool
    joints: Mapping[str, Joint]
    mimics: Mapping[str, Mimic]
    ctrl_widths: Mapping[str, int]
    root_link: Link | None
    links: Mapping[str, Link]
    actors: Mapping[str, Actor]
    sites: Mapping[str, Any]
    sensors: Mapping[str, Any]
    on_the_world: list[str]
    default_qpos: list[float]
    keyframes: Mapping[str, list[float]]
    device: torch.device

    def __post_init__(self) -> None:
        owner = self.owner
        joints = self.joints
        self.columns = {
            "qpos": Columns(owner, "joint", {key: joints[key].qpos_width for key in joints}),
            "qvel": Columns(owner, "joint", {key: joints[key].qvel_width for key in joints}),
            "ctrl": Columns(owner, "actuator", self.ctrl_widths),
            "joints": Columns(owner, "joint", dict.fromkeys(joints, 1)),
            "actuators": Columns(owner, "actuator", dict.fromkeys(self.ctrl_widths, 1)),
            "links": Columns(owner, "link", dict.fromkeys(self.links, 1)),
        }
        self._coupled_writes: dict[View, CoupledWrite | None] = {}
        self.move_to(self.device)

    @property
    def has_moved_mimics(self) -> bool:
        """Whether a write of some joints has also moved others that are coupled to them."""
        return any(self._coupled_writes.values())

    @property
    def ball_starts(self) -> list[int]:
        """The first column in `qpos` of each ball joint."""
        widths = [joint.qpos_width for joint in self.joints.values()]
        return [sum(widths[:i]) for i, width in enumerate(widths) if width == 4]

    def move_to(self, device: torch.device) -> None:
        """Put `limits` and `poses` on a device."""
        self.device = device
        self.limits = self._tensor([joint.limits for joint in self.joints.values()], 2)
        poses = [self.default_qpos, *self.keyframes.values()]
        self.poses = self._tensor(poses, self.columns["qpos"].width)

    def add_actuator(self, name: str) -> None:
        """Add a column for an actuator that takes one control."""
        self.columns["ctrl"].widths[name] = 1
        self.columns["actuators"].widths[name] = 1

    def select_coupled(self, part: str, whole: View, joints: Selection) -> View | CoupledWrite:
        """Return what writes some joints' "qpos" or "qvel", and that of those coupled to them."""
        view = self.columns[part].select(whole, joints)
        if joints is None or not self.mimics:
            return view
        if view not in self._coupled_writes:
            self._coupled_writes[view] = self._couple(part, whole, view, joints)
        return self._coupled_writes[view] or view

    def _couple(self, part: str, whole: View, view: View, joints: Selection) -> CoupledWrite | None:
        columns = self.columns[part]
        if not (coupled := coupled_to(columns.find(joints), self.mimics)):
            return None
        widths = columns.widths
        starts = dict(zip(widths, accumulate(widths.values(), initial=0), strict=False))
        return CoupledWrite(
            view,
            leaders=whole.subset([starts[x.leader] for x in coupled.values()]),
            followers=columns.select(whole, list(coupled)),
            offsets=[x.offset if part == "qpos" else 0.0 for x in coupled.values()],
            multipliers=[x.multiplier for x in coupled.values()],
        )

    def _tensor(self, rows: list[Any], width: int) -> torch.Tensor:
        return torch.tensor(rows, dtype=torch.float32, device=self.device).view(len(rows), width)
