"""Draws one camera in many envs, with no display and no OpenGL. It serves both engines.

A pixel is a function of its own env's geoms alone. No tree spans the envs or remembers an earlier
picture: each tile of pixels lists the geoms whose boxes reach into it, and its rays try those.
"""

from functools import cache
from typing import Any

import torch
import warp as wp
from torch import Tensor

from simstate.compute.launch import MODULE, Launcher
from simstate.engines.mjwarp.rays import transform_of
from simstate.engines.mjwarp.scenery import FARTHEST, Placed, Placement, Scenery, Tables
from simstate.engines.mjwarp.shading import Hit, make_meet, make_shade
from simstate.engines.optics import DEPTH, RGB, SEGMENTATION, Lens, Sights

wp.set_module_options(MODULE)

# A tile's pixels. One CUDA warp draws it, four rows at a time, so that its rays lie close together.
_WIDTH, _HEIGHT = 8, 16
_THREADS = 32
_BLOCK = 64  # few tiles, since a block lasts as long as its slowest
_BLOCKS = 12  # that must fit on one of a GPU's multiprocessors
_PER_WORD = 32  # geoms in a word of a tile's list
_TIE = 1.0 + 1e-5  # of surfaces that coincide, the later geom shows, as in MuJoCo's own pictures


@wp.func_native("""
#ifdef __CUDA_ARCH__
return __ffs(bits) - 1;
#else
return __builtin_ctz(bits);
#endif
""")
def _lowest_bit(bits: int) -> int:  # type: ignore[empty-body]
    """Return the place of the lowest bit that is set."""


@wp.func
def _ray_at(intrinsics: wp.vec4, column: int, row: int) -> wp.vec3:
    """Return the ray through a pixel in the camera's axes, scaled so that its distance is depth."""
    x = (float(column) - intrinsics[2]) / intrinsics[0]
    return wp.vec3(x, (float(row) - intrinsics[3]) / intrinsics[1], 1.0)


@wp.func
def _reaches(offset: wp.vec3, edges: wp.mat33, inwards: wp.vec3) -> bool:
    """Tell whether a box has any point on the inner side of a plane through the camera."""
    extent = wp.abs(edges @ inwards)
    return wp.dot(offset, inwards) + extent[0] + extent[1] + extent[2] >= 0.0


@wp.func
def _either(hit: Hit, otherwise: Hit) -> Hit:
    if hit.distance >= 0.0:
        return hit
    return otherwise


@wp.func
def _id_of(tables: Tables, hit: Hit) -> int:
    if hit.geom < 0:
        return 0
    return tables.geoms[hit.geom].segmentation


@wp.kernel
def _list_geoms(
    channels_in: wp.array[int],
    poses_in: wp.array2d[float],
    intrinsics: wp.vec4,
    placed_in: wp.array2d[Placed],
    lists_out: wp.array4d[int],
) -> None:
    """Set a bit for each geom whose box may show in a tile, which is taken a pixel wider."""
    env, down, across, word = wp.tid()
    if channels_in[env] == 0:
        return
    camera = transform_of(poses_in[env])
    axes = wp.quat_to_matrix(camera.q)
    low = _ray_at(intrinsics, across * _WIDTH - 1, down * _HEIGHT - 1)
    high = _ray_at(intrinsics, (across + 1) * _WIDTH, (down + 1) * _HEIGHT)
    bits = wp.int32(0)
    first = word * _PER_WORD
    last = wp.where(wp.length(camera.p) < FARTHEST, placed_in.shape[1], 0)
    for index in range(first, wp.min(first + _PER_WORD, last)):
        placed = placed_in[env, index]
        offset = (placed.middle - camera.p) @ axes
        edges = wp.diag(placed.half) @ wp.transpose(placed.axes) @ axes
        if (
            placed.is_shown != 0
            and _reaches(offset, edges, wp.vec3(1.0, 0.0, -low[0]))
            and _reaches(offset, edges, wp.vec3(-1.0, 0.0, high[0]))
            and _reaches(offset, edges, wp.vec3(0.0, 1.0, -low[1]))
            and _reaches(offset, edges, wp.vec3(0.0, -1.0, high[1]))
            and _reaches(offset, edges, wp.vec3(0.0, 0.0, 1.0))
        ):
            bits = bits | (1 << (index - first))
    lists_out[env, down, across, word] = bits


