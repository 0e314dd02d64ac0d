"""One env of a scene as a plain MuJoCo model, in memory or in an MJCF file."""

import copy
import warnings
from contextlib import suppress
from typing import Any

import mujoco
import numpy as np
import torch

from simstate.assets.editing import quietly
from simstate.assets.naming import name_readably
from simstate.assets.saving import check_mjcf_path, save_spec
from simstate.assets.write_back import take_exact_numbers, uneven_joints, write_back
from simstate.assets.writer import place_body
from simstate.compute.options import whole_number
from simstate.compute.tensors import CPU
from simstate.engines.protocol import Declared
from simstate.engines.single import WHOLE_STATE, copy_env, in_c_engine
from simstate.scene.handles import allocate
from simstate.scene.plain_frames import add_frames, copy_cameras
from simstate.scene.plain_looks import add_looks
from simstate.scene.provenance import model_digests
from simstate.scene.simulation import Simulation
from simstate.scene.start import clear_ground
from simstate.storage.files import PathLike

_STATE = "state"  # the name of the keyframe, and of the numbers that hold the whole state
_FREE = mujoco.mjtJoint.mjJNT_FREE
# The constants that a compile takes from the bodies' poses, and that would change the physics.
_FROM_POSES = (
    *("eq_data", "tendon_length0", "tendon_lengthspring", "actuator_length0"),
    *("body_invweight0", "dof_invweight0", "tendon_invweight0"),
)


def to_mujoco(simulation: Simulation, env_id: Any) -> tuple[mujoco.MjModel, mujoco.MjData]:
    """Return an env's model and data, as `Scene.to_mujoco` describes them."""
    spec, exact, state = _spec_of(simulation, env_id, "to_mujoco")
    with quietly():
        model = spec.compile()
    take_exact_numbers(model, exact)
    return model, _data_of(model, state)


def save_mjcf(simulation: Simulation, path: PathLike, env_id: Any) -> None:
    """Write an env's MJCF file and its assets, as `Scene.save_mjcf` describes them."""
    path = check_mjcf_path(path)
    spec, exact, state = _spec_of(simulation, env_id, "save_mjcf")
    data = _data_of(exact, state)
    if _has_diverged(data, state):
        raise ValueError(
            f"the state of env {env_id} is not finite or has diverged, so MuJoCo could not open "
            "it; reset the env, or restore a snapshot from before it failed"
        )
    if uneven := [f"{name} of {exact.joint(i).name!r}" for name, i in uneven_joints(exact)]:
        warnings.warn(
            f"MJCF has one value for all axes of a ball joint, so {path} has the mean "
            f"{', '.join(uneven)}; to_mujoco keeps each",
            stacklevel=3,
        )
    _open_in_place(spec, exact, data)
    with quietly():
        model = spec.compile()
    save_spec(spec, model, path)


def _spec_of(
    simulation: Simulation, env_id: Any, method: str
) -> tuple[mujoco.MjSpec, mujoco.MjModel, np.ndarray]:
    """Return an env's spec, the model that the C engine would step for it, and its whole state."""
    env = _position(env_id, simulation.num_envs)
    blueprint = simulation.blueprint
    with simulation.context.lock:
        simulation.refuse_in_hook(method)
        copied = copy_env(simulation.buffers, simulation.engine.carried, env)
        sights = simulation.poses_to_draw(env).sights.map(lambda each: each[0])
        cameras = copy_cameras(blueprint, env)
    with torch.inference_mode(False), CPU:
        spec, built, declared = _compile_again(simulation, method)
        buffers, _ = allocate(built, blueprint.contents, declared, 1, CPU)
        exact, state = in_c_engine(copied, built, declared, buffers)
    shapes = buffers.shapes
    write_back(spec, exact, [geom for each in declared.variants for geom in each.geoms])
    data = _data_of(exact, state)
    _frame_view(spec, exact, data)
    variants = {built.body(body).name: int(shapes.values(body)) for body in shapes.variants}
    add_frames(spec, built, blueprint, cameras)
    add_looks(spec, built, blueprint, variants, sights)
    name_readably(spec)
    spec.modelname = f"simstate env {env}"
    if not _has_diverged(data, state):
        _add_state(spec, data, state)
    return spec, exact, state


def _compile_again(
    simulation: Simulation, method: str
) -> tuple[mujoco.MjSpec, mujoco.MjModel, Declared]:
    """Compile the scene's model, or raise if the files that MuJoCo reads for it have changed."""
    problem = f"{method} reads the model's files again"
    try:
        spec, model, declared = simulation.blueprint.compile_plain()
    except ValueError as error:
        raise ValueError(f"{problem}: {error}") from None
    digests = model_digests(model, declared)
    has_terrain = declared.terrain is not None  # which only one engine has as a height field
    names = ["mesh_vert", "body_inertia", *([] if has_terrain else ["hfield_data"])]
    if any(digests[name] != simulation.provenance.model[name] for name in names):
        raise ValueError(f"{problem}, but a mesh or a height field has changed since the build")
    return spec, model, declared


