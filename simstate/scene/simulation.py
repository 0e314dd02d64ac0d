"""The insides of a built scene, which `Scene` and a task's env both work on."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import mujoco
import torch
from torch import Tensor

from simstate.buffers.context import POSES, WriteContext
from simstate.buffers.defaults import Defaults
from simstate.buffers.selection import pick
from simstate.buffers.table import Table
from simstate.buffers.view import View
from simstate.compute.memory import explain_out_of_memory
from simstate.compute.streams import is_capturing
from simstate.compute.tensors import CPU
from simstate.engines.choice import make_engine
from simstate.engines.controls import ControlMemory, may_be_huge, remembers_controls
from simstate.engines.generalized import GeneralizedCoordinates
from simstate.engines.protocol import Engine, Settings
from simstate.rendering.renderer import FramePoses, Renderer
from simstate.scene.blueprint import Blueprint
from simstate.scene.guard import Guard
from simstate.scene.handles import Binder, allocate
from simstate.scene.labels import Labels
from simstate.scene.migrations.corrections import CORRECTIONS
from simstate.scene.migrations.corrector import Corrector
from simstate.scene.motion import MOTION, Receiver
from simstate.scene.provenance import Provenance, model_digests
from simstate.scene.state import State
from simstate.scene.stepper import CLOSED, Stepper
from simstate.sensors.base import PICTURES, Host


@dataclass
class _OverEngine:
    """All that holds the addresses of the engine's arrays, and so must go when the engine does."""

    control_memory: ControlMemory
    defaults: Defaults
    guard: Guard
    receiver: Receiver
    coordinates: GeneralizedCoordinates
    state: State | None = None


