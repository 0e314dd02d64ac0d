"""A tree of links: a root, joints and actuators."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.view import View
from simstate.structs.base import Names, unknown_name
from simstate.structs.bodies import Actor, Link, Root

Selection = str | Sequence[str] | None


@dataclass(frozen=True)
class Joint:
    """A joint other than a free one. Its limits are infinite where it has none."""

    qpos_width: int
    qvel_width: int
    limits: tuple[float, float]


class Articulation(Root):
    """A robot or mechanism. Its pose and velocities are those of its root."""

    def __init__(
        self,
        name: str,
        *,
        fixed_base: bool,
        joints: Mapping[str, Joint],
        ctrl_widths: Mapping[str, int],
        links: Mapping[str, Link],
        actors: Mapping[str, Actor],
        device: torch.device,
    ) -> None:
        super().__init__(name, kinematic=fixed_base)
        self.links_map: Mapping[str, Link] = Names(repr(self), "link", links)
        self.actors_map: Mapping[str, Actor] = Names(repr(self), "actor", actors)
        self._columns = {
            "qpos": _spans({name: joint.qpos_width for name, joint in joints.items()}),
            "qvel": _spans({name: joint.qvel_width for name, joint in joints.items()}),
            "ctrl": _spans(ctrl_widths),
        }
        limits = [joint.limits for joint in joints.values()]
        self._limits = torch.tensor(limits, dtype=torch.float32, device=device).view(len(joints), 2)
        self._subsets: dict[tuple[str, tuple[str, ...]], View] = {}

    def _width(self, part: str) -> int:
        return sum(map(len, self._columns[part].values()))

    def _bind_joints(self, context: WriteContext, part: str, matrix: Tensor) -> None:
        self._views[part] = View(context, f"{self.name}.{part}", matrix)
        self._limits = self._limits.to(context.device)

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
        return list(self._columns["qpos"])

    @property
    def actuator_names(self) -> list[str]:
        """In the order of `ctrl`."""
        return list(self._columns["ctrl"])

    @property
    def joint_limits(self) -> Tensor:
        """`(len(joint_names), 2)`, one row per joint, infinite where it has no limit."""
        return self._limits.clone()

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

    def set_qpos(
        self, value: Any, *, joints: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Writes the named joints, in the order named, or all. Values are not clamped."""
        self._select("qpos", "joint", joints).write(value, mask, env_ids)

    def set_qvel(
        self, value: Any, *, joints: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        self._select("qvel", "joint", joints).write(value, mask, env_ids)

    def set_ctrl(
        self, value: Any, *, actuators: Selection = None, mask: Any = None, env_ids: Any = None
    ) -> None:
        """Controls hold until the next write or reset."""
        self._select("ctrl", "actuator", actuators).write(value, mask, env_ids)

    def _select(self, part: str, kind: str, selection: Selection) -> View:
        view = self._views[part]
        if selection is None:
            return view
        if isinstance(selection, set | frozenset):
            raise TypeError(f"{kind}s must be a list of names; a set's order changes between runs")
        names = (selection,) if isinstance(selection, str) else tuple(selection)
        if (part, names) not in self._subsets:
            spans = self._columns[part]
            for name in names:
                if name not in spans:
                    raise ValueError(unknown_name(repr(self), kind, name, spans))
                if names.count(name) > 1:
                    raise ValueError(f"{kind} {name!r} is repeated in {kind}s=; name each once")
            self._subsets[part, names] = view.subset([i for name in names for i in spans[name]])
        return self._subsets[part, names]


def _spans(widths: Mapping[str, int]) -> dict[str, range]:
    edges = itertools.pairwise(itertools.accumulate(widths.values(), initial=0))
    return {name: range(*edge) for name, edge in zip(widths, edges, strict=True)}
