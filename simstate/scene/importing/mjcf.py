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
            _check_mesh(mesh, list(texts))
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


def _check_mesh(mesh: mujoco.MjsMesh, sources: list[Path]) -> None:
    """`sources` are the model's file and its includes. MuJoCo reports a missing mesh."""
    file, folder = Path(mesh.file.replace("\\", "/")), sources[0].parent / mesh.compiler.meshdir
    # A name that it did not find in the mesh folder, MuJoCo has moved to its own file's folder.
    moved = [file.relative_to(each.parent) for each in sources if file.is_relative_to(each.parent)]
    path = next(filter(None, (files.existing_file(folder / each) for each in (file, *moved))), None)
    if path is None:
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
    elif path != folder / file:
        mesh.file = str(path)
