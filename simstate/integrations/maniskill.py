"""Routes the masked writes of ManiSkill's GPU scenes through simstate's setters.

Each of ManiSkill's structs manages a list of objects, such as one cube in each sub-scene, and
writes `buffer[index[reset_mask[scene_idxs]], columns] = value`. Here each object counts as an env,
so that is a compact write under the mask `reset_mask[scene_idxs]`.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor

from simstate.buffers.foreign import ForeignContext, ForeignView, Order, Piece, adopt
from simstate.buffers.rows import Rows
from simstate.compute.installation import needs_extra
from simstate.compute.options import resolve_backend, resolve_device
from simstate.compute.tensors import as_tensor
from simstate.structs.foreign.joints import checked_columns
from simstate.structs.frames import PARTS

with needs_extra(__name__, "maniskill"):
    import mani_skill
    from mani_skill.envs.sapien_env import BaseEnv
    from mani_skill.envs.scene import ManiSkillScene
    from mani_skill.utils.structs import Actor, Articulation, ArticulationJoint, Link
    from mani_skill.utils.structs.base import PhysxRigidDynamicComponentStruct
    from mani_skill.utils.structs.pose import vectorize_pose

__all__ = ["install"]

_RELEASE = "3.0."
# The buffer behind each setter of a single joint.
_OF_JOINT = {"qpos": "qpos", "drive_target": "target_qpos", "drive_velocity_target": "target_qvel"}
# What is kept on ManiSkill's own objects, so that it ends with them.
_BACKEND = "_simstate_backend"  # on an env and a scene, or on their classes
_CONTEXT = "_simstate_context"  # on a scene
_VIEWS = "_simstate_views"  # on a struct
_SUBSETS = "_simstate_subsets"  # on an articulation


def install(env: Any = None, *, backend: str | None = None) -> None:
    """Route a ManiSkill env's masked writes through simstate's setters.

    They then write the same bits without waiting for the GPU, under torch's deterministic flag too.
    It covers actors, links, articulations and joints, merged or not, through any reconfiguration.
    A scene on ManiSkill's CPU backend has no masked writes, and is left as it is.

    Args:
        env: The env, in any wrappers. Without one, it covers every env of this process, and so also
            the reset that `gym.make` runs.
        backend: "warp" or "torch", for the setters.
    """
    backend = resolve_backend(backend)
    base = getattr(env, "unwrapped", env)
    if env is not None and not hasattr(getattr(base, "scene", None), "_reset_mask"):
        raise TypeError(
            f"install takes a ManiSkill env that is not closed, or nothing; got {env!r}"
        )
    _replace_setters()
    for owner in (BaseEnv, ManiSkillScene) if env is None else (base, base.scene):
        setattr(owner, _BACKEND, backend)


@cache
def _replace_setters() -> None:
    """Replace the setters of ManiSkill's classes. Scenes that are not covered get the old ones."""
    if not mani_skill.__version__.startswith(_RELEASE):
        warnings.warn(
            f"simstate's setters stand in for those of mani-skill {_RELEASE}x, and this is "
            f"{mani_skill.__version__}; install 'simstate[maniskill]' for the tested release",
            stacklevel=3,
        )
    _route(Actor, "pose", _set_actor_pose, unless=lambda actor: actor.px_body_type == "static")
    _route(Actor, "apply_force", _apply_force)
    _route(Link, "pose", _set_pose)
    for part in ("linear_velocity", "angular_velocity"):
        _route(PhysxRigidDynamicComponentStruct, part, partial(_set_velocity, part))
        _route(Articulation, f"root_{part}", partial(_set_root_velocity, part))
    for part in ("qpos", "qvel", "qf"):
        _route(Articulation, part, partial(_set_joints, part))
    _route(Articulation, "set_joint_drive_targets", partial(_set_targets, "target_qpos"))
    _route(Articulation, "set_joint_drive_velocity_targets", partial(_set_targets, "target_qvel"))
    for name, part in _OF_JOINT.items():
        setter = partial(_set_joint, part)
        _route(ArticulationJoint, name, setter, unless=lambda joint: joint.active_index is None)
    _follow_scenes()


def _route(
    owner: type, name: str, ours: Callable[..., None], unless: Callable[[Any], bool] | None = None
) -> None:
    """Replace a method or a property's setter. ManiSkill still refuses the structs of `unless`."""
    member = getattr(owner, name)
    theirs: Any = member.fset if isinstance(member, property) else member

    @wraps(theirs)
    def setter(struct: Any, *arguments: Any, **keywords: Any) -> None:
        scene = struct.scene
        is_ours = scene.gpu_sim_enabled and hasattr(scene, _BACKEND)
        chosen = ours if is_ours and not (unless and unless(struct)) else theirs
        chosen(struct, *arguments, **keywords)

    setattr(owner, name, member.setter(setter) if isinstance(member, property) else setter)


def _follow_scenes() -> None:
    """Cover each new scene of an env, and have a scene raise for a bad write before applying it."""
    setup_scene = BaseEnv._setup_scene
    apply_all = ManiSkillScene._gpu_apply_all

    @wraps(setup_scene)
    def setup_and_cover(env: Any) -> None:
        setup_scene(env)
        if backend := getattr(env, _BACKEND, None):
            setattr(env.scene, _BACKEND, backend)

    @wraps(apply_all)
    def check_and_apply(scene: Any) -> None:
        if context := getattr(scene, _CONTEXT, None):
            context.refusals.poll(wait=True)
        apply_all(scene)

    BaseEnv._setup_scene = setup_and_cover
    ManiSkillScene._gpu_apply_all = check_and_apply


# The setters. Those that replace a method keep the names of its arguments.


