"""A built batch of envs: its buffers, and the engine that steps them."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import mujoco
import numpy as np
import torch
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.defaults import Defaults
from simstate.buffers.selection import pick
from simstate.buffers.table import Table
from simstate.buffers.view import View
from simstate.compute.memory import making_room
from simstate.compute.options import whole_number
from simstate.compute.streams import is_capturing
from simstate.compute.tensors import CPU
from simstate.engines.choice import make_engine
from simstate.engines.controls import ControlMemory, may_be_huge
from simstate.engines.protocol import Engine, Settings
from simstate.engines.sensing import needs_constraints
from simstate.rendering.camera import resolve_size
from simstate.rendering.renderer import FramePoses, Renderer
from simstate.scene.binding import Binder, allocate
from simstate.scene.blueprint import Blueprint
from simstate.scene.guard import Guard
from simstate.scene.migrations.corrections import CORRECTIONS, Corrector
from simstate.scene.provenance import Provenance, model_digests
from simstate.scene.snapshot import Snapshot
from simstate.scene.state import State, buffer_parts
from simstate.structs.articulation import Articulation
from simstate.structs.bodies import Actor
from simstate.structs.fields import Field, Parameter
from simstate.structs.names import Names
from simstate.structs.sensors import Contact, Site


class Scene:
    """Made by `SceneBuilder.build`."""

    def __init__(
        self,
        model: mujoco.MjModel,
        blueprint: Blueprint,
        num_envs: int,
        context: WriteContext,
        engine: str,
        settings: Settings,
    ) -> None:
        self.num_envs = num_envs
        self.engine = engine
        self.device = context.device
        self.backend = context.backend
        self.timestep = float(model.opt.timestep)
        self._context = context
        self._contents = contents = blueprint.contents
        self._state: State | None = None
        declared = settings.declared
        digests = model_digests(model, declared, len(contents.sensors))
        self._provenance = Provenance(engine, digests, list(CORRECTIONS))
        self._corrector = Corrector(blueprint, engine)
        self._buffers, self.body_names = allocate(model, contents, declared, num_envs, self.device)
        self.num_bodies = len(self.body_names)

        buffers = self._buffers
        with making_room(f"the data of the engine {engine!r}", num_envs, self.device):
            physics = make_engine(engine, model, buffers, context, settings)
        self._open_engine: Engine | None = physics
        self.guarantee = physics.guarantee
        self.guarantee_reason = physics.guarantee_reason
        context.batch_sizes.add(num_envs)
        context.gravity = buffers.physics.blocks["gravity"]
        context.refreshers = {
            "poses": physics.refresh_poses,
            "links": physics.refresh_links,
            "sensors": physics.refresh_sensors,
        }
        binder = Binder(model, buffers, declared, context)
        binder.bind(contents, lambda: self._engine)
        memory = (physics.carried["history"], physics.carried["act"])
        self._control_memory = ControlMemory(model, context, buffers.ctrl, *memory)
        self._control_memory.restart()
        self._huge_controls = may_be_huge(model)
        parts = buffer_parts(buffers, contents)
        kept = {f"fields/{name}" for name, field in contents.fields.items() if field.persistent}
        renewed = [*physics.renewed, *(parts[name] for name in parts if name not in kept)]
        self._open_defaults: Defaults | None = Defaults(context, renewed)
        roots = {**contents.articulations, **contents.actors}
        motion = [parts[f"bodies/{name}"] for name, root in roots.items() if not root._kinematic]
        motion += [buffers.qpos, buffers.qvel, buffers.readings.last_substep]
        motion.append(buffers.readings.current_sensors)
        guard = Guard(physics.overflows, motion, buffers.ctrl, self._huge_controls)
        self._open_guard: Guard | None = guard
        self._reads_collide = needs_constraints(model)
        self._check_reads(partial(guard.check, physics.grow))
        self._gravity = binder.setting("scene.gravity", "gravity", [0], [""])
        self._renderer = Renderer(
            blueprint.appearance, blueprint.compile_for_pictures, buffers.body_rows, context
        )

        self.actors: Mapping[str, Actor] = Names("the scene", "actor", contents.actors)
        self.articulations: Mapping[str, Articulation] = Names(
            "the scene", "articulation", contents.articulations
        )
        self.fields: Mapping[str, Field] = Names("the scene", "field", contents.fields)
        self.parameters: Mapping[str, Parameter] = Names(
            "the scene", "parameter", contents.parameters
        )
        self.sites: Mapping[str, Site] = Names("the scene", "site", contents.sites)
        self.contacts: Mapping[str, Contact] = Names("the scene", "contact", contents.contacts)

    @property
    def rigid_body_state(self) -> Tensor:
        """The live buffer, `(num_envs * num_bodies, 13)`: env by env, ordered as `body_names`."""
        self._context.make_current("links")
        return self._share(self._buffers.bodies).flatten(0, 1)

    @property
    def qpos(self) -> Tensor:
        """The live buffer, `(num_envs, n)`: every articulation's `qpos`, in the order of adding."""
        return self._share(self._buffers.qpos)

    @property
    def qvel(self) -> Tensor:
        return self._share(self._buffers.qvel)

    @property
    def ctrl(self) -> Tensor:
        with self._context.lock:
            return self._context.lend(self._buffers.ctrl)

    @property
    def time(self) -> Tensor:
        """`(num_envs,)`: seconds simulated since each env's last reset."""
        with self._context.lock:
            return self._engine.carried["time"].to(torch.float32, copy=True)

    @property
    def gravity(self) -> Tensor:
        """A copy, `(num_envs, 3)`, in m/s²."""
        return self._gravity.read()

    def set_gravity(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        self._gravity.write(value, mask, env_ids)

    def step(self, substeps: int = 1) -> None:
        """Advances every env by `substeps` timesteps.

        An env that overflows a capacity becomes NaN. The error comes from this call on a CPU. On a
        GPU it comes from the first `step` after the GPU has got that far, or from `check`. So does
        the error for a bad id or value that a setter got in a CUDA tensor.
        """
        with self._context.lock:
            self._refuse_in_hook("step")
            with making_room("the scratch memory of a step", self.num_envs, self.device):
                self._engine.step(whole_number("substeps", substeps))
            try:
                self._guard.check(self._engine.grow, has_stepped=True)
                if not is_capturing(self.device):
                    self._context.refusals.poll()
            finally:
                self._context.update_shared_buffers()

    def reset(self, *, mask: Any = None, env_ids: Any = None, persistent: bool = False) -> None:
        """Returns the selected envs to the state of new ones; persistent fields only if asked."""
        with self._context.lock:
            self._refuse_in_hook("reset")
            selected = self._select("reset", mask, env_ids)
            self._defaults.restore(selected)
            if persistent:
                self._reset_persistent_fields(selected)
            self._context.update_shared_buffers()

    def snapshot(self) -> Snapshot:
        """A copy of all that the scene's future depends on, on its device."""
        with self._context.lock:
            return self._own_state("snapshot").snapshot()

    def restore(self, snapshot: Snapshot, *, mask: Any = None, env_ids: Any = None) -> None:
        """Writes a snapshot's rows as a setter would. Parameters follow if there is no selector."""
        with self._context.lock:
            self._own_state("restore").restore(snapshot, mask, env_ids)
            self._context.update_shared_buffers()

    def render(self, env_ids: Any = 0, *, size: tuple[int, int] | None = None) -> np.ndarray:
        """uint8 `(height, width, 3)`: one env, or a grid of several. Waits.

        `size` is the width and height of each env's picture.
        """
        size = None if size is None else resolve_size(size)
        return self._renderer.draw_grid(self._capture(env_ids), size)

    def only(self, mask: Any) -> AbstractContextManager[None]:
        """Confines the writes inside a `with` block to the envs where `mask` is true. Nests."""
        return self._context.only(mask)

    def check(self) -> None:
        """Raises for bad input that arrived in CUDA tensors, or an overflow in a step. Waits."""
        with self._context.lock:
            self._context.refusals.poll(wait=True)
            if self._open_guard is not None:
                self._open_guard.poll(self._engine.grow)

    def overflows(self) -> dict[str, list[int]]:
        """For each capacity that has ever been too small, the envs that found it so. Waits."""
        return self._engine.overflows.ever()

    def close(self) -> None:
        """Frees the engine now, and not when the scene is collected. Raises as `step` does."""
        if self._context.lock.is_inherited:
            return  # the engine is the parent's to free
        with self._context.lock:
            guard = self._open_guard
            if self._open_engine is not None and self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            self._open_engine = self._open_defaults = self._open_guard = self._state = None
            vars(self).pop("_control_memory", None)  # it holds the engine's arrays
            self._context.refreshers = dict.fromkeys(self._context.refreshers, _refuse_closed)
            if guard is not None:
                guard.poll()
                self._context.refusals.poll()

    @property
    def _engine(self) -> Engine:
        return _refuse_closed() if self._open_engine is None else self._open_engine

    @property
    def _defaults(self) -> Defaults:
        return _refuse_closed() if self._open_defaults is None else self._open_defaults

    @property
    def _guard(self) -> Guard:
        return _refuse_closed() if self._open_guard is None else self._open_guard

    def _check_reads(self, check: Callable[[], None]) -> None:
        """Has `check` follow each read of sensors that runs the collisions, and so may overflow."""
        refresh = self._engine.refresh_sensors

        def refresh_and_check() -> None:
            refresh()
            check()

        if self._reads_collide:
            self._context.refreshers["sensors"] = refresh_and_check

    def _parts(self) -> dict[str, Tensor]:
        """Live views of the whole state, by name."""
        carried = {f"engine/{name}": part for name, part in self._engine.carried.items()}
        return buffer_parts(self._buffers, self._contents) | carried

    def _make_state(self, more: Mapping[str, Tensor], provenance: Provenance) -> State:
        table = Table(self._parts() | dict(more), self.num_envs, self.device)
        return State(table, self.parameters, provenance, self._corrector, self._context)

    def _own_state(self, method: str) -> State:
        self._refuse_in_hook(method)
        self._state = self._state or self._make_state({}, self._provenance)
        return self._state

    def _capture(self, env_ids: Any) -> FramePoses:
        with self._context.lock:
            self._refuse_in_hook("render")
            envs = pick(env_ids, self.num_envs, CPU)
            if not len(envs):
                raise ValueError("a picture needs at least one env, but env_ids is empty")
            self._context.make_current("poses")
            return self._renderer.capture(self._buffers.bodies, envs)

    def _select(self, method: str, mask: Any, env_ids: Any) -> Tensor:
        selected = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        View.over(self._context, method, selected).write(True, mask, env_ids)
        return selected

    def _reset_persistent_fields(self, mask: Tensor) -> None:
        for field in self.fields.values():
            if field.persistent:
                field._reset(mask)

    def _share(self, buffer: Tensor) -> Tensor:
        with self._context.lock:
            self._context.buffers_are_shared = True
            self._context.current.clear()
            return self._context.lend(buffer)

    def _refuse_in_hook(self, method: str) -> None:
        if self._context.hook is not None:
            raise RuntimeError(
                f"{self._context.hook}() called scene.{method}(), but a task's env does that; "
                "remove the call"
            )


def _refuse_closed() -> Any:
    raise RuntimeError("this scene is closed; build a new one")
