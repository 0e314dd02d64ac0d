"""Describes one env, and builds a batch of them."""

from collections.abc import Sequence
from typing import Any

import torch

from simstate.assets.actors import geom_attributes
from simstate.assets.options import Options
from simstate.compute.locking import note_build
from simstate.compute.memory import check_fit, explain_out_of_memory
from simstate.compute.options import (
    DeviceLike,
    ShapeLike,
    positive_number,
    resolve_backend,
    whole_number,
)
from simstate.engines.choice import least_bytes, resolve_engine
from simstate.engines.guarantee import Guarantee, resolve_guarantee
from simstate.engines.protocol import Settings
from simstate.scene.building.actors import ActorBuilding
from simstate.scene.building.pictures import PictureBuilding
from simstate.scene.building.robots import RobotBuilding
from simstate.scene.building.sensors import SensorBuilding
from simstate.scene.scene import Scene
from simstate.scene.simulation import Simulation
from simstate.structs.fields import DtypeLike, Field, Parameter, field_default, parameter_default
from simstate.terrain import Terrain


class SceneBuilder(ActorBuilding, RobotBuilding, SensorBuilding, PictureBuilding):
    """Describes one env, and then builds a batch of them.

    Each `add_*` returns a handle, which has its names and sizes at once, and its state after
    `build`. Lengths are in metres, and the world's z axis points up.

    Args:
        timestep: The seconds in one substep, in place of a model file's or the default of 0.005.
    """

    def __init__(self, *, timestep: float | None = None) -> None:
        note_build()
        super().__init__()
        if timestep is not None:
            self.blueprint.option.timestep = positive_number("timestep", timestep)
        self._has_ground = False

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

    def enable(self, what: str | Sequence[str], on: Any = None) -> None:
        """Allow the setters of one per-env quantity, or of several.

        "mass", "inertia", "center_of_mass", "friction", "softness" and "color" are for actors,
        links, and all the links of an articulation. "force" is for actors, links, and an
        articulation's root, and covers torque. "size" is for an actor that is one primitive, and
        brings "mass".
        "damping", "armature", "friction_loss", "stiffness", "joint_range",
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
        sizes = {**least_bytes(engine, model, settings), "fields": fields}
        for kind in self._sensors:
            sizes |= kind.least_bytes()
        check_fit(sizes, num_envs, device)
        with (
            torch.inference_mode(False),
            explain_out_of_memory("buffers, fields and sensors", num_envs, device),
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
        return geom_attributes({"friction": friction, "color": color})
