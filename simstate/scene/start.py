"""Works out where an articulation starts, which is also where a reset puts it."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import mujoco
import numpy as np

from simstate.assets.arguments import as_numbers
from simstate.assets.editing import quietly
from simstate.assets.keyframes import Keyframe, actuator_spans
from simstate.assets.model import ImportedModel
from simstate.engines.actuation import has_speed_limit, servo_kind
from simstate.engines.materials import colliding_geoms
from simstate.scene.attach import transform_between
from simstate.structs.mimics import with_coupled_joints
from simstate.structs.names import find, unknown_name
from simstate.terrain import Terrain

FIELDS = ("qpos", "ctrl", "act", "mocap_pos", "mocap_quat")  # the start's fields of MjData
_CLEARANCE = 1e-3  # m
_MOST_LIFTS = 100


def resolve_start(
    owner: str, imported: ImportedModel, keyframe: str | int | None, qpos: Any
) -> Keyframe:
    """Return the file's rest pose or its `keyframe`, with the user's `qpos` on top.

    `keyframe` and `qpos` are as `SceneBuilder.add_articulation` takes them, and `owner` names the
    articulation in errors.
    """
    key = imported.rest if keyframe is None else _find_keyframe(owner, imported, keyframe)
    start = copy.deepcopy(key)
    if qpos is not None:
        model = imported.model
        start.overrides = _joint_values(owner, model, qpos)
        moved = with_coupled_joints(start.overrides, imported.mimics)
        start.qpos |= moved
        if outside := [name for name in moved if is_outside_limits(imported, name, moved[name])]:
            warnings.warn(
                f"the default_qpos of {owner} is outside the limits of {', '.join(outside)}, "
                "which will kick it; angles are in radians",
                stacklevel=3,
            )
        for actuator in range(model.nactuator):
            if _servo_joint(model, actuator) in moved:
                start.ctrl.pop(model.actuator(actuator).name, None)
    return start


def write_start(
    name: str,
    start: Keyframe,
    own_model: mujoco.MjModel,
    model: mujoco.MjModel,
    data: mujoco.MjData,
) -> None:
    """Write the start of the articulation `name` into the `data` of the scene's `model`.

    A position servo holds its joint there if the builder added it, or if `start` has the joint's
    position and no control for the servo. `own_model` is the articulation compiled alone.
    """
    for joint, value in start.qpos.items():
        data.joint(f"{name}/{joint}").qpos = value
    for body_name, pose in start.poses.items():
        before = own_model.body(body_name)
        body = model.body(f"{name}/{body_name}")
        p = np.zeros(3)
        q = np.zeros(4)
        transform = transform_between((before.pos, before.quat), (body.pos, body.quat))
        mujoco.mju_mulPose(p, q, *transform, pose[:3], pose[3:])
        if body.mocapid[0] >= 0:
            data.mocap_pos[body.mocapid[0]] = p
            data.mocap_quat[body.mocapid[0]] = q
        else:
            data.joint(body.jntadr[0]).qpos = np.append(p, q)

    for actuator in range(model.nactuator):
        owner, _, own_name = model.actuator(actuator).name.partition("/")
        if owner != name:
            continue
        ctrl, act = actuator_spans(model, actuator)
        data.ctrl[ctrl] = start.ctrl.get(own_name, data.ctrl[ctrl])
        data.act[act] = start.act.get(own_name, data.act[act])
        joint = _servo_joint(model, actuator)
        is_added = mujoco.mj_name2id(own_model, mujoco.mjtObj.mjOBJ_ACTUATOR, own_name) < 0
        is_moved = joint.partition("/")[2] in start.qpos and own_name not in start.ctrl
        if joint and (is_added or is_moved):
            _hold(model, data, actuator, data.joint(joint).qpos[0])


def has_no_height(imported: ImportedModel, start: Keyframe) -> bool:
    """Return whether a model floats, and its file says nothing of its height above a ground.

    A keyframe says so, as does a geom on the file's world, or in MJCF a root that is not at z = 0.
    """
    model = imported.model
    root = imported.base.roots[0]
    is_placed = root in start.poses or (model.body(root).pos[2] != 0 and not imported.is_urdf)
    return not (imported.base.fixed or is_placed or (model.geom_bodyid == 0).any())


def stand_on(terrain: Terrain, root: str, model: mujoco.MjModel, data: mujoco.MjData) -> None:
    """Raise or lower a free body until its lowest geom is just above all the terrain beneath it."""
    body = model.body(root)
    own = colliding_geoms(model) & (model.body_rootid[model.geom_bodyid] == body.id)
    if not own.any():
        return
    mujoco.mj_kinematics(model, data)
    axes = data.geom_xmat[own].reshape(-1, 3, 3)
    middles = data.geom_xpos[own] + (axes @ model.geom_aabb[own, :3, None])[..., 0]
    extents = (abs(axes) @ model.geom_aabb[own, 3:, None])[..., 0]
    low = (middles - extents).min(axis=0)
    high = (middles + extents).max(axis=0)
    lift = terrain.surface.highest_in(low, high) + _CLEARANCE - low[2]
    data.joint(body.jntadr[0]).qpos[2] += lift


def clear_ground(root: str, model: mujoco.MjModel, data: mujoco.MjData) -> None:
    """Lift a free body that lies inside the world's geoms until it is just above them."""
    body = model.body(root)
    qpos = data.joint(body.jntadr[0]).qpos

    def depth() -> float:
        with quietly():
            mujoco.mj_kinematics(model, data)
            mujoco.mj_collision(model, data)
        trees = np.sort(model.body_rootid[model.geom_bodyid[data.contact.geom]], axis=1)
        return -float(data.contact.dist[(trees == [0, body.id]).all(axis=1)].min(initial=0))

    if depth() <= _CLEARANCE:
        return
    for _ in range(_MOST_LIFTS):  # one is enough over a level plane
        qpos[2] += depth() + _CLEARANCE
        if depth() <= 0:
            return
    raise ValueError(f"{root!r} starts inside the ground, and no height clears it; give it a pose")


