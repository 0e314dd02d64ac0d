"""Gives a model a fixed or a floating base, and makes every top-level body free or mocap."""

import xml.etree.ElementTree as ET
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import mujoco
import numpy as np

from simstate.assets.editing import bake_asset_paths, delete, ensure_child
from simstate.assets.repairs import Repairs, ensure_mass


@dataclass(frozen=True)
class Base:
    """The bodies by which an imported model is placed in the world.

    Attributes:
        roots: The top-level bodies that share the pose of the articulation's root.
        mounts: Those roots that the import added, which are not links.
        fixed: Whether physics leaves the roots in place.
        welded: The bodies that are part of the world in the file, and that the import made mocap.
            MuJoCo lets the world collide with the links jointed to it, but not a mocap body.
    """

    roots: tuple[str, ...]
    mounts: tuple[str, ...]
    fixed: bool
    welded: tuple[str, ...] = ()


def resolve_base(
    spec: mujoco.MjSpec, model: mujoco.MjModel, fixed: bool | None, repairs: Repairs | None
) -> tuple[mujoco.MjSpec, Base]:
    """Fix or free a model's base, and return its spec, which may be a new one, and that base.

    Args:
        spec: The model, which is changed in place.
        model: The compiled `spec`.
        fixed: Whether to fix the base. With `None`, the model decides.
        repairs: Where to report that a freed root was given a mass. With `None`, it gets none.
    """
    top = spec.worldbody.bodies
    robots = top if len(top) == 1 else [body for body in top if _is_articulated(body)]
    floating = _floating_robot(spec, model)
    if fixed is False or (fixed is None and floating is not None):
        return _free_base(spec, model, robots if floating is None else [floating], repairs)
    if fixed and len(robots) == 1 and _is_free(robots[0]):
        name = robots[0].name
        delete(spec, robots[0].joints)
        return fix_base(spec, model, was_free=name)
    return fix_base(spec, model)


def fix_base(
    spec: mujoco.MjSpec, model: mujoco.MjModel, was_free: str | None = None
) -> tuple[mujoco.MjSpec, Base]:
    """Make a model's base mocap, and return its spec, which may be a new one, and that base.

    The root is the one jointless top-level body, or else the file's origin. A model that is only
    one free or mocap body stays as it is. `was_free` names a body whose free joint was just
    deleted, and which therefore is no part of the file's world.
    """
    top = spec.worldbody.bodies
    anchored = [body for body in top if not (body.mocap or _is_free(body))]
    if len(top) == 1 and not anchored:
        return spec, Base((top[0].name,), mounts=(), fixed=bool(top[0].mocap))
    names = tuple(body.name for body in anchored)
    mounts = tuple[str, ...]()
    if len(anchored) == 1 and not anchored[0].joints:
        anchored[0].mocap = True
    else:
        spec, mounts = _mount(spec, model, names)
    pairs = zip(mounts or names, names, strict=False)
    welded = tuple(root for root, name in pairs if name != was_free)
    return spec, Base(mounts or names, mounts, fixed=True, welded=welded)


def left_on_the_world(model: mujoco.MjModel) -> list[str]:
    """Describe the geoms, sites and equalities that a file fixes to its world, planes excepted.

    All envs share these, so they cannot move with one env's root.
    """

    def describe(kind: str, ids: np.ndarray) -> list[str]:
        parts = (getattr(model, "eq" if kind == "equality" else kind)(i) for i in ids)
        return [f"the {kind} {each.name!r}" if each.name else f"{kind} {each.id}" for each in parts]

    is_plane = model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE.value
    of_bodies = model.eq_objtype == mujoco.mjtObj.mjOBJ_BODY.value
    anchored = of_bodies & ((model.eq_obj1id == 0) | (model.eq_obj2id == 0))
    return [
        *describe("geom", np.flatnonzero((model.geom_bodyid == 0) & ~is_plane)),
        *describe("site", np.flatnonzero(model.site_bodyid == 0)),
        *describe("equality", np.flatnonzero(anchored)),
    ]


def is_actor(model: mujoco.MjModel, body: int) -> bool:
    """Return whether a body is free or mocap."""
    first = model.body_jntadr[body]
    free = first >= 0 and model.jnt_type[first] == mujoco.mjtJoint.mjJNT_FREE
    return bool(free or model.body_mocapid[body] >= 0)


def _is_free(body: mujoco.MjsBody) -> bool:
    return any(joint.type == mujoco.mjtJoint.mjJNT_FREE for joint in body.joints)


