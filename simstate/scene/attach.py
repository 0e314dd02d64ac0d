"""Joins imported models to a scene's spec, and compiles that."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import mujoco
import numpy as np

from simstate.assets.arguments import Placement
from simstate.assets.editing import quietly
from simstate.assets.model import ImportedModel

GROUND = "/ground"


def attach(spec: mujoco.MjSpec, name: str, imported: ImportedModel, pose: Placement | None) -> None:
    """Add a model to a scene's spec, with its names prefixed by `name/` and its root at `pose`.

    The rest of a fixed model's file moves with its root, planes excepted: a floor stays a floor.
    """
    model = imported.model
    child = imported.spec.copy()  # attaching uses it up
    roots = [child.body(root) for root in imported.base.roots]
    planes = [
        (geom, (model.geom_pos[original.id], model.geom_quat[original.id]))
        for geom, original in zip(child.worldbody.geoms, imported.spec.worldbody.geoms, strict=True)
        if geom.type == mujoco.mjtGeom.mjGEOM_PLANE
    ]
    frame = spec.worldbody.add_frame()
    if pose is not None and imported.base.fixed:
        root = model.body(imported.base.roots[0])
        frame.pos, frame.quat = transform_between((root.pos, root.quat), pose)
    with quietly():  # it warns of options that differ, which `Options` has resolved
        spec.attach(child, prefix=f"{name}/", frame=frame)
    if pose is not None:
        for element, placement in [*planes, *((root, pose) for root in roots)]:
            element.set_frame(spec.worldbody.add_frame())
            element.pos, element.quat = placement
            element.alt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT


def _merge_floors(spec: mujoco.MjSpec, model: mujoco.MjModel) -> None:
    """Let only one of any planes that coincide collide and show, since two double each contact.

    It is the scene's ground if that was given a friction, and otherwise the first from a file.
    """

    def rank(geom: mujoco.MjsGeom) -> int:
        if geom.name != GROUND:
            return 0
        return -1 if geom.priority else 1

    floors: dict[tuple[float, ...], Any] = {}
    for geom in sorted(spec.worldbody.geoms, key=rank):
        if geom.type != mujoco.mjtGeom.mjGEOM_PLANE or not (geom.contype or geom.conaffinity):
            continue
        normal = np.zeros(3)
        mujoco.mju_rotVecQuat(normal, np.array([0.0, 0.0, 1.0]), model.geom_quat[geom.id])
        key = tuple(np.round([*normal, normal @ model.geom_pos[geom.id]], 9))
        first = floors.setdefault(key, geom)
        if first is not geom:
            first.contype |= geom.contype
            first.conaffinity |= geom.conaffinity
            geom.contype = 0
            geom.conaffinity = 0
            geom.rgba = [0, 0, 0, 0]
            if geom.name and geom.id not in (*model.pair_geom1, *model.pair_geom2):
                first.name = first.name or f"/floor {first.id}"
                _redirect_sensors(spec, geom.name, first.name)


def _redirect_sensors(spec: mujoco.MjSpec, old: str, new: str) -> None:
    """Point the contact sensors on the geom `old` at the geom `new`."""
    for sensor in (each for each in spec.sensors if each.type == mujoco.mjtSensor.mjSENS_CONTACT):
        if (sensor.objtype, sensor.objname) == (mujoco.mjtObj.mjOBJ_GEOM, old):
            sensor.objname = new
        if (sensor.reftype, sensor.refname) == (mujoco.mjtObj.mjOBJ_GEOM, old):
            sensor.refname = new


def compile_scene(
    spec: mujoco.MjSpec, models: Iterable[ImportedModel], finish: Callable[[mujoco.MjModel], None]
) -> mujoco.MjModel:
    """Compile a scene's spec, with its floors merged and enough memory for each of `models`.

    `finish` gets a draft of the compiled model, and may make last changes to the spec.
    """
    with quietly():  # each compile repeats what attaching warned of
        draft = spec.compile()
        _merge_floors(spec, draft)
        finish(draft)
        # Attaching drops a file's <size memory>. The default has no room to list pairs of bodies.
        least = draft.narena + 8 * draft.nbody**2
        spec.memory = max([least, *(each.model.narena for each in models)])
        return spec.compile()


def keep_base_contacts(spec: mujoco.MjSpec, model: mujoco.MjModel, welded: Sequence[str]) -> None:
    """Let the mocap bodies `welded` collide with the links jointed to them, as the world does.

    MuJoCo filters out either every pair of a parent and its child, or none. So if one of them can
    collide, the filter goes off, and all the others are excluded by name.
    """
    filter_parent = mujoco.mjtDisableBit.mjDSBL_FILTERPARENT.value
    if not welded or model.opt.disableflags & filter_parent:
        return
    contype = model.body_contype
    conaffinity = model.body_conaffinity
    weld = model.body_weldid
    parent_weld = weld[model.body_parentid[weld]]
    bases = {model.body(name).id for name in welded}
    pairs = [
        (parent, child)
        for child in np.flatnonzero(parent_weld)
        for parent in np.flatnonzero(weld == parent_weld[child])
        if contype[parent] & conaffinity[child] or contype[child] & conaffinity[parent]
        if (min(parent, child) << 16) + max(parent, child) not in model.exclude_signature
    ]
    if any(weld[parent] in bases for parent, _ in pairs):
        spec.option.disableflags |= filter_parent
        for parent, child in (pair for pair in pairs if weld[pair[0]] not in bases):
            spec.add_exclude(bodyname1=model.body(parent).name, bodyname2=model.body(child).name)


def transform_between(start: Placement, end: Placement) -> Placement:
    """Return the rigid transform that takes the pose `start` to `end`, in the world frame."""
    inverse_p = np.zeros(3)
    inverse_q = np.zeros(4)
    p = np.zeros(3)
    q = np.zeros(4)
    mujoco.mju_negPose(inverse_p, inverse_q, *start)
    mujoco.mju_mulPose(p, q, *end, inverse_p, inverse_q)
    return p, q
