"""All that a builder was told, and the MuJoCo model made of it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import mujoco

from simstate.assets import limits
from simstate.assets.editing import quietly
from simstate.assets.keyframes import Keyframe
from simstate.assets.model import Imported
from simstate.assets.options import ELLIPTIC_CONES, Options
from simstate.assets.shapes import Placement, Shape
from simstate.engines.choice import prepare_spec
from simstate.engines.physics import LEAST_FRICTION
from simstate.engines.protocol import Declared
from simstate.rendering.appearance import Appearance
from simstate.scene import start
from simstate.scene.attach import GROUND, attach, compile_scene, keep_base_contacts
from simstate.scene.contents import Contents
from simstate.scene.declarations import Declarations
from simstate.scene.servos import Servo
from simstate.structs.articulation import Articulation
from simstate.structs.bodies import Actor


@dataclass
class Robot:
    name: str
    imported: Imported
    placement: Placement | None
    start: Keyframe
    clears_ground: bool
    servos: list[Servo] = field(default_factory=list)
    is_ground: bool = True  # whether contacts count what its file fixes to the world as ground

    @property
    def links(self) -> list[str]:
        return [f"{self.name}/{link}" for link in self.imported.links]

    @property
    def anchors(self) -> list[str]:
        """The top-level bodies that count as ground: a fixed base, or the file's static bodies."""
        base = self.imported.base
        names = (base.roots if base.fixed else base.welded) if self.is_ground else ()
        return [f"{self.name}/{name}" for name in names]

    def add_to(self, spec: mujoco.MjSpec) -> None:
        attach(spec, self.name, self.imported, self.placement)
        for servo in self.servos:
            servo.add_to(spec, f"{self.name}/")

    def write_start(self, model: mujoco.MjModel, data: mujoco.MjData) -> None:
        """Into the data of the scene's `model`. A placement goes before the keyframe's root."""
        roots = self.imported.base.roots
        key = self.start
        if self.placement is not None:
            key = replace(key, poses={k: x for k, x in key.poses.items() if k not in roots})
        start.write_start(self.name, key, self.imported.model, model, data)
        if self.clears_ground:
            start.clear_ground(f"{self.name}/{roots[0]}", model, data)


class Blueprint:
    """Each compile starts from an empty spec, so a build that fails leaves no trace."""

    def __init__(self) -> None:
        self.option = Options()
        self.contents = Contents()
        self.declarations = Declarations(self.contents)
        self.robots: dict[str, Robot] = {}
        self.appearance = Appearance()
        self._size = limits.Size()
        self._parts: list[Callable[[mujoco.MjSpec], Any] | str] = []  # a str names a robot

    def add_ground(self, attributes: dict[str, Any]) -> None:
        plane = {"name": GROUND, "type": mujoco.mjtGeom.mjGEOM_PLANE, "size": [0, 0, 1]}
        self._parts.append(lambda spec: spec.worldbody.add_geom(**plane, **attributes))
        self._choose_cone("the ground", attributes)

    def add_actor(
        self, actor: Actor, shape: Shape, attributes: dict[str, Any], placement: Placement
    ) -> None:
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

    def add_robot(self, articulation: Articulation, robot: Robot) -> None:
        mounts = limits.Size({limits.BODIES: len(robot.imported.base.mounts)})  # not the user's
        self._make_room(robot.name, limits.size_of_model(robot.imported.model) - mounts)
        self.robots[robot.name] = robot
        self._parts.append(robot.name)
        self.declarations.links[robot.name] = robot.links
        self.option.add_file(repr(robot.name), robot.imported.options)
        self.contents.add_articulation(articulation, robot.imported.base.roots)

    def variant(self, *, option: Options | None = None, robots: Iterable[Robot] = ()) -> Blueprint:
        """A copy to compile, with other options, or with these robots in place of their own."""
        other = copy.copy(self)
        other.option = option or self.option
        other.robots = self.robots | {robot.name: robot for robot in robots}
        other.declarations = copy.copy(self.declarations)
        other.declarations.links = {name: robot.links for name, robot in other.robots.items()}
        return other

    def compile(self, engine: str) -> tuple[mujoco.MjModel, Declared]:
        spec = self._assemble()
        declarations = self.declarations
        robots = self.robots.values()
        welded = [f"{each.name}/{name}" for each in robots for name in each.imported.base.welded]
        anchors = [name for robot in robots for name in robot.anchors]

        def finish(draft: mujoco.MjModel) -> None:
            keep_base_contacts(spec, draft, welded)
            declarations.prepare(spec, draft)
            prepare_spec(engine, spec, draft, declarations.watches(draft, anchors))

        model = compile_scene(spec, [robot.imported for robot in robots], finish)
        data = mujoco.MjData(model)
        for robot in robots:
            robot.write_start(model, data)
        return model, Declared(
            physics=declarations.physics(model),
            contacts=declarations.watches(model, anchors),
            start={name: getattr(data, name).copy() for name in start.FIELDS},
        )

    def compile_for_pictures(self) -> mujoco.MjModel:
        spec = self._assemble()
        return compile_scene(spec, (), partial(self.appearance.dress, spec))

    def _make_room(self, name: str, added: limits.Size) -> None:
        size = self._size + added
        limits.check_size(size, f"with {name!r}, the scene would have")
        self._size = size

    def _choose_cone(self, owner: str, attributes: dict[str, Any]) -> None:
        """A narrow pyramidal cone throws bodies apart, where an elliptic one does not."""
        friction = attributes["friction"][0] if "friction" in attributes else 0
        if 0 < friction < LEAST_FRICTION and attributes.get("contype", 1):
            owner += f", whose friction of {friction:g} is too low for pyramidal cones"
            self.option.add_file(owner, ELLIPTIC_CONES)

    def _assemble(self) -> mujoco.MjSpec:
        spec = mujoco.MjSpec()
        self.option.write_to(spec.option)
        for part in self._parts:
            (self.robots[part].add_to if isinstance(part, str) else part)(spec)
        return spec
