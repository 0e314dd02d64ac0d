"""All that a builder was told, and the MuJoCo model made of it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import mujoco
import numpy as np

from simstate.actuators.servos import Servo
from simstate.assets import limits
from simstate.assets.editing import quietly
from simstate.assets.keyframes import Keyframe
from simstate.assets.model import ImportedModel
from simstate.assets.options import ELLIPTIC_CONES, Options
from simstate.assets.shapes import Placement, Shape
from simstate.compute.tensors import CPU
from simstate.engines.choice import prepare_spec
from simstate.engines.materials import LEAST_FRICTION, colliding_geoms
from simstate.engines.protocol import Declared, Queries
from simstate.rendering.appearance import Appearance
from simstate.scene import start
from simstate.scene.attach import GROUND, attach, compile_scene, keep_base_contacts
from simstate.scene.enabled import Enabled
from simstate.scene.handles import make_layout
from simstate.sensors.actuator_forces import ActuatorForces
from simstate.sensors.base import Draft, Sensors
from simstate.sensors.mjcf import MjcfSensors
from simstate.structs.articulation import Articulation
from simstate.structs.bodies import Actor
from simstate.structs.contents import Contents
from simstate.terrain import Terrain, geoms

_TerrainForm = Callable[[mujoco.MjSpec, Terrain, dict[str, Any]], None]


@dataclass
class Robot:
    """An imported model, with where it starts and the servos that it was given.

    Attributes:
        clears_ground: Whether it is lifted at the start until nothing of it is in the ground.
        is_ground: Whether contact sensors count what its file fixes to the world as ground.
        limits_speeds: Whether its servos take the velocity limits in its file.
    """

    name: str
    imported: ImportedModel
    placement: Placement | None
    start: Keyframe
    clears_ground: bool
    servos: list[Servo] = field(default_factory=list)
    is_ground: bool = True
    limits_speeds: bool = True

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

    def add_to(self, spec: mujoco.MjSpec) -> None:
        """Add the model and its servos to a scene's spec."""
        attach(spec, self.name, self.imported, self.placement)
        for servo in self.servos:
            servo.add_to(spec, f"{self.name}/", self.imported if self.limits_speeds else None)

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