@cache
def _make_trace(has_assets: bool, has_shadows: bool) -> Any:
    """Make the kernel that draws the channels whose bits an env has in `channels_in`."""
    meet = make_meet(has_assets)
    color_of = make_shade(has_assets, has_shadows)

    @wp.func
    def first_hit(
        tables: Tables,
        geoms: wp.array[Placed],
        listed: wp.array[int],
        start: wp.vec3,
        ray: wp.vec3,
        reach: float,
    ) -> Hit:
        hit = Hit()
        hit.geom = -1
        hit.distance = reach
        for word in range(listed.shape[0]):
            bits = wp.int32(listed[word])
            while bits != 0:
                index = word * _PER_WORD + _lowest_bit(bits)
                bits = bits ^ (1 << (index % _PER_WORD))
                other = meet(tables, index, geoms[index], start, ray, _TIE * hit.distance)
                hit = _either(other, hit)
        return hit

    options = {**MODULE, "fast_math": True, "max_unroll": 3}

    @wp.kernel(module="unique", module_options=options, launch_bounds=(_BLOCK, _BLOCKS))
    def trace(
        channels_in: wp.array[int],
        poses_in: wp.array2d[float],
        lights_in: wp.array3d[float],
        clear: float,
        intrinsics: wp.vec4,
        near: float,
        far: float,
        tables: Tables,
        placed_in: wp.array2d[Placed],
        lists_in: wp.array4d[int],
        rgb_out: wp.array4d[wp.uint8],
        depth_out: wp.array3d[float],
        segmentation_out: wp.array3d[int],
    ) -> None:
        env, down, across, thread = wp.tid()
        channels = channels_in[env]
        column = across * _WIDTH + thread % _WIDTH
        if channels == 0 or column >= depth_out.shape[2]:
            return
        camera = transform_of(poses_in[env])
        axes = wp.quat_to_matrix(camera.q)
        backwards = -axes @ wp.vec3(0.0, 0.0, 1.0)
        geoms = placed_in[env]
        end = wp.min((down + 1) * _HEIGHT, depth_out.shape[1])
        for row in range(down * _HEIGHT + thread // _WIDTH, end, _THREADS // _WIDTH):
            ray = axes @ _ray_at(intrinsics, column, row)
            start = camera.p + near * ray
            hit = first_hit(tables, geoms, lists_in[env, down, across], start, ray, far - near)
            depth = wp.where(hit.geom < 0, 0.0, near + hit.distance)
            if channels & RGB != 0:
                color = color_of(
                    tables, geoms, lights_in[env], hit, start, ray, backwards,
                    depth / intrinsics[1], wp.min(clear / depth, 1.0),
                )  # fmt: skip
                for i in range(3):
                    rgb_out[env, row, column, i] = wp.uint8(255.0 * color[i] + 0.5)
            if channels & DEPTH != 0:
                depth_out[env, row, column] = depth
            if channels & SEGMENTATION != 0:
                segmentation_out[env, row, column] = _id_of(tables, hit)

    return trace


class RayTracer:
    """The pictures that one lens takes of a scenery in `count` envs.

    Attributes:
        placement: Where the geoms are, which the caller updates before it draws.
        pictures: The live picture of each channel, by its bit. RGB is uint8 of shape
            `(count, height, width, 3)`, and the others are float32 and int32 without the last axis.
    """

    def __init__(
        self, scenery: Scenery, lens: Lens, count: int, has_shadows: bool, has_markers: bool = False
    ) -> None:
        device = scenery.device
        width, height = lens.size

        def zeros(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros((count, *shape), dtype=dtype, device=device)

        self.placement = Placement(scenery, count, has_markers)
        self.pictures = {
            RGB: zeros(torch.uint8, height, width, 3),
            DEPTH: zeros(torch.float32, height, width),
            SEGMENTATION: zeros(torch.int32, height, width),
        }
        self._scenery = scenery  # which owns the memory that the launches read
        self._tiles = (count, -(-height // _HEIGHT), -(-width // _WIDTH))
        self._words = -(-self.placement.placed.shape[1] // _PER_WORD)
        intrinsics = [*lens.focal, *lens.center]
        lists = (
            self.placement.placed.__ctype__(),
            zeros(torch.int32, *self._tiles[1:], self._words),
        )
        self._list = Launcher(_list_geoms, device, (intrinsics, *lists))
        fixed = (intrinsics, lens.near, lens.far, scenery.tables.__ctype__(), *lists)
        kernel = _make_trace(scenery.has_assets, has_shadows)
        self._trace = Launcher(kernel, device, (*fixed, *self.pictures.values()), block=_BLOCK)

    def draw(
        self, channels: Tensor, poses: Tensor, sights: Sights, clear: float = FARTHEST
    ) -> None:
        """Draw into `pictures`, and leave what is not asked for as it is.

        Args:
            channels: The bits of the channels to draw in each env, as int32 of shape `(count,)`.
            poses: The camera's pose in each env, `(count, 7)`, with x right, y down and z forward.
            sights: The envs' lights.
            clear: The depth in metres beyond which the ground fades into the sky.
        """
        self._list((*self._tiles, self._words), channels, poses)
        self._trace((*self._tiles, _THREADS), channels, poses, sights.lights, clear)
