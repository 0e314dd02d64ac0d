"""Lists a scene's visual or collision shapes as pieces, many of which share one mesh."""

import colorsys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import mujoco
import numpy as np

from simstate.engines.materials import colliding_geoms
from simstate.engines.surface import terrain_geoms
from simstate.scene.simulation import Simulation
from simstate.viewer import meshes
from simstate.viewer.meshes import GEOM, Mesh

_ENDLESS = 1000.0  # m, the half size at which an endless plane is drawn
_ALL = np.eye(3)
_BALL = _ALL[[0, 0, 0]]
_ROD = _ALL[[0, 0, 1]]
# For each primitive, its pieces: a unit mesh, the matrix that makes its scale of the geom's size,
# and how many half lengths it lies along z.
_PRIMITIVES = {
    GEOM.mjGEOM_BOX: [(GEOM.mjGEOM_BOX, _ALL, 0)],
    GEOM.mjGEOM_SPHERE: [(GEOM.mjGEOM_SPHERE, _BALL, 0)],
    GEOM.mjGEOM_ELLIPSOID: [(GEOM.mjGEOM_SPHERE, _ALL, 0)],
    GEOM.mjGEOM_CYLINDER: [(GEOM.mjGEOM_CYLINDER, _ROD, 0)],
    GEOM.mjGEOM_CAPSULE: [
        (GEOM.mjGEOM_CYLINDER, _ROD, 0),
        (GEOM.mjGEOM_SPHERE, _BALL, 1),
        (GEOM.mjGEOM_SPHERE, _BALL, -1),
    ],
}


@dataclass(frozen=True)
class Look:
    """A mesh with its texture, which all the pieces that have its `key` are drawn as.

    Attributes:
        make_mesh: A function that gives the mesh, which is only called once a piece shows.
        make_texture: One that gives its texture as uint8 RGB, if it has one.
    """

    key: Hashable
    make_mesh: Callable[[], Mesh] = field(compare=False)
    make_texture: Callable[[], np.ndarray] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Piece:
    """A geom, or a part of one. A row or a column is -1 where there is none.

    Attributes:
        row: That of its body in `Frame.bodies`.
        pos: Its position on that body, or in the world, in metres.
        quat: Its wxyz quaternion there.
        size: Its geom's size as built, or ones for a mesh that has its own.
        radius: The metres from its position to its farthest point.
        stretch: The matrix that turns the size into the scale of its mesh.
        shift: The share of the size's second number by which it lies along its own z.
        size_column: That of each env's own size in `Frame.physics`.
        variant_column: That of each env's variant, which must be `variant` for it to show.
        color_row: That of each env's own colour in `Frame.colors`.
        if_painted: 1 if it shows only with such a colour, -1 if only without, and otherwise 0.
        is_ground: Whether it is a floor or a terrain, which all the envs of a grid share.
    """

    look: Look
    row: int
    pos: np.ndarray
    quat: np.ndarray
    size: np.ndarray
    radius: float
    rgba: np.ndarray
    stretch: np.ndarray = field(default_factory=_ALL.copy)
    shift: float = 0.0
    size_column: int = -1
    variant_column: int = -1
    variant: int = -1
    color_row: int = -1
    if_painted: int = 0
    is_ground: bool = False


def visual_pieces(simulation: Simulation) -> list[Piece]:
    """List what pictures show: the visual shapes, the ground and the markers."""
    renderer = simulation.renderer
    model = renderer.prepare()
    roles = renderer.roles
    pieces = []
    for geom in renderer.shown:
        keys = ("row", "rgba", "size_column", "variant_column", "variant", "color_row")
        form = {name: getattr(model, name)[geom] for name in _FORM}
        known = {key: roles[key][geom] for key in keys}
        known["is_ground"] = bool(roles["is_ground"][geom] and known["row"] < 0)
        for piece in _pieces_of(
            model, geom, form, known, partial(meshes.model_mesh, with_uv=False)
        ):
            look = _textured(model, geom, piece, roles["square"][geom])
            if look is None:
                pieces.append(piece)
                continue
            pieces.append(replace(piece, look=look, if_painted=-1))
            if piece.color_row >= 0:  # a colour takes the texture's place
                pieces.append(replace(piece, if_painted=1))
    return pieces


def collision_pieces(simulation: Simulation) -> list[Piece]:
    """List the shapes that collide, in a colour for each body, with the ground and the markers."""
    buffers = simulation.buffers
    model = simulation.model
    rows = buffers.bodies.shape[1]
    pieces = [x for x in visual_pieces(simulation) if x.is_ground or x.row >= rows]
    is_solid = colliding_geoms(model)
    is_solid[terrain_geoms(model)] = False
    if any(piece.is_ground for piece in pieces):
        is_solid &= (model.geom_type != GEOM.mjGEOM_PLANE) | (model.geom_bodyid > 0)
    for geom in np.flatnonzero(is_solid).tolist():
        body = model.geom_bodyid[geom]
        row = buffers.body_rows[body]
        known = {"row": row, "rgba": np.array([*distinct_color(row + 1), 1])}
        known["is_ground"] = row < 0 and model.geom_type[geom] == GEOM.mjGEOM_PLANE
        for columns, form in buffers.shapes.forms(geom):
            known |= dict(zip(("size_column", "variant_column", "variant"), columns, strict=True))
            pieces += _pieces_of(model, geom, form, known, meshes.convex_hull)
    return pieces


