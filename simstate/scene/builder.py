"""Describes one env, and builds a batch of them."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch

from simstate.assets import shapes
from simstate.assets.model import Source, import_model
from simstate.assets.options import Options
from simstate.assets.shapes import ShapeOptions
from simstate.buffers.context import WriteContext
from simstate.compute.locking import note_build
from simstate.compute.memory import check_fit, making_room
from simstate.compute.options import (
    DeviceLike,
    ShapeLike,
    flag,
    positive_number,
    resolve_backend,
    whole_number,
)
from simstate.compute.tensors import CPU
from simstate.engines.choice import least_bytes, resolve_engine
from simstate.engines.guarantee import Guarantee, resolve_guarantee
from simstate.engines.protocol import Settings
from simstate.rendering.appearance import make_marker
from simstate.rendering.camera import DEFAULT_FOV, DEFAULT_SIZE, make_camera
from simstate.scene.blueprint import Blueprint, Robot
from simstate.scene.handles import make_articulation
from simstate.scene.scene import Scene
from simstate.scene.servos import make_servos
from simstate.scene.start import has_no_height, resolve_start
from simstate.storage.files import PathLike
from simstate.structs.articulation import Articulation
from simstate.structs.bodies import Actor
from simstate.structs.fields import DtypeLike, Field, Parameter
from simstate.structs.names import Selection
from simstate.structs.sensors import Contact, Site


class SceneBuilder:
    """Each `add_*` returns a handle, which has names and sizes at once, and state after `build`."""

    def __init__(self, *, timestep: float | None = None) -> None:
        note_build()
        self._blueprint = Blueprint()
        if timestep is not None:
            self._blueprint.option.timestep = positive_number("timestep", timestep)
        self._contents = self._blueprint.contents
        self._has_ground = self._built = False
        self._device = CPU  # of the handles' constants until the build; an env knows it sooner

    @property
    def option(self) -> Options:
        """MuJoCo's solver options, for the whole scene.

        One that you do not assign is as a model file states it, or else MuJoCo's default, but for
        a timestep of 0.005 and the implicitfast integrator.
        """
        self._check_open()
        return self._blueprint.option

    def add_ground(
        self, *, friction: float | None = None, color: Sequence[float] | None = None
    ) -> None:
        """An endless plane at z = 0."""
        self._check_open()
        if self._has_ground:
            raise ValueError("the scene already has a ground; call add_ground once")
        attributes = shapes.geom_attributes({"friction": friction, "color": color})
        self._blueprint.add_ground(attributes)
        self._has_ground = True

    def add_box(
        self, name: str, half_size: float | Sequence[float], **options: Unpack[ShapeOptions]
    ) -> Actor:
        return self._add_shape(name, shapes.box_shape(half_size), options)

    def add_sphere(self, name: str, radius: float, **options: Unpack[ShapeOptions]) -> Actor:
        return self._add_shape(name, shapes.round_shape("SPHERE", radius), options)

    def add_capsule(
        self, name: str, radius: float, half_length: float, **options: Unpack[ShapeOptions]
    ) -> Actor:
        """Along its own z axis. `half_length` leaves out the caps."""
        return self._add_shape(name, shapes.round_shape("CAPSULE", radius, half_length), options)

    def add_cylinder(
        self, name: str, radius: float, half_length: float, **options: Unpack[ShapeOptions]
    ) -> Actor:
        """Along its own z axis."""
        return self._add_shape(name, shapes.round_shape("CYLINDER", radius, half_length), options)

    def add_mesh(
        self,
        name: str,
        source: PathLike,
        *,
        scale: float | Sequence[float] = 1.0,
        **options: Unpack[ShapeOptions],
    ) -> Actor:
        """From an STL, OBJ, DAE, GLB, glTF or PLY file, whose origin is the actor's.

        Its convex hull collides.
        """
        self._check_name(name)
        return self._add_shape(name, shapes.mesh_shape(name, source, scale), options)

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
    ) -> Articulation:
        """From an MJCF file, a URDF file or an `MjSpec`.

        Unless `fixed_base` says otherwise, a model whose robot is on a free joint is floating, and
        any other has a fixed base. Its other free and mocap bodies are the actors in `actors_map`.

        It starts as in its file, or as in the `keyframe` of that name or index. On top of that,
        `pose` places the root, and `default_qpos` is a whole `qpos` or maps joint patterns to
        values. `package_dirs` are searched for `package://` meshes. `actuators=False` drops the
        file's actuators, and `self_collision=False` lets the links pass through each other.
        """
        self._check_name(name)
        placement = None if pose is None else shapes.resolve_placement(pose)
        imported = import_model(
            source,
            fixed_base=None if fixed_base is None else flag("fixed_base", fixed_base),
            package_dirs=package_dirs,
            actuators=flag("actuators", actuators),
            self_collision=flag("self_collision", self_collision),
        )
        owner = f"Articulation({name!r})"
        start = resolve_start(owner, imported, keyframe, default_qpos)
        articulation = make_articulation(name, imported, start, self._device)
        clears_ground = placement is None and has_no_height(imported, start)
        robot = Robot(name, imported, placement, start, clears_ground)
        self._blueprint.add_robot(articulation, robot)
        return articulation

    def add_position_servos(
        self,
        articulation: Articulation,
        joints: Selection = None,
        *,
        kp: Any,
        kd: Any,
        force_limit: Any = None,
        armature: Any = None,
    ) -> list[str]:
        """One on each joint, with force `kp * (ctrl - qpos) - kd * qvel`. Returns their names.

        Each number may also be one per joint. `force_limit` and `armature` default to the file's.
        A servo starts out holding its joint's default position.
        """
        values = {"kp": kp, "kd": kd, "force_limit": force_limit, "armature": armature}
        return self._add_servos("position", articulation, joints, values)

    def add_velocity_servos(
        self,
        articulation: Articulation,
        joints: Selection = None,
        *,
        kd: Any,
        force_limit: Any = None,
        armature: Any = None,
    ) -> list[str]:
        """As `add_position_servos`, with force `kd * (ctrl - qvel)`."""
        values = {"kp": None, "kd": kd, "force_limit": force_limit, "armature": armature}
        return self._add_servos("velocity", articulation, joints, values)

    def add_site(self, name: str, body: Any, *, pose: Any = None) -> Site:
        """A frame at `pose` in the frame of an actor, a link or an articulation's root."""
        self._check_name(name)
        handle = self._contents.find(body)
        offset = shapes.resolve_placement(pose)
        if isinstance(handle, Articulation):  # a link has a Jacobian, and a file's origin none
            handle = handle._root_link or handle
        site = self._contents.sites[name] = Site(name, handle)
        self._contents.site_offsets[name] = offset
        return site

    def add_contact(self, name: str, bodies: Any, *, against: Any = None) -> Contact:
        """Senses what presses on a body, or on each item of a list: anything, or only `against`.

        A body is an actor or a link, or its name in the scene; "ground" is all that is fixed to
        the world. An articulation, or a list inside the list, counts as one body.
        """
        self._check_name(name)
        shape = self._blueprint.declarations.watch(bodies, against)
        contact = self._contents.contacts[name] = Contact(name, shape)
        return contact

    def enable(self, what: str | Sequence[str], on: Any = None) -> None:
        """Allows the setters of one quantity or several, `on` one thing or a list.

        "mass", "center_of_mass" and "friction" are for actors, links, and all the links of an
        articulation. "force" is for actors, links, and an articulation's root, and covers torque.
        "damping", "armature" and "gains" are for articulations, and "gravity" needs no `on`.
        "sensor" changes nothing, since every sensor can be read.
        """
        self._check_open()
        self._blueprint.declarations.enable(what, on)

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

    def set_camera(
        self,
        position: Any,
        target: Any = (0, 0, 0),
        *,
        follow: Any = None,
        attach: Any = None,
        fov: float = DEFAULT_FOV,
        size: tuple[int, int] = DEFAULT_SIZE,
    ) -> None:
        """Aims the camera of the scene's pictures, in place of one that frames everything.

        With `follow`, a body or a site, both points are offsets from that in world axes. With
        `attach` they are in its own axes, so the camera turns with it. `fov` is the vertical angle
        in degrees, and `size` the width and height.
        """
        self._check_open()
        if follow is not None and attach is not None:
            raise ValueError("pass follow or attach, not both")
        body = self._contents.find_frame(attach if follow is None else follow)
        turns = attach is not None
        self._blueprint.appearance.camera = make_camera(position, target, body, turns, fov, size)

    def add_marker(
        self, field: Field, *, radius: float = 0.02, color: Sequence[float] = (0.1, 0.75, 0.3)
    ) -> None:
        """Shows a field of 3 numbers, or of x and y, as a ball in pictures. It is no body."""
        self._check_open()
        if not any(field is each for each in self._contents.fields.values()):
            raise TypeError(f"a marker needs a field from this builder's add_field, got {field!r}")
        self._blueprint.appearance.markers.append(make_marker(field, radius, color))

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
        """`nconmax` and `njmax` are each env's room for contacts and constraint rows, at first."""
        self._check_open()
        num_envs = whole_number("num_envs", num_envs)
        positive_number("option.timestep", self.option.timestep)
        engine, device = resolve_engine(engine, device)
        context = WriteContext(device, resolve_backend(backend))
        asked = (
            resolve_guarantee(guarantee),
            None if nconmax is None else whole_number("nconmax", nconmax),
            None if njmax is None else whole_number("njmax", njmax),
        )
        model, declared = self._blueprint.compile(engine)
        settings = Settings(*asked, declared)
        fields = sum(field._default.nbytes for field in self._contents.fields.values())
        check_fit({**least_bytes(engine, model, settings), "fields": fields}, num_envs, device)
        with torch.inference_mode(False), making_room("buffers and fields", num_envs, device):
            scene = Scene(model, self._blueprint, num_envs, context, engine, settings)
        self._built = True
        return scene

    def _add_shape(self, name: str, shape: shapes.Shape, options: ShapeOptions) -> Actor:
        self._check_name(name)
        attributes = shapes.geom_attributes(options)
        placement = shapes.resolve_placement(options.get("pose"))
        actor = Actor(name, kinematic=bool(options.get("kinematic")))
        self._blueprint.add_actor(actor, shape, attributes, placement)
        return actor

    def _add_servos(
        self, kind: str, articulation: Any, joints: Selection, values: dict[str, Any]
    ) -> list[str]:
        self._check_open()
        handle = self._contents.find(articulation)
        if not isinstance(handle, Articulation):
            raise TypeError(f"servos go on an articulation, got {articulation!r}")
        robot = self._blueprint.robots[handle.name]
        servos = make_servos(kind, handle, robot.imported, robot.servos, joints, values)
        robot.servos += servos
        for servo in servos:
            handle._add_actuator(servo.name)
        return [servo.name for servo in servos]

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
