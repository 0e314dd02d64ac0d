"""All that a builder was told, and the MuJoCo model made of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import mujoco

from simstate.engines.choice import prepare_spec
from simstate.engines.protocol import Declared
from simstate.scene import start
from simstate.scene.attach import GROUND, attach, compile_scene, warn_of_ignored_options
from simstate.scene.contents import Contents
from simstate.scene.declarations import Declarations
from simstate.scene.importing.editing import quietly
from simstate.scene.importing.keyframes import Keyframe
from simstate.scene.importing.model import Imported
from simstate.scene.pictures.look import Look
from simstate.scene.servos import Servo
from simstate.scene.shapes import Placement, Shape
from simstate.structs.articulation import Articulation
from simstate.structs.bodies import Actor


@dataclass
class Robot:
    name: str
    imported: Imported
    placement: Placement | None
    start: Keyframe
    servos: list[Servo] = field(default_factory=list)

    def add_to(self, spec: mujoco.MjSpec) -> None:
        attach(spec, self.name, self.imported, self.placement)
        for servo in self.servos:
            servo.add_to(spec, f"{self.name}/")


class Blueprint:
    """Each compile starts from an empty spec, so a build that fails leaves no trace."""

    def __init__(self, timestep: float) -> None:
        self._empty = mujoco.MjSpec()
        self.option = self._empty.option
        self.option.timestep = timestep
        self.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        self.contents = Contents()
        self.declarations = Declarations(self.contents)
        self.robots: dict[str, Robot] = {}
        self.look = Look()
        self._parts: list[Callable[[mujoco.MjSpec], Any]] = []

    def add_ground(self, attributes: dict[str, Any]) -> None:
        plane = {"name": GROUND, "type": mujoco.mjtGeom.mjGEOM_PLANE, "size": [0, 0, 1]}
        self._parts.append(lambda spec: spec.worldbody.add_geom(**plane, **attributes))

    def add_actor(
        self, actor: Actor, shape: Shape, attributes: dict[str, Any], placement: Placement
    ) -> None:
        name, (p, q) = f"/{actor.name}", placement

        def add_to(spec: mujoco.MjSpec) -> mujoco.MjSpec:
            body = spec.worldbody.add_body(name=name, pos=p, quat=q, mocap=actor.kinematic)
            body.add_geom(**shape(spec), **attributes)
            if not actor.kinematic:
                body.add_freejoint()
            return spec

        try:
            with quietly():
                add_to(mujoco.MjSpec()).compile()
        except ValueError as error:
            raise ValueError(
                f"{actor.name!r} is too small, flat or light to simulate: {error}"
            ) from None
        self._parts.append(add_to)
        self.contents.add_actor(actor, name)

    def add_robot(self, articulation: Articulation, robot: Robot) -> None:
        self.robots[robot.name] = robot
        self._parts.append(robot.add_to)
        self.contents.add_articulation(articulation, robot.imported.base.roots)

    def compile(self, engine: str) -> tuple[mujoco.MjModel, Declared]:
        spec, declarations = self._assemble(), self.declarations

        def finish(draft: mujoco.MjModel) -> None:
            declarations.prepare(spec, draft)
            prepare_spec(engine, spec, draft, declarations.watches(draft))

        models = {name: robot.imported for name, robot in self.robots.items()}
        model = compile_scene(spec, models.values(), finish)
        warn_of_ignored_options(self.option, models)
        data = mujoco.MjData(model)
        for robot in self.robots.values():
            start.write_start(robot.name, robot.start, robot.imported.model, model, data)
        return model, Declared(
            physics=declarations.physics(model),
            contacts=declarations.watches(model),
            start={name: getattr(data, name).copy() for name in start.FIELDS},
        )

    def compile_for_pictures(self) -> mujoco.MjModel:
        spec = self._assemble()
        return compile_scene(spec, (), partial(self.look.dress, spec))

    def _assemble(self) -> mujoco.MjSpec:
        spec = self._empty.copy()
        for part in self._parts:
            part(spec)
        return spec
