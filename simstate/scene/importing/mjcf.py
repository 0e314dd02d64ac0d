"""Parses an MJCF file, having checked the files that it draws in."""

import html
import re
from pathlib import Path

import mujoco

from simstate.scene.importing import files, meshes
from simstate.scene.importing.editing import bake_stripped_paths

_REFERENCE = re.compile(r"""<(include|model)\s[^>]*?\bfile\s*=\s*(["'])(.*?)\2""")


def parse_mjcf(path: Path) -> mujoco.MjSpec:
    texts: dict[Path, bytes] = {}
    models: list[Path] = []  # the folders of the models that it attaches
    _read_with_includes(path, path.parent, (), texts, models)
    stand_ins = {
        str(each): files.decode(text).encode()
        for each, text in texts.items()
        if files.is_utf16(text)
    }
    name = str(path)
    if path.suffix != ".xml" and files.decode(texts[path][:1024]).lstrip().startswith("<"):
        name += ".xml"  # MuJoCo picks its parser by the suffix
        stand_ins[name] = stand_ins.pop(str(path), texts[path])
    spec = mujoco.MjSpec.from_file(name, include=stand_ins or None)
    bake_stripped_paths(spec)
    includes = [each.parent for each in texts]
    for mesh in (mesh for mesh in spec.meshes if mesh.file):
        folders = [path.parent] if mesh.compiler is spec.compiler else models
        _check_mesh(mesh, folders, includes)
    return spec


def _read_with_includes(
    path: Path,
    folder: Path,
    parents: tuple[Path, ...],
    texts: dict[Path, bytes],
    models: list[Path],
) -> None:
    """Finds cycles and oversized files. MuJoCo reports the missing ones."""
    if any(path.samefile(parent) for parent in parents):
        cycle = " includes ".join(each.name for each in (*parents, path))
        raise ValueError(f"its includes form a cycle: {cycle}")
    if path in texts:
        return
    texts[path] = files.read_bytes(path)
    for tag, _, name in _REFERENCE.findall(files.markup(files.decode(texts[path]))):
        candidates = (base / html.unescape(name) for base in (folder, path.parent))
        if child := next((each for each in candidates if each.is_file()), None):
            home = child.parent if tag == "model" else folder
            models += [home] * (tag == "model")
            _read_with_includes(child, home, (*parents, path), texts, models)


def _check_mesh(mesh: mujoco.MjsMesh, homes: list[Path], includes: list[Path]) -> None:
    """Its model lies in one of `homes`. MuJoCo is left to deal with a missing or ambiguous mesh."""
    file = Path(mesh.file.replace("\\", "/"))
    # A name that it did not find in the mesh folder, MuJoCo has moved to its own file's folder.
    names = [file, *(file.relative_to(each) for each in includes if file.is_relative_to(each))]
    folders = [home / mesh.compiler.meshdir for home in homes]
    found: set[Path | None] = set()
    for name in names:
        found = found or {files.existing_file(folder / name) for folder in folders} - {None}
    if len(found) != 1 or (path := found.pop()) is None:
        return
    files.check_size(path)
    mesh.name = mesh.name or file.stem
    if not meshes.mujoco_reads(path):
        meshes.read_mesh(path).fill(mesh)
    elif path.suffix.lower() == ".obj" and files.has_byte_order_mark(path):  # it hides a vertex
        content = {"mesh.obj": files.decode(path.read_bytes()).encode()}
        decoded, mesh.file = mujoco.MjSpec.from_file("mesh.obj", include=content), ""
        for part in ("vert", "normal", "texcoord", "face", "facenormal", "facetexcoord"):
            setattr(mesh, f"user{part}", list(getattr(decoded.meshes[0], f"user{part}")))
    elif path not in (folder / file for folder in folders):
        mesh.file = str(path)
