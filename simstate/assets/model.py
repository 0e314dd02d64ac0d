"""Loads an MJCF or URDF model, and prepares it to be attached to a scene."""

import math
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import mujoco

from simstate.assets import editing, files, limits, meshes, mjcf
from simstate.assets.base import Base, is_actor, resolve_base
from simstate.assets.keyframes import Keyframe, read_keyframes, rest_keyframe
from simstate.assets.looks import Looks
from simstate.assets.options import OptionValues, stated_options
from simstate.assets.repairs import Repairs, center_massless_bodies, exclude_overlaps
from simstate.assets.urdf import Urdf, is_xacro, parse_urdf
from simstate.assets.urdf_joints import velocity_limit
from simstate.storage.files import PathLike
from simstate.structs.mimics import Mimic

Source: TypeAlias = PathLike | mujoco.MjSpec


@dataclass(frozen=True)
class ImportOptions:
    """The user's options for one model, as `SceneBuilder.add_articulation` describes them."""

    fixed_base: bool | None
    actuators: bool
    self_collision: bool


@dataclass(frozen=True)
class ImportedModel:
    """A model that is ready to attach, with named parts and only free or mocap top-level bodies.

    Attributes:
        spec: The model, without its keyframes.
        model: The `spec`, compiled alone.
        base: The bodies by which it is placed.
        rest: The pose that it starts in by default.
        keyframes: The file's keyframes, by name.
        mimics: The joints that follow others, by name.
        options: The solver options that the file states.
        original_spec: The spec before its base was resolved, if a floating root was picked among
            several top-level bodies. Only migrations need it.
        massless: The bodies with no inertia, whose centre of mass the import set.
        urdf: The file, if it is a URDF.
        import_options: The options that it was imported with.
        looks: What pictures need of its files.
    """

    spec: mujoco.MjSpec
    model: mujoco.MjModel
    base: Base
    rest: Keyframe
    keyframes: dict[str, Keyframe]
    mimics: dict[str, Mimic]
    options: OptionValues
    original_spec: mujoco.MjSpec | None
    massless: tuple[str, ...]
    urdf: Urdf | None
    import_options: ImportOptions
    looks: Looks

    @property
    def is_urdf(self) -> bool:
        """Whether the model came from a URDF file."""
        return self.urdf is not None

    def limits(self, name: str) -> tuple[float, float]:
        """Return a joint's lower and upper limit, in radians or metres.

        They are infinite if it has none, and equal if it is held in place.
        """
        if self.urdf is not None and name in self.urdf.held:
            return self.urdf.held[name], self.urdf.held[name]
        joint = self.model.joint(name)
        low, high = joint.range if joint.limited[0] else (-math.inf, math.inf)
        return float(low), float(high)

    def velocity_limit(self, name: str) -> float:
        """Return a joint's `velocity` in a URDF, in rad/s or m/s. Without one it is infinite."""
        return math.inf if self.urdf is None else velocity_limit(self.urdf.robot, name)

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
) -> ImportedModel:
    """Import an MJCF file, a URDF file or a spec, and warn of what was repaired or ignored.

    The arguments are those of `SceneBuilder.add_articulation`.
    """
    if not isinstance(source, str | os.PathLike | mujoco.MjSpec):
        raise TypeError(
            f"source must be the path of an MJCF file or a URDF file, or an MjSpec, got {source!r}"
        )
    folders = _package_folders(package_dirs)
    import_options = ImportOptions(fixed_base, actuators, self_collision)
    label = "the MjSpec"
    repairs = Repairs()
    if isinstance(source, mujoco.MjSpec):
        imported = load(source, label, import_options, repairs)
    else:
        label = str(source)
        path = files.source_path(source, "model", "an MJCF or URDF")
        imported = load(_read_file(path, label, folders), label, import_options, repairs)
    if str(repairs):
        warnings.warn(f"{label} was mended; {repairs}", stacklevel=3)
    if not imported.is_urdf and (ranges := mjcf.ignored_ranges(imported.spec)):
        warnings.warn(
            f"{label} has ranges that leave no room, and so limit nothing in MuJoCo: "
            f"{', '.join(ranges)}; put each lower bound below its upper one",
            stacklevel=3,
        )
    return imported


def load(
    source: mujoco.MjSpec | mjcf.Mjcf | Urdf,
    label: str,
    import_options: ImportOptions,
    repairs: Repairs,
) -> ImportedModel:
    """Import a spec, an MJCF file or a URDF without a warning. Errors call it `label`."""
    urdf = None
    looks = Looks()
    problem = _invalid_message(label, isinstance(source, Urdf))
    try:
        with editing.quietly():
            if isinstance(source, Urdf):
                spec, urdf = parse_urdf(source, repairs)
                looks = urdf.looks
            elif isinstance(source, mjcf.Mjcf):
                spec = mjcf.parse_mjcf(source)
                looks = source.looks
            else:
                limits.check_spec(source)
                _compile(source)  # raises for an invalid spec, which can crash a copy
                spec = source.copy()
            model = _compile(spec)
            problem = f"{label} cannot be used"
            if model.nflex:
                raise ValueError(mjcf.NO_FLEX)
            return _prepare(spec, urdf, looks, import_options, repairs)
    except limits.TooLargeError as error:
        raise ValueError(f"{label} is too large: {error}") from None
    except ValueError as error:
        message = " ".join(str(error).split())
        if isinstance(source, Urdf):  # its lines are not the file's
            message = re.sub(r", line \d+$", "", message)
        raise ValueError(f"{problem}: {message}") from None


