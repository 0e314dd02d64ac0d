"""Finds the chain of joints that a user means, and answers `Articulation.solve_ik`."""

from typing import Any

import mujoco
import numpy as np
import torch
from torch import Tensor

from simstate.assets.arguments import Placement, resolve_placement
from simstate.assets.model import ImportedModel
from simstate.compute.options import flag, positive_number, whole_number
from simstate.compute.tensors import as_tensor
from simstate.engines.chain import Chain, ancestry
from simstate.geometry.pose import Pose, in_wxyz
from simstate.sensors.site import Site, Sites
from simstate.structs.articulation import Articulation
from simstate.structs.bodies import Link
from simstate.structs.mimics import coupled_to
from simstate.structs.names import Selection, as_patterns, unknown_name


class Chains:
    """The chains of one articulation, each of which is made when it is first asked for."""

    def __init__(self, robot: Articulation, imported: ImportedModel, sites: Sites) -> None:
        self._robot = robot
        self._imported = imported
        self._sites = sites
        self._chains: dict[tuple[Site | Link, tuple[str, ...] | None], Chain] = {}

    def find(self, site: Any, joints: Selection) -> Chain:
        """Return the chain to a site or a link, in which some `joints` are solved for."""
        frame = self._find_frame(site)
        key = (frame, None if joints is None else as_patterns("joint", joints))
        if key not in self._chains:
            body, offset = self._mount(frame)
            names = self._moving_joints(frame, body, key[1])
            followers = coupled_to(names, self._imported.mimics)
            self._chains[key] = Chain(self._imported.model, body, offset, names, followers)
        return self._chains[key]

    def solve(
        self,
        site: Any,
        pose: Any,
        joints: Selection,
        start: Any,
        tolerance: tuple[float, float],
        iterations: int,
        restarts: bool,
    ) -> tuple[Tensor, Tensor]:
        """Do as `Articulation.solve_ik`."""
        robot = self._robot
        frame = self._find_frame(site)
        chain = self.find(frame, joints)
        qpos = robot.qpos
        if start is not None:
            qpos = _rows("start", start, qpos, qpos.shape[1:])
        raw = pose.raw_pose if isinstance(pose, Pose) else in_wxyz(pose)
        targets = _rows("pose", raw, qpos, (7, 3))
        root: Any = frame.body if isinstance(frame, Site) else frame
        while isinstance(root, Link) and root.parent is not None:
            root = root.parent
        solution, converged = chain.solve(
            qpos,
            targets,
            (robot if isinstance(root, Link) else root).pose.raw_pose,
            robot.joint_ranges,
            whole_number("iterations", iterations, below=2**31),
            flag("restarts", restarts),
            (
                positive_number("tolerance", tolerance[0]),
                positive_number("angle_tolerance", tolerance[1]),
            ),
        )
        return chain.insert(solution, qpos), converged

    def _find_frame(self, site: Any) -> Site | Link:
        robot = self._robot
        if isinstance(site, str):
            added = self._sites.handles.items()
            known = {**robot.links_map, **dict(added), **robot.sites_map}
            known = {name: x for name, x in known.items() if self._link_of(x) is not None}
            if site not in known:
                raise ValueError(unknown_name(repr(robot), "site or link name", site, known))
            return known[site]
        if not isinstance(site, Site | Link):
            raise TypeError(f"expected a site or a link, or its name, got {site!r}")
        if self._link_of(site) is None:
            raise ValueError(f"{site!r} is not on a link of {robot!r}")
        return site

    def _link_of(self, frame: Site | Link) -> str | None:
        """Return the file's name of the robot's link that a frame is on, if it is on one."""
        body = frame.body if isinstance(frame, Site) else frame
        name = "" if body is None else body.name.removeprefix(f"{self._robot.name}/")
        return name if body is not None and self._robot.links_map.get(name) is body else None

    def _mount(self, frame: Site | Link) -> tuple[int, Placement]:
        """Return the id of a frame's body in the robot's own model, and its pose on that."""
        model = self._imported.model
        body = model.body(self._link_of(frame)).id
        if isinstance(frame, Link):
            return body, resolve_placement(None)
        if (offset := self._sites.offset_of(frame)) is None:
            site = model.site(frame.name.removeprefix(f"{self._robot.name}/"))
            offset = site.pos, site.quat
        return body, offset

    def _moving_joints(self, frame: Site | Link, body: int, joints: Selection) -> list[str]:
        """Return the selected joints that can move a body, with one of any that are coupled."""
        imported = self._imported
        model = imported.model
        above = np.flatnonzero(np.isin(model.jnt_bodyid, ancestry(model, body)))
        in_chain = {model.joint(i).name for i in above}
        found: list[str] = []
        selected = self._robot.find_joints(joints)
        for name in sorted(selected, key=lambda name: name in imported.mimics):
            low, high = imported.limits(name)
            group = {name, *coupled_to([name], imported.mimics)}
            is_ball = model.joint(name).type[0] == mujoco.mjtJoint.mjJNT_BALL
            if low < high and not is_ball and group & in_chain and group.isdisjoint(found):
                found.append(name)
        if not found:
            among = "" if joints is None else f" among joints={joints!r}"
            raise ValueError(f"no hinge or slide of {self._robot!r}{among} moves {frame!r}")
        return sorted(found, key=selected.index)


def _rows(what: str, value: Any, like: Tensor, widths: Any) -> Tensor:
    """Return one row, or a row for each env, as a row for each of `like`."""
    rows = as_tensor(value, like.device, torch.float32, what=what)
    if (
        not rows.ndim
        or rows.shape[-1] not in widths
        or rows.shape[:-1] not in ((), (1,), like.shape[:1])
    ):
        wanted = " or ".join(f"({width},) or ({len(like)}, {width})" for width in widths)
        raise ValueError(f"{what} must have the shape {wanted}, got {tuple(rows.shape)}")
    return rows.expand(len(like), -1)