def _set_actor_pose(actor: Any, value: Any) -> None:
    if not actor.hidden:
        _set_pose(actor, value)
        return
    kept = actor.before_hide_pose
    view = _view(actor, "hidden pose", kept, lambda x: (x, torch.arange(len(x))))
    _write(actor, view, vectorize_pose(value))


def _set_pose(body: Any, value: Any) -> None:
    view = _body_view(body, body, "pose")
    value = vectorize_pose(value)
    scene = body.scene
    if scene.parallel_in_single_scene:  # a mode for the viewer, in which this waits for the GPU
        value = _broadcast(view, value)
        offsets = scene.scene_offsets[body._scene_idxs[_mask_of(body)]]
        position = value[..., :3] + offsets
        value = torch.cat([position, value[..., 3:].expand(len(position), 4)], dim=1)
    _write(body, view, value)


def _set_velocity(part: str, body: Any, value: Any) -> None:
    _write(body, _body_view(body, body, part), value)


def _set_root_velocity(part: str, articulation: Any, value: Any) -> None:
    _write(articulation, _body_view(articulation, articulation.root, part), value)


def _apply_force(actor: Any, force: Any) -> None:
    """Write a force, which ManiSkill does in every env whatever is being reset, and apply it."""
    buffer = actor.px.cuda_rigid_body_force.torch()
    view = _view(actor, "force", buffer, lambda x: (x[:, :3], actor._body_data_index))
    view.write(_broadcast(view, force))
    actor.px.gpu_apply_rigid_dynamic_force()


def _set_joints(part: str, articulation: Any, value: Any) -> None:
    _write(articulation, _joints_view(articulation, part), value)


def _set_targets(
    part: str, articulation: Any, targets: Any, joints: Any = None, joint_indices: Any = None
) -> None:
    whole = _joints_view(articulation, part)
    # ManiSkill caches this grid for each selection, so only the first call reads it from the GPU.
    _, grid = articulation.get_joint_target_indices(joint_indices if joints is None else joints)
    known = vars(articulation).setdefault(_SUBSETS, {})
    if grid not in known:
        known[grid] = tuple(checked_columns(grid[0].tolist(), articulation.max_dof))
    key = (whole, known[grid])
    if key not in known:
        known[key] = whole.subset(known[grid])
    _write(articulation, known[key], targets)


def _set_joint(part: str, joint: Any, value: Any) -> None:
    """Write one joint. A merged one has another column in each env, so the buffer is made flat."""

    def place(buffer: Tensor) -> tuple[Tensor, Tensor]:
        return buffer.view(-1, 1), joint._data_index.long() * buffer.shape[1] + joint.active_index

    view = _view(joint, part, _joint_buffer(joint, part), place)
    value = as_tensor(value, what=view.name)
    _write(joint, view, value.reshape(-1, 1) if value.shape[:-1].numel() == 1 else value)


# From a struct to a view, and from a value to a write.


def _body_view(struct: Any, body: Any, part: str) -> ForeignView:
    buffer = struct.px.cuda_rigid_body_data.torch()
    return _view(struct, part, buffer, lambda x: (x[:, PARTS[part]], body._body_data_index))


def _joints_view(articulation: Any, part: str) -> ForeignView:
    def place(buffer: Tensor) -> tuple[Tensor, Tensor]:
        return buffer[:, : articulation.max_dof], articulation._data_index

    return _view(articulation, part, _joint_buffer(articulation, part), place)


def _joint_buffer(struct: Any, part: str) -> Tensor:
    return getattr(struct.px, f"cuda_articulation_{part}").torch()


def _view(
    struct: Any, part: str, buffer: Tensor, place: Callable[[Tensor], tuple[Tensor, Tensor]]
) -> ForeignView:
    """Return a struct's view of a buffer, in which `place` finds its columns and its rows.

    It is made again if the buffer has moved, since SAPIEN's tensors do not keep their memory alive.
    """
    views = vars(struct).setdefault(_VIEWS, {})
    context = _context_of(struct.scene, buffer.device)
    memory = (buffer.data_ptr(), buffer.shape, context)
    if part not in views or views[part][0] != memory:
        name = f"{struct.name}.{part}"
        with torch.inference_mode(False):
            matrix, rows = place(adopt(buffer, name))
        checked = Rows(rows, len(matrix), context.device)
        views[part] = memory, ForeignView(context, name, [Piece(matrix)], checked)
    return views[part][1]


def _context_of(scene: Any, device: torch.device) -> ForeignContext:
    """Return the context of all of a scene's views, so that any write raises for an earlier one."""
    backend = getattr(scene, _BACKEND)
    if not hasattr(scene, _CONTEXT) or getattr(scene, _CONTEXT).backend != backend:
        context = ForeignContext(resolve_device(device), backend, "env being reset that has it")
        setattr(scene, _CONTEXT, context)
    return getattr(scene, _CONTEXT)


def _mask_of(struct: Any) -> Tensor:
    return struct.scene._reset_mask.index_select(0, struct._scene_idxs)


def _broadcast(view: ForeignView, value: Any) -> Tensor:
    """Return a value with whole rows, as torch's indexing would broadcast it."""
    value = as_tensor(value, view.context.device, what=view.name)
    while value.ndim > 2 and len(value) == 1:
        value = value[0]
    if value.shape[-1:] in ((), (1,)):
        return value.expand(*value.shape[:-1], *view.row_shape)
    return value


def _write(struct: Any, view: ForeignView, value: Any) -> None:
    """Write one row, or one for each of a struct's objects that the reset mask selects."""
    value = _broadcast(view, value)
    mask = _mask_of(struct)
    if value.ndim == 1 or value.shape[0] == 1:
        view.write(value, mask)
    else:
        with view.context.confined(mask, Order.of(mask, mask)):
            view.write(value)
