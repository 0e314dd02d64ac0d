"""Controllers whose actions are about a site on the robot, through inverse kinematics."""

from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from simstate.compute.options import positive_number
from simstate.control.base import Controller
from simstate.control.drive import Drive, Increments, find_robot
from simstate.control.joints import check_steps, unit_bounds
from simstate.control.servos import ServoOptions
from simstate.scene.builder import SceneBuilder
from simstate.structs.articulation import Articulation
from simstate.structs.names import Selection

_ITERATIONS = 12
_TOLERANCE = (1e-3, 1e-2)  # m and rad. A search goes on to a hundredth of these
_POSE_JOINTS = 6  # the fewest with which an orientation can be held


class _EndEffector(Controller):
    """What both controllers share. `bounds` are those of an absolute action."""

    def __init__(
        self,
        builder: SceneBuilder,
        robot: Articulation,
        site: Any,
        joints: Selection,
        steps: list[float] | None,
        use_target: bool,
        bounds: list[float],
        options: ServoOptions,
    ) -> None:
        self._robot = robot = find_robot(builder, robot)
        self._chain = builder.blueprint.chains[robot.name].find(site, joints)
        self._drive = drive = Drive(builder, robot, self._chain.joints, "position", options)
        self._steps = steps
        self._increments = None if steps is None else Increments(drive, use_target)
        self._shortens = bool(steps) and not use_target and min(drive.longest_steps) < np.inf
        extent = np.outer([-1, 1], bounds) if steps is None else unit_bounds(len(steps))
        super().__init__(extent, [drive])

    def command(self, action: Tensor) -> None:
        qpos = self._robot.qpos
        if self._increments is not None:
            start = self._increments.start(action)
            qpos = self._chain.insert(start, qpos)
            action = self._drive.constant(self._steps) * action
        target = self._target(qpos, action)
        ranges = self._robot.joint_ranges
        solution, _ = self._chain.solve(qpos, target, None, ranges, _ITERATIONS, False, _TOLERANCE)
        if self._shortens:  # or joints at their speed limits would lag, and bend the site's path
            change = solution - start
            excess = change.abs() / self._drive.constant(self._drive.longest_steps)
            solution = start + change / excess.amax(dim=1, keepdim=True).clamp(min=1)
        self._drive.write(solution)

    def _target(self, qpos: Tensor, action: Tensor) -> Tensor:
        """Return the site's target in the root's frame. A step is in metres and radians by now."""
        raise NotImplementedError


class EndEffectorPosition(_EndEffector):
    """Moves a site to a position. An action has three entries, along the axes of the robot's root.

    With six joints or more, the site keeps the orientation that it had at the episode's first step.

    Args:
        builder: The builder of the robot's scene.
        robot: The articulation, or its name.
        site: A site or a link of the robot, or the name of one.
        joints: Names or patterns of the joints to use. By default they are all that move the site.
        delta: Whether an action is a step from -1 to 1. Otherwise it is the target in metres, in
            the frame of the root.
        max_step: The metres of a step of 1.
        use_target: Whether a step starts from the last target, and not from the site's position.
        reach: The metres that bound each entry of an absolute action.
        **options: The gains and limits of the servos that it adds, as `ServoOptions` lists them.
    """

    def __init__(
        self,
        builder: SceneBuilder,
        robot: Articulation,
        site: Any,
        joints: Selection = None,
        *,
        delta: bool = False,
        max_step: float = 0.1,
        use_target: bool = False,
        reach: float = 2.0,
        **options: Unpack[ServoOptions],
    ) -> None:
        check_steps(delta, use_target)
        steps = [positive_number("max_step", max_step)] * 3 if delta else None
        bounds = [positive_number("reach", reach)] * 3
        super().__init__(builder, robot, site, joints, steps, use_target, bounds, options)
        can_hold = len(self._chain.joints) >= _POSE_JOINTS
        memory = f"orientation of {getattr(site, 'name', site)}"
        self._orientation = self._drive.add_memory(memory, (4,)) if can_hold else None

    def _target(self, qpos: Tensor, action: Tensor) -> Tensor:
        p, q = self._chain.pose(qpos).split([3, 4], dim=1)
        position = action if self._increments is None else p + action
        if self._orientation is None:
            return position
        held = self._orientation.value
        held = torch.where((held == 0).all(dim=1, keepdim=True), q, held)
        self._orientation.set(held)
        return torch.cat([position, held], dim=1)


class EndEffectorPose(_EndEffector):
    """Moves a site to a position and an orientation, in the axes of the robot's root.

    Args:
        builder: The builder of the robot's scene.
        robot: The articulation, or its name.
        site: A site or a link of the robot, or the name of one.
        joints: Names or patterns of the joints to use. By default they are all that move the site.
        delta: Whether an action is a step of six entries from -1 to 1: a shift, and then a rotation
            vector that turns the site about its own origin. Otherwise it is the target in the frame
            of the root, as a position in metres and a wxyz quaternion.
        max_step: The metres of a shift of 1.
        max_turn: The radians of a rotation of 1.
        use_target: Whether a step starts from the last target, and not from the site's pose.
        reach: The metres that bound each entry of an absolute position.
        **options: The gains and limits of the servos that it adds, as `ServoOptions` lists them.
    """

    def __init__(
        self,
        builder: SceneBuilder,
        robot: Articulation,
        site: Any,
        joints: Selection = None,
        *,
        delta: bool = False,
        max_step: float = 0.1,
        max_turn: float = 0.1,
        use_target: bool = False,
        reach: float = 2.0,
        **options: Unpack[ServoOptions],
    ) -> None:
        check_steps(delta, use_target)
        sizes = [positive_number("max_step", max_step), positive_number("max_turn", max_turn)]
        steps = np.repeat(sizes, 3).tolist() if delta else None
        bounds = [positive_number("reach", reach)] * 3 + [1.0] * 4
        super().__init__(builder, robot, site, joints, steps, use_target, bounds, options)

    def _target(self, qpos: Tensor, action: Tensor) -> Tensor:
        return action if self._increments is None else self._chain.pose(qpos, action)
