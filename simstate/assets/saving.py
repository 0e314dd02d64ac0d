"""Saves a spec as an MJCF file and a folder of assets, which can be moved together.

An asset's file is named by its content. So saves share one folder, none replaces another's file,
and a save takes effect in one step: when the MJCF file, which comes last, takes its name.
"""

import hashlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from PIL import Image

from simstate.assets import files
from simstate.assets.writer import mjcf_text
from simstate.storage.files import PathLike, check_destination, write_file, writing

ASSETS = "assets"  # the folder beside the file
_MARK = "<!-- Saved by simstate, which replaces this file only while it is unedited: {} -->\n"
_LONGEST_STEM = 40
_OBJ_ARRAYS = ("vert", "normal", "texcoord", "face", "facenormal", "facetexcoord")


def check_mjcf_path(path: PathLike) -> Path:
    """Return where to save an MJCF file, or raise if that would lose a file of the user's."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be the path of an .xml file, got {path!r}")
    path = Path(path).expanduser()
    if path.parent.is_dir():
        check_destination(path)
    if path.suffix != ".xml":
        raise ValueError(f"cannot write {path}: MuJoCo opens MJCF only by a name that ends in .xml")
    content = path.read_bytes().replace(b"\r\n", b"\n") if path.exists() else b""
    if content and content != _marked(content[: content.rfind(b"<!--")]):
        raise FileExistsError(
            f"{path} exists, and save_mjcf replaces only a file that it wrote and that was not "
            "edited since; choose another name, or delete the file"
        )
    return path


def save_spec(spec: mujoco.MjSpec, model: mujoco.MjModel, path: Path) -> None:
    """Write a spec with every digit of its numbers, or else leave the disk as it was.

    `model` is the spec compiled, and the spec is used up.
    """
    folder = _AssetFolder(path.parent / ASSETS)
    _move_assets(spec, model, folder)
    spec.assets = {name: content for content, name in folder.names.items()}  # for its compile
    with writing(path):
        text = mjcf_text(spec, model)
    with _adding(folder.new, path.parent):
        write_file(check_mjcf_path(path), _marked(text.encode()))


class _AssetFolder:
    """The names that assets get in a folder.

    Attributes:
        names: The path that the MJCF file gives for each content.
        new: The content of each file that is not there yet.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.names: dict[bytes, str] = {}
        self.new: dict[Path, bytes] = {}

    def add(self, name: str, suffix: str, content: bytes) -> str:
        """Return the path that an MJCF file beside the folder gives for this content."""
        if content not in self.names:
            stem = re.sub(r"[^a-z0-9]+", "_", name.lower())[:_LONGEST_STEM].strip("_") or "asset"
            stem += f"-{_digest(content)}"
            paths = (self._path / f"{stem}{f'-{i}' if i else ''}{suffix}" for i in count())
            path = next(x for x in paths if not os.path.lexists(x) or _holds(x, content))
            if not path.exists():
                self.new[path] = content
            self.names[content] = f"{ASSETS}/{path.name}"
        return self.names[content]


def _move_assets(spec: mujoco.MjSpec, model: mujoco.MjModel, folder: _AssetFolder) -> None:
    """Point all of a spec's assets at files in the folder."""
    known = spec.assets

    def copied(asset: Any, start: int) -> str:
        source = Path(os.fsdecode(model.paths[start:].partition(b"\0")[0]))
        content = known.get(asset.file) or files.read_bytes(source)
        return folder.add(asset.name, source.suffix.lower(), content)

    for mesh, start in zip(spec.meshes, model.mesh_pathadr, strict=True):
        if mesh.file:
            mesh.file = copied(mesh, start)
        elif len(mesh.userface):
            mesh.file = folder.add(mesh.name, ".obj", _obj(mesh))
            for array in _OBJ_ARRAYS:
                setattr(mesh, f"user{array}", [])
    for texture, start in zip(spec.textures, model.tex_pathadr, strict=True):
        if texture.file:
            texture.file = copied(texture, start)
        elif texture.builtin == mujoco.mjtBuiltin.mjBUILTIN_NONE:
            _move_pixels(texture, model, folder)
    for field, start in zip(spec.hfields, model.hfield_pathadr, strict=True):
        if field.file:
            field.file = copied(field, start)
        elif len(field.userdata):
            shape = np.array([field.nrow, field.ncol], "<i4")
            content = shape.tobytes() + np.array(field.userdata, "<f4").tobytes()
            field.file = folder.add(field.name, ".bin", content)
            field.nrow = field.ncol = 0
            field.userdata = []
    for part in (spec, *spec.meshes, *spec.textures, *spec.hfields):
        part.compiler.meshdir = part.compiler.texturedir = ""


def _move_pixels(texture: mujoco.MjsTexture, model: mujoco.MjModel, folder: _AssetFolder) -> None:
    """Put the pixels of a texture that has no single file into a PNG file."""
    own = model.texture(texture.name)
    shape = (own.height[0], own.width[0], own.nchannel[0])
    pixels = model.tex_data[own.adr[0] :][: np.prod(shape)].reshape(shape)
    content = io.BytesIO()
    Image.fromarray(pixels[..., 0] if shape[2] == 1 else pixels).save(content, "PNG")
    texture.file = folder.add(texture.name, ".png", content.getvalue())
    texture.data = b""
    texture.cubefiles = [""] * 6
    texture.content_type = ""
    texture.hflip = texture.vflip = False
    texture.colorspace = mujoco.mjtColorSpace(model.tex_colorspace[own.id])
    if texture.type != mujoco.mjtTexture.mjTEXTURE_2D and shape[0] != shape[1]:
        texture.gridsize = [6, 1]
        texture.gridlayout = "RLUDFB"
    texture.width = texture.height = 0


def _obj(mesh: mujoco.MjsMesh) -> bytes:
    """Return an OBJ file from which MuJoCo reads a mesh's float32 vertices bit for bit."""
    vertices, normals, uv, faces, face_normals, face_uv = (
        np.array(getattr(mesh, f"user{array}")) for array in _OBJ_ARRAYS
    )
    corner = "%d"
    indices = [faces]
    if len(uv):
        corner += "/%d"
        indices.append(face_uv if len(face_uv) else faces)
    if len(normals):
        corner += "/%d" if len(uv) else "//%d"
        indices.append(face_normals if len(face_normals) else faces)
    tables = {
        "v %.9g %.9g %.9g\n": vertices,
        "vn %.9g %.9g %.9g\n": normals,
        "vt %.9g %.9g\n": uv.reshape(-1, 2) * [1, -1] + [0, 1],  # in an OBJ file, v points up
        f"f {corner} {corner} {corner}\n": np.stack(indices, axis=1) + 1,
    }
    return "".join(
        line * (x.size // line.count("%")) % tuple(x.ravel().tolist()) for line, x in tables.items()
    ).encode()


@contextmanager
def _adding(contents: Mapping[Path, bytes], folder: Path) -> Iterator[None]:
    """Make a folder and write new files, and take all that back unless the block ends well."""
    deepest = folder / ASSETS if contents else folder
    made = [x for x in (deepest, *deepest.parents) if not x.exists()]
    try:
        with writing(deepest):
            deepest.mkdir(parents=True, exist_ok=True)
        for path, content in contents.items():
            write_file(path, content)
        yield
    except BaseException:
        for remove in (*(x.unlink for x in contents), *(x.rmdir for x in made)):
            with suppress(OSError):
                remove()
        raise


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def _marked(text: bytes) -> bytes:
    return text + _MARK.format(_digest(text)).encode()


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=6).hexdigest()
