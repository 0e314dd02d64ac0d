"""Loads an MJCF model, and prepares it to be attached to a scene."""

import os
import warnings
import xml.etree.ElementTree as ET
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import mujoco
import numpy as np

Source: TypeAlias = str | os.PathLike[str] | mujoco.MjSpec


@dataclass(frozen=True)
class Imported:
    """A model in which all has a name, and every top-level body is free or mocap."""

    spec: mujoco.MjSpec
    model: mujoco.MjModel  # `spec`, compiled alone
    roots: tuple[str, ...]  # the bodies that share the root's row
    mounts: tuple[str, ...]  # those of them that were added here, and so are not links
    fixed_base: bool


def import_model(source: Source) -> Imported:
    spec = _load(source)
    _name_everything(spec)
    _bake_total_mass(spec)
    spec.nkey = 0
    for key in spec.keys:  # their sizes would no longer fit
        spec.delete(key)
    model = spec.compile()

    top = [model.body(i) for i in range(1, model.nbody) if model.body_parentid[i] == 0]
    anchored = [body for body in top if not is_actor(model, body.id)]
    if len(top) == 1 and not anchored:
        return Imported(spec, model, (top[0].name,), (), fixed_base=top[0].mocapid[0] >= 0)
    if len(anchored) == 1 and anchored[0].jntnum[0] == 0:
        spec.body(anchored[0].name).mocap = True
        return Imported(spec, spec.compile(), (anchored[0].name,), (), fixed_base=True)
    spec, mounts = _mount(spec, [body.name for body in anchored])
    return Imported(spec, spec.compile(), mounts, mounts, fixed_base=True)


@contextmanager
def quietly() -> Iterator[None]:
    """Drops MuJoCo's warnings about what the import itself deals with, and its log file."""
    before, silent = mujoco.MjLogConfig.get(), mujoco.MjLogConfig.get()
    silent.logto_console = silent.logto_file = False
    silent.set()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*(settotalmass|Attach conflict)")
            yield
    finally:
        before.set()


def is_actor(model: mujoco.MjModel, body: int) -> bool:
    """Whether a body is free or mocap."""
    first = model.body_jntadr[body]
    free = first >= 0 and model.jnt_type[first] == mujoco.mjtJoint.mjJNT_FREE
    return bool(free or model.body_mocapid[body] >= 0)


def _load(source: Source) -> mujoco.MjSpec:
    if not isinstance(source, str | os.PathLike | mujoco.MjSpec):
        raise TypeError(f"source must be the path of an MJCF file or an MjSpec, got {source!r}")
    label = "the MjSpec" if isinstance(source, mujoco.MjSpec) else str(source)
    try:
        with quietly():
            spec = _parse(source) if isinstance(source, str | os.PathLike) else _copy(source)
            model = spec.compile()
    except ValueError as error:
        message = " ".join(str(error).split())
        raise ValueError(f"{label} is not a valid MJCF model; correct this: {message}") from None
    if model.nflex:
        raise ValueError(f"{label} has deformable bodies, which are not supported; remove its flex")
    return spec


def _copy(spec: mujoco.MjSpec) -> mujoco.MjSpec:
    spec.compile()  # raises for an invalid spec, which can crash a copy
    return spec.copy()


def _parse(source: str | os.PathLike[str]) -> mujoco.MjSpec:
    path = Path(source).expanduser().absolute()
    if not path.is_file():
        raise FileNotFoundError(
            f"there is no model file at {path}; give the path of an MJCF file "
            "(a relative one starts from the working folder)"
        )
    return mujoco.MjSpec.from_file(str(path))


def _name_everything(spec: mujoco.MjSpec) -> None:
    """Unnamed parts are numbered; an actuator takes its joint's name where that is free."""
    for kind, parts in (
        ("body", spec.bodies),
        ("joint", spec.joints),
        ("actuator", spec.actuators),
    ):
        taken = {part.name for part in parts}
        for part in [part for part in parts if not part.name]:
            name = f"{kind}_{part.id}"
            if kind == "actuator" and part.target and part.target not in taken:
                name = part.target
            while name in taken:
                name += "_"
            part.name = name
            taken.add(name)


def _bake_total_mass(spec: mujoco.MjSpec) -> None:
    """Attaching drops `settotalmass`, so it is applied to the masses themselves."""
    total, spec.compiler.settotalmass = spec.compiler.settotalmass, -1
    if total <= 0:
        return
    scale = total / spec.compile().body_mass.sum()
    for geom in spec.geoms:
        geom.density, geom.mass = geom.density * scale, geom.mass * scale
    for body in spec.bodies:
        body.mass *= scale
        body.inertia = np.multiply(body.inertia, scale)
        body.fullinertia = np.multiply(body.fullinertia, scale)


def _mount(spec: mujoco.MjSpec, bodies: list[str]) -> tuple[mujoco.MjSpec, tuple[str, ...]]:
    """Puts each of these top-level bodies on a mocap body at the origin, so envs can move it.

    One mount for all would turn off collisions between them, as between a parent and its child.
    A spec cannot move a body to another parent, so this goes through its XML, which is exact.
    """
    spec.compiler.savecompiled = spec.compiler.savecanonical = False
    document = ET.fromstring(spec.to_xml())
    world = document.find("worldbody")
    world = ET.SubElement(document, "worldbody") if world is None else world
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
