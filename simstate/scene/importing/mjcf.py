"""Parses an MJCF file, having checked the files that it draws in."""

import html
import re
from pathlib import Path

import mujoco

from simstate.scene.importing import files, meshes

_REFERENCE = re.compile(r"""<(include|model)\s[^>]*?\bfile\s*=\s*(["'])(.*?)\2""")


def parse_mjcf(path: Path) -> mujoco.MjSpec:
    texts: dict[Path, bytes] = {}
    _read_with_includes(path, path.parent, (), texts)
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
    for mesh in spec.meshes:
        if mesh.file:
            _check_mesh(mesh, path.parent / mesh.compiler.meshdir / mesh.file.replace("\\", "/"))
    return spec


def _read_with_includes(
    path: Path, folder: Path, parents: tuple[Path, ...], texts: dict[Path, bytes]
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
            _read_with_includes(child, home, (*parents, path), texts)


def _check_mesh(mesh: mujoco.MjsMesh, named: Path) -> None:
    if (path := files.existing_file(named)) is None:
        return
    files.check_size(path)
    mesh.name = mesh.name or named.stem
    if not meshes.mujoco_reads(path):
        meshes.read_mesh(path).fill(mesh)
    elif path != named:
        mesh.file = str(path)
