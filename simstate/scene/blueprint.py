"""All that a builder was told, and the MuJoCo model made of it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import mujoco
import numpy as np

from simstate.actuators.fingers import make_firm
from simstate.assets import limits
from simstate.assets.actors import ActorModel
from simstate.assets.editing import quietly
from simstate.assets.materials import set_stiffness, surface_of
from simstate.assets.options import ELLIPTIC_CONES, Options
from simstate.compute.tensors import CPU
from simstate.engines.choice import prepare_spec
from simstate.engines.materials import LEAST_FRICTION, colliding_geoms
from simstate.engines.primitives import sized_geom
from simstate.engines.protocol import Declared, Queries
from simstate.engines.rotors import EXPLICIT, add_rotors
from simstate.rendering.appearance import Appearance
from simstate.rendering.lights import Lights
from simstate.scene import start
from simstate.scene.attach import GROUND, compile_scene, keep_base_contacts
from simstate.scene.chains import Chains
from simstate.scene.enabled import Enabled
from simstate.scene.handles import make_layout
from simstate.scene.robot import Robot
from simstate.sensors.actuator_forces import ActuatorForces
from simstate.sensors.base import Draft, Sensors
from simstate.sensors.mjcf import MjcfSensors
from simstate.sensors.site import Sites
from simstate.structs.articulation import Articulation
from simstate.structs.bodies import Actor
from simstate.structs.contents import Contents
from simstate.terrain import Terrain, geoms

_TerrainForm = Callable[[mujoco.MjSpec, Terrain, dict[str, Any]], None]
_ActorForm = Callable[[ActorModel, mujoco.MjSpec], None]
_RobotForm = Callable[[Robot, mujoco.MjSpec], None]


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
        self.appearance = Appearance(Lights(self.contents.bindings))
        self.enabled = Enabled(self.contents, self.sensors, self.appearance.painted)
        self.device = CPU
        self.actors: dict[Actor, ActorModel] = {}
        self.robots: dict[str, Robot] = {}
        self.chains: dict[str, Chains] = {}
        self.has_rotors = True  # whether servos get the rotors that they need
        self.terrain: Terrain | None = None
        self._terrain_attributes: dict[str, Any] = {}
        self._size = limits.Size()
        self._varied: list[Actor] = []
        # In the order of adding: the attributes of a ground, an actor, or the name of a robot.
        self._parts: list[dict[str, Any] | ActorModel | str] = []

    def add_ground(self, attributes: dict[str, Any]) -> None:
        """Add an endless plane with these attributes of a geom."""
        plane = {"name": GROUND, "type": mujoco.mjtGeom.mjGEOM_PLANE, "size": [0, 0, 1]}
        self._parts.append(plane | attributes)
        self._choose_cone("the ground", attributes)

    def add_terrain(self, terrain: Terrain, attributes: dict[str, Any]) -> Terrain:
        """Add a terrain with these attributes of a geom, and return the scene's own copy of it."""
        self.terrain = copy.copy(terrain)
        self.terrain.move_to(self.device)
        self._terrain_attributes = attributes
        self._choose_cone("the terrain", attributes)
        return self.terrain

    def add_actor(self, name: str, model: ActorModel, has_variants: bool) -> Actor:
        """Add a rigid body, and return its handle."""
        self._make_room(name, model.size)
        actor = Actor(name, self.contents.bindings, kinematic=model.kinematic)
        self.actors[actor] = model
        self._parts.append(model)
        self.contents.add_actor(actor, model.body_name)
        self._choose_cone(repr(name), model.attributes)
        if has_variants:
            self._varied.append(actor)
            self.appearance.variants[model.body_name] = model.variant_of_drawn
            self.enabled.add_found("variant", [model.body_name])
        elif sized_geom(model.models[0], 1) is not None:
            self.enabled.may_be_sized.add(actor)
        return actor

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
        handle = self.contents.add_articulation(robot.name, layout, robot.imported.base.roots)
        self.chains[robot.name] = chains = Chains(handle, robot.imported, self.sensors.of(Sites))
        self.contents.bindings[handle].computed["solve_ik"] = chains.solve
        for name, actor in layout.actors.items():
            if sized_geom(robot.imported.model, robot.imported.model.body(name).id) is not None:
                self.enabled.may_be_sized.add(actor)
        for link, material in robot.materials.items():
            self._choose_cone(repr(f"{robot.name}/{link}"), surface_of(material))
        return handle

    def variant(self, *, option: Options | None = None, robots: Iterable[Robot] = ()) -> Blueprint:
        """Return a copy to compile, with other options or with other versions of some robots."""
        other = copy.copy(self)
        other.option = option or self.option
        other.robots = self.robots | {robot.name: robot for robot in robots}
        return other

    def compile(self, engine: str) -> tuple[mujoco.MjModel, Declared]:
        """Compile the model for an engine, and put what else was declared in that model's ids."""
        return self._compile(engine, is_plain=False)[1:]

    def compile_plain(self) -> tuple[mujoco.MjSpec, mujoco.MjModel, Declared]:
        """Compile for the C engine without the sensors that it adds, and return the spec too."""
        return self._compile("mujoco", is_plain=True)

    def compile_for_pictures(self) -> mujoco.MjModel:
        """Compile a second model, which has the shapes that show, and the markers."""
        spec = self._assemble(geoms.add_scenery, ActorModel.add_drawn_to, Robot.add_drawn_to)
        return compile_scene(spec, (), partial(self.appearance.apply_to, spec))

    def _compile(
        self, engine: str, is_plain: bool
    ) -> tuple[mujoco.MjSpec, mujoco.MjModel, Declared]:
        spec = self._assemble(geoms.add_solids if engine == "mujoco" else geoms.add_stand_in)
        robots = self.robots.values()
        if fingers := [joint for robot in robots for joint in robot.fingers]:
            make_firm(spec, fingers)
        links = {robot.name: robot.links for robot in robots}
        welded = [f"{each.name}/{name}" for each in robots for name in each.imported.base.welded]
        queries = Queries()
        sensor_settings: dict[str, np.ndarray] = {}

        def finish(draft: mujoco.MjModel) -> None:
            keep_base_contacts(spec, draft, welded)
            if self.has_rotors:
                self._add_rotors(spec, draft, self.enabled.ids(draft, links))
            if stiffnesses := self._stiffnesses():
                set_stiffness(spec, draft, stiffnesses)
            self.enabled.prepare(spec, draft, links)
            for_sensors = Draft(spec, draft, links, self._ground(draft), queries, sensor_settings)
            for kind in () if is_plain else self.sensors:
                kind.declare(for_sensors)
            prepare_spec(engine, spec, draft, queries)

        model = compile_scene(spec, [robot.imported for robot in robots], finish)
        data = mujoco.MjData(model)
        for robot in robots:
            robot.write_start(model, data, self.terrain)
        declared = Declared(
            physics=self.enabled.ids(model, links),
            queries=queries,
            sensor_settings=sensor_settings,
            start={name: getattr(data, name).copy() for name in start.FIELDS},
            own_sensors=len(self.sensors.of(MjcfSensors).handles),
            terrain=None if self.terrain is None else self.terrain.surface,
            variants=[self.actors[actor].variants_in(spec, model) for actor in self._varied],
        )
        return spec, model, declared

    def _add_rotors(
        self, spec: mujoco.MjSpec, model: mujoco.MjModel, enabled: dict[str, list[int]]
    ) -> None:
        """Give the servos the inertia that they need to be stable."""
        also = dict.fromkeys(enabled.get("force_limit", ()), 0.0)
        for name, robot in self.robots.items():
            if model.opt.integrator in EXPLICIT:  # under which a servo shakes with no limit too
                also |= {model.actuator(f"{name}/{x.name}").id: 0.0 for x in robot.servos}
            also |= {model.actuator(k).id: x for k, x in robot.leaders(model.opt.timestep).items()}
        add_rotors(spec, model, also, enabled.get("kd", ()))

    def _stiffnesses(self) -> dict[str, float]:
        """Return the stiffness of each body that was given one, by its name in the model."""
        materials = {each.body_name: each.material for each in self.actors.values()}
        for name, robot in self.robots.items():
            materials |= {f"{name}/{link}": each for link, each in robot.materials.items()}
        return {body: x["stiffness"] for body, x in materials.items() if "stiffness" in x}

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

    def _assemble(
        self,
        add_terrain: _TerrainForm,
        add_actor: _ActorForm = ActorModel.add_to,
        add_robot: _RobotForm = Robot.add_to,
    ) -> mujoco.MjSpec:
        spec = mujoco.MjSpec()
        self.option.write_to(spec.option)
        for part in self._parts:
            if isinstance(part, str):
                add_robot(self.robots[part], spec)
            elif isinstance(part, ActorModel):
                add_actor(part, spec)
            else:
                spec.worldbody.add_geom(**part)
        if self.terrain is not None:
            with quietly():
                geoms.remove_floors(spec, spec.compile())
            add_terrain(spec, self.terrain, self._terrain_attributes)
        return spec