def distinct_color(index: int) -> tuple[float, float, float]:
    """Return a red, green and blue from 0 to 1, which differ well from those of near indices."""
    return colorsys.hsv_to_rgb(index * 0.618 % 1, 0.55, 0.9)


_FORM = ("geom_dataid", "geom_size", "geom_pos", "geom_quat", "geom_rbound")


def _pieces_of(
    model: mujoco.MjModel,
    geom: int,
    form: dict[str, np.ndarray],
    known: dict[str, object],
    mesh_of: Callable[[mujoco.MjModel, int], Mesh],
) -> Iterator[Piece]:
    """Yield the untextured pieces of a geom that has the fields `form`, and the `known` ones."""
    kind = GEOM(model.geom_type[geom])
    data, size, pos, quat, radius = (form[name] for name in _FORM)
    piece = partial(Piece, pos=pos, quat=quat, radius=float(radius), **known)  # type: ignore[arg-type]
    if kind in _PRIMITIVES:
        for unit, stretch, shift in _PRIMITIVES[kind]:
            yield piece(look=_unit(unit), size=size, stretch=stretch, shift=shift)
    elif kind == GEOM.mjGEOM_PLANE:
        yield piece(look=_unit(kind), size=np.append(np.where(size > 0, size, _ENDLESS)[:2], 1))
    else:
        make = meshes.height_field if kind == GEOM.mjGEOM_HFIELD else mesh_of
        look = Look((kind, id(model), int(data)), partial(make, model, int(data)))
        yield piece(look=look, size=np.ones(3))


def _unit(kind: int) -> Look:
    return Look(kind, partial(meshes.unit_mesh, kind))


def _textured(model: mujoco.MjModel, geom: int, piece: Piece, square: float) -> Look | None:
    """Return the look of a piece with its geom's texture, or with the ground's chequered one."""
    key = ("textured", int(geom), piece.look.key)
    if square:
        return Look(key, partial(_chequered, piece, square), meshes.chequer)
    material = model.geom_matid[geom]
    texture = -1 if material < 0 else model.mat_texid[material, mujoco.mjtTextureRole.mjTEXROLE_RGB]
    if texture < 0:
        return None
    if model.geom_type[geom] == GEOM.mjGEOM_MESH:  # many links may share it
        key = ("textured", int(material), (piece.look.key, *piece.rgba.tolist()))
    return Look(
        key, partial(_mapped, model, geom, piece), partial(meshes.texture_of, model, texture)
    )


def _chequered(piece: Piece, square: float) -> Mesh:
    """Lay squares over a piece of the ground, from above. A terrain's line up with each other."""
    mesh = piece.look.make_mesh()
    points = mesh.vertices * (piece.stretch @ piece.size)
    if piece.look.key != GEOM.mjGEOM_PLANE:
        turn = np.zeros(9)
        mujoco.mju_quat2Mat(turn, piece.quat)
        points = points @ turn.reshape(3, 3).T + piece.pos
    # The lines lie off a terrain's own, where a wall would flicker between two squares.
    return mesh._replace(uv=(points[:, :2] / square + 0.03) / 2)


def _mapped(model: mujoco.MjModel, geom: int, piece: Piece) -> Mesh:
    """Give a piece the places in its material's texture."""
    kind = model.geom_type[geom]
    size = model.geom_size[geom, :2]
    material = model.geom_matid[geom]
    repeat = model.mat_texrepeat[material]
    is_uniform = model.mat_texuniform[material]
    if kind == GEOM.mjGEOM_MESH:
        mesh = meshes.model_mesh(model, model.geom_dataid[geom], with_uv=True)
        if mesh.uv is not None:
            return mesh._replace(uv=mesh.uv * repeat)
    elif isinstance(unit := piece.look.key, GEOM) and unit != GEOM.mjGEOM_PLANE:
        mesh = meshes.wrapped(piece.look.make_mesh(), unit)
        scale = (piece.stretch @ piece.size)[:2]
        return mesh._replace(uv=mesh.uv * repeat * (scale if is_uniform else 1))
    else:
        mesh = piece.look.make_mesh()
    points = mesh.vertices[:, :2] * piece.size[:2] * [0.5, -0.5]  # from above, as MuJoCo does
    per_metre = repeat / np.where((size > 0) & (not is_uniform), size, 1)
    return mesh._replace(uv=points * per_metre + 0.5)
