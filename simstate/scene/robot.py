"""An imported model as a builder placed and equipped it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import mujoco

from simstate.actuators.fingers import finger_joints, leader_inertia
from simstate.actuators.servos import Servo
from simstate.assets.arguments import Placement
from simstate.assets.keyframes import Keyframe
from simstate.assets.materials import Material, apply_to_link
from simstate.assets.model import ImportedModel
from simstate.scene import start
from simstate.scene.attach import attach
from simstate.terrain import Terrain


@dataclass
class Robot:
    """An imported model, with where it starts and the servos that it was given.

    Attributes:
        clears_ground: Whether it is lifted at the start until nothing of it is in the ground.
        is_ground: Whether contact sensors count what its file fixes to the world as ground.
        materials: What some of its links are made of, by their names in its file.
        is_weightless: Whether the weight of its links is compensated.
        limits_speeds: Whether its servos take the velocity limits in its file.
        grips: Whether its servos' fingers are made firm.
    """

    name: str
    imported: ImportedModel
    placement: Placement | None
    start: Keyframe
    clears_ground: bool
    materials: Mapping[str, Material] = field(default_factory=dict)
    is_weightless: bool = False
    servos: list[Servo] = field(default_factory=list)
    is_ground: bool = True
    limits_speeds: bool = True
    grips: bool = True

    @property
    def links(self) -> list[str]:
        """The names of its links in the scene's model."""
        return [f"{self.name}/{link}" for link in self.imported.links]

    @property
    def anchors(self) -> list[str]:
        """The top-level bodies that count as ground: a fixed base, or the file's static bodies."""
        base = self.imported.base
        names = (base.roots if base.fixed else base.welded) if self.is_ground else ()
        return [f"{self.name}/{name}" for name in names]

    @property
    def fingers(self) -> list[str]:
        """The names in the scene's model of the joints that its servos drive as fingers."""
        joints = finger_joints(self.imported, self.servos) if self.grips else []
        return [f"{self.name}/{joint}" for joint in joints]

    def leaders(self, timestep: float) -> dict[str, float]:
        """Return the inertia that each servo with followers needs, by its name in the scene."""
        needs = {x.name: leader_inertia(x, self.imported, timestep) for x in self.servos}
        return {f"{self.name}/{name}": x for name, x in needs.items() if x and self.grips}

    def add_to(self, spec: mujoco.MjSpec) -> None:
        """Add the model and its servos to a scene's spec."""
        attach(spec, self.name, self.imported, self.placement)
        for link, material in self.materials.items():
            apply_to_link(spec.body(f"{self.name}/{link}"), material)
        for link in self.links if self.is_weightless else ():
            spec.body(link).gravcomp = 1
        for servo in self.servos:
            servo.add_to(spec, f"{self.name}/", self.imported if self.limits_speeds else None)

    def add_drawn_to(self, spec: mujoco.MjSpec) -> None:
        """Add the model to the spec for pictures, with the colours and textures of its files."""
        self.add_to(spec)
        self.imported.looks.add_to(spec, self.name)

    def write_start(
        self, model: mujoco.MjModel, data: mujoco.MjData, terrain: Terrain | None
    ) -> None:
        """Write its first state into the scene's `data`. A placement overrides the keyframe's."""
        roots = self.imported.base.roots
        key = self.start
        if self.placement is not None:
            key = replace(key, poses={k: x for k, x in key.poses.items() if k not in roots})
        start.write_start(self.name, key, self.imported.model, model, data)
        if self.clears_ground:
            if terrain is not None:
                start.stand_on(terrain, f"{self.name}/{roots[0]}", model, data)
            start.clear_ground(f"{self.name}/{roots[0]}", model, data)
