"""Loads an MJCF or URDF model, and prepares it to be attached to a scene."""

import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import mujoco

from simstate.scene.importing import editing, files, meshes, urdf
from simstate.scene.importing.base import Base, is_actor, settle_base
from simstate.scene.importing.files import PathLike
from simstate.scene.importing.keyframes import Keyframe, read_keyframes
from simstate.scene.importing.mending import Repairs, exclude_overlaps
from simstate.scene.importing.mimics import Mimic, read_mimics, with_coupled_joints
from simstate.scene.importing.mjcf import parse_mjcf
from simstate.scene.options import Stated, stated_options

Source: TypeAlias = PathLike | mujoco.MjSpec


@dataclass(frozen=True)
class Imported:
    """A model in which all has a name, and every top-level body is free or mocap."""

    spec: mujoco.MjSpec
    model: mujoco.MjModel  # `spec`, compiled alone
    base: Base
    rest: Keyframe  # where it starts unless told otherwise
    keyframes: dict[str, Keyframe]
    mimics: dict[str, Mimic]
    options: Stated
    # The spec before its base was settled, if a floating root was picked among several bodies.
    as_written: mujoco.MjSpec | None
    is_urdf: bool

    @property
    def links(self) -> list[str]:
        """The names of all bodies but the mounts and the actors."""
        bodies = (self.model.body(i) for i in range(1, self.model.nbody))
        own = (
            x.name for x in bodies if x.name in self.base.roots or not is_actor(self.model, x.id)
        )
        return [name for name in own if name not in self.base.mounts]


def import_model(
    source: Source,
    *,
    fixed_base: bool | None = None,
    package_dirs: PathLike | Sequence[PathLike] = (),
    actuators: bool = True,
    self_collision: bool = True,
) -> Imported:
    if not isinstance(source, str | os.PathLike | mujoco.MjSpec):
        raise TypeError(
            f"source must be the path of an MJCF file or a URDF file, or an MjSpec, got {source!r}"
        )
    folders, label, repairs = _folders(package_dirs), "the MjSpec", None
    if not isinstance(source, mujoco.MjSpec):
        label, source = str(source), files.given_file(source, "model", "an MJCF or URDF")
        text = _read(source)
        repairs = Repairs() if urdf.is_urdf(source, text) else None

    problem = f"{label} is not a valid {'MJCF' if repairs is None else 'URDF'} model; correct this"
    try:
        with editing.quietly():
            if isinstance(source, mujoco.MjSpec):
                _compile(source)  # raises for an invalid spec, which can crash a copy
                spec = source.copy()
            elif repairs is None:
                spec = parse_mjcf(source)
            else:
                spec = urdf.parse_urdf(source, text, folders, repairs)
            model = _compile(spec)
            problem = f"{label} cannot be used"
            if model.nflex:
                raise ValueError("deformable bodies are not supported; remove its flex")
            imported = _prepare(spec, fixed_base, actuators, self_collision, repairs)
    except ValueError as error:
        message = " ".join(str(error).split())
        if repairs is not None:  # its lines are not the file's
            message = re.sub(r", line \d+$", "", message)
        raise ValueError(f"{problem}: {message}") from None
    if repairs is not None and str(repairs):
        warnings.warn(f"{label} was mended; {repairs}", stacklevel=3)
    return imported


def _folders(package_dirs: PathLike | Sequence[PathLike]) -> list[Path]:
    given = [package_dirs] if isinstance(package_dirs, str | os.PathLike) else package_dirs
    folders = [Path(os.path.abspath(Path(folder).expanduser())) for folder in given]
    for folder in folders:
        if not folder.is_dir():
            raise FileNotFoundError(f"package_dirs names {folder}, which is not a folder")
    return folders


def _read(path: Path) -> str:
    if path.suffix.lower() in meshes.SUFFIXES:
        raise ValueError(f"{path} is a mesh, not a model; builder.add_mesh makes an actor of it")
    text = files.markup(files.decode(files.read_bytes(path)))
    urdf.refuse_xacro(path, text)
    return text


def _compile(spec: mujoco.MjSpec) -> mujoco.MjModel:
    for body in spec.bodies:  # MuJoCo would raise a negative mass to zero, or not name the body
        for mass in (body.mass, *(geom.mass for geom in body.geoms)):
            if mass < 0:
                raise ValueError(f"body {body.name!r} has a negative mass, {mass:g}")
    return spec.compile()


def _prepare(
    spec: mujoco.MjSpec,
    fixed_base: bool | None,
    actuators: bool,
    self_collision: bool,
    repairs: Repairs | None,  # a URDF has them
) -> Imported:
    options = stated_options(spec)
    editing.name_everything(spec)
    editing.bake_total_mass(spec)
    editing.bake_stripped_paths(spec)
    model = spec.compile()
    keyframes, mimics = read_keyframes(spec, model), read_mimics(model)
    rest = Keyframe() if repairs is None else _urdf_rest(model, mimics)
    spec.nkey = 0
    for key in spec.keys:  # their sizes would no longer fit
        spec.delete(key)
    if not actuators:
        editing.delete(spec, spec.actuators)
        for keyframe in keyframes.values():
            keyframe.ctrl, keyframe.act = {}, {}

    as_written = spec.copy() if fixed_base is None and len(spec.worldbody.bodies) > 1 else None
    spec, base = settle_base(spec, model, fixed_base, repairs)
    if repairs is not None:  # in a URDF, no link collides with its parent
        base = replace(base, welded=())
    if not self_collision:
        editing.exclude_self_collisions(spec, base.roots)
    elif repairs is not None:
        exclude_overlaps(spec, rest.qpos, repairs)
    as_written = None if base.fixed else as_written
    model, is_urdf = spec.compile(), repairs is not None
    return Imported(spec, model, base, rest, keyframes, mimics, options, as_written, is_urdf)


def _urdf_rest(model: mujoco.MjModel, mimics: dict[str, Mimic]) -> Keyframe:
    """A URDF names no pose, and zero may lie outside a joint's limits."""
    qpos = {
        joint.name: joint.qpos0.clip(*joint.range) if joint.limited[0] else joint.qpos0.copy()
        for joint in map(model.joint, range(model.njnt))
        if len(joint.qpos0) == 1 and joint.name not in mimics
    }
    return Keyframe(with_coupled_joints(qpos, mimics))