class Blueprint:
    """All that a builder was told about one env.

    Each compile starts from an empty spec, so a build that fails leaves no trace.

    Attributes:
        device: Where the constants of new handles lie until the build. An env knows it sooner.
    """

    def __init__(self) -> None:
        self.option = Options()
        self.contents = Contents()
        self.sensors = Sensors(self.contents, always=(ActuatorForces, MjcfSensors))
        self.enabled = Enabled(self.contents, self.sensors)
        self.device = CPU
        self.robots: dict[str, Robot] = {}
        self.appearance = Appearance()
        self.terrain: Terrain | None = None
        self._terrain_attributes: dict[str, Any] = {}
        self._size = limits.Size()
        self._parts: list[Callable[[mujoco.MjSpec], Any] | str] = []  # a str names a robot

    def add_ground(self, attributes: dict[str, Any]) -> None:
        """Add an endless plane with these attributes of a geom."""
        plane = {"name": GROUND, "type": mujoco.mjtGeom.mjGEOM_PLANE, "size": [0, 0, 1]}
        self._parts.append(lambda spec: spec.worldbody.add_geom(**plane, **attributes))
        self._choose_cone("the ground", attributes)

    def add_terrain(self, terrain: Terrain, attributes: dict[str, Any]) -> Terrain:
        """Add a terrain with these attributes of a geom, and return the scene's own copy of it."""
        self.terrain = copy.copy(terrain)
        self.terrain.move_to(self.device)
        self._terrain_attributes = attributes
        self._choose_cone("the terrain", attributes)
        return self.terrain

    def add_actor(
        self, actor: Actor, shape: Shape, attributes: dict[str, Any], placement: Placement
    ) -> None:
        """Add a body of one geom, after checking that it compiles alone."""
        name = f"/{actor.name}"
        (p, q) = placement

        def add_to(spec: mujoco.MjSpec) -> mujoco.MjSpec:
            body = spec.worldbody.add_body(name=name, pos=p, quat=q, mocap=actor.kinematic)
            body.add_geom(**shape(spec), **attributes)
            if not actor.kinematic:
                body.add_freejoint()
            return spec

        try:
            with quietly():
                model = add_to(mujoco.MjSpec()).compile()
        except ValueError as error:
            raise ValueError(
                f"{actor.name!r} is too small, flat or light to simulate: {error}"
            ) from None
        self._make_room(actor.name, limits.size_of_model(model))
        self._parts.append(add_to)
        self.contents.add_actor(actor, name)
        self._choose_cone(repr(actor.name), attributes)

    def add_robot(self, robot: Robot) -> Articulation:
        """Add an imported model, and return its handle."""
        mounts = limits.Size({limits.BODIES: len(robot.imported.base.mounts)})  # not the user's
        self._make_room(robot.name, limits.size_of_model(robot.imported.model) - mounts)
        self.robots[robot.name] = robot
        self._parts.append(robot.name)
        self.option.add_file(repr(robot.name), robot.imported.options)
        layout = make_layout(
            robot.name, robot.imported, robot.start, self.contents, self.sensors, self.device
        )
        return self.contents.add_articulation(robot.name, layout, robot.imported.base.roots)

    def variant(self, *, option: Options | None = None, robots: Iterable[Robot] = ()) -> Blueprint:
        """Return a copy to compile, with other options or with other versions of some robots."""
        other = copy.copy(self)
        other.option = option or self.option
        other.robots = self.robots | {robot.name: robot for robot in robots}
        return other

    def compile(self, engine: str) -> tuple[mujoco.MjModel, Declared]:
        """Compile the model for an engine, and put what else was declared in that model's ids."""
        spec = self._assemble(geoms.add_solids if engine == "mujoco" else geoms.add_stand_in)
        robots = self.robots.values()
        links = {robot.name: robot.links for robot in robots}
        welded = [f"{each.name}/{name}" for each in robots for name in each.imported.base.welded]
        queries = Queries()
        sensor_settings: dict[str, np.ndarray] = {}

        def finish(draft: mujoco.MjModel) -> None:
            keep_base_contacts(spec, draft, welded)
            self.enabled.prepare(spec, draft, links)
            for_sensors = Draft(spec, draft, links, self._ground(draft), queries, sensor_settings)
            for kind in self.sensors:
                kind.declare(for_sensors)
            prepare_spec(engine, spec, draft, queries)

        model = compile_scene(spec, [robot.imported for robot in robots], finish)
        data = mujoco.MjData(model)
        for robot in robots:
            robot.write_start(model, data, self.terrain)
        return model, Declared(
            physics=self.enabled.ids(model, links),
            queries=queries,
            sensor_settings=sensor_settings,
            start={name: getattr(data, name).copy() for name in start.FIELDS},
            own_sensors=len(self.sensors.of(MjcfSensors).handles),
            terrain=None if self.terrain is None else self.terrain.surface,
        )

    def compile_for_pictures(self) -> mujoco.MjModel:
        """Compile a second model, which has a camera, a light and markers."""
        spec = self._assemble(geoms.add_scenery)
        return compile_scene(spec, (), partial(self.appearance.apply_to, spec))

    def _ground(self, model: mujoco.MjModel) -> list[int]:
        """Return the ids of the bodies that collide and are welded to some robot's anchors."""
        roots = [model.body(name).id for robot in self.robots.values() for name in robot.anchors]
        solid = np.unique(model.geom_bodyid[colliding_geoms(model)])
        return solid[np.isin(model.body_weldid[solid], roots)].tolist()

    def _make_room(self, name: str, added: limits.Size) -> None:
        size = self._size + added
        limits.check_size(size, f"with {name!r}, the scene would have")
        self._size = size

    def _choose_cone(self, owner: str, attributes: dict[str, Any]) -> None:
        """Ask for elliptic cones for a low friction, which throws bodies apart otherwise."""
        friction = attributes["friction"][0] if "friction" in attributes else 0
        if 0 < friction < LEAST_FRICTION and attributes.get("contype", 1):
            owner += f", whose friction of {friction:g} is too low for pyramidal cones"
            self.option.add_file(owner, ELLIPTIC_CONES)

    def _assemble(self, add_terrain: _TerrainForm) -> mujoco.MjSpec:
        spec = mujoco.MjSpec()
        self.option.write_to(spec.option)
        for part in self._parts:
            (self.robots[part].add_to if isinstance(part, str) else part)(spec)
        if self.terrain is not None:
            with quietly():
                geoms.remove_floors(spec, spec.compile())
            add_terrain(spec, self.terrain, self._terrain_attributes)
        return spec