class Simulation:
    """A batch's buffers, its stepper and its sensors. Call its methods with `context.lock` held.

    Attributes:
        model: The model as it was built, without any env's own values.
        body_names: The name of each row of `buffers.bodies`.
        quantities: The views of the per-env quantities that are the scene's own, such as gravity.
        huge_controls: A mask of the controls that no clamp keeps below MuJoCo's largest value.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        blueprint: Blueprint,
        num_envs: int,
        device: torch.device,
        backend: str,
        engine_name: str,
        settings: Settings,
    ) -> None:
        declared = settings.declared
        self.model = model
        self.num_envs = num_envs
        self.device = device
        self.timestep = float(model.opt.timestep)
        self.blueprint = blueprint
        self.contents = contents = blueprint.contents
        self.sensors = blueprint.sensors
        self.huge_controls = may_be_huge(model)
        self.provenance = Provenance(engine_name, model_digests(model, declared), list(CORRECTIONS))
        self._corrector = Corrector(blueprint, engine_name)
        if blueprint.terrain is not None:
            blueprint.terrain.move_to(device)

        self.buffers, self.body_names = allocate(model, contents, declared, num_envs, device)
        buffers = self.buffers
        with explain_out_of_memory(f"the data of the engine {engine_name!r}", num_envs, device):
            engine = make_engine(engine_name, model, buffers, settings)
        self.stepper = stepper = Stepper(engine, self.sensors)
        gravity = buffers.physics.blocks["gravity"]
        self.context = context = WriteContext(device, backend, stepper, num_envs, gravity)

        binder = Binder(model, contents, buffers, declared, context, lambda: stepper.engine)
        self.quantities = binder.bind()
        self.renderer = Renderer(
            blueprint.appearance, blueprint.compile_for_pictures, contents, buffers, context
        )
        host = Host(
            model,
            context,
            num_envs,
            lambda: stepper.engine,
            buffers,
            declared.terrain,
            self.renderer,
        )
        for kind in self.sensors:
            kind.bind(host)
        parts = self._buffer_parts().items()
        self._new_pictures = {k: x[0].clone() for k, x in parts if k.startswith(PICTURES)}
        self._persistent = {
            name: contents.defaults[name].to(device)
            for name, field in contents.fields.items()
            if field.persistent
        }
        self._over_engine: _OverEngine | None = self._wrap_engine(model, engine)
        stepper.check_reads_with(partial(self._over_engine.guard.check, stepper.grow))

    @property
    def engine(self) -> Engine:
        """The engine, for as long as the scene is open."""
        return self.stepper.engine

    @property
    def renewed(self) -> list[Tensor]:
        """Live views of all that every reset puts back."""
        return list(self._open.defaults.tensors)

    @property
    def coordinates(self) -> GeneralizedCoordinates:
        """The roots and joints as MuJoCo's `qpos` and `qvel`."""
        return self._open.coordinates

    @property
    def state(self) -> State:
        """The state of the scene alone, without that of an env around it."""
        self._open.state = self._open.state or self.make_state({}, self.provenance)
        return self._open.state

    def parts(self) -> dict[str, Tensor]:
        """Return live views of the whole state, under the names that stored files have."""
        carried = {f"engine/{name}": part for name, part in self.engine.carried.items()}
        return self._buffer_parts() | carried

    def make_state(self, more: Mapping[str, Tensor], provenance: Provenance) -> State:
        """Put the scene's parts and `more` into one table, for snapshots and recordings."""
        table = Table(self.parts() | dict(more), self.num_envs, self.device)
        receiver = self._open.receiver
        return State(table, receiver, provenance, self._corrector, self.context, self._new_pictures)

    def step_alone(self, substeps: int) -> None:
        """Step outside any task, so that an env that fails becomes NaN and raises."""
        with explain_out_of_memory("the scratch memory of a step", self.num_envs, self.device):
            self.stepper.step(substeps)
        try:
            self._open.guard.check(self.stepper.grow, has_stepped=True)
            if not is_capturing(self.device):
                self.context.refusals.poll()
        finally:
            self.stepper.update_shared_buffers()

    def reset_alone(self, mask: Tensor, persistent: bool) -> None:
        """Return the envs in `mask` to the state of new ones, outside any task."""
        self._open.defaults.restore(mask)
        if persistent:
            self.reset_persistent_fields(mask)
        for kind in self.sensors:
            kind.reset(mask)
        self.stepper.update_shared_buffers()

    def reset_persistent_fields(self, mask: Tensor) -> None:
        """Return the fields that outlive episodes to their defaults, in the envs in `mask`."""
        for name, default in self._persistent.items():
            self.contents.fields[name].set(default, mask=mask)

    def finish_reset(self, mask: Tensor) -> None:
        """Start actuators and sensors from what a task's reset hook left in the envs in `mask`."""
        self._open.control_memory.restart(mask)
        for kind in self.sensors:
            kind.reset(mask)

    def select(self, method: str, mask: Any, env_ids: Any) -> Tensor:
        """Return the bool mask of the envs that a setter called `method` would write."""
        selected = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        View.over(self.context, method, selected).write(True, mask, env_ids)
        return selected

    def poses_to_draw(self, env_ids: Any) -> FramePoses:
        """Copy all that a picture shows of some envs to the host. It takes the lock itself."""
        with self.context.lock:
            self.refuse_in_hook("render")
            envs = pick(env_ids, self.num_envs, CPU)
            if not len(envs):
                raise ValueError("a picture needs at least one env, but env_ids is empty")
            self.stepper.make_current(POSES)
            return self.renderer.capture(envs)

    def check(self) -> None:
        """Wait for the device, and raise for the bad input or the overflow that it has met."""
        self.context.refusals.poll(wait=True)
        if self._over_engine is not None:
            self._over_engine.guard.poll(self.stepper.grow)

    def close(self) -> None:
        """Free the engine, and then raise for what the last steps have met."""
        if self._over_engine is None:
            return
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        guard = self._over_engine.guard
        self._over_engine = None
        self.stepper.close()
        guard.poll()
        self.context.refusals.poll()

    def refuse_in_hook(self, method: str) -> None:
        """Raise if a task's hook is running, which must not call the scene's `method`."""
        if self.context.hook is not None:
            raise RuntimeError(
                f"{self.context.hook}() called scene.{method}(), but a task's env does that; "
                "remove the call"
            )

    @property
    def _open(self) -> _OverEngine:
        if self._over_engine is None:
            raise RuntimeError(CLOSED)
        return self._over_engine

    def _wrap_engine(self, model: mujoco.MjModel, engine: Engine) -> _OverEngine:
        buffers = self.buffers
        memory = (engine.carried["history"], engine.carried["act"])
        control_memory = ControlMemory(model, self.context, buffers.ctrl, *memory)
        control_memory.restart()
        parts = self._buffer_parts()
        kept = {f"fields/{name}" for name in self._persistent}
        renewed = [*engine.renewed, *(parts[name] for name in parts if name not in kept)]
        motion = [parts[f"bodies/{root.name}"] for root in self.contents.free_roots]
        motion += [buffers.qpos, buffers.qvel]
        motion += [reading for kind in self.sensors for reading in kind.readings()]
        guard = Guard(engine.overflows, motion, buffers.ctrl, self.huge_controls)
        labels = Labels.of(model, self.contents)
        contents = self.contents
        new_env = {
            name: x[0].clone() for name, x in self.parts().items() if name.startswith(MOTION)
        }
        new_env |= {f"fields/{name}": contents.defaults[name] for name in contents.control_fields}
        restart = control_memory.restart if remembers_controls(model) else None
        receiver = Receiver(contents, labels, new_env, restart)
        order = {name: labels.describe(f"engine/{name}") for name in ("qpos", "qvel")}
        coordinates = GeneralizedCoordinates(model, buffers, engine.carried, self.context, order)
        defaults = Defaults(self.context, renewed)
        return _OverEngine(control_memory, defaults, guard, receiver, coordinates)

    def _buffer_parts(self) -> dict[str, Tensor]:
        """Name all of the state but the engine's own. Link rows follow from it."""
        contents = self.contents
        views = contents.bindings
        physics = self.buffers.physics
        robots = contents.articulations
        parts = {
            f"fields/{name}": views[field]["value"].matrix.view(self.num_envs, *field.shape)
            for name, field in contents.fields.items()
        }
        parts |= {f"physics/{name}": physics.blocks[name] for name in physics.starts}
        for key in ("ctrl", "qpos", "qvel"):
            parts |= {f"{key}/{name}": views[robot][key].matrix for name, robot in robots.items()}
        for name, root in {**robots, **contents.actors}.items():
            parts[f"bodies/{name}"] = views[root]["state"].matrix
        for kind in self.sensors:
            for name, part in kind.state().items():
                if parts.setdefault(kind.prefix + name, part) is not part:
                    raise ValueError(f"two kinds of sensor name their state {name!r}")
        return parts | {PICTURES + name: part for name, part in self.renderer.state.items()}
