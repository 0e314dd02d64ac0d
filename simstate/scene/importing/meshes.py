"""Reads STL, OBJ and DAE files. MuJoCo itself reads no DAE, and only small, binary STL."""

import io
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np

from simstate.scene.importing import files

SUFFIXES = (".stl", ".obj", ".dae")
_MOST_STL_FACES = 200_000  # that MuJoCo reads
_DAE_MATERIALS = re.compile(
    rb"<(bind_material|library_(?:images|effects|materials))\b[^>]*(?<!/)>.*?</\1>", re.S
)


class Triangles(NamedTuple):
    vertices: np.ndarray  # flat, as are the indices of the faces
    faces: np.ndarray

    def fill(self, mesh: mujoco.MjsMesh) -> None:
        mesh.file = mesh.content_type = ""
        mesh.uservert, mesh.userface = self.vertices.tolist(), self.faces.tolist()


def read_mesh(path: Path) -> Triangles:
    """As one piece, and without its materials."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"{path} is not an STL, OBJ or DAE file; convert it to one of those")
    content = files.read_bytes(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # the readers' own deprecations
            return _triangles(content, suffix)
    except Exception as error:  # the readers raise whatever a damaged file trips over
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise ValueError(f"{path} is not a valid {suffix[1:].upper()} mesh: {cause}") from None


def mujoco_reads(path: Path) -> bool:
    if path.suffix.lower() != ".stl":
        return path.suffix.lower() != ".dae"
    head = files.read_head(path, 84)
    return _is_binary_stl(head, path.stat().st_size) and _stl_faces(head) <= _MOST_STL_FACES


def _triangles(content: bytes, suffix: str) -> Triangles:
    import trimesh  # takes a while, and most scenes need no mesh read

    if suffix == ".obj" or (suffix == ".stl" and not _is_binary_stl(content, len(content))):
        content = "\n".join(files.decode(content).splitlines()).encode()
    if suffix == ".dae":  # a broken material would silently take its triangles with it
        content = _DAE_MATERIALS.sub(b"", content)
    scene = trimesh.load_scene(
        io.BytesIO(content), file_type=suffix[1:], process=False, skip_materials=True
    )
    pieces = [piece for piece in scene.dump() if isinstance(piece, trimesh.Trimesh)]
    if not any(len(piece.faces) for piece in pieces):
        raise ValueError("it holds no triangles")
    # Only DAE has a unit. Its up axis is ignored, as in ROS.
    metres = trimesh.units.unit_conversion(scene.units or "meters", "meters")
    corners = np.concatenate([piece.triangles for piece in pieces]).reshape(-1, 3) * metres
    if not np.isfinite(corners).all():
        raise ValueError("a vertex is not finite")
    rows = (corners.astype(np.float32) + 0).view("V12").ravel()  # adding turns -0 into 0
    vertices, faces = np.unique(rows, return_inverse=True)
    if len(vertices) < 4:
        raise ValueError("it has fewer than the four vertices that MuJoCo needs")
    return Triangles(vertices.view(np.float32), faces)


def _stl_faces(head: bytes) -> int:
    return int.from_bytes(head[80:84], "little")


def _is_binary_stl(head: bytes, size: int) -> bool:
    return size == 84 + 50 * _stl_faces(head)
