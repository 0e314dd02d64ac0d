"""Draws the pieces of a few envs, with one instanced mesh for all that look alike."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import viser

from simstate.viewer import meshes
from simstate.viewer.frames import Frame
from simstate.viewer.pieces import Piece

_FARTHEST = 1e6  # m; what lies beyond, or is not finite, is not drawn
_AT_REST = np.array([0, 0, 0, 1, 0, 0, 0], np.float32)
_UP = np.array([0, 0, 1], np.float32)
_DETAILED_UP_TO = 4  # envs, beyond which the browser simplifies distant meshes


@dataclass(frozen=True)
class Placed:
    """Where `p` pieces are in `n` envs, in the world frame. Each array leads with `(n, p)`.

    Attributes:
        is_shown: Whether the env has the piece. If not, it has a scale of zero.
    """

    positions: np.ndarray
    quats: np.ndarray
    scales: np.ndarray
    rgba: np.ndarray
    is_shown: np.ndarray


class Bodies:
    """Some pieces on a page. A mesh is sent when it first shows, and later only what has changed.

    Args:
        scene: The page's scene.
        name: The node under which they lie.
        pieces: The pieces.

    Attributes:
        pieces: Those, in the order that `Placed` has.
    """

    def __init__(self, scene: viser.SceneApi, name: str, pieces: Sequence[Piece]) -> None:
        groups: defaultdict[Hashable, list[Piece]] = defaultdict(list)
        for piece in pieces:
            may_be_clear = piece.rgba[3] < 1 or piece.color_row >= 0
            groups[piece.look, may_be_clear, piece.is_ground, piece.row < 0].append(piece)
        self.pieces = [piece for group in groups.values() for piece in group]
        ends = np.cumsum([0, *map(len, groups.values())])
        self._spans = list(map(slice, ends[:-1], ends[1:]))
        self._scene = scene
        self._name = name
        self._nodes: dict[int, Any] = {}
        self._sent: dict[int, dict[str, bytes | None]] = {}

        def column(field: str, dtype: type, *shape: int) -> np.ndarray:
            return np.array([getattr(x, field) for x in self.pieces], dtype).reshape(-1, *shape)

        self._rows = column("row", int)
        self._pos = column("pos", np.float32, 3)
        self._quat = column("quat", np.float32, 4)
        self._size = column("size", np.float32, 3)
        self._radius = column("radius", np.float32)
        self._rgba = column("rgba", np.float32, 4)
        self._stretch = column("stretch", np.float32, 3, 3)
        self._axis = column("shift", np.float32, 1) * _rotate(self._quat, _UP)
        self._size_columns = column("size_column", int)
        self._variant_columns = column("variant_column", int)
        self._variants = column("variant", int)
        self._color_rows = column("color_row", int)
        self._if_painted = column("if_painted", int)
        self._is_ground = column("is_ground", bool)

    def place(self, frame: Frame) -> Placed:
        """Work out where each piece is in each env of a frame."""
        count = len(frame.envs)
        world = np.broadcast_to(_AT_REST, (count, 1, 7))
        poses = np.concatenate([frame.bodies, world], axis=1)  # the row -1
        is_shown = is_sound(poses)[:, self._rows]
        poses = np.where(is_shown[..., None], poses[:, self._rows], _AT_REST)

        sizes = np.repeat(self._size[None], count, axis=0)
        sized = self._size_columns >= 0
        sizes[:, sized] = frame.physics[:, self._size_columns[sized, None] + np.arange(3)]
        varied = self._variant_columns >= 0
        is_shown[:, varied] &= (
            frame.physics[:, self._variant_columns[varied]] == self._variants[varied]
        )
        paint = np.full((count, len(self.pieces), 4), -1, np.float32)
        paintable = self._color_rows >= 0
        paint[:, paintable] = frame.colors[:, self._color_rows[paintable]]
        is_painted = paint[..., 3] >= 0
        is_shown &= (paint[..., 3] != 0) & (self._if_painted != np.where(is_painted, -1, 1))

        quats = poses[..., 3:]
        return Placed(
            positions=poses[..., :3] + _rotate(quats, self._pos + self._axis * sizes[..., 1:2]),
            quats=_multiply(quats, self._quat),
            scales=(self._stretch @ sizes[..., None])[..., 0] * is_shown[..., None],
            rgba=np.where(is_painted[..., None], paint, self._rgba),
            is_shown=is_shown,
        )

    def bounds(self, placed: Placed, index: int) -> np.ndarray:
        """Return the low and the high corner `(2, 3)` of one env's pieces, but for the ground."""
        counts = placed.is_shown[index] & ~self._is_ground
        if not counts.any():
            return np.array([[-0.5, -0.5, 0], [0.5, 0.5, 1]])
        centres = placed.positions[index, counts]
        radii = self._radius[counts, None]
        return np.stack([(centres - radii).min(axis=0), (centres + radii).max(axis=0)])

    def show(self, placed: Placed, offsets: np.ndarray, focus: int) -> None:
        """Send the pieces, with each env moved by its row of `offsets` `(n, 3)`.

        The ground is drawn once, with the env at the index `focus`.
        """
        positions = (placed.positions + offsets[:, None]).astype(np.float32)
        colors = to_linear(placed.rgba[..., :3])
        lod = "off" if len(offsets) <= _DETAILED_UP_TO else "auto"
        for index, span in enumerate(self._spans):
            piece = self.pieces[span.start]
            rows = (slice(focus, focus + 1) if piece.is_ground else slice(None), span)
            if not placed.is_shown[rows].any():
                if index in self._nodes:
                    self._nodes[index].visible = False
                continue
            arrays: dict[str, np.ndarray | None] = {
                "batched_positions": positions[rows].reshape(-1, 3),
                "batched_wxyzs": placed.quats[rows].reshape(-1, 4),
                "batched_scales": placed.scales[rows].reshape(-1, 3),
            }
            if piece.look.make_texture is None:
                alpha = placed.rgba[rows][..., 3].ravel()
                arrays["batched_colors"] = colors[rows].reshape(-1, 3)
                arrays["batched_opacities"] = alpha if alpha.min() < 1 else None
            self._send(index, piece, arrays, "off" if piece.is_ground else lod)

    def hide(self) -> None:
        """Hide all the pieces until the next `show`."""
        for node in self._nodes.values():
            node.visible = False

    def _send(self, index: int, piece: Piece, arrays: dict[str, Any], lod: Any) -> None:
        """Add a mesh or update it. Comparing bytes here is faster than viser's own comparison."""
        bits = {key: None if x is None else x.tobytes() for key, x in arrays.items()}
        if index not in self._nodes:
            self._nodes[index] = self._add(f"{self._name}/{index}", piece, arrays, lod)
        else:
            node = self._nodes[index]
            for key, value in arrays.items():
                if bits[key] != self._sent[index][key]:
                    setattr(node, key, value)
            node.lod = lod
            node.visible = True
        self._sent[index] = bits

    def _add(self, name: str, piece: Piece, arrays: dict[str, Any], lod: Any) -> Any:
        look = piece.look
        mesh = look.make_mesh()
        options = {"lod": lod, "cast_shadow": not piece.is_ground, **arrays}
        if look.make_texture is not None:
            glb = meshes.to_glb(mesh, look.make_texture(), piece.rgba)
            return self._scene.add_batched_glb(name, glb, **options)
        options["side"] = "front" if mesh.has_outside else "double"
        return self._scene.add_batched_meshes_simple(name, mesh.vertices, mesh.faces, **options)


def is_sound(rows: np.ndarray) -> np.ndarray:
    """Return a mask of the points or poses that are finite, and near enough to be drawn."""
    return np.asarray((abs(rows) < _FARTHEST).all(axis=-1))


def to_linear(rgb: np.ndarray) -> np.ndarray:
    """Turn sRGB from 0 to 1 into the linear uint8 that viser takes for an instance's colour."""
    return (255 * np.clip(rgb, 0, 1) ** 2.2 + 0.5).astype(np.uint8)


def _rotate(quats: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    axes = quats[..., 1:]
    return vectors + 2 * np.cross(axes, np.cross(axes, vectors) + quats[..., :1] * vectors)


def _multiply(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    w, u = first[..., :1], first[..., 1:]
    s, v = second[..., :1], second[..., 1:]
    real = w * s - (u * v).sum(axis=-1, keepdims=True)
    return np.concatenate([real, w * v + s * u + np.cross(u, v)], axis=-1)
