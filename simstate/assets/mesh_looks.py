"""Reads the colours and textures in a mesh file, which only pictures need."""

import io
import re
import xml.etree.ElementTree as ET
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import Image

from simstate.assets import files, meshes
from simstate.assets.mesh_paths import split_uri
from simstate.assets.textures import Patch, decoding, is_image, pixels_of

# What an MTL file may put before a texture's name, such as "-bm 0.5 -clamp on".
_MTL_OPTIONS = re.compile(r"^(-[a-z]+(\s+([-+.\d]+|on|off)(?=\s))+\s+)+")
# A colour with a comment after it, which trimesh would drop. A texture's name may hold a "#".
_COMMENTED_COLOR = re.compile(r"^(\s*Kd\s[^#\r\n]*)#[^\r\n]*", re.MULTILINE | re.IGNORECASE)


def read_patches(path: Path, count: int, problems: list[str]) -> list[Patch]:
    """Read a mesh file as one patch for each piece and material, or raise if it is damaged.

    `count` is the number of triangles that it had without its materials. A material file or a
    texture that cannot be used is left out, and `problems` gets the cause.
    """
    with meshes.reading(path):
        scene = meshes.load_scene(path, _NamedFiles(path, problems))
        pieces = [
            (corners, _uv_of(piece, faces), *_looks_of(piece, faces))
            for piece, faces, corners in _pieces(scene)
        ]
    if sum(len(corners) for corners, *_ in pieces) != count:
        raise ValueError(f"{path} {_why_triangles_differ(path)}")
    decoded: dict[tuple[int, bytes], np.ndarray | None] = {}

    def decode(image: Image.Image, tint: np.ndarray) -> np.ndarray | None:
        if (key := (id(image), tint.tobytes())) not in decoded:
            decoded[key] = None
            try:
                with decoding(f"a texture of {path}"):
                    decoded[key] = (pixels_of(image) * (tint / 255)).round().astype(np.uint8)
            except ValueError as error:
                problems.append(str(error))
        return decoded[key]

    patches = []
    for corners, uv, image, colors in pieces:
        if image is None or colors is None:
            patches.append(Patch(corners, uv, colors=colors))
        elif uv is None:
            problems.append(f"{path} has a texture but no texture coordinates")
            patches.append(Patch(corners))
        else:
            patches.append(Patch(corners, uv, pixels=decode(image, colors)))
    is_lost = not problems and not decoded and path.suffix.lower() in (".glb", ".gltf")
    if is_lost and b'"baseColorTexture"' in files.read_bytes(path):  # trimesh does not report it
        problems.append(f"the texture inside {path} is not an image in a known format")
    return patches


def _why_triangles_differ(path: Path) -> str:
    """Describe the broken material that made a DAE file lose triangles, which trimesh hides."""
    import collada  # type: ignore[import-untyped]

    if path.suffix.lower() == ".dae":
        content = io.BytesIO(ET.tostring(files.parse_xml(files.read_text(path))))
        for error in collada.Collada(content, ignore=[collada.DaeError]).errors:
            return f"has a broken material: {error.msg}"
    return "has changed since it was loaded"


def _pieces(scene: Any) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
    """Yield each mesh of a `trimesh.Scene`, with its faces and their corners in the file's frame.

    `Scene.dump` would copy each texture for each piece.
    """
    import trimesh

    for node in scene.graph.nodes_geometry:
        matrix, name = scene.graph[node]
        if isinstance(piece := scene.geometry[name], trimesh.Trimesh) and len(piece.faces):
            faces = piece.faces[:, ::-1] if np.linalg.det(matrix) < 0 else piece.faces
            points = trimesh.transform_points(piece.vertices, matrix) * meshes.unit_of(scene)
            yield piece, faces, points[faces]


def _uv_of(piece: Any, faces: np.ndarray) -> np.ndarray | None:
    """Return a piece's texture coordinates as a `Patch` has them. In trimesh, v points up."""
    if (uv := getattr(piece.visual, "uv", None)) is None:
        return None
    return np.nan_to_num(uv[faces, :2], posinf=0, neginf=0) * np.array([1, -1]) + [0, 1]


def _looks_of(piece: Any, faces: np.ndarray) -> tuple[Image.Image | None, np.ndarray | None]:
    """Return a piece's texture and the colour that tints it, or no texture and its `colors`."""
    from trimesh.visual.color import to_rgba
    from trimesh.visual.material import PBRMaterial

    visual = piece.visual
    if visual.kind == "face":
        return None, visual.face_colors[:, :3]
    white = np.full(3, 255, np.uint8)
    if visual.kind != "texture":
        return None, _mean(visual.vertex_colors, faces) if visual.kind else None
    material = visual.material
    if isinstance(material, PBRMaterial):  # of glTF and DAE
        color = white if material.baseColorFactor is None else material.baseColorFactor[:3]
        if material.baseColorTexture is not None:
            return material.baseColorTexture, color
        if (painted := visual.vertex_attributes.data.get("color")) is not None:
            color = (_mean(to_rgba(painted), faces) * (color / 255)).round().astype(np.uint8)
        return None, color
    # Exporters write any Kd beside a texture. The image that trimesh makes up has no format.
    if material.image is not None and material.image.format:
        return material.image, white
    if (painted := piece.vertex_attributes.get("color")) is not None:
        return None, _mean(to_rgba(painted), faces)
    return None, material.diffuse[:3] if "kd" in material.kwargs else None


def _mean(vertex_colors: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Return the mean RGB of each triangle's corners."""
    return vertex_colors[faces, :3].mean(axis=1).round().astype(np.uint8)


class _NamedFiles(dict[str, bytes]):
    """The files that a mesh file names. trimesh passes over those that fail, so this notes why."""

    def __init__(self, mesh: Path, problems: list[str]) -> None:
        self._mesh = mesh
        self._folders = [mesh.parent]
        self._problems = problems

    def get(self, name: str, default: Any = None) -> Any:
        return self[name]

    def __missing__(self, name: str) -> bytes:
        try:
            path = self._find(name)
            if path.suffix.lower() == ".mtl":
                self._folders.insert(0, path.parent)
                return _COMMENTED_COLOR.sub(r"\1", files.read_text(path)).encode()
            content = files.read_bytes(path)
            if is_image(path):
                with decoding(path):
                    Image.open(io.BytesIO(content))
            return content
        except (OSError, ValueError) as error:
            self._problems.append(str(error))
            raise

    def _find(self, name: str) -> Path:
        """Return a file by its path, or else by its name, as exporters write their own folders."""
        _, path = split_uri(_MTL_OPTIONS.sub("", name).strip().strip('"'))
        spellings = (path, unquote(path), Path(unquote(path)).name)
        tried = [folder / each for each in spellings for folder in self._folders]
        if found := next(filter(None, map(files.existing_file, tried)), None):
            return found
        problem = f"the file {name!r} of {self._mesh} is missing"
        raise FileNotFoundError("; ".join(filter(None, [problem, files.case_advice(tried)])))