def _position(env_id: Any, num_envs: int) -> int:
    """Check the id of one env, and return it as a position from 0."""
    if isinstance(env_id, torch.Tensor | np.ndarray) and env_id.ndim == 0:
        env_id = env_id.item()
    env = whole_number("env_id", env_id, least=-(2**63))
    if not -num_envs <= env < num_envs:
        raise IndexError(
            f"env_id is {env}, out of range for {num_envs} envs; "
            f"ids are positions in this batch, from {-num_envs} to {num_envs - 1}"
        )
    return env % num_envs


def _data_of(model: mujoco.MjModel, state: np.ndarray) -> mujoco.MjData:
    """Return data that has a state, and all that follows from it unless it has diverged."""
    data = mujoco.MjData(model)
    mujoco.mj_setState(model, data, state, WHOLE_STATE)
    if not _has_diverged(data, state):  # or collisions may crash
        with quietly():
            mujoco.mj_forward(model, data)
        mujoco.mj_setState(model, data, state, WHOLE_STATE)
    return data


def _has_diverged(data: mujoco.MjData, state: np.ndarray) -> bool:
    motion = (data.qpos, data.qvel, data.mocap_pos)
    return not np.isfinite(state).all() or any((abs(x) >= mujoco.mjMAXVAL).any() for x in motion)


def _add_state(spec: mujoco.MjSpec, data: mujoco.MjData, state: np.ndarray) -> None:
    """Add a keyframe, and the whole state: a keyframe has no history, forces or warm start."""
    key = spec.add_key(
        name=_STATE,
        time=data.time,
        qpos=data.qpos,
        qvel=data.qvel,
        act=data.act,
        ctrl=data.ctrl,
        mpos=data.mocap_pos.ravel(),
        mquat=data.mocap_quat.ravel(),
    )
    key.plastic = data.plastic
    spec.add_numeric(name=_STATE, size=len(state), data=state)


def _frame_view(spec: mujoco.MjSpec, model: mujoco.MjModel, data: mujoco.MjData) -> None:
    """Aim a viewer's camera at the bodies. By default it would frame kilometres of terrain."""
    own = model.geom_bodyid > 0
    points = data.geom_xpos[own] if own.any() else np.zeros((1, 3))
    radii = model.geom_rbound[own, None] if own.any() else 0.5
    low, high = (points - radii).min(axis=0), (points + radii).max(axis=0)
    spec.stat.center = (low + high) / 2
    spec.stat.extent = max(np.linalg.norm(high - low), 0.1)
    spec.stat.meansize = np.median(radii)
    spec.visual.global_.azimuth = 130
    spec.visual.global_.elevation = -25


def _open_in_place(spec: mujoco.MjSpec, model: mujoco.MjModel, data: mujoco.MjData) -> None:
    """Put the free bodies and fixed bases where the env has them, since viewers load no keyframe.

    Joints stay at zero, where MuJoCo derives how soft contacts are. A robot is lifted if that puts
    it into the ground. Nothing moves if a weld, a spring or a tendon would take that for its rest.
    """
    opening = mujoco.MjData(model)
    opening.mocap_pos = data.mocap_pos
    opening.mocap_quat = data.mocap_quat
    free = np.flatnonzero(model.jnt_type == _FREE.value)
    for joint in free:
        opening.joint(joint).qpos = data.joint(joint).qpos
    for body in np.intersect1d(model.jnt_bodyid[free], model.body_parentid):
        with suppress(ValueError):
            clear_ground(model.body(body).name, model, opening)
    mujoco.mj_kinematics(model, opening)
    roots = np.flatnonzero(model.body_parentid == 0)[1:]
    before, moved = copy.copy(model), copy.copy(model)
    moved.qpos0 = moved.qpos_spring = opening.qpos
    moved.body_pos[roots] = opening.xpos[roots]
    moved.body_quat[roots] = opening.xquat[roots]
    for each in (before, moved):
        mujoco.mj_setConst(each, mujoco.MjData(each))
    if model.jnt_stiffness[free].any() or not all(
        np.allclose(getattr(moved, x), getattr(before, x), rtol=1e-9, atol=1e-12)
        for x in _FROM_POSES
    ):
        return
    for root, body in zip(roots, spec.worldbody.bodies, strict=True):
        place_body(body, opening.xpos[root], opening.xquat[root])
