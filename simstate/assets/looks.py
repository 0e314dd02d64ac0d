"""Gives geoms the colours and textures of their files, in the spec for pictures alone.

The import only notes where those are. So they cost nothing until a scene draws, and cannot change
its physics.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np

from simstate.assets.mesh_looks import read_patches
from simstate.assets.meshes import weld
from simstate.assets.repairs import Repairs
from simstate.assets.textures import Patch, add_texture, fill_texture, pack, read_image

UNSET_RGBA = (0.5, 0.5, 0.5, 1.0)  # MuJoCo's default
LAST_SHOWN_GROUP = 2  # of the geoms in pictures
_RGB = mujoco.mjtTextureRole.mjTEXROLE_RGB
_RGBA = mujoco.mjtTextureRole.mjTEXROLE_RGBA


class UrdfMaterial(NamedTuple):
    """The material of a URDF's visual.

    Attributes:
        rgba: Its colour, which shows where its mesh has none.
        texture: The file of its texture, which replaces its colour and its mesh's looks.
    """

    rgba: tuple[float, ...]
    texture: Path | None


class TextureFile(NamedTuple):
    """The image of an MJCF file's texture, and whether to reverse its rows and its columns."""

    path: Path
    vflip: bool
    hflip: bool


@dataclass
class Looks:
    """What a model's files hold for pictures, and its spec does not.

    Attributes:
        meshes: The file of each mesh that has only its triangles in the spec, by the mesh's name.
        textures: The file of each texture that is blank in the spec, by the texture's name.
        visuals: The material of each of a URDF's visuals, by the name of its geom.
    """

    meshes: dict[str, Path] = field(default_factory=dict)
    textures: dict[str, TextureFile] = field(default_factory=dict)
    visuals: dict[str, UrdfMaterial] = field(default_factory=dict)

    def add_to(self, spec: mujoco.MjSpec, name: str) -> None:
        """Add them to a scene's spec, to which the model was attached as `name`."""
        prefix = f"{name}/"
        visuals = {prefix + geom: x for geom, x in self.visuals.items()}
        meshes = {prefix + mesh: x for mesh, x in self.meshes.items()}
        with reporting(name) as problems:
            _fill_textures(spec, {prefix + key: x for key, x in self.textures.items()}, problems)
            for geom in spec.geoms:
                visual = visuals.get(geom.name)
                if visual is not None:
                    _apply_material(spec, geom, visual, problems)
                if geom.type == mujoco.mjtGeom.mjGEOM_MESH and geom.meshname in meshes:
                    has_color = visual is None and tuple(geom.rgba) != UNSET_RGBA
                    if geom.material or not has_color:
                        paint(spec, geom, meshes[geom.meshname], problems)


@contextmanager
def reporting(name: str) -> Iterator[list[str]]:
    """Yield a list for the problems with the looks of a robot or actor, and then warn of them."""
    problems: list[str] = []
    yield problems
    repairs = Repairs()
    for problem in problems:
        repairs.add("a colour or texture was left out", f"({problem})")
    if problems:
        warnings.warn(f"in pictures of {name!r}, {repairs}", stacklevel=3)


def paint(spec: mujoco.MjSpec, geom: mujoco.MjsGeom, path: Path, problems: list[str]) -> None:
    """Give a geom the looks of its mesh's file, and add to `problems` what cannot be read.

    A geom that has a material keeps it, and takes only the file's texture coordinates.
    """
    if path.suffix.lower() == ".stl" or geom.group > LAST_SHOWN_GROUP or geom.rgba[3] == 0:
        return
    if geom.material and not spec.material(geom.material).textures[_RGB]:
        return
    plain = spec.mesh(geom.meshname)
    place = [*plain.scale.tolist(), *plain.refpos.tolist(), *plain.refquat.tolist()]
    name = f"/{path} {place} {geom.material or geom.rgba.tolist()}"  # each is read once
    if spec.mesh(name) is None and spec.material(name) is None:
        try:
            # The file's own textures are not missed where they would not show.
            patches = read_patches(
                path, len(plain.userface) // 3, [] if geom.material else problems
            )
        except (OSError, ValueError) as error:
            problems.append(str(error))
            return
        uv = _own_uv(patches) if geom.material else _add_packed(spec, name, patches, geom.rgba)
        if uv is not None:
            _add_mesh(spec, name, plain, patches, uv)
    if (material := spec.material(name)) is not None:
        geom.material = name
        geom.rgba = material.rgba
    if spec.mesh(name) is not None:
        geom.meshname = name
        users = (*(x.meshname for x in spec.geoms), *(x.objname for x in spec.sensors))
        if plain.name not in users:
            spec.delete(plain)


