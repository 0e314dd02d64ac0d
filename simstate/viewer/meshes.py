"""Turns geoms into the triangles and textures that a browser takes."""

from typing import NamedTuple

import mujoco
import numpy as np
import trimesh
from PIL import Image
from trimesh.visual import TextureVisuals
from trimesh.visual.material import PBRMaterial

GEOM = mujoco.mjtGeom
_CREASE = 0.8  # the cosine beyond which a vertex's normal is not of its face, as in pictures
_STRAIGHT = 1e-5  # m by which a height field's cells may bend, and still become one
_LIGHT, _DARK = (205, 210, 218), (184, 189, 198)  # squares, on which a white robot still shows
_SQUARE_PIXELS = 128
_SECTIONS = 32  # around a round shape


class Mesh(NamedTuple):
    """Triangles, which a browser shades smoothly wherever they share a vertex.

    Attributes:
        vertices: Their corners, of shape `(v, 3)`.
        faces: The indices of each one's corners, anticlockwise from outside, `(f, 3)`.
        uv: Each vertex's place in a texture, `(v, 2)` with v pointing down, if it has one.
    """

    vertices: np.ndarray
    faces: np.ndarray
    uv: np.ndarray | None = None

    @property
    def has_outside(self) -> bool:
        """Whether it encloses a volume, so that the backs of its triangles need not be drawn."""
        corners = self.vertices[self.faces] - self.vertices.mean(axis=0)
        return bool(np.linalg.det(corners).sum() > 0)


