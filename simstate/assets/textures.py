"""Decodes images, and packs the colours and textures of one mesh into one texture."""

import hashlib
import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import mujoco
import numpy as np
from PIL import Image, UnidentifiedImageError

from simstate.assets import files

# A longer side shrinks to this many pixels. Pictures show no more, and each pixel takes memory.
_LONGEST_SIDE = 1024


class Patch(NamedTuple):
    """Some triangles of a mesh, and how they look.

    Attributes:
        corners: Their corners, of shape `(n, 3, 3)`.
        uv: Each corner's place in a texture, of shape `(n, 3, 2)`, with v pointing down.
        pixels: Their texture, as uint8 RGB. With one, they have `uv` too.
        colors: Otherwise their uint8 RGB, of shape `(3,)` or `(n, 3)`, if the file gives any.
    """

    corners: np.ndarray
    uv: np.ndarray | None = None
    pixels: np.ndarray | None = None
    colors: np.ndarray | None = None


def is_image(path: Path) -> bool:
    """Return whether a file is an image, going by its suffix."""
    return path.suffix.lower() in Image.registered_extensions()


@contextmanager
def decoding(name: object) -> Iterator[None]:
    """Turn whatever a damaged image makes its decoder raise into one error that names it."""
    try:
        yield
    except UnidentifiedImageError:
        raise ValueError(f"{name} is not an image in a known format") from None
    except Exception as error:
        raise ValueError(f"{name} cannot be read: {error}") from None


def read_image(path: Path) -> np.ndarray:
    """Return the pixels of an image file, as `pixels_of` does."""
    with decoding(path):
        return pixels_of(Image.open(io.BytesIO(files.read_bytes(path))))


def pixels_of(image: Image.Image) -> np.ndarray:
    """Return an image as uint8 RGB of shape `(height, width, 3)`, shrunk if it is large."""
    if image.mode.startswith("I"):  # converting would clip its 16 bits
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    image = image.convert("RGBA").convert("RGB") if image.mode == "P" else image.convert("RGB")
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return np.asarray(image)


def fill_texture(texture: mujoco.MjsTexture, pixels: np.ndarray) -> None:
    """Make these pixels the content of a spec's texture."""
    texture.type = mujoco.mjtTexture.mjTEXTURE_2D
    texture.builtin = mujoco.mjtBuiltin.mjBUILTIN_NONE
    texture.height, texture.width, texture.nchannel = pixels.shape
    texture.data = pixels.tobytes()


def add_texture(spec: mujoco.MjSpec, pixels: np.ndarray) -> str:
    """Add a texture to a spec that does not have the same one yet, and return its name."""
    name = (
        f"/texture {pixels.shape} {hashlib.blake2b(pixels.tobytes(), digest_size=16).hexdigest()}"
    )
    if spec.texture(name) is None:
        fill_texture(spec.add_texture(name=name), pixels)
    return name


def pack(patches: Sequence[Patch], default: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one texture for a whole mesh, and the `uv` of all its triangles in that texture.

    So a mesh of many materials stays one geom. A patch with no looks has the colour `default`.
    """
    groups: dict[int, list[int]] = {}  # the patches that share a texture, or have none
    for index, patch in enumerate(patches):
        groups.setdefault(id(patch.pixels), []).append(index)
    tiles = []
    places: dict[int, np.ndarray] = {}
    top = 0
    for indices in groups.values():
        group = [patches[i] for i in indices]
        if (pixels := group[0].pixels) is None:
            tile, place = _palette(group, default)
        else:
            uv = np.concatenate([x.uv for x in group if x.uv is not None])
            if len(groups) == 1:
                return pixels, uv
            tile, place = _unroll(pixels, uv)
        ends = np.cumsum([len(x.corners) for x in group])
        places |= dict(zip(indices, np.split(place + np.array([0, top]), ends[:-1]), strict=True))
        tiles.append(tile)
        top += len(tile)
    width = max(tile.shape[1] for tile in tiles)
    atlas = np.vstack([np.pad(x, [(0, 0), (0, width - x.shape[1]), (0, 0)], "edge") for x in tiles])
    return atlas, np.concatenate([places[i] for i in range(len(patches))]) / [width, top]


def _palette(patches: Sequence[Patch], default: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a tile with a pixel for each colour, and each corner's place in it, in pixels."""
    rows = [
        np.broadcast_to(default if x.colors is None else x.colors, (len(x.corners), 3))
        for x in patches
    ]
    each = np.ascontiguousarray(np.concatenate(rows)).view("V3").ravel()
    colors, indices = np.unique(each, return_inverse=True)
    width = min(len(colors), _LONGEST_SIDE)
    tile = np.resize(colors.view(np.uint8), (math.ceil(len(colors) / width), width, 3))
    centres = np.stack([indices % width, indices // width], axis=-1) + 0.5
    return tile, centres[:, None].repeat(3, axis=1)


def _unroll(pixels: np.ndarray, uv: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a tile that repeats a texture as far as `uv` needs, and `uv` in the tile's pixels.

    The tile has a border of one pixel, so that nothing beside it blends in.
    """
    uv = uv - np.floor(uv.min(axis=1, keepdims=True))
    size = np.array(pixels.shape[1::-1])
    needed = np.ceil(uv.max(axis=(0, 1)) * size).astype(int)
    steps = np.ceil(needed / (2 * _LONGEST_SIDE)).astype(int).clip(min=1)
    columns, rows = (
        (np.arange(-step, count + step, step) + step // 2) % side
        for count, step, side in zip(needed, steps, size, strict=True)
    )
    return pixels[np.ix_(rows, columns)], uv * size / steps + 1