def _own_uv(patches: list[Patch]) -> np.ndarray | None:
    """Return the texture coordinates that a file gives its triangles, if it gives any."""
    if all(x.uv is None for x in patches):
        return None
    return np.concatenate([0 * x.corners[..., :2] if x.uv is None else x.uv for x in patches])


def _add_packed(
    spec: mujoco.MjSpec, name: str, patches: list[Patch], rgba: np.ndarray
) -> np.ndarray | None:
    """Add the material of a mesh, and return its texture coordinates unless it has one colour."""
    if all(x.pixels is None and x.colors is None for x in patches):
        spec.add_material(name=name, rgba=rgba)
        return None
    pixels, uv = pack(patches, (rgba[:3].clip(0, 1) * 255).round().astype(np.uint8))
    if pixels.shape == (1, 1, 3):
        spec.add_material(name=name, rgba=[*pixels[0, 0] / 255, rgba[3]])
        return None
    spec.add_material(name=name, rgba=[1, 1, 1, rgba[3]]).textures[_RGB] = add_texture(spec, pixels)
    return uv


def _add_mesh(
    spec: mujoco.MjSpec, name: str, plain: mujoco.MjsMesh, patches: list[Patch], uv: np.ndarray
) -> None:
    """Add a mesh that is like `plain`, but has texture coordinates."""
    mesh = spec.add_mesh(name=name)
    for key in ("scale", "refpos", "refquat", "inertia", "smoothnormal", "maxhullvert"):
        setattr(mesh, key, getattr(plain, key))
    weld(np.concatenate([x.corners for x in patches])).fill(mesh)
    pairs = np.ascontiguousarray(uv, np.float32).view(np.uint64).ravel()
    coordinates, indices = np.unique(pairs, return_inverse=True)
    mesh.usertexcoord = coordinates.view(np.float32).tolist()
    mesh.userfacetexcoord = indices.tolist()


def _apply_material(
    spec: mujoco.MjSpec, geom: mujoco.MjsGeom, visual: UrdfMaterial, problems: list[str]
) -> None:
    """Give a URDF's visual its texture, or else its colour."""
    geom.rgba = visual.rgba
    if visual.texture is None:
        return
    try:
        if spec.material(name := f"/{visual.texture}") is None:
            texture = add_texture(spec, read_image(visual.texture))
            spec.add_material(name=name).textures[_RGB] = texture
    except ValueError as error:
        problems.append(str(error))
        return
    geom.material = name
    geom.rgba = [1, 1, 1, visual.rgba[3]]


def _fill_textures(
    spec: mujoco.MjSpec, blank: Mapping[str, TextureFile], problems: list[str]
) -> None:
    """Decode those of an MJCF file's textures that give a material its colour."""
    for material in spec.materials:
        if not material.textures[_RGB] and material.textures[_RGBA] in blank:
            material.textures[_RGB] = material.textures[_RGBA]
            material.textures[_RGBA] = ""
    for name in sorted({x.textures[_RGB] for x in spec.materials} & blank.keys()):
        path, *flips = blank[name]
        try:
            fill_texture(
                spec.texture(name), np.flip(read_image(path), tuple(np.flatnonzero(flips)))
            )
        except ValueError as error:
            problems.append(str(error))
