"""Makes the handles of an imported model, and gives every handle its views at the build."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import mujoco
import numpy as np
import torch
from torch import Tensor

from simstate.assets.base import left_on_the_world
from simstate.assets.keyframes import Keyframe
from simstate.assets.model import ImportedModel
from simstate.buffers.checked import CheckedView, Rule
from simstate.buffers.context import LINKS, WriteContext
from simstate.buffers.quaternions import QuaternionView
from simstate.buffers.view import View
from simstate.compute.unfused import Access, unfused
from simstate.engines.dynamics import Dynamics, chain
from simstate.engines.physics import PhysicsBuffer
from simstate.engines.primitives import NO_SIZE, SIZE_SHAPES, sized_geom
from simstate.engines.protocol import Buffers, Declared, Engine
from simstate.engines.quantities import QUANTITIES, SHAPES
from simstate.engines.quantity import Quantity
from simstate.engines.shapes import Shapes
from simstate.scene.enabled import ids_of
from simstate.sensors.base import Sensors
from simstate.sensors.mjcf import MjcfSensors
from simstate.sensors.site import Sites
from simstate.structs.articulation import Articulation
from simstate.structs.base import Bindings
from simstate.structs.bodies import Actor, Link, link_views, root_views
from simstate.structs.contents import Contents
from simstate.structs.frames import STATE_WIDTH
from simstate.structs.layout import ArticulationLayout, Joint
from simstate.structs.links import link_reader

_JOINT_BUFFERS = ("qpos", "qvel", "ctrl")
_OF_EVERY_BODY = [x for x in QUANTITIES.values() if x.per == "body" and x.name not in SHAPES]


def make_layout(
    name: str,
    imported: ImportedModel,
    start: Keyframe,
    contents: Contents,
    sensors: Sensors,
    device: torch.device,
) -> ArticulationLayout:
    """Describe an imported model, with a handle for each of its bodies, sites and sensors."""
    model = imported.model
    bodies = _make_bodies(name, imported, contents.bindings)
    links = {model.body(i).name: each for i, each in bodies.items() if isinstance(each, Link)}
    joints = [model.joint(i) for i in range(model.njnt) if not _is_free(model, i)]

    def qpos(keyframe: Keyframe) -> list[float]:
        return [float(x) for each in joints for x in keyframe.qpos.get(each.name, each.qpos0)]

    return ArticulationLayout(
        owner=f"Articulation({name!r})",
        fixed_base=imported.base.fixed,
        joints={joint.name: _joint(imported, joint.name) for joint in joints},
        mimics=imported.mimics,
        ctrl_widths={
            model.actuator(i).name: int(model.actuator_ctrlnum[i]) for i in range(model.nactuator)
        },
        root_link=next((link for key, link in links.items() if key in imported.base.roots), None),
        links=links,
        actors={model.body(i).name: each for i, each in bodies.items() if isinstance(each, Actor)},
        sites={
            site.name: sensors.of(Sites).mount(f"{name}/{site.name}", bodies.get(site.bodyid[0]))
            for site in map(model.site, range(model.nsite))
        },
        sensors=sensors.of(MjcfSensors).add(f"{name}/", model),
        on_the_world=left_on_the_world(model),
        default_qpos=qpos(start),
        keyframes={key: qpos(keyframe) for key, keyframe in imported.keyframes.items()},
        device=device,
    )


def _make_bodies(name: str, imported: ImportedModel, bindings: Bindings) -> dict[int, Link | Actor]:
    model = imported.model
    links = set(imported.links)
    handles: dict[int, Link | Actor] = {}
    for body in map(model.body, range(1, model.nbody)):
        full_name = f"{name}/{body.name}"
        if body.name in imported.base.mounts:
            continue
        if body.name in links:
            joints = range(body.jntadr[0], body.jntadr[0] + body.jntnum[0])
            names = [model.joint(i).name for i in joints if not _is_free(model, i)]
            handles[body.id] = Link(full_name, bindings, handles.get(body.parentid[0]), names)
        else:
            handles[body.id] = Actor(full_name, bindings, kinematic=bool(body.mocapid[0] >= 0))
    return handles


def _is_free(model: mujoco.MjModel, joint: int) -> bool:
    return bool(model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_FREE)


def _joint(imported: ImportedModel, name: str) -> Joint:
    is_ball = imported.model.joint(name).type[0] == mujoco.mjtJoint.mjJNT_BALL
    return Joint(*((4, 3) if is_ball else (1, 1)), limits=imported.limits(name))


def allocate(
    model: mujoco.MjModel,
    contents: Contents,
    declared: Declared,
    num_envs: int,
    device: torch.device,
) -> tuple[Buffers, list[str]]:
    """Allocate a scene's buffers, and return them with the name of each body row."""
    owners = [contents.handles[model.body(i).name][0] for i in range(1, model.nbody)]
    rows = {owner: row for row, owner in enumerate(dict.fromkeys(owners))}

    def zeros(*shape: int) -> Tensor:
        return torch.zeros((num_envs, *shape), dtype=torch.float32, device=device)

    physics = PhysicsBuffer(model, declared.physics, num_envs, device)
    buffers = Buffers(
        bodies=zeros(len(rows), STATE_WIDTH),
        **{part: zeros(sum(_widths(contents, part))) for part in _JOINT_BUFFERS},
        body_rows=(-1, *(rows[owner] for owner in owners)),
        physics=physics,
        shapes=Shapes(model, declared.physics.get("size", ()), declared.variants, physics),
    )
    return buffers, [owner.name for owner in rows]