def unit_mesh(kind: int) -> Mesh:
    """Return a plane, a box, a cylinder or a sphere that reaches from -1 to 1."""
    if kind == GEOM.mjGEOM_PLANE:
        corners = np.array([[-1.0, -1, 0], [1, -1, 0], [1, 1, 0], [-1, 1, 0]])
        return Mesh(corners, np.array([[0, 1, 2], [0, 2, 3]]))
    if kind == GEOM.mjGEOM_SPHERE:
        angles = np.linspace(0, np.pi, _SECTIONS // 2 + 1)  # its equator fits a cylinder's rim
        arc = np.column_stack([np.sin(angles), -np.cos(angles)]).round(12)
        sphere = trimesh.creation.revolve(arc, sections=_SECTIONS)
        return Mesh(sphere.vertices, sphere.faces)
    if kind == GEOM.mjGEOM_BOX:
        box = trimesh.creation.box((2, 2, 2))
        return faceted(Mesh(box.vertices, box.faces))
    cylinder = trimesh.creation.cylinder(radius=1, height=2, sections=_SECTIONS)
    caps = np.rint(cylinder.face_normals[:, 2:]).repeat(3, axis=1)
    return _split(cylinder.vertices, cylinder.faces, caps.astype(int) + 1)


def faceted(mesh: Mesh) -> Mesh:
    """Give each triangle corners of its own."""
    return Mesh(mesh.vertices[mesh.faces.ravel()], np.arange(mesh.faces.size).reshape(-1, 3))


def model_mesh(model: mujoco.MjModel, mesh: int, with_uv: bool) -> Mesh:
    """Return a model's mesh, split at its creases and at the seams of any texture."""
    rows = slice(model.mesh_faceadr[mesh], model.mesh_faceadr[mesh] + model.mesh_facenum[mesh])
    vertices = _vertices_of(model, mesh)
    faces = model.mesh_face[rows]
    a, b, c = vertices[faces].swapaxes(0, 1)
    flat = np.cross(b - a, c - a)[:, None]
    flat /= np.maximum(np.linalg.norm(flat, axis=-1, keepdims=True), 1e-30)
    smooth = model.mesh_normal[model.mesh_normaladr[mesh] + model.mesh_facenormal[rows]]
    normals = np.where((smooth * flat).sum(axis=-1, keepdims=True) < _CREASE, flat, smooth)
    sides = np.rint(2 * np.nan_to_num(normals) + 2).astype(int) @ [1, 5, 25]
    if not with_uv or model.mesh_texcoordadr[mesh] < 0:
        return _split(vertices, faces, sides)
    places = model.mesh_facetexcoord[rows].clip(min=0)
    uv = model.mesh_texcoord[model.mesh_texcoordadr[mesh] + places]
    return _split(vertices, faces, sides + 125 * places.astype(np.int64), uv)


def convex_hull(model: mujoco.MjModel, mesh: int) -> Mesh:
    """Return the hull with which a model's mesh collides, or the mesh if the model has none."""
    if model.mesh_graphadr[mesh] < 0:
        return model_mesh(model, mesh, with_uv=False)
    graph = model.mesh_graph[model.mesh_graphadr[mesh] :]
    corners, count = graph[:2]
    faces = graph[2 + 3 * corners + 3 * count :][: 3 * count]
    return faceted(Mesh(_vertices_of(model, mesh), faces.reshape(-1, 3)))


def height_field(model: mujoco.MjModel, field: int) -> Mesh:
    """Return the top of a height field, with one quad for each flat run of cells in a row."""
    half_x, half_y, height, _ = model.hfield_size[field]
    z = height * model.hfield(field).data.astype(float)
    x = np.linspace(-half_x, half_x, z.shape[1])
    y = np.linspace(-half_y, half_y, z.shape[0])
    slopes = np.diff(z, axis=1)
    is_flat = abs(slopes[1:] - slopes[:-1]) < _STRAIGHT
    continues = is_flat[:, 1:] & is_flat[:, :-1] & (abs(np.diff(slopes[1:], axis=1)) < _STRAIGHT)
    rows, starts = np.nonzero(np.pad(~continues, ((0, 0), (1, 0)), constant_values=True))
    ends = np.nonzero(np.pad(~continues, ((0, 0), (0, 1)), constant_values=True))[1] + 1
    i = np.stack([rows, rows, rows + 1, rows + 1], axis=1).ravel()
    j = np.stack([starts, ends, ends, starts], axis=1).ravel()
    faces = 4 * np.arange(len(rows))[:, None, None] + unit_mesh(GEOM.mjGEOM_PLANE).faces
    return Mesh(np.column_stack([x[j], y[i], z[i, j]]), faces.reshape(-1, 3))


def wrapped(mesh: Mesh, kind: int) -> Mesh:
    """Lay a texture once over each side of a `unit_mesh`, or once around a round one."""
    if kind in (GEOM.mjGEOM_SPHERE, GEOM.mjGEOM_CYLINDER):
        x, y, z = np.moveaxis(mesh.vertices[mesh.faces], -1, 0)
        u = np.arctan2(y, x) / (2 * np.pi) % 1
        turns = u.max(axis=1, keepdims=True) - u > 0.5  # of the triangles on the seam
        v = np.arccos(z.clip(-1, 1)) / np.pi
        return _split(mesh.vertices, mesh.faces, turns, np.stack([u + turns, v], axis=-1))
    mesh = faceted(mesh)
    corners = mesh.vertices[mesh.faces]
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    right = np.cross([0, 0, 1], normals) + abs(normals[:, 2:]) * [1, 0, 0]
    axes = np.stack([right, np.cross(right, normals)], axis=-1)
    return mesh._replace(uv=((corners @ axes + 1) / 2).reshape(-1, 2))


def chequer() -> np.ndarray:
    """Return the ground's texture, which is two squares wide, as uint8 RGB."""
    squares = np.array([[_LIGHT, _DARK], [_DARK, _LIGHT]], np.uint8)
    return squares.repeat(_SQUARE_PIXELS, axis=0).repeat(_SQUARE_PIXELS, axis=1)


def texture_of(model: mujoco.MjModel, texture: int) -> np.ndarray:
    """Return a model's texture as uint8 RGB. Of a cube's six sides it takes the first."""
    height, width = model.tex_height[texture], model.tex_width[texture]
    channels = model.tex_nchannel[texture]
    data = model.tex_data[model.tex_adr[texture] :][: height * width * channels]
    pixels = data.reshape(height, width, channels)
    if model.tex_type[texture] != mujoco.mjtTexture.mjTEXTURE_2D:
        pixels = pixels[:width]
    return pixels[..., :3] if channels >= 3 else pixels[..., :1].repeat(3, axis=2)


def to_glb(mesh: Mesh, pixels: np.ndarray, rgba: np.ndarray) -> bytes:
    """Return a GLB file of a mesh with `uv`, whose texture is tinted by `rgba`."""
    assert mesh.uv is not None
    material = PBRMaterial(
        baseColorTexture=Image.fromarray((pixels * rgba[:3].clip(0, 1)).astype(np.uint8)),
        baseColorFactor=[1.0, 1.0, 1.0, float(rgba[3])],
        alphaMode="BLEND" if rgba[3] < 1 else "OPAQUE",
        metallicFactor=0.0,
        roughnessFactor=1.0,
        doubleSided=not mesh.has_outside,
    )
    visual = TextureVisuals(uv=mesh.uv * [1, -1] + [0, 1], material=material)  # its v points up
    textured = trimesh.Trimesh(mesh.vertices, mesh.faces, visual=visual, process=False)
    return trimesh.exchange.gltf.export_glb(trimesh.Scene(textured), include_normals=False)


def _vertices_of(model: mujoco.MjModel, mesh: int) -> np.ndarray:
    return model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]


def _split(
    vertices: np.ndarray, faces: np.ndarray, groups: np.ndarray, uv: np.ndarray | None = None
) -> Mesh:
    """Copy each vertex for each of the `groups` `(f, 3)` that its corners are in."""
    keys = groups.astype(np.int64) * len(vertices) + faces
    _, first, inverse = np.unique(keys.ravel(), return_index=True, return_inverse=True)
    places = None if uv is None else uv.reshape(-1, 2)[first]
    return Mesh(vertices[faces.ravel()[first]], inverse.reshape(-1, 3), places)
