"""Describes one env, and builds a batch of them."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch

from simstate.actuators.arguments import MotorOptions, make_servos
from simstate.assets import shapes
from simstate.assets.model import Source, import_model
from simstate.assets.options import Options
from simstate.assets.shapes import ShapeOptions
from simstate.compute.locking import note_build
from simstate.compute.memory import check_fit, explain_out_of_memory
from simstate.compute.options import (
    DeviceLike,
    ShapeLike,
    flag,
    positive_number,
    resolve_backend,
    whole_number,
)
from simstate.engines.choice import least_bytes, resolve_engine
from simstate.engines.guarantee import Guarantee, resolve_guarantee
from simstate.engines.protocol import Settings
from simstate.rendering.appearance import make_marker
from simstate.rendering.camera import DEFAULT_FOV, DEFAULT_SIZE, make_camera
from simstate.scene.blueprint import Blueprint, Robot
from simstate.scene.scene import Scene
from simstate.scene.simulation import Simulation
from simstate.scene.start import has_no_height, resolve_start
from simstate.sensors.base import Kind
from simstate.sensors.contact import Contact, Contacts
from simstate.sensors.history import Histories, History
from simstate.sensors.rays import HeightScan, HeightScans, RayCasts, Rays
from simstate.sensors.site import Site, Sites
from simstate.storage.files import PathLike
from simstate.structs.articulation import Articulation
from simstate.structs.bodies import Actor, Body
from simstate.structs.fields import DtypeLike, Field, Parameter, field_default, parameter_default
from simstate.structs.names import Selection
from simstate.terrain import Terrain


class SceneBuilder:
    """Describes one env, and then builds a batch of them.

    Each `add_*` returns a handle, which has its names and sizes at once, and its state after
    `build`. Lengths are in metres, and the world's z axis points up.

    Args:
        timestep: The seconds in one substep, in place of a model file's or the default of 0.005.
    """

    def __init__(self, *, timestep: float | None = None) -> None:
        note_build()
        self.blueprint = Blueprint()  # for the rest of simstate, and not for users
        if timestep is not None:
            self.blueprint.option.timestep = positive_number("timestep", timestep)
        self._contents = self.blueprint.contents
        self._sensors = self.blueprint.sensors
        self._has_ground = False
        self._built = False

    @property
    def option(self) -> Options:
        """MuJoCo's solver options, for the whole scene.

        One that you do not assign is as a model file states it, or else MuJoCo's default, but for
        a timestep of 0.005 and the implicitfast integrator.
        """
        self._check_open()
        return self.blueprint.option

    def add_ground(
        self, *, friction: float | None = None, color: Sequence[float] | None = None
    ) -> None:
        """Add an endless plane at z = 0.

        Args:
            friction: Its sliding friction coefficient.
            color: Its red, green, blue and optional alpha, each from 0 to 1.
        """
        self.blueprint.add_ground(self._ground_attributes(friction, color))
        self._has_ground = True

    def add_terrain(
        self,
        terrain: Terrain,
        *,
        friction: float | None = None,
        color: Sequence[float] | None = None,
    ) -> Terrain:
        """Add uneven ground, in place of `add_ground` and of the floors in model files.

        Args:
            terrain: A `simstate.terrain.Terrain`, which other scenes may use too.
            friction: Its sliding friction coefficient.
            color: Its red, green, blue and optional alpha, each from 0 to 1.

        Returns:
            The same terrain, with its `origins` on the scene's device.
        """
        attributes = self._ground_attributes(friction, color)
        if not isinstance(terrain, Terrain):
            raise TypeError(
                f"add_terrain takes a simstate.terrain.Terrain, got {type(terrain).__name__}; "
                "Terrain.from_heights makes one of an array"
            )
        self._has_ground = True
        return self.blueprint.add_terrain(terrain, attributes)

    def add_box(
        self, name: str, half_size: float | Sequence[float], **options: Unpack[ShapeOptions]
    ) -> Actor:
        """Add a box, centred on the actor's origin.

        Args:
            name: Its name in the scene.
            half_size: Half its size in metres, as one number or along each of its own three axes.
            **options: Its first pose, mass, friction and looks, as `ShapeOptions` lists them.
        """
        return self._add_shape(name, shapes.box_shape(half_size), options)

    def add_sphere(self, name: str, radius: float, **options: Unpack[ShapeOptions]) -> Actor:
        """Add a sphere with a `radius` in metres, and the options of `add_box`."""
        return self._add_shape(name, shapes.round_shape("SPHERE", radius), options)

    def add_capsule(
        self, name: str, radius: float, half_length: float, **options: Unpack[ShapeOptions]
    ) -> Actor:
        """Add a capsule along its own z axis, with the options of `add_box`.

        Its sizes are in metres, and `half_length` leaves out the caps.
        """
        return self._add_shape(name, shapes.round_shape("CAPSULE", radius, half_length), options)

    def add_cylinder(
        self, name: str, radius: float, half_length: float, **options: Unpack[ShapeOptions]
    ) -> Actor:
        """Add a cylinder along its own z axis, with sizes in metres and `add_box`'s options."""
        return self._add_shape(name, shapes.round_shape("CYLINDER", radius, half_length), options)

    def add_mesh(
        self,
        name: str,
        source: PathLike,
        *,
        scale: float | Sequence[float] = 1.0,
        **options: Unpack[ShapeOptions],
    ) -> Actor:
        """Add an actor from a mesh file, whose convex hull collides.

        Args:
            name: Its name in the scene.
            source: An STL, OBJ, DAE, GLB, glTF or PLY file, whose origin is the actor's.
            scale: The factor that takes the file's units to metres, for all three axes or for each.
            **options: The options of `add_box`.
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
        start = resolve_start(f"Articulation({name!r})", imported, keyframe, default_qpos)
        clears_ground = placement is None and has_no_height(imported, start)
        return self.blueprint.add_robot(Robot(name, imported, placement, start, clears_ground))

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

    def add_site(self, name: str, body: Any, *, pose: Any = None) -> Site:
        """Add a frame that is fixed to a body.

        Args:
            name: Its name in the scene.
            body: An actor, a link or an articulation's root, or the name of one.
            pose: Its pose in the body's frame, as a `Pose` in metres.
        """
        return self._sensors_for(name, Sites).add(name, body, shapes.resolve_placement(pose))

    def add_contact(self, name: str, bodies: Any, *, against: Any = None) -> Contact:
        """Add a sensor of what presses on a body, or on each item of a list.

        A body is an actor or a link, or its name in the scene. "ground" is all that is fixed to the
        world. An articulation, or a list inside the list, counts as one body.

        Args:
            name: Its name in the scene.
            bodies: A body, or a list of them.
            against: The only body or bodies whose contacts count. By default all do. An
                articulation against itself senses its self-collisions.
        """
        return self._sensors_for(name, Contacts).add(name, bodies, against)

    def add_height_scan(
        self,
        name: str,
        body: Any,
        *,
        size: Sequence[float] = (1.6, 1.0),
        spacing: float = 0.1,
        max_distance: float = 5.0,
        headroom: float = 1.0,
    ) -> HeightScan:
        """Add a level grid of points around a body, which measures the ground's height at each.

        Args:
            name: Its name in the scene.
            body: An actor, a link, an articulation's root or a site, or the name of one.
            size: The grid's length along the body's heading, and its width, in metres.
            spacing: The metres between two points.
            max_distance: The metres below the body down to which it finds ground.
            headroom: The metres above the body up to which a model file's fixed geoms are ground,
                and above which they are a roof. A terrain is ground at any height.
        """
        scans = self._sensors_for(name, HeightScans)
        return scans.add(name, self._find_mount(body), size, spacing, max_distance, headroom)

    def add_rays(
        self,
        name: str,
        body: Any,
        directions: Any,
        *,
        max_distance: float = 10.0,
        against: Any = None,
    ) -> Rays:
        """Add rays that start at a body's origin. They pass through it, and all that is welded on.

        Args:
            name: Its name in the scene.
            body: An actor, a link, an articulation's root or a site, or the name of one.
            directions: A vector of any length for each ray, `(rays, 3)`, in the body's frame.
            max_distance: The metres at which a ray ends.
            against: The only bodies that they hit, as in `add_contact`. By default they hit all.
        """
        casts = self._sensors_for(name, RayCasts)
        return casts.add(name, self._find_mount(body), directions, max_distance, against)

    def add_history(self, name: str, shape: ShapeLike, length: int) -> History:
        """Add a memory of the last few values of anything, which a reset empties.

        Args:
            name: Its name in the scene.
            shape: The shape of one value in one env.
            length: The number of values that it keeps.
        """
        return self._sensors_for(name, Histories).add(name, shape, length)

    def enable(self, what: str | Sequence[str], on: Any = None) -> None:
        """Allow the setters of one per-env quantity, or of several.

        "mass", "inertia", "center_of_mass", "friction" and "softness" are for actors, links, and
        all the links of an articulation. "force" is for actors, links, and an articulation's root,
        and covers torque. "damping", "armature", "friction_loss", "stiffness", "joint_range",
        "gains", "gear" and "force_limit" are for articulations, and "gravity" needs no `on`.
        "sensor" changes nothing, since every sensor can be read.

        Args:
            what: One of those words, or a list of them.
            on: A handle or its name, or a list of them.
        """
        self._check_open()
        self.blueprint.enabled.add(what, on)

    def add_field(
        self,
        name: str,
        shape: ShapeLike = (),
        *,
        dtype: DtypeLike = float,
        default: Any = 0,
        persistent: bool = False,
    ) -> Field:
        """Add state of a task's own, which has the shape `(num_envs, *shape)`.

        Args:
            name: Its name in the scene.
            shape: The shape of one env's value.
            dtype: `float`, `int`, `bool`, or a torch dtype of 32 or 64 bits.
            default: The value after a reset, which must broadcast to `shape`.
            persistent: Whether it outlives episodes, so that only a seeded reset restores it.
        """
        self._check_name(name)
        value = field_default(name, shape, dtype, default)
        return self._contents.add_field(name, value, bool(persistent))

    def add_parameter(self, name: str, default: Any, *, dtype: DtypeLike = float) -> Parameter:
        """Add one value for all envs, which can change between steps.

        Args:
            name: Its name in the scene.
            default: Its first value, which also gives its shape.
            dtype: `float`, `int`, `bool`, or a torch dtype of 32 or 64 bits.
        """
        self._check_name(name)
        return self._contents.add_parameter(name, parameter_default(name, dtype, default))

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
        """Aim the camera of the scene's pictures, in place of one that frames everything.

        Args:
            position: Where the camera is, of shape `(3,)`, in metres in the world frame.
            target: The point that it looks at, likewise.
            follow: A body or a site. Both points are then offsets from it, in world axes.
            attach: A body or a site. Both points are then in its frame, and turn with it.
            fov: The vertical angle of view, in degrees.
            size: The width and height in pixels.
        """
        self._check_open()
        if follow is not None and attach is not None:
            raise ValueError("pass follow or attach, not both")
        body = self._find_frame(attach if follow is None else follow)
        turns = attach is not None
        self.blueprint.appearance.camera = make_camera(position, target, body, turns, fov, size)

    def add_marker(
        self, field: Field, *, radius: float = 0.02, color: Sequence[float] = (0.1, 0.75, 0.3)
    ) -> None:
        """Show a field's value as a ball in pictures, which is no body.

        Args:
            field: A field of shape `(3,)`, or `(2,)` for x and y, in metres in the world frame.
            radius: The ball's radius in metres.
            color: Its red, green, blue and optional alpha, each from 0 to 1.
        """
        self._check_open()
        if not any(field is each for each in self._contents.fields.values()):
            raise TypeError(f"a marker needs a field from this builder's add_field, got {field!r}")
        self.blueprint.appearance.markers.append(make_marker(field, radius, color))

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
        """Compile the model and allocate a batch of envs. A builder builds once.

        Args:
            num_envs: The number of envs.
            device: A torch device. By default it is a GPU, if there is one.
            backend: "warp" or "torch", for the setters. Both give the same bits.
            engine: "mujoco", the default on a CPU, or "mujoco_warp", the default on a GPU.
            guarantee: The `Guarantee` to insist on. By default the scene gets the strongest it can.
            nconmax: Each env's room for contacts at first, in MuJoCo Warp.
            njmax: Each env's room for constraint rows at first, in MuJoCo Warp.
        """
        self._check_open()
        num_envs = whole_number("num_envs", num_envs)
        positive_number("option.timestep", self.option.timestep)
        engine, device = resolve_engine(engine, device)
        backend = resolve_backend(backend)
        asked = (
            resolve_guarantee(guarantee),
            None if nconmax is None else whole_number("nconmax", nconmax),
            None if njmax is None else whole_number("njmax", njmax),
        )
        model, declared = self.blueprint.compile(engine)
        settings = Settings(*asked, declared)
        fields = sum(self._contents.defaults[name].nbytes for name in self._contents.fields)
        check_fit({**least_bytes(engine, model, settings), "fields": fields}, num_envs, device)
        with (
            torch.inference_mode(False),
            explain_out_of_memory("buffers and fields", num_envs, device),
        ):
            simulation = Simulation(
                model, self.blueprint, num_envs, device, backend, engine, settings
            )
        self._built = True
        return Scene(simulation)

    def _ground_attributes(
        self, friction: float | None, color: Sequence[float] | None
    ) -> dict[str, Any]:
        self._check_open()
        if self._has_ground:
            raise ValueError("the scene already has a ground; call add_ground or add_terrain once")
        return shapes.geom_attributes({"friction": friction, "color": color})

    def _sensors_for(self, name: str, kind: type[Kind]) -> Kind:
        """Check the name of a new sensor, and return the scene's sensors of its kind."""
        self._check_name(name)
        return self._sensors.of(kind)

    def _find_frame(self, item: Any) -> Body | Site | None:
        """Return the site or body that a user means, or `None` for the world."""
        for name, site in self._sensors.of(Sites).handles.items():
            if item is site or (isinstance(item, str) and item == name):
                return site
        return None if item is None else self._contents.find(item)

    def _find_mount(self, item: Any) -> Body | Site:
        if (frame := self._find_frame(item)) is None:
            raise ValueError(f"a sensor goes on a body or a site, got {item!r}; use add_site")
        return frame

    def _add_shape(self, name: str, shape: shapes.Shape, options: ShapeOptions) -> Actor:
        self._check_name(name)
        attributes = shapes.geom_attributes(options)
        placement = shapes.resolve_placement(options.get("pose"))
        actor = Actor(name, self._contents.bindings, kinematic=bool(options.get("kinematic")))
        self.blueprint.add_actor(actor, shape, attributes, placement)
        return actor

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

    def _check_open(self) -> None:
        if self._built:
            raise RuntimeError("this builder has built its scene; make a new SceneBuilder")

    def _check_name(self, name: str) -> None:
        self._check_open()
        if not isinstance(name, str):
            raise TypeError(f"the first argument is a name, a str; got {name!r}")
        if not name or "/" in name or not name.isprintable():
            raise ValueError(f"a name must be printable, not empty, and have no '/', got {name!r}")
        if name in self._contents or name in self._sensors:
            raise ValueError(f"the name {name!r} is already used in this scene; choose another")