def _widths(contents: Contents, part: str) -> list[int]:
    return [layout.columns[part].width for layout in contents.layouts.values()]


class Binder:
    """Fills in the views of a scene's bodies, articulations, fields and parameters."""

    def __init__(
        self,
        model: mujoco.MjModel,
        contents: Contents,
        buffers: Buffers,
        declared: Declared,
        context: WriteContext,
        engine: Callable[[], Engine],
    ) -> None:
        self._model = model
        self._contents = contents
        self._bindings = contents.bindings
        self._buffers = buffers
        self._context = context
        self._engine = engine
        self._num_envs = len(buffers.bodies)
        self._enabled = {quantity: set(ids) for quantity, ids in declared.physics.items()}

    def bind(self) -> dict[str, View]:
        """Bind every handle, and return the views of the quantities that are the scene's own."""
        model = self._model
        contents = self._contents
        self._bind_rows()
        self._bind_joint_buffers()
        for solid, name in contents.solids.items():
            self._bind_solid(solid, model.body(name).id)
        roots = {x: name for name, each in reversed(contents.handles.items()) for x in each}
        for name, articulation in contents.articulations.items():
            contents.layouts[name].move_to(self._context.device)
            self._bind_joints(articulation)
            self._bind_links(articulation, model.body(roots[articulation]).id)
        for name, handle in (contents.fields | contents.parameters).items():
            default = contents.defaults[name].to(self._context.device)
            count = self._num_envs if name in contents.fields else 1
            values = default.expand(count, *default.shape)
            storage = values.clone(memory_format=torch.contiguous_format)
            self._bindings[handle]["value"] = View.over(self._context, name, storage)
        return {x.name: self._setting(f"scene.{x.name}", x, [0], [""]) for x in _per("scene")}

    def _bind_rows(self) -> None:
        for name, handles in self._contents.handles.items():
            rows = self._buffers.bodies[:, self._buffers.body_rows[self._model.body(name).id]]
            make_views = link_views if isinstance(handles[0], Link) else root_views
            for handle in handles:
                self._bindings[handle].update(make_views(self._context, handle.name, rows))

    def _bind_joint_buffers(self) -> None:
        contents = self._contents
        for part in _JOINT_BUFFERS:
            blocks = getattr(self._buffers, part).split(_widths(contents, part), dim=1)
            for (name, articulation), block in zip(
                contents.articulations.items(), blocks, strict=True
            ):
                balls = contents.layouts[name].ball_starts if part == "qpos" else []
                self._bindings[articulation][part] = (
                    QuaternionView(self._context, f"{name}.{part}", block, balls)
                    if balls
                    else View(self._context, f"{name}.{part}", block)
                )

    def _bind_solid(self, solid: Actor | Link, body: int) -> None:
        views = self._bindings[solid]
        views.computed["segmentation_id"] = partial(int, self._buffers.body_rows[body] + 1)
        for quantity in _OF_EVERY_BODY:
            views[quantity.name] = self._of_one_body(solid.name, quantity, body)
        if isinstance(solid, Actor):
            self._bind_shape(solid, body)
        if body in self._buffers.shapes:
            views.computed["inertia_per_kg"] = partial(self._buffers.shapes.inertia_per_kg, body)
            return
        model = self._model
        axes = np.zeros((3, 3))
        mujoco.mju_quat2Mat(axes.reshape(9), model.body_iquat[body])
        per_kg = axes * model.body_inertia[body] @ axes.T / (model.body_mass[body] or 1)
        device = self._context.device
        matrix = torch.tensor((per_kg + per_kg.T) / 2, dtype=torch.float32, device=device)
        views.computed["inertia_per_kg"] = lambda: matrix

    def _bind_shape(self, actor: Actor, body: int) -> None:
        """Give an actor the view of its size or of its variant, if it has either."""
        views = self._bindings[actor]
        views.lacking["size"] = NO_SIZE
        views.lacking["variant"] = "only an actor from add_variants has"
        shapes = self._buffers.shapes
        if body in shapes.variants:
            quantity = QUANTITIES["variant"]
            most = len(shapes.variants[body].present) - 1
            rule = Rule(0, f"a whole number from 0 to {most}", most, is_whole=True)
            shape: tuple[int, ...] = ()
        elif (geom := sized_geom(self._model, body)) is not None:
            quantity = QUANTITIES["size"]
            rule = quantity.rule
            shape = SIZE_SHAPES[self._model.geom_type[geom]]
        else:
            return
        quantity = replace(
            quantity, rule=replace(rule, around=partial(shapes.keeping_density, body))
        )
        label = f"{actor.name}.{quantity.name}"
        views[quantity.name] = self._setting(label, quantity, [body], [actor.name], shape)

    def _bind_joints(self, articulation: Articulation) -> None:
        views = self._bindings[articulation]
        name = articulation.name
        listed = ", ".join(articulation.actuator_names) or "none; add_position_servos adds some"
        views["ctrl"].shape_hint = f". Its actuators are: {listed}"
        for per in ("joint", "dof", "actuator"):
            ids = ids_of(per, self._model, articulation)
            for quantity in _per(per):
                label = f"{name}.{quantity.name}"
                shape = (len(ids), *quantity.shape)
                views[quantity.name] = (
                    self._delay(label, quantity, ids)
                    if quantity.name == "delay"
                    else self._setting(label, quantity, ids, [name] * len(ids), shape)
                )

    def _delay(self, name: str, quantity: Quantity, actuators: Sequence[int]) -> CheckedView:
        """Make the view of the one delay that all of an articulation's actuators share."""
        delayed = [i for i in actuators if i in self._enabled.get(quantity.name, ())]
        if not delayed:
            zeros = self._buffers.ctrl.new_zeros(1).expand(self._num_envs, 1)
            refusal = f"to set {name}, pass max_delay= when adding its servos or motors"
            return CheckedView(self._context, name, zeros, [0], quantity.rule, [refusal], ())
        most = int(self._model.actuator_history[delayed, 0].min())
        wanted = f"a whole number of substeps from 0 to its max_delay of {most}"
        rule = replace(quantity.rule, wanted=wanted, most=most, is_whole=True)
        return self._setting(name, replace(quantity, rule=rule), delayed[:1], [""], ())

    def _bind_links(self, articulation: Articulation, root: int) -> None:
        model = self._model
        views = self._bindings[articulation]
        name = articulation.name
        links = {model.body(link.name).id: link for link in articulation.links_map.values()}
        owners = [link.name for link in links.values()]
        for quantity in _OF_EVERY_BODY:
            if quantity.is_applied:
                views[quantity.name] = self._of_one_body(name, quantity, root)
            elif not quantity.shape:
                label = f"{name}.link_{quantity.name}{'es' if quantity.name[-1] == 's' else 's'}"
                views[f"link_{quantity.name}"] = self._setting(label, quantity, list(links), owners)

        dofs = sorted(chain(model, root)) + ids_of("dof", model, articulation)
        dynamics = Dynamics(model, dofs, self._engine, self._context.device)
        views.computed["mass_matrix"] = dynamics.mass_matrix
        rows = {link: self._buffers.body_rows[body] for body, link in links.items()}
        views.computed["links"] = link_reader(self._context, self._buffers.bodies, rows)
        for body, link in links.items():
            jacobian = partial(_jacobian, self._context, dynamics, body)
            self._bindings[link].computed["jacobian_at"] = jacobian

    def _of_one_body(self, owner: str, quantity: Quantity, body: int) -> CheckedView:
        return self._setting(f"{owner}.{quantity.name}", quantity, [body], [owner], quantity.shape)

    def _setting(
        self,
        name: str,
        quantity: Quantity,
        ids: Sequence[int],
        owners: Sequence[str],
        row_shape: tuple[int, ...] | None = None,
    ) -> CheckedView:
        """Make the view of a quantity at `ids`. `owners` names what to enable for each id.

        A `row_shape` that is too small for all the columns takes the first of them.
        """
        width = quantity.width
        enabled = self._enabled.get(quantity.name, ())
        columns = [width * i + k for i in ids for k in range(width)]
        columns = columns if row_shape is None else columns[: math.prod(row_shape)]
        refusals = [
            None if i in enabled else self._refusal(name, quantity, i, owner)
            for i, owner in zip(ids, owners, strict=True)
            for _ in range(width)
        ]
        block = self._buffers.physics.blocks[quantity.name]
        rule = replace(quantity.rule, changes_inertia=quantity.derives_constants)
        return CheckedView(self._context, name, block, columns, rule, refusals, row_shape)

    def _refusal(self, name: str, quantity: Quantity, index: int, owner: str) -> str:
        if not quantity.applies_to(self._model, index):
            part = getattr(self._model, quantity.per)(index).name
            return f"{quantity.only}, and {part!r} is none; pass {quantity.per}s="
        arguments = [quantity.keyword, *([owner] if owner else [])]
        return f"to set {name}, call builder.enable({', '.join(map(repr, arguments))}) in the build"


@unfused(Access.READS)
def _jacobian(context: WriteContext, dynamics: Dynamics, body: int, points: Tensor) -> Tensor:
    assert context.stepper is not None
    context.stepper.make_current(LINKS)
    return dynamics.jacobian(body, points)


def _per(per: str) -> list[Quantity]:
    return [quantity for quantity in QUANTITIES.values() if quantity.per == per]
