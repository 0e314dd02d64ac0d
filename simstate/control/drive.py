"""Reads and writes the targets of the servos behind a controller's joints."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from simstate.actuators.arguments import drivable_joints
from simstate.buffers.context import WriteContext
from simstate.compute.tensors import as_tensor
from simstate.control.servos import ServoOptions, longest_step, provide_servos
from simstate.scene.builder import SceneBuilder
from simstate.structs.articulation import Articulation
from simstate.structs.fields import Field
from simstate.structs.names import Selection


class Drive:
    """The "position" or "velocity" servos of some joints of an articulation.

    Attributes:
        joints: The joints' names.
        actuators: The name of each one's servo.
        longest_steps: How far each one's target may lead it, before its speed limit sets in.
    """

    def __init__(
        self,
        builder: SceneBuilder,
        robot: Articulation,
        joints: Selection,
        kind: str,
        options: ServoOptions,
    ) -> None:
        self.robot = robot = find_robot(builder, robot)
        source = builder.blueprint.robots[robot.name]
        self.joints, servos = provide_servos(builder, robot, joints, kind, options)
        self.actuators, self._scales, self._offsets, *self._ends = zip(*servos, strict=True)
        if len(set(self.actuators)) < len(self.joints):
            raise ValueError(f"some of {self.joints} are coupled, and share a servo; name only one")
        self.longest_steps = [longest_step(source, name) for name in self.actuators]
        self._is_plain = set(self._scales) == {1} and not any(self._offsets)
        self._is_bounded = np.isfinite(self._ends).any()
        self._builder = builder
        self._columns = builder.blueprint.contents.layouts[robot.name].columns
        self._views = builder.blueprint.contents.bindings[robot]

    @property
    def context(self) -> WriteContext:
        """The context of the robot's writes, once the scene is built."""
        return self._views.context

    def constant(self, values: Any) -> Tensor:
        """Return some numbers as a float32 tensor on the scene's device."""
        return as_tensor(values, self.context.device, torch.float32)

    def add_memory(self, what: str, shape: tuple[int, ...] = (), dtype: type = float) -> Field:
        """Add a field of the controller's own, which is zero at the start of each episode."""
        name = f"{self.robot.name} {self.actuators[0]} {what}".replace("/", " ")
        contents = self._builder.blueprint.contents
        contents.control_fields.add(name)
        if name in contents.fields:  # a task may switch between controllers
            return contents.fields[name]
        return self._builder.add_field(name, shape, dtype=dtype)

    def read(self) -> Tensor:
        """Return the joints' present targets, of shape `(num_envs, len(joints))`."""
        controls = self._columns["ctrl"].select(self._views["ctrl"], self.actuators).read()
        if self._is_plain:
            return controls
        return (controls - self.constant(self._offsets)) / self.constant(self._scales)

    def write(self, targets: Tensor) -> None:
        """Set the joints' targets, which have the shape that `read` gives."""
        if not self._is_plain:
            targets = self.constant(self._offsets) + self.constant(self._scales) * targets
        if self._is_bounded:  # or steps from the last target would wind up past its range
            targets = targets.clamp(*map(self.constant, self._ends))
        self.robot.set_ctrl(targets, actuators=self.actuators)

    def ranges(self) -> Tensor:
        """Return each env's limits of the joints, of shape `(num_envs, len(joints), 2)`."""
        return self._columns["joints"].select(self._views["joint_range"], self.joints).read()


class Increments:
    """Decides what the small steps of a controller start from.

    That is the joints' present positions, or with `use_target` their last targets. In either case
    an episode's first step starts from the positions that its reset left. A run of zero actions
    keeps the targets of its first, or a load would drag the joints along.
    """

    def __init__(self, drive: Drive, use_target: bool) -> None:
        self._drive = drive
        self._use_target = use_target
        self._may_keep = drive.add_memory("keeps its target", dtype=bool)

    def start(self, action: Tensor) -> Tensor:
        """Return the positions `(num_envs, len(joints))` that this step's action is added to."""
        drive = self._drive
        keeps = self._may_keep.value
        if self._use_target:
            self._may_keep.set(True)
        else:
            is_zero = (action == 0).all(dim=1)
            self._may_keep.set(is_zero)
            keeps &= is_zero
        return torch.where(keeps[:, None], drive.read(), drive.robot.get_qpos(drive.joints))


def find_robot(builder: SceneBuilder, robot: Any) -> Articulation:
    """Return the articulation that a controller's first two arguments mean."""
    if not isinstance(builder, SceneBuilder):
        raise TypeError(f"a controller's first argument is the builder, got {builder!r}")
    handle = builder.blueprint.contents.find(robot)
    if not isinstance(handle, Articulation):
        raise TypeError(f"a controller drives an articulation, got {robot!r}")
    return handle


def limits_of(builder: SceneBuilder, robot: Any, joints: Selection) -> np.ndarray:
    """Return the lower and upper limits `(2, n)` of the joints that a selection would drive."""
    handle = find_robot(builder, robot)
    imported = builder.blueprint.robots[handle.name].imported
    return np.transpose([imported.limits(x) for x in drivable_joints(handle, imported, joints)])
