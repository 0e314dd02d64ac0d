"""Gives a model one root, and makes every top-level body free or mocap."""

import xml.etree.ElementTree as ET
from collections.abc import Iterator
from dataclasses import dataclass

import mujoco

from simstate.scene.importing.editing import bake_asset_paths, delete, ensure_child
from simstate.scene.importing.mending import Repairs, give_load


@dataclass(frozen=True)
class Base:
    roots: tuple[str, ...]  # the bodies that share the root's row
    mounts: tuple[str, ...]  # those of them that were added here, and so are not links
    fixed: bool
    loose_robot: str | None = None  # the file's one robot, if that floats beside the root


def settle_base(
    spec: mujoco.MjSpec, model: mujoco.MjModel, fixed: bool | None, repairs: Repairs | None
) -> tuple[mujoco.MjSpec, Base]:
    """`None` follows the model. The spec returned may be a new one."""
    top = spec.worldbody.bodies
    robots = top if len(top) == 1 else [body for body in top if _moves_inside(body)]
    if fixed is False:
        return spec, _free(spec, robots, repairs)
    if fixed and len(robots) == 1 and _is_free(robots[0]):
        delete(spec, robots[0].joints)

    anchored = [body for body in top if not (body.mocap or _is_free(body))]
    if len(top) == 1 and not anchored:
        return spec, Base((top[0].name,), (), fixed=bool(top[0].mocap))
    loose = robots[0].name if len(robots) == 1 and _is_free(robots[0]) else None
    if len(anchored) == 1 and not anchored[0].joints:
        anchored[0].mocap = True
        return spec, Base((anchored[0].name,), (), True, loose)
    bake_asset_paths(spec, model)
    spec, mounts = _mount(spec, [body.name for body in anchored])
    return spec, Base(mounts, mounts, True, loose)


def is_actor(model: mujoco.MjModel, body: int) -> bool:
    """Whether a body is free or mocap."""
    first = model.body_jntadr[body]
    free = first >= 0 and model.jnt_type[first] == mujoco.mjtJoint.mjJNT_FREE
    return bool(free or model.body_mocapid[body] >= 0)


def _is_free(body: mujoco.MjsBody) -> bool:
    return any(joint.type == mujoco.mjtJoint.mjJNT_FREE for joint in body.joints)


def _moves_inside(body: mujoco.MjsBody) -> bool:
    return any(joint.type != mujoco.mjtJoint.mjJNT_FREE for joint in body.find_all("joint"))


def _free(spec: mujoco.MjSpec, robots: list[mujoco.MjsBody], repairs: Repairs | None) -> Base:
    """The file's other top-level bodies become actors."""
    if len(robots) != 1:
        names = ", ".join(body.name for body in robots or spec.worldbody.bodies) or "none"
        raise ValueError(f"fixed_base=False needs one tree of links to free, but it has: {names}")
    (root,) = robots
    if root.joints and not _is_free(root):
        raise ValueError(
            f"fixed_base=False cannot free {root.name!r}, which is joined to the world by "
            f"{', '.join(joint.name for joint in root.joints)}"
        )
    for body in spec.worldbody.bodies:
        body.mocap = body.name != root.name and not body.joints
    if not root.joints:
        root.add_freejoint()
        if repairs is not None:
            give_load(root, repairs)
    return Base((root.name,), (), fixed=False)


def _mount(spec: mujoco.MjSpec, bodies: list[str]) -> tuple[mujoco.MjSpec, tuple[str, ...]]:
    """Puts each of these top-level bodies on a mocap body at the origin, so envs can move it.

    One mount for all would turn off collisions between them, as between a parent and its child.
    A spec cannot move a body to another parent, so this goes through its XML, which is exact.
    """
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
    """Each element under `parent` and its frames: bare, and inside its own copy of those frames."""
    for child in parent:
        if child.tag != "frame":
            yield child, child
            continue
        for leaf, inner in _split_frames(child):
            frame = ET.Element("frame", {k: v for k, v in child.items() if k != "name"})
            frame.append(inner)
            yield leaf, frame
