"""Joins an imported model to a scene's spec."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import mujoco
import numpy as np

from simstate.scene.importing.editing import quietly
from simstate.scene.importing.model import Imported
from simstate.scene.shapes import Placement

GROUND = "/ground"
OPTIONS = [name for name in dir(mujoco.MjSpec().option) if not name.startswith("_")]


def attach(spec: mujoco.MjSpec, name: str, imported: Imported, pose: Placement | None) -> None:
    """Adds the model with its names prefixed by `name/`, and its root at `pose`.

    The rest of a fixed model's file moves with its root, planes excepted: a floor stays a floor.
    """
    model, child = imported.model, imported.spec.copy()  # attaching uses it up
    roots = [child.body(root) for root in imported.base.roots]
    planes = [
        (geom, (model.geom_pos[original.id], model.geom_quat[original.id]))
        for geom, original in zip(child.worldbody.geoms, imported.spec.worldbody.geoms, strict=True)
        if geom.type == mujoco.mjtGeom.mjGEOM_PLANE
    ]
    frame = spec.worldbody.add_frame()
    if pose is not None and imported.base.fixed:
        root = model.body(imported.base.roots[0])
        frame.pos, frame.quat = motion((root.pos, root.quat), pose)
    with quietly():  # `warn_of_ignored_options` speaks later, when the scene's are final
        spec.attach(child, prefix=f"{name}/", frame=frame)
    if pose is not None:
        for element, placement in [*planes, *((root, pose) for root in roots)]:
            element.set_frame(spec.worldbody.add_frame())
            element.pos, element.quat = placement
            element.alt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT


def _merge_floors(spec: mujoco.MjSpec, model: mujoco.MjModel) -> None:
    """Of planes that coincide, only one collides and shows. Two would double each contact.

    It is the scene's ground if that was given a friction, and otherwise the first from a file.
    """

    def rank(geom: mujoco.MjsGeom) -> int:
        return 0 if geom.name != GROUND else -1 if geom.priority else 1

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
            geom.contype, geom.conaffinity, geom.rgba = 0, 0, [0, 0, 0, 0]
            if geom.name and geom.id not in (*model.pair_geom1, *model.pair_geom2):
                first.name = first.name or f"/floor {first.id}"
                _redirect_sensors(spec, geom.name, first.name)


def _redirect_sensors(spec: mujoco.MjSpec, old: str, new: str) -> None:
    for sensor in (each for each in spec.sensors if each.type == mujoco.mjtSensor.mjSENS_CONTACT):
        if (sensor.objtype, sensor.objname) == (mujoco.mjtObj.mjOBJ_GEOM, old):
            sensor.objname = new
        if (sensor.reftype, sensor.refname) == (mujoco.mjtObj.mjOBJ_GEOM, old):
            sensor.refname = new


def compile_scene(
    spec: mujoco.MjSpec, models: Iterable[Imported], finish: Callable[[mujoco.MjModel], None]
) -> mujoco.MjModel:
    """`finish` gets a draft of the model, and may make last changes to the spec."""
    with quietly():  # each compile repeats what attaching warned of
        draft = spec.compile()
        _merge_floors(spec, draft)
        finish(draft)
        # Attaching drops a file's <size memory>.
        spec.memory = max([draft.narena, *(each.model.narena for each in models)])
        return spec.compile()


def warn_of_ignored_options(scene: mujoco.MjOption, models: dict[str, Imported]) -> None:
    """One warning for all that a model's file sets, and the scene has otherwise."""
    default = mujoco.MjOption()
    conflicts = [
        f"{name!r} has {option}={own}, the scene {getattr(scene, option)}"
        for name, imported in models.items()
        for option in OPTIONS
        if not np.array_equal(own := getattr(imported.model.opt, option), getattr(default, option))
        and not np.array_equal(own, getattr(scene, option))
    ]
    if conflicts:
        warnings.warn(
            f"the scene's solver options override its models': {'; '.join(conflicts)}. "
            "To keep a model's value, set it on builder.option.",
            stacklevel=4,
        )


def motion(start: Placement, end: Placement) -> Placement:
    """The rigid motion that takes `start` to `end`."""
    back_p, back_q, p, q = np.zeros(3), np.zeros(4), np.zeros(3), np.zeros(4)
    mujoco.mju_negPose(back_p, back_q, *start)
    mujoco.mju_mulPose(p, q, *end, back_p, back_q)
    return p, q
