"""Allocates a scene's buffers, and gives every handle its views of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import mujoco
import numpy as np
import torch
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.quaternions import QuaternionView
from simstate.buffers.setting import Rule, Setting
from simstate.buffers.view import View
from simstate.engines.dynamics import Dynamics, chain
from simstate.engines.physics import INERTIAL, SERVOS_WITH, PhysicsBuffer, servo_kind
from simstate.engines.protocol import Buffers, Declared, Engine
from simstate.engines.sensing import Readings, is_current
from simstate.scene.contents import Contents, joint_dofs
from simstate.structs.articulation import Articulation
from simstate.structs.bodies import Actor, Link
from simstate.structs.frames import STATE_WIDTH

_JOINT_BUFFERS = ("qpos", "qvel", "ctrl")
_RULES = {
    "mass": Rule(1e-9, "finite and positive"),
    **dict.fromkeys(
        ("armature", "friction", "damping", "kp", "kd"), Rule(0, "finite and not negative")
    ),
    **dict.fromkeys(("center_of_mass", "gravity"), Rule()),
    **dict.fromkeys(("force", "torque"), Rule(wanted=None)),  # inputs, as controls are
}
_VECTORS = ("center_of_mass", "gravity", "force", "torque")
_ENABLED_AS = {"torque": "force", "kp": "gains", "kd": "gains"}


def allocate(
    model: mujoco.MjModel,
    contents: Contents,
    declared: Declared,
    num_envs: int,
    device: torch.device,
) -> tuple[Buffers, list[str]]:
    """The buffers, and the name of each body row."""
    owners = [contents.handles[model.body(i).name][0] for i in range(1, model.nbody)]
    rows = {owner: row for row, owner in enumerate(dict.fromkeys(owners))}

    def zeros(*shape: int) -> Tensor:
        return torch.zeros((num_envs, *shape), dtype=torch.float32, device=device)

    articulations = contents.articulations.values()
    qpos, qvel, ctrl = (zeros(sum(a._width(x) for a in articulations)) for x in _JOINT_BUFFERS)
    buffers = Buffers(
        *(zeros(len(rows), STATE_WIDTH), qpos, qvel, ctrl),
        body_rows=(-1, *(rows[owner] for owner in owners)),
        physics=PhysicsBuffer(model, declared.physics, num_envs, device),
        readings=Readings(model, len(declared.contacts), num_envs, device),
    )
    return buffers, [owner.name for owner in rows]


class Binder:
    def __init__(
        self, model: mujoco.MjModel, buffers: Buffers, declared: Declared, context: WriteContext
    ) -> None:
        self._model = model
        self._buffers = buffers
        self._context = context
        self._num_envs = len(buffers.bodies)
        self._enabled = {quantity: set(ids) for quantity, ids in declared.physics.items()}

    def bind(self, contents: Contents, engine: Callable[[], Engine]) -> None:
        model = self._model
        buffers = self._buffers
        context = self._context
        for name, handles in contents.handles.items():
            for handle in handles:
                handle._bind(context, buffers.bodies[:, buffers.body_rows[model.body(name).id]])
        for solid, name in contents.solids.items():
            self._bind_solid(solid, model.body(name).id)
        for part in _JOINT_BUFFERS:
            articulations = contents.articulations.values()
            blocks = getattr(buffers, part).split([a._width(part) for a in articulations], dim=1)
            for articulation, block in zip(articulations, blocks, strict=True):
                name = f"{articulation.name}.{part}"
                balls = articulation._ball_starts()
                articulation._views[part] = (
                    QuaternionView(context, name, block, balls)
                    if part == "qpos" and balls
                    else View(context, name, block)
                )
        roots = {x: name for name, each in reversed(contents.handles.items()) for x in each}
        for articulation in contents.articulations.values():
            articulation._place_constants(context.device)
            self._bind_joints(articulation)
            self._bind_links(articulation, model.body(roots[articulation]).id, engine)
        self._bind_senses(contents)
        for field in contents.fields.values():
            field._bind(context, self._num_envs)
        for parameter in contents.parameters.values():
            parameter._bind(context)

    def setting(
        self,
        name: str,
        quantity: str,
        ids: Sequence[int],
        owners: Sequence[str],
        row_shape: tuple[int, ...] | None = None,
    ) -> Setting:
        """Of the bodies, dofs or actuators `ids`. `owners` names what to enable for each."""
        width = 3 if quantity in _VECTORS else 1
        enabled = self._enabled.get(quantity, ())
        columns = [width * i + k for i in ids for k in range(width)]
        refusals = [
            None if i in enabled else self._refusal(name, quantity, i, owner)
            for i, owner in zip(ids, owners, strict=True)
            for _ in range(width)
        ]
        block = self._buffers.physics.blocks[quantity]
        rule = replace(_RULES[quantity], changes_inertia=quantity in INERTIAL)
        return Setting(self._context, name, block, columns, rule, refusals, row_shape)

    def _refusal(self, name: str, quantity: str, index: int, owner: str) -> str:
        if quantity in SERVOS_WITH:
            if servo_kind(self._model, index) not in SERVOS_WITH[quantity]:
                kinds = " and ".join(SERVOS_WITH[quantity])
                return (
                    f"only {kinds} servos have {quantity}, and {owner!r} is none; pass actuators="
                )
            owner = owner.partition("/")[0]
        arguments = [_ENABLED_AS.get(quantity, quantity), *([owner] if owner else [])]
        return f"to set {name}, call builder.enable({', '.join(map(repr, arguments))}) in the build"

    def _bind_solid(self, solid: Actor | Link, body: int) -> None:
        for quantity in ("mass", "friction", "center_of_mass", "force", "torque"):
            name = f"{solid.name}.{quantity}"
            shape = (3,) if quantity in _VECTORS else ()
            solid._views[quantity] = self.setting(name, quantity, [body], [solid.name], shape)
        model = self._model
        axes = np.zeros((3, 3))
        mujoco.mju_quat2Mat(axes.reshape(9), model.body_iquat[body])
        per_kg = axes * model.body_inertia[body] @ axes.T / (model.body_mass[body] or 1)
        rows = self._tensor((per_kg + per_kg.T).ravel() / 2).expand(self._num_envs, -1)
        solid._views["inertia"] = View(self._context, solid.name, rows, row_shape=(3, 3))

    def _bind_joints(self, articulation: Articulation) -> None:
        model = self._model
        views = articulation._views
        name = articulation.name
        dofs = joint_dofs(model, articulation)
        for key in ("damping", "armature"):
            views[key] = self.setting(f"{name}.{key}", key, dofs, [name] * len(dofs))
        listed = ", ".join(articulation.actuator_names) or "none; add_position_servos adds some"
        views["ctrl"].shape_hint = f". Its actuators are: {listed}"
        actuators = [model.actuator(f"{name}/{each}") for each in articulation.actuator_names]
        ids = [each.id for each in actuators]
        names = [each.name for each in actuators]
        for key in SERVOS_WITH:
            views[key] = self.setting(f"{name}.{key}", key, ids, names)
        outputs = [
            int(model.actuator_outadr[i]) + k for i in ids for k in range(model.actuator_outnum[i])
        ]
        forces = self._buffers.readings.actuator_forces
        views["actuator_forces"] = View(self._context, name, forces, columns=outputs)

    def _bind_links(
        self, articulation: Articulation, root: int, engine: Callable[[], Engine]
    ) -> None:
        model = self._model
        views = articulation._views
        name = articulation.name
        links = {model.body(link.name).id: link for link in articulation.links_map.values()}
        names = [link.name for link in links.values()]
        for key, quantity in (("link_masses", "mass"), ("link_frictions", "friction")):
            views[key] = self.setting(f"{name}.{key}", quantity, list(links), names)
        for key in ("force", "torque"):
            views[key] = self.setting(f"{name}.{key}", key, [root], [name])

        dofs = sorted(chain(model, root)) + joint_dofs(model, articulation)
        dynamics = Dynamics(model, dofs, engine, self._context.device)
        articulation._mass_matrix = dynamics.mass_matrix
        for body, link in links.items():
            link._jacobian_at = partial(_jacobian, self._context, dynamics, body)

    def _bind_senses(self, contents: Contents) -> None:
        model = self._model
        context = self._context
        readings = self._buffers.readings
        for name, site in contents.sites.items():
            offset = contents.site_offsets.get(name) or (
                model.site(name).pos,
                model.site(name).quat,
            )
            site._bind(context, self._num_envs, self._tensor(np.concatenate(offset)))
        for sensor in contents.sensors:
            i = model.sensor(sensor.name).id
            sensor._is_current = is_current(model, i)
            matrix = readings.current_sensors if sensor._is_current else readings.sensors
            block = matrix.narrow(1, int(model.sensor_adr[i]), sensor.size)
            sensor._views["value"] = View(context, sensor.name, block)
        contacts = contents.contacts.values()
        widths = [4 * int(np.prod(contact.shape)) for contact in contacts]
        for contact, block in zip(contacts, readings.contacts.split(widths, dim=1), strict=True):
            contact._bind(context, block)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self._context.device)


def _jacobian(context: WriteContext, dynamics: Dynamics, body: int, points: Tensor) -> Tensor:
    context.make_current("links")
    return dynamics.jacobian(body, points)
