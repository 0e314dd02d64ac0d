"""The builder's methods that add a model file, and the servos and motors on it."""

from collections.abc import Sequence
from typing import Any, Unpack

from simstate.actuators.arguments import MotorOptions, make_servos
from simstate.assets.arguments import resolve_placement
from simstate.assets.materials import MaterialOptions, link_materials
from simstate.assets.model import Source, import_model
from simstate.compute.options import (
    flag,
)
from simstate.scene.building.base import Building
from simstate.scene.robot import Robot
from simstate.scene.start import has_no_height, resolve_start
from simstate.storage.files import PathLike
from simstate.structs.articulation import Articulation
from simstate.structs.names import Selection


class RobotBuilding(Building):
    """The part of `SceneBuilder` that adds articulations and their actuators."""

    def add_articulation(
        self,
        name: str,
        source: Source,
        *,
        pose: Any = None,
        fixed_base: bool | None = None,
        keyframe: str | int | None = None,
        default_qpos: Any = None,
        package_dirs: PathLike | Sequence[PathLike] = (),
        actuators: bool = True,
        self_collision: bool = True,
        gravity_compensation: bool = False,
        **material: Unpack[MaterialOptions],
    ) -> Articulation:
        """Add a robot or mechanism from a model file.

        The file's other free and mocap bodies become the actors in its `actors_map`.

        Args:
            name: Its name in the scene.
            source: An MJCF file, a URDF file or an `MjSpec`.
            pose: The first pose of its root in the world frame, as a `Pose` in metres. It overrides
                the file and the keyframe.
            fixed_base: Whether the root is fixed. By default a model whose robot is on a free joint
                floats, and any other has a fixed base.
            keyframe: The name or index of the file's keyframe to start in.
            default_qpos: The joints' first positions in radians or metres, as a whole `qpos` of
                shape `(n,)` or a dict from joint patterns to values. It overrides the keyframe.
            package_dirs: Folders to search for `package://` meshes.
            actuators: Whether to keep the file's actuators.
            self_collision: Whether the links collide with each other.
            gravity_compensation: Whether the links' weight is carried for free, so that the servos
                hold any pose. What the robot picks up still weighs, and a floating robot hovers.
            **material: The links' density, frictions and stiffness, as `MaterialOptions` lists.
        """
        self._check_name(name)
        placement = None if pose is None else resolve_placement(pose)
        imported = import_model(
            source,
            fixed_base=None if fixed_base is None else flag("fixed_base", fixed_base),
            package_dirs=package_dirs,
            actuators=flag("actuators", actuators),
            self_collision=flag("self_collision", self_collision),
        )
        owner = f"Articulation({name!r})"
        start = resolve_start(owner, imported, keyframe, default_qpos)
        clears_ground = placement is None and has_no_height(imported, start)
        materials = link_materials(owner, imported.links, material)
        is_weightless = flag("gravity_compensation", gravity_compensation)
        robot = Robot(name, imported, placement, start, clears_ground, materials, is_weightless)
        return self.blueprint.add_robot(robot)

    def add_position_servos(
        self,
        articulation: Articulation,
        joints: Selection = None,
        *,
        kp: Any,
        kd: Any,
        **options: Unpack[MotorOptions],
    ) -> list[str]:
        """Put a servo with the force `kp * (ctrl - qpos) - kd * qvel` on each of some joints.

        A servo starts out holding its joint's default position. A gain is one number, one for each
        joint, or a dict from joint patterns to numbers.

        Args:
            articulation: The robot, or its name.
            joints: Names or patterns of joints. By default all get one.
            kp: The stiffness in N m/rad or N/m.
            kd: The damping in N m s/rad or N s/m.
            **options: Its limits, armature and delay, as `MotorOptions` lists them.

        Returns:
            The names of the new actuators.
        """
        return self._add_servos("position", articulation, joints, {"kp": kp, "kd": kd}, options)

    def add_velocity_servos(
        self,
        articulation: Articulation,
        joints: Selection = None,
        *,
        kd: Any,
        **options: Unpack[MotorOptions],
    ) -> list[str]:
        """Put a servo with the force `kd * (ctrl - qvel)` on each of some joints.

        The arguments and the result are as for `add_position_servos`.
        """
        return self._add_servos("velocity", articulation, joints, {"kd": kd}, options)

    def add_motors(
        self, articulation: Articulation, joints: Selection = None, **options: Unpack[MotorOptions]
    ) -> list[str]:
        """Put a motor with the force `ctrl`, in N m or N, on each of some joints.

        The arguments and the result are as for `add_position_servos`.
        """
        return self._add_servos("motor", articulation, joints, {}, options)

    def _add_servos(
        self,
        kind: str,
        articulation: Any,
        joints: Selection,
        gains: dict[str, Any],
        options: MotorOptions,
    ) -> list[str]:
        self._check_open()
        handle = self._contents.find(articulation)
        if not isinstance(handle, Articulation):
            raise TypeError(f"servos go on an articulation, got {articulation!r}")
        robot = self.blueprint.robots[handle.name]
        servos = make_servos(kind, handle, robot.imported, robot.servos, joints, gains, options)
        robot.servos += servos
        if servos[0].max_delay:
            self.blueprint.enabled.add("delay", handle)
        for servo in servos:
            self._contents.layouts[handle.name].add_actuator(servo.name)
        return [servo.name for servo in servos]
