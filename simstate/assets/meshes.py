"""Reads mesh files. MuJoCo itself reads only OBJ and small, binary STL."""

import io
import warnings
import xml.etree.ElementTree as ET
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import mujoco
import numpy as np

from simstate.assets import files

SUFFIXES = (".stl", ".obj", ".dae", ".glb", ".gltf", ".ply")
FORMATS = "an STL, OBJ, DAE, GLB, glTF or PLY"
_MOST_STL_FACES = 200_000  # MuJoCo reads no more
_DAE_MATERIALS = ("bind_material", "library_images", "library_effects", "library_materials")
_GLTF_COMPRESSIONS = (b"KHR_draco_mesh_compression", b"_meshopt_compression")


class Triangles(NamedTuple):
    """A triangle mesh, in flat arrays as MuJoCo takes them.

    Attributes:
        vertices: Three float32 coordinates for each vertex.
        faces: Three indices of vertices for each triangle.
    """

    vertices: np.ndarray
    faces: np.ndarray

    def fill(self, mesh: mujoco.MjsMesh) -> None:
        """Make these triangles the content of a spec's mesh, in place of its file."""
        mesh.file = mesh.content_type = ""
        mesh.uservert = self.vertices.tolist()
        mesh.userface = self.faces.tolist()


def read_mesh(path: Path) -> Triangles:
    """Read a mesh file as one piece, without its materials."""
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"{path} is not {FORMATS} file; convert it to one of those")
    with reading(path):
        return _triangles(load_scene(path))


def mujoco_reads(path: Path) -> bool:
    """Return whether an MJCF file's mesh is left to MuJoCo, so that it is as in plain MuJoCo."""
    suffix = path.suffix.lower()
    if suffix != ".stl":
        return suffix == ".obj" or suffix not in SUFFIXES
    from trimesh.exchange.stl import load_stl

    with reading(path), path.open("rb") as file:
        mesh = load_stl(file)
    # Only the faces of a binary file have attributes.
    return "face_attributes" in mesh and len(mesh["faces"]) <= _MOST_STL_FACES


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a damaged file makes its reader raise into one error that names the file."""
    files.check_size(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # the readers' own deprecations
            yield
    except Exception as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise ValueError(f"{path} is not a valid {path.suffix[1:].upper()} mesh: {cause}") from None


class _Buffers(dict[str, bytes]):
    """The files that hold a glTF file's numbers, by the relative URIs that it gives them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __missing__(self, uri: str) -> bytes:
        if (path := files.existing_file(self._folder / unquote(uri))) is None:
            raise FileNotFoundError(f"its buffer {uri!r} is missing")
        return files.read_bytes(path)


def load_scene(path: Path, named_files: dict[str, bytes] | None = None) -> Any:
    """Read a mesh file as a `trimesh.Scene`, with materials if given the files that it names."""
    import trimesh  # takes a while, and most scenes need no mesh read

    kind = path.suffix[1:].lower()
    is_bare = named_files is None
    if kind in ("obj", "gltf"):
        content = io.StringIO(files.read_text(path), newline=None).read().encode()
    elif kind == "dae":
        collada = files.parse_xml(files.read_text(path))
        content = _without_materials(collada) if is_bare else ET.tostring(collada)
    else:
        content = files.read_bytes(path)
    if kind in ("glb", "gltf") and any(name in content for name in _GLTF_COMPRESSIONS):
        raise ValueError("it is compressed; export it without Draco or meshopt compression")
    buffers: Any = _Buffers(path.parent) if is_bare else named_files
    buffers["model.gltf"] = content  # or trimesh reports broken JSON as this file missing
    scene = trimesh.load_scene(
        io.BytesIO(content), file_type=kind, resolver=buffers, process=False, skip_materials=is_bare
    )
    if _is_cut_off(kind, content, scene.geometry.values()):
        raise ValueError("it is cut off")
    return scene


def _is_cut_off(kind: str, content: bytes, pieces: Iterable[Any]) -> bool:
    """Return whether a text STL or PLY file ends early, which trimesh does not report."""
    if kind == "stl":
        return content.count(b"endfacet") > sum(len(piece.faces) for piece in pieces)
    tables = (table for x in pieces for table in x.metadata.get("_ply_raw", {}).values())
    return any(
        len(column) < table["length"]
        for table in tables
        if isinstance(table.get("data"), dict)
        for column in table["data"].values()
    )


def _without_materials(collada: ET.Element) -> bytes:
    """Return a DAE file without materials, since a broken one silently drops its triangles."""
    for element in list(collada.iter()):
        element[:] = [child for child in element if child.tag not in _DAE_MATERIALS]
    return ET.tostring(collada)


def _triangles(scene: Any) -> Triangles:
    """Join the pieces of a `trimesh.Scene` into one mesh."""
    import trimesh

    pieces = [piece for piece in scene.dump() if isinstance(piece, trimesh.Trimesh)]
    if not any(len(piece.faces) for piece in pieces):
        raise ValueError("it holds no triangles, or is cut off")
    return weld(np.concatenate([piece.triangles for piece in pieces]) * unit_of(scene))


def unit_of(scene: Any) -> float:
    """Return the unit of a `trimesh.Scene` in metres. Only DAE has one, and no up axis applies."""
    import trimesh

    return float(trimesh.units.unit_conversion(scene.units or "meters", "meters"))


def weld(corners: np.ndarray) -> Triangles:
    """Make a mesh of the corners of some triangles, in which equal vertices are shared."""
    corners = corners.reshape(-1, 3)
    if not np.isfinite(corners).all():
        raise ValueError("a vertex is not finite")
    rows = (corners.astype(np.float32) + 0).view("V12").ravel()  # adding turns -0 into 0
    vertices, faces = np.unique(rows, return_inverse=True)
    if len(vertices) < 4:
        raise ValueError("it has fewer than the four vertices that MuJoCo needs")
    return Triangles(vertices.view(np.float32), faces)
