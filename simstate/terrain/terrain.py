"""A terrain, which is made of tiles or of the user's own heights."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from simstate.assets.arguments import as_numbers
from simstate.compute.options import positive_number, whole_number
from simstate.compute.tensors import CPU, as_tensor
from simstate.engines.surface import Surface
from simstate.terrain.relief import Relief
from simstate.terrain.tiles import Blocks, Flat, Plot, Rough, Slope, Stairs, Stones, Tile

_ONE_OF_EACH = (
    *(Flat(), Stairs(), Stairs(inverted=True), Slope(), Slope(inverted=True)),
    *(Blocks(), Rough(), Stones()),
)
_MOST_CELLS = 2**25  # which take 512 MiB
_HIGHEST = 1e4  # m


class Terrain:
    """Uneven ground that all envs share, with endless level ground around it.

    It is a grid of square tiles that is centred on the world's origin. Its levels follow each other
    along x and grow harder, and its columns lie side by side along y. It is a function of its
    arguments alone.

    Args:
        tiles: The kind of tile in each column. By default there is one column of every kind.
        levels: The number of tiles in a column.
        tile_size: The side of a tile in metres.
        cell: The metres to which all horizontal sizes are rounded.
        seed: The seed of the random tiles, from 0 to 2⁶⁴ - 1.

    Attributes:
        levels: The number of tiles in a column.
        columns: The number of columns.
    """

    _origins: Tensor

    def __init__(
        self,
        tiles: Sequence[Tile] = _ONE_OF_EACH,
        *,
        levels: int = 10,
        tile_size: float = 8.0,
        cell: float = 0.1,
        seed: int = 0,
    ) -> None:
        if not (isinstance(tiles, Sequence) and tiles and all(isinstance(x, Tile) for x in tiles)):
            raise TypeError(f"tiles must be a list such as [Flat(), Stairs()], got {tiles!r}")
        levels = whole_number("levels", levels)
        seed = whole_number("seed", seed, least=0, below=2**64)
        cell = positive_number("cell", cell)
        count = round(positive_number("tile_size", tile_size) / cell)
        if abs(count * cell - tile_size) > 1e-6 * tile_size:
            raise ValueError(f"tile_size={tile_size} must be a whole number of cells of {cell} m")
        shape = (levels * count, len(tiles) * count)
        _check_count(shape)
        relief = Relief.level(*shape)
        for level, (column, tile) in product(range(levels), enumerate(tiles)):
            random = np.random.RandomState([*divmod(seed, 2**32), level, column])
            plot = Plot(count, cell, level / max(levels - 1, 1), random)
            relief.place(tile.make(plot), level * count, column * count)
        corner = (-shape[0] * cell / 2, -shape[1] * cell / 2)
        self._take(relief, Surface(relief.to_cells(), corner, cell, 0.0), levels, len(tiles))

    @staticmethod
    def from_heights(heights: Any, cell: float) -> Terrain:
        """Make a terrain of one tile from a height map. The ground around it is at its lowest.

        Each cell is two triangles, which share the line from `[i, j]` to `[i + 1, j + 1]`.

        Args:
            heights: Heights in metres, of shape `(n, m)`. `heights[i, j]` lies at `x = i * cell`
                and `y = j * cell`.
            cell: The metres between two neighbours.

        Returns:
            A terrain with one level and one column.
        """
        cell = positive_number("cell", cell)
        heights = as_numbers("heights", heights).copy()
        if heights.ndim != 2 or min(heights.shape) < 2:
            raise ValueError(f"heights must be a table of at least 2 x 2, got {heights.shape}")
        _check_count(heights.shape)
        if len(bad := np.argwhere(~(abs(heights) < _HIGHEST))):
            i, j = bad[0]
            raise ValueError(
                f"heights must be finite and within {_HIGHEST:,.0f} m of zero, but "
                f"heights[{i}, {j}] is {heights[i, j]}"
            )
        return _HeightMap(Relief(heights), cell)

    @property
    def origins(self) -> Tensor:
        """The point on the ground in each tile's middle, `(levels, columns, 3)`, in metres.

        For the terrain that `add_terrain` returns, it is on the scene's device.
        """
        return self._origins.clone()

    @property
    def tile_size(self) -> tuple[float, float]:
        """The metres that a tile takes along x and along y."""
        along_x, along_y, _ = self.surface.cells.shape
        cell = self.surface.cell
        return along_x // self.levels * cell, along_y // self.columns * cell

    def height(self, xy: Any) -> Tensor:
        """Look up the height of the ground, in the same time for any size of terrain.

        Args:
            xy: Points in metres in the world frame, of shape `(..., 2)`.

        Returns:
            Heights in metres, as float32 of shape `(...)`, on the device of `xy`.
        """
        device = None if isinstance(xy, Tensor) else self._origins.device
        points = as_tensor(xy, device, torch.float32, what="xy")
        if points.shape[-1:] != (2,):
            raise ValueError(f"xy must have shape (..., 2), got {tuple(points.shape)}")
        return self.surface.heights_at(points.reshape(-1, 2)).view(points.shape[:-1])

    def __repr__(self) -> str:
        return f"<Terrain of {self.levels} levels and {self.columns} columns>"

    def move_to(self, device: torch.device) -> None:
        """Put `origins` on a scene's device, and have the heights ready there."""
        self._origins = self._origins.to(device)
        self.surface.cells_on(device)

    def _take(self, relief: Relief, surface: Surface, levels: int, columns: int) -> None:
        self.relief = relief  # these two are for the rest of simstate, and not for users
        self.surface = surface
        self.levels = levels
        self.columns = columns
        middles = np.indices((levels, columns)).transpose(1, 2, 0) + 0.5
        xy = torch.tensor(middles * self.tile_size + surface.corner, device=CPU).float()
        self._origins = torch.cat([xy, self.height(xy)[..., None]], dim=-1)


class _HeightMap(Terrain):
    def __init__(self, relief: Relief, cell: float) -> None:
        cells = relief.to_cells()
        self._take(relief, Surface(cells, (0.0, 0.0), cell, float(cells.min())), 1, 1)


def _check_count(shape: tuple[int, ...]) -> None:
    if shape[0] * shape[1] > _MOST_CELLS:
        raise ValueError(
            f"a terrain may have {_MOST_CELLS:,} cells, and this one has {shape[0]:,} x "
            f"{shape[1]:,}; use a larger cell or a smaller terrain"
        )