def _is_articulated(body: mujoco.MjsBody) -> bool:
    """Return whether a body's tree has any joint other than a free one."""
    return any(joint.type != mujoco.mjtJoint.mjJNT_FREE for joint in body.find_all("joint"))


def _floating_robot(spec: mujoco.MjSpec, model: mujoco.MjModel) -> mujoco.MjsBody | None:
    """Return the top-level body of the model's one floating robot, or `None` if it has no such.

    Trees with actuators and joints are considered first, then those with actuators alone, and last
    those with joints alone.
    """
    top = spec.worldbody.bodies
    names = _actuated_trees(model)
    actuated = [body for body in top if body.name in names]
    robots = [*filter(_is_articulated, actuated)] or actuated or [*filter(_is_articulated, top)]
    free = [body for body in robots if _is_free(body)]
    return free[0] if len(free) == 1 else None


def _actuated_trees(model: mujoco.MjModel) -> set[str]:
    """Return the names of the top-level bodies of the trees that an actuator moves."""
    data = mujoco.MjData(model)
    for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_tendon, mujoco.mj_transmission):
        stage(model, data)
    spans = zip(data.moment_rowadr, data.moment_rownnz, strict=True)
    dofs = [dof for start, count in spans for dof in data.moment_colind[start : start + count]]
    return {model.body(model.body_rootid[model.dof_bodyid[dof]]).name for dof in dofs}


def _free_base(
    spec: mujoco.MjSpec,
    model: mujoco.MjModel,
    robots: list[mujoco.MjsBody],
    repairs: Repairs | None,
) -> tuple[mujoco.MjSpec, Base]:
    """Put the one body in `robots` on a free joint, and return the spec and its base.

    The file's other top-level bodies become actors, or hang from one if they are jointed.
    """
    if len(robots) != 1:
        names = ", ".join(body.name for body in robots or spec.worldbody.bodies) or "none"
        raise ValueError(f"fixed_base=False needs one tree of links to free, but it has: {names}")
    (root,) = robots
    if root.joints and not _is_free(root):
        raise ValueError(
            f"fixed_base=False cannot free {root.name!r}, which is joined to the world by "
            f"{', '.join(joint.name for joint in root.joints)}"
        )
    name = root.name
    root.mocap = False
    if not root.joints:
        root.add_freejoint()
        if repairs is not None:
            ensure_mass(root, repairs)
    anchored = [body for body in spec.worldbody.bodies if not (body.mocap or _is_free(body))]
    welded = tuple(body.name for body in anchored if not body.joints)
    for body in anchored:
        body.mocap = not body.joints
    if jointed := [body.name for body in anchored if body.joints]:
        spec, _ = _mount(spec, model, jointed)
    return spec, Base((name,), mounts=(), fixed=False, welded=welded)


def _mount(
    spec: mujoco.MjSpec, model: mujoco.MjModel, bodies: Sequence[str]
) -> tuple[mujoco.MjSpec, tuple[str, ...]]:
    """Put each of some top-level bodies on a mocap body at the origin, so that envs can move it.

    One mount for all would turn off collisions between them, as between a parent and its child. A
    spec cannot move a body to another parent, so this goes through its XML, which is exact.

    Returns:
        A new spec, and the names of its mounts, of which there is at least one.
    """
    bake_asset_paths(spec, model)
    spec.compiler.savecompiled = spec.compiler.savecanonical = False
    document = ET.fromstring(spec.to_xml())
    world = ensure_child(document, "worldbody")
    mounts = tuple(f"(mount {i})" for i in range(max(len(bodies), 1)))
    unused = list(mounts)

    children = []
    for leaf, child in _split_frames(world):
        if leaf.tag == "body" and leaf.get("name") in bodies:
            children.append(ET.Element("body", name=unused.pop(0), mocap="true"))
            children[-1].append(child)
        else:
            children.append(child)
    world[:] = [ET.Element("body", name=name, mocap="true") for name in unused] + children

    mounted = mujoco.MjSpec.from_string(ET.tostring(document, "unicode"), assets=spec.assets)
    mounted.modelfiledir = spec.modelfiledir
    return mounted, mounts


def _split_frames(parent: ET.Element) -> Iterator[tuple[ET.Element, ET.Element]]:
    """Yield each element under `parent` as a pair: bare, and inside a copy of its `<frame>`s."""
    for child in parent:
        if child.tag != "frame":
            yield child, child
            continue
        for leaf, inner in _split_frames(child):
            frame = ET.Element("frame", {k: v for k, v in child.items() if k != "name"})
            frame.append(inner)
            yield leaf, frame