def _invalid_message(label: str, is_urdf: bool) -> str:
    return f"{label} is not a valid {'URDF' if is_urdf else 'MJCF'} model; correct this"


def _package_folders(package_dirs: PathLike | Sequence[PathLike]) -> list[Path]:
    """Return `package_dirs` as absolute paths, or raise if one is not a folder."""
    listed = [package_dirs] if isinstance(package_dirs, str | os.PathLike) else package_dirs
    folders = [Path(os.path.abspath(Path(folder).expanduser())) for folder in listed]
    for folder in folders:
        if not folder.is_dir():
            problem = f"package_dirs names {folder}, which is not a folder"
            raise FileNotFoundError("; ".join(filter(None, [problem, files.case_advice([folder])])))
    return folders


def _read_file(path: Path, label: str, package_dirs: Sequence[Path]) -> mjcf.Mjcf | Urdf:
    """Read a model's own file, whose root element tells whether it is MJCF or URDF."""
    suffix = path.suffix.lower()
    robot = None
    file = mjcf.Mjcf(path)
    if suffix in meshes.SUFFIXES:
        raise ValueError(f"{path} is a mesh, not a model; builder.add_mesh makes an actor of it")
    if suffix != ".xacro" and mjcf.is_xml(path):
        files.check_size(path)
        try:
            root = file.read(path)
        except limits.TooLargeError as error:
            raise ValueError(f"{label} is too large: {error}") from None
        except ValueError as error:
            raise ValueError(f"{_invalid_message(label, suffix == '.urdf')}: {error}") from None
        robot = root if root.tag == "robot" else None
    if suffix == ".xacro" or (robot is not None and is_xacro(robot)):
        raise ValueError(
            f"{path} is a xacro template. Expand it, and load the result: "
            f"`pip install xacro`, then `xacro '{path}' -o robot.urdf`"
        )
    return file if robot is None else Urdf(path, robot, package_dirs)


def _compile(spec: mujoco.MjSpec) -> mujoco.MjModel:
    """Compile a spec, after refusing negative masses."""
    for body in spec.bodies:  # MuJoCo would raise a negative mass to zero, or not name the body
        for mass in (body.mass, *(geom.mass for geom in body.geoms)):
            if mass < 0:
                raise ValueError(f"body {body.name!r} has a negative mass, {mass:g}")
    return spec.compile()


def _prepare(
    spec: mujoco.MjSpec,
    urdf: Urdf | None,
    looks: Looks,
    import_options: ImportOptions,
    repairs: Repairs,
) -> ImportedModel:
    """Edit a parsed spec until it is ready to attach, and gather what a scene needs of it."""
    options = stated_options(spec)
    editing.name_everything(spec)
    editing.bake_total_mass(spec)
    editing.bake_stripped_paths(spec)
    model = spec.compile()
    keyframes = read_keyframes(spec, model)
    mimics = _read_mimics(model)
    rest = Keyframe() if urdf is None else rest_keyframe(model, mimics, urdf.held)
    spec.nkey = 0
    for key in spec.keys:  # their sizes would no longer fit
        spec.delete(key)
    if not import_options.actuators:
        editing.delete(spec, spec.actuators)
        for keyframe in keyframes.values():
            keyframe.ctrl = {}
            keyframe.act = {}

    picks_root = import_options.fixed_base is None and len(spec.worldbody.bodies) > 1
    original_spec = spec.copy() if picks_root else None
    urdf_repairs = None if urdf is None else repairs
    spec, base = resolve_base(spec, model, import_options.fixed_base, urdf_repairs)
    if urdf is not None:  # in a URDF, no link collides with its parent
        base = replace(base, welded=())
    if not import_options.self_collision:
        editing.exclude_self_collisions(spec, base.roots)
    elif urdf is not None:
        exclude_overlaps(spec, rest.qpos, repairs)
    original_spec = None if base.fixed else original_spec
    massless = center_massless_bodies(spec, model, urdf is not None)
    return ImportedModel(
        spec=spec,
        model=spec.compile(),
        base=base,
        rest=rest,
        keyframes=keyframes,
        mimics=mimics,
        options=options,
        original_spec=original_spec,
        massless=massless,
        urdf=urdf,
        import_options=import_options,
        looks=looks,
    )


def _read_mimics(model: mujoco.MjModel) -> dict[str, Mimic]:
    """Return the joints that follow others: URDF's mimics, and MJCF's linear joint equalities."""
    mimics = {}
    for each in map(model.equality, range(model.neq)):
        couples_joints = each.type[0] == mujoco.mjtEq.mjEQ_JOINT and each.obj2id[0] >= 0
        if couples_joints and each.active0[0] and not each.data[2:5].any():
            joint = model.joint(each.obj1id[0])
            leader = model.joint(each.obj2id[0])
            offset = joint.qpos0[0] + each.data[0] - each.data[1] * leader.qpos0[0]
            mimics[joint.name] = Mimic(leader.name, float(offset), float(each.data[1]))
    return mimics
