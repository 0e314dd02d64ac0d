"""Describes a model's poses by the names of its parts, which stay valid when the model changes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import mujoco
import numpy as np

from simstate.structs.mimics import Mimic, with_coupled_joints


@dataclass
class Keyframe:
    """A model's positions and controls, without velocities.

    What it leaves out keeps the model's own value.

    Attributes:
        qpos: The position of each joint that is not free, in radians, metres or as a quaternion.
        poses: The position in metres and wxyz quaternion of each free or mocap body, in the frame
            of the file's world.
        ctrl: The controls of each actuator.
        act: The activations of each actuator.
        overrides: The entries of `qpos` that the user chose with `default_qpos`.
    """

    qpos: dict[str, np.ndarray] = field(default_factory=dict)
    poses: dict[str, np.ndarray] = field(default_factory=dict)
    ctrl: dict[str, np.ndarray] = field(default_factory=dict)
    act: dict[str, np.ndarray] = field(default_factory=dict)
    overrides: dict[str, np.ndarray] = field(default_factory=dict)


def read_keyframes(spec: mujoco.MjSpec, model: mujoco.MjModel) -> dict[str, Keyframe]:
    """Return a model's keyframes by name. `model` is the compiled `spec`."""
    with_controls = {key.id for key in spec.keys if len(key.ctrl)}
    data = mujoco.MjData(model)
    keyframes = {}
    for index in range(model.nkey):
        mujoco.mj_resetDataKeyframe(model, data, index)
        key = keyframes[model.key(index).name or f"key_{index}"] = Keyframe()
        for joint in map(model.joint, range(model.njnt)):
            qpos = data.joint(joint.id).qpos.copy()
            if joint.type[0] == mujoco.mjtJoint.mjJNT_FREE:
                key.poses[model.body(joint.bodyid[0]).name] = qpos
            else:
                key.qpos[joint.name] = qpos
        for body in np.flatnonzero(model.body_mocapid >= 0):
            mocap = model.body_mocapid[body]
            pose = np.append(data.mocap_pos[mocap], data.mocap_quat[mocap])
            key.poses[model.body(body).name] = pose
        for actuator in map(model.actuator, range(model.nactuator)):
            ctrl, act = actuator_spans(model, actuator.id)
            if index in with_controls:
                key.ctrl[actuator.name] = data.ctrl[ctrl].copy()
            key.act[actuator.name] = data.act[act].copy()
    return keyframes


def rest_keyframe(
    model: mujoco.MjModel, mimics: dict[str, Mimic], held: Mapping[str, float]
) -> Keyframe:
    """Return the pose that a URDF starts in, with each joint as near to zero as its limits allow.

    The joints in `held` are at the positions there, and mimic joints follow their leaders.
    """
    qpos = {
        joint.name: joint.qpos0.clip(*joint.range) if joint.limited[0] else joint.qpos0.copy()
        for joint in map(model.joint, range(model.njnt))
        if len(joint.qpos0) == 1 and joint.name not in mimics
    }
    qpos |= {name: np.array([position]) for name, position in held.items()}
    return Keyframe(with_coupled_joints(qpos, mimics))


def actuator_spans(model: mujoco.MjModel, actuator: int) -> tuple[slice, slice]:
    """Return the slices of `ctrl` and of `act` that belong to an actuator."""
    ctrl = model.actuator_ctrladr[actuator]
    act = max(model.actuator_actadr[actuator], 0)
    return (
        slice(ctrl, ctrl + model.actuator_ctrlnum[actuator]),
        slice(act, act + model.actuator_actnum[actuator]),
    )
