"""Edits a spec or its XML, so that it survives attaching and follows the caller's options."""

import itertools
import os
import warnings
import xml.etree.ElementTree as ET
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PureWindowsPath
from typing import Any

import mujoco
import numpy as np

from simstate.engines.materials import colliding_geoms


@contextmanager
def quietly() -> Iterator[None]:
    """Suppress MuJoCo's log, and its warnings about what the import itself deals with."""
    before = mujoco.MjLogConfig.get()
    silent = mujoco.MjLogConfig.get()
    silent.logto_console = silent.logto_file = False
    silent.set()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*(settotalmass|Attach conflict)")
            yield
    finally:
        before.set()


def name_everything(spec: mujoco.MjSpec) -> None:
    """Give a name to each body, joint, actuator, site and sensor that has none.

    Parts are numbered, but an actuator takes its target's name where that is free.
    """
    for kind, parts in (
        ("body", spec.bodies),
        ("joint", spec.joints),
        ("actuator", spec.actuators),
        ("site", spec.sites),
        ("sensor", spec.sensors),
    ):
        taken = {part.name for part in parts}
        for part in [part for part in parts if not part.name]:
            name = f"{kind}_{part.id}"
            if kind == "actuator" and part.target and part.target not in taken:
                name = part.target
            part.name = claim_name(name, taken)


def claim_name(name: str, taken: set[str]) -> str:
    """Return `name` with as many underscores appended as make it free, and add that to `taken`."""
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def ensure_child(parent: ET.Element, tag: str) -> ET.Element:
    """Return the first child with this tag, after adding one if there is none."""
    found = parent.find(tag)
    return ET.SubElement(parent, tag) if found is None else found


def bake_total_mass(spec: mujoco.MjSpec) -> None:
    """Apply the compiler's `settotalmass` to the masses themselves, since attaching drops it."""
    total = spec.compiler.settotalmass
    spec.compiler.settotalmass = -1
    if total <= 0:
        return
    scale = total / spec.compile().body_mass.sum()
    for geom in spec.geoms:
        geom.density = geom.density * scale
        geom.mass = geom.mass * scale
    for body in spec.bodies:
        body.mass *= scale
        body.inertia = np.multiply(body.inertia, scale)
        body.fullinertia = np.multiply(body.fullinertia, scale)


def bake_stripped_paths(spec: mujoco.MjSpec) -> None:
    """Apply the compiler's `strippath` to the assets' paths, since attaching drops it."""
    for asset in (*spec.meshes, *spec.textures, *spec.hfields) if spec.strippath else ():
        asset.file = PureWindowsPath(asset.file).name  # it splits at either slash
    spec.strippath = False


def bake_asset_paths(spec: mujoco.MjSpec, model: mujoco.MjModel) -> None:
    """Give absolute paths to the assets of attached models, whose folders saving would forget.

    `model` is the compiled `spec`.
    """
    for assets, starts in (
        (spec.meshes, model.mesh_pathadr),
        (spec.textures, model.tex_pathadr),
        (spec.hfields, model.hfield_pathadr),
    ):
        for asset, start in zip(assets, starts, strict=True):
            path = os.fsdecode(model.paths[start:].partition(b"\0")[0])
            if asset.file and asset.compiler is not spec.compiler and os.path.isfile(path):
                asset.file = os.path.abspath(path)


def delete(spec: mujoco.MjSpec, parts: Sequence[Any]) -> None:
    """Delete some joints or actuators, and the sensors on them."""
    for part in parts:
        is_joint = isinstance(part, mujoco.MjsJoint)
        kind = mujoco.mjtObj.mjOBJ_JOINT if is_joint else mujoco.mjtObj.mjOBJ_ACTUATOR
        for sensor in spec.sensors:
            if sensor.objtype == kind and sensor.objname == part.name:
                spec.delete(sensor)
        spec.delete(part)


def exclude_self_collisions(spec: mujoco.MjSpec, roots: Sequence[str]) -> None:
    """Exclude the collisions between all the bodies in the trees of `roots`."""
    model = spec.compile()
    root_ids = [model.body(root).id for root in roots]
    solid = np.unique(model.geom_bodyid[colliding_geoms(model)])
    names = [model.body(body).name for body in solid if model.body_rootid[body] in root_ids]
    excluded = {frozenset((each.bodyname1, each.bodyname2)) for each in spec.excludes}
    for first, second in itertools.combinations(names, 2):
        if frozenset((first, second)) not in excluded:
            spec.add_exclude(bodyname1=first, bodyname2=second)