def is_outside_limits(imported: ImportedModel, name: str, qpos: np.ndarray) -> bool:
    """Return whether `qpos` is beyond the limits of a hinge or slide. A ball joint's never is."""
    low, high = imported.limits(name)
    return len(qpos) == 1 and not low - 1e-6 <= qpos[0] <= high + 1e-6


def _find_keyframe(owner: str, imported: ImportedModel, keyframe: str | int) -> Keyframe:
    """Return the keyframe with this name or index, or raise if there is none."""
    names = list(imported.keyframes)
    if type(keyframe) is int and 0 <= keyframe < len(names):
        keyframe = names[keyframe]
    if not isinstance(keyframe, str) or keyframe not in names:
        raise ValueError(unknown_name(owner, "keyframe", keyframe, names))
    return imported.keyframes[keyframe]


def _joint_values(owner: str, model: mujoco.MjModel, qpos: Any) -> dict[str, np.ndarray]:
    """Check the user's `default_qpos`, and return the values of each joint that it sets."""
    joints = map(model.joint, range(model.njnt))
    widths = {joint.name: len(joint.qpos0) for joint in joints if len(joint.qpos0) != 7}
    by_pattern = qpos if isinstance(qpos, Mapping) else {None: qpos}
    found: dict[str, np.ndarray] = {}
    for pattern, value in by_pattern.items():
        names = find(owner, "joint", pattern, widths)
        values = as_numbers("default_qpos", value)
        edges = np.cumsum([0, *(widths[name] for name in names)])
        if values.shape not in ((), (edges[-1],)) or not np.isfinite(values).all():
            raise ValueError(
                f"default_qpos for {', '.join(names)} must be one finite number or {edges[-1]}, "
                f"got {values.tolist()}"
            )
        spans = np.split(np.broadcast_to(values, edges[-1]).copy(), edges[1:])
        found |= dict(zip(names, spans, strict=False))
    for name, value in found.items():
        if len(value) == 4 and not value.any():
            raise ValueError(f"default_qpos for the ball joint {name} is a quaternion of zeros")
    return found


def _servo_joint(model: mujoco.MjModel, actuator: int) -> str:
    """Return the name of the hinge or slide that a position servo drives, or else ""."""
    on_joint = model.actuator_trntype[actuator] == mujoco.mjtTrn.mjTRN_JOINT
    plain = model.actuator_gaintype[actuator] == mujoco.mjtGain.mjGAIN_FIXED
    plain = plain or has_speed_limit(model, actuator)
    if not (on_joint and plain and model.actuator_gainprm[actuator, 0]):
        return ""
    joint = model.joint(model.actuator_trnid[actuator, 0])
    return joint.name if servo_kind(model, actuator) == "position" and len(joint.qpos0) == 1 else ""


def _hold(model: mujoco.MjModel, data: mujoco.MjData, actuator: int, position: float) -> None:
    """Give a position servo the target at which it exerts no force at `position`."""
    bias = model.actuator_biasprm[actuator]
    gear = model.actuator_gear[actuator, 0]
    target = -(bias[0] + bias[1] * gear * position) / model.actuator_gainprm[actuator, 0]
    if has_speed_limit(model, actuator):
        target = gear * position
    ctrl, act = actuator_spans(model, actuator)
    data.act[act] = target
    if model.actuator_dyntype[actuator] != mujoco.mjtDyn.mjDYN_INTEGRATOR:
        data.ctrl[ctrl] = target
