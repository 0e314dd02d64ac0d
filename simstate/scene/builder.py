"""Describes one env, and builds a batch of them."""

from collections.abc import Sequence
from typing import Any, Unpack

import mujoco
import torch

from simstate.buffers.context import WriteContext
from simstate.compute.options import (
    DeviceLike,
    ShapeLike,
    positive_number,
    resolve_backend,
    whole_number,
)
from simstate.compute.tensors import CPU
from simstate.engines.choice import resolve_engine
from simstate.engines.guarantee import Guarantee, resolve_guarantee
from simstate.engines.protocol import Settings
from simstate.scene import shapes
from simstate.scene.attach import (
    GROUND,
    attach,
    compile_scene,
    make_articulation,
    warn_of_ignored_options,
)
from simstate.scene.contents import Contents
from simstate.scene.mjcf import Imported, Source, import_model
from simstate.scene.scene import Scene
from simstate.scene.shapes import ShapeOptions
from simstate.structs.articulation import Articulation
from simstate.structs.bodies import Actor
from simstate.structs.fields import DtypeLike, Field, Parameter


class SceneBuilder:
    """Each `add_*` returns a handle, which has names and sizes at once, and state after `build`."""

    def __init__(self, *, timestep: float = 0.005) -> None:
        self._spec = mujoco.MjSpec()
        self._spec.option.timestep = positive_number("timestep", timestep)
        self._spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        self._contents = Contents()
        self._models: dict[str, Imported] = {}
        self._has_ground = self._built = False
        self._device = CPU  # of the handles' constants until the build; an env knows it sooner

    @property
    def option(self) -> mujoco.MjOption:
        """MuJoCo's solver options, for the whole scene: its defaults, but with implicitfast."""
        self._check_open()
        return self._spec.option

    def add_ground(
        self, *, friction: float | None = None, color: Sequence[float] | None = None
    ) -> None:
        """An endless plane at z = 0."""
        self._check_open()
        if self._has_ground:
            raise ValueError("the scene already has a ground; call add_ground once")
        attributes = shapes.geom_attributes({"friction": friction, "color": color})
        plane = mujoco.mjtGeom.mjGEOM_PLANE
        self._spec.worldbody.add_geom(name=GROUND, type=plane, size=[0, 0, 1], **attributes)
        self._has_ground = True

    def add_box(
        self, name: str, half_size: float | Sequence[float], **options: Unpack[ShapeOptions]
    ) -> Actor:
        return self._add_shape(name, "BOX", shapes.box_size(half_size), options)

    def add_sphere(self, name: str, radius: float, **options: Unpack[ShapeOptions]) -> Actor:
        return self._add_shape(name, "SPHERE", shapes.round_size(radius), options)

    def add_capsule(
        self, name: str, radius: float, half_length: float, **options: Unpack[ShapeOptions]
    ) -> Actor:
        """Along its own z axis. `half_length` leaves out the caps."""
        return self._add_shape(name, "CAPSULE", shapes.round_size(radius, half_length), options)

    def add_cylinder(
        self, name: str, radius: float, half_length: float, **options: Unpack[ShapeOptions]
    ) -> Actor:
        """Along its own z axis."""
        return self._add_shape(name, "CYLINDER", shapes.round_size(radius, half_length), options)

    def add_articulation(self, name: str, source: Source, *, pose: Any = None) -> Articulation:
        """From an MJCF file or an `MjSpec`. `pose` is where its root starts, if not the file's.

        A model that is one tree on a free joint is floating. Any other has a fixed base, and its
        free and mocap bodies are the actors in `actors_map`.
        """
        self._check_name(name)
        placement = None if pose is None else shapes.resolve_placement(pose)
        imported = import_model(source)
        articulation = make_articulation(name, imported, self._device)
        attach(self._spec, name, imported, placement)
        self._models[name] = imported
        self._contents.add_articulation(articulation, imported.roots)
        return articulation

    def add_field(
        self,
        name: str,
        shape: ShapeLike = (),
        *,
        dtype: DtypeLike = float,
        default: Any = 0,
        persistent: bool = False,
    ) -> Field:
        """State of a task's own, `(num_envs, *shape)`."""
        self._check_name(name)
        field = Field(name, shape=shape, dtype=dtype, default=default, persistent=persistent)
        self._contents.fields[name] = field
        return field

    def add_parameter(self, name: str, default: Any, *, dtype: DtypeLike = float) -> Parameter:
        """One value for all envs, with the shape of `default`."""
        self._check_name(name)
        parameter = self._contents.parameters[name] = Parameter(name, default, dtype=dtype)
        return parameter

    def build(
        self,
        num_envs: int,
        *,
        device: DeviceLike = None,
        backend: str | None = None,
        engine: str | None = None,
        guarantee: Guarantee | str | None = None,
        nconmax: int | None = None,
        njmax: int | None = None,
    ) -> Scene:
        """`nconmax` and `njmax` are each env's room for contacts and constraint rows."""
        self._check_open()
        num_envs = whole_number("num_envs", num_envs)
        engine, device = resolve_engine(engine, device)
        context = WriteContext(device, resolve_backend(backend))
        settings = Settings(
            resolve_guarantee(guarantee),
            None if nconmax is None else whole_number("nconmax", nconmax),
            None if njmax is None else whole_number("njmax", njmax),
        )
        model = compile_scene(self._spec, self._models.values())
        warn_of_ignored_options(self._spec.option, self._models)
        with torch.inference_mode(False):
            scene = Scene(model, self._contents, num_envs, context, engine, settings)
        self._built = True
        return scene

    def _add_shape(self, name: str, kind: str, size: list[float], options: ShapeOptions) -> Actor:
        self._check_name(name)
        attributes = shapes.geom_attributes(options)
        p, q = shapes.resolve_placement(options.get("pose"))
        actor = Actor(name, kinematic=bool(options.get("kinematic")))

        def add_to(spec: mujoco.MjSpec) -> mujoco.MjSpec:
            body = spec.worldbody.add_body(name=f"/{name}", pos=p, quat=q, mocap=actor.kinematic)
            body.add_geom(type=getattr(mujoco.mjtGeom, f"mjGEOM_{kind}"), size=size, **attributes)
            if not actor.kinematic:
                body.add_freejoint()
            return spec

        try:
            add_to(mujoco.MjSpec()).compile()  # alone first, since a spec cannot take it back
        except ValueError as error:
            raise ValueError(f"{name!r} is too small or light to simulate: {error}") from None
        add_to(self._spec)
        self._contents.add_actor(actor, f"/{name}")
        return actor

    def _check_open(self) -> None:
        if self._built:
            raise RuntimeError("this builder has built its scene; make a new SceneBuilder")

    def _check_name(self, name: str) -> None:
        self._check_open()
        if not isinstance(name, str):
            raise TypeError(f"the first argument is a name, a str; got {name!r}")
        if not name or "/" in name or not name.isprintable():
            raise ValueError(f"a name must be printable, not empty, and have no '/', got {name!r}")
        if name in self._contents:
            raise ValueError(f"the name {name!r} is already used in this scene; choose another")
