"""The surface of a terrain as a grid of cells, which kernels look up in constant time.

Each cell has four corner heights of its own, so two neighbours may meet in a vertical wall. The
corners run anticlockwise from the one of least x and y. Side `k` runs from corner `k` to the next.
The diagonal from corner 0 to corner 2 divides a cell into two triangles, as in MuJoCo's height
fields.
"""

from dataclasses import dataclass, field

import mujoco
import numpy as np
import torch
import warp as wp
from torch import Tensor

from simstate.compute.launch import EXACT_MODULE, shared_launcher
from simstate.compute.unfused import Access, unfused

wp.set_module_options(EXACT_MODULE)

# The start of the name of each geom that stands for a terrain in a MuJoCo model.
TERRAIN = "/terrain"
FARTHEST = 1e5  # m. What lies beyond is given no cell, since its index might overflow
_SLACK = 1e-3  # of a cell, by which the grid reaches past its border


@dataclass(frozen=True, eq=False)
class Surface:
    """A grid of cells, with level ground all around it.

    Attributes:
        cells: The corner heights in metres, as float32 of shape `(along x, along y, 4)`.
        corner: The x and y of the first cell's first corner.
        cell: The side of a cell in metres.
        outside: The height of the ground around the grid.
    """

    cells: np.ndarray
    corner: tuple[float, float]
    cell: float
    outside: float
    _copies: dict[torch.device, Tensor] = field(default_factory=dict, repr=False)

    @property
    def frame(self) -> list[float]:
        """The four numbers that `make_grid` takes besides the cells."""
        return [*self.corner, self.cell, self.outside]

    def cells_on(self, device: torch.device) -> Tensor:
        """Return the cells on a device, with one element of 16 bytes for each, as `wp.vec4` is."""
        if device not in self._copies:
            with torch.inference_mode(False):
                packed = self.cells.view(np.complex128)[..., 0]
                self._copies[device] = torch.from_numpy(packed).to(device)
        return self._copies[device]

    def highest_in(self, low: np.ndarray, high: np.ndarray) -> float:
        """Return the greatest height of the cells between the x and y of two points."""
        first, last = (np.floor((x[:2] - self.corner) / self.cell).astype(int) for x in (low, high))
        start = first.clip(min=0)
        end = (last + 1).clip(min=0)
        is_inside = (first >= 0).all() and (last < self.cells.shape[:2]).all()
        cells = self.cells[start[0] : end[0], start[1] : end[1]]
        return float(cells.max(initial=-np.inf if is_inside else self.outside))

    @unfused(Access.NOTHING)
    def heights_at(self, points: Tensor) -> Tensor:
        """Return the heights `(n,)` at float32 points `(n, 2)`, on their device."""
        heights = points.new_empty(len(points))
        launch = shared_launcher(_look_up, points.device)
        launch((len(points),), self.cells_on(points.device), self.frame, points, heights)
        return heights


def terrain_geoms(model: mujoco.MjModel) -> list[int]:
    """Return the ids of the geoms that stand for a terrain."""
    return [i for i in range(model.ngeom) if model.geom(i).name.startswith(TERRAIN)]


@wp.struct
class Grid:
    """A `Surface` inside a kernel. Cells count from `first`, and x and y from `corner`."""

    cells: wp.array2d[wp.vec4]
    first: wp.vec2i
    corner: wp.vec2
    cell: float
    outside: float


@wp.func
def make_grid(cells: wp.array2d[wp.vec4], frame: wp.vec4) -> Grid:
    """Return the grid of a surface's `cells_on` and `frame`."""
    grid = Grid()
    grid.cells = cells
    grid.corner = wp.vec2(frame[0], frame[1])
    grid.cell = frame[2]
    grid.outside = frame[3]
    return grid


@wp.func
def index_of(grid: Grid, x: float, y: float) -> wp.vec2i:
    """Return the cell that holds a point, whose x and y count from the grid's `corner`."""
    return wp.vec2i(int(wp.floor(x / grid.cell)), int(wp.floor(y / grid.cell)))


@wp.func
def corners_of(grid: Grid, index: wp.vec2i) -> wp.vec4:
    """Return the corner heights of any cell, also of one outside the grid."""
    i = grid.first[0] + index[0]
    j = grid.first[1] + index[1]
    if i < 0 or j < 0 or i >= grid.cells.shape[0] or j >= grid.cells.shape[1]:
        return wp.vec4(grid.outside)
    return grid.cells[i, j]


@wp.func
def triangle_at(u: float, v: float) -> int:
    """Return the triangle, 0 or 1, that holds the point at the shares `u` and `v` of a cell."""
    return wp.where(u >= v, 0, 1)


@wp.func
def rise_of(corners: wp.vec4, triangle: int) -> wp.vec2:
    """Return how much a triangle's plane rises over one cell, along x and along y."""
    if triangle == 0:
        return wp.vec2(corners[1] - corners[0], corners[2] - corners[1])
    return wp.vec2(corners[2] - corners[3], corners[3] - corners[0])


@wp.func
def height_in(corners: wp.vec4, u: float, v: float) -> float:
    """Return the height at the shares `u` and `v` of a cell."""
    rise = rise_of(corners, triangle_at(u, v))
    return corners[0] + rise[0] * u + rise[1] * v


@wp.func
def height_at(grid: Grid, x: float, y: float) -> float:
    """Return the height at a point of the world. The grid's own border counts as inside it."""
    u = (x - grid.corner[0]) / grid.cell
    v = (y - grid.corner[1]) / grid.cell
    along_x = float(grid.cells.shape[0])
    along_y = float(grid.cells.shape[1])
    if not (u > -_SLACK and v > -_SLACK and u <= along_x + _SLACK and v <= along_y + _SLACK):
        return grid.outside
    i = wp.clamp(wp.floor(u), 0.0, along_x - 1.0)
    j = wp.clamp(wp.floor(v), 0.0, along_y - 1.0)
    return height_in(grid.cells[int(i), int(j)], u - i, v - j)


@wp.kernel
def _look_up(
    cells_in: wp.array2d[wp.vec4],
    frame: wp.vec4,
    points_in: wp.array2d[float],
    heights_out: wp.array[float],
) -> None:
    i = wp.tid()
    heights_out[i] = height_at(make_grid(cells_in, frame), points_in[i, 0], points_in[i, 1])
