"""The kinds of tile in a terrain. Each has a level rim at z = 0, and a platform in its middle."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from itertools import chain, pairwise, product
from typing import TypeAlias

import numpy as np

from simstate.compute.options import flag, positive_number
from simstate.terrain.relief import Box, Relief

# One number for every level, or one for the first level and one for the last.
Range: TypeAlias = float | tuple[float, float]
_RIM = 0.4  # m


@dataclass(frozen=True)
class Plot:
    """The square in which one tile is made.

    Attributes:
        count: The number of cells along a side.
        cell: The side of a cell in metres.
        difficulty: 0 at the terrain's first level, and 1 at its last.
        random: The tile's own draws. NumPy never changes those of a `RandomState`.
    """

    count: int
    cell: float
    difficulty: float
    random: np.random.RandomState

    @property
    def rim(self) -> int:
        """The number of cells along each side that stay level."""
        return max(self.cells(_RIM), 2)

    def at_level(self, value: Range) -> float:
        """Return the value that a range has at this tile's level."""
        first, last = np.broadcast_to(value, 2)
        return float(first + (last - first) * self.difficulty)

    def cells(self, length: Range) -> int:
        """Round a length in metres to whole cells, and to at least one."""
        return max(round(self.at_level(length) / self.cell), 1)

    def inset_of(self, platform: Range) -> int:
        """Return the number of cells between a side of the tile and the platform."""
        inset = (self.count - self.cells(platform)) // 2
        if inset <= self.rim:
            raise ValueError(
                f"a platform of {self.at_level(platform):g} m leaves no room in a tile of "
                f"{self.count * self.cell:g} m; use a smaller platform or a larger tile_size"
            )
        return inset

    def insets(self) -> np.ndarray:
        """Return the number of cells from each corner of a cell to the tile's nearest side."""
        steps = np.arange(self.count + 1)
        steps = np.minimum(steps, self.count - steps)
        return np.minimum.outer(steps, steps)

    def square(self, inset: int, top: float) -> Box:
        """Return a box that leaves `inset` cells free on every side."""
        return Box(inset, self.count - inset, inset, self.count - inset, top)

    def ring(self, outer: int, inner: int, top: float) -> list[Box]:
        """Return four boxes that cover the cells between two insets."""
        sides = [(outer, inner), (self.count - inner, self.count - outer)]
        whole = (outer, self.count - outer)
        return [box for x in sides for box in (Box(*x, *whole, top), Box(*whole, *x, top))]

    def level(self) -> Relief:
        """Return level ground."""
        return Relief.level(self.count, self.count)

    def pit(self, depth: float) -> Relief:
        """Return ground that drops straight down inside the rim. Boxes hide the field's ramp."""
        heights = np.where(self.insets() >= self.rim, -depth, 0.0)
        return Relief(heights, self.ring(self.rim - 1, self.rim, 0.0))

    def squares(self, side: Range, gap: int, platform: Range) -> list[Box]:
        """Return boxes up to z = 0 in rows and columns, `gap` cells apart, inside the rim.

        Those that reach into the platform are joined into one, which comes first.
        """
        number = max((self.count - 2 * self.rim - gap) // (self.cells(side) + gap), 1)
        edges = np.linspace(self.rim + gap, self.count - self.rim, number + 1).round().astype(int)
        spans = [(a, b - gap) for a, b in pairwise(edges.tolist()) if a < b - gap]
        start = self.inset_of(platform)
        end = self.count - start
        joined = [(a, b) for a, b in spans if a < end + gap and b > start - gap]
        ends = [start, end, *chain(*joined)]
        middle = (min(ends), max(ends))
        others = ((x, y) for x, y in product(spans, spans) if x not in joined or y not in joined)
        return [Box(*x, *y, 0.0) for x, y in [(middle, middle), *others]]


@dataclass(frozen=True)
class Tile:
    """A kind of tile. Each of its numbers may be a pair, for the first level and the last."""

    def __post_init__(self) -> None:
        for name in (each.name for each in fields(self)):
            value = getattr(self, name)
            what = f"the {name} of {type(self).__name__}"
            if name == "inverted":
                flag(what, value)
                continue
            is_pair = isinstance(value, Sequence) and len(value) == 2
            may_be_zero = name in ("step_height", "height", "gradient", "gap")
            for number in value if is_pair else [value]:
                positive_number(what, number, or_zero=may_be_zero)

    def make(self, plot: Plot) -> Relief:
        """Make one tile of this kind."""
        raise NotImplementedError


@dataclass(frozen=True)
class Flat(Tile):
    """A tile of level ground."""

    def make(self, plot: Plot) -> Relief:
        return plot.level()


@dataclass(frozen=True)
class Stairs(Tile):
    """A pyramid of steps with vertical risers, which lead down from the platform on all sides.

    Attributes:
        step_height: The height of a step in metres.
        step_width: The depth of a tread in metres.
        platform: The least side of the platform in metres.
        inverted: Whether the platform lies in a pit, so that the steps lead up from it.
    """

    step_height: Range = (0.05, 0.2)
    _: KW_ONLY
    step_width: Range = 0.3
    platform: Range = 2.0
    inverted: bool = False

    def make(self, plot: Plot) -> Relief:
        height = plot.at_level(self.step_height)
        insets = range(plot.rim, plot.inset_of(self.platform) + 1, plot.cells(self.step_width))
        if height == 0:
            return plot.level()
        relief = plot.pit(height * len(insets)) if self.inverted else plot.level()
        for step, inset in enumerate(insets, 1):
            if not self.inverted:
                relief.boxes.append(plot.square(inset, step * height))
            elif step < len(insets):
                relief.boxes += plot.ring(inset, inset + insets.step, -step * height)
        return relief


@dataclass(frozen=True)
class Slope(Tile):
    """A pyramid with smooth sides, which lead down from the platform.

    Attributes:
        gradient: The metres that a side rises for each metre along the ground.
        platform: The side of the platform in metres.
        inverted: Whether the platform lies in a pit, so that the sides lead up from it.
    """

    gradient: Range = (0.05, 0.4)
    _: KW_ONLY
    platform: Range = 2.0
    inverted: bool = False

    def make(self, plot: Plot) -> Relief:
        run = (plot.insets().clip(plot.rim, plot.inset_of(self.platform)) - plot.rim) * plot.cell
        return Relief((-1 if self.inverted else 1) * plot.at_level(self.gradient) * run)


@dataclass(frozen=True)
class Blocks(Tile):
    """Square blocks of random heights, side by side.

    Attributes:
        height: The most that a block stands above the rim, in metres. The platform has half that.
        size: The least side of a block in metres.
        platform: The least side of the platform in metres.
    """

    height: Range = (0.03, 0.15)
    _: KW_ONLY
    size: Range = 0.6
    platform: Range = 2.0

    def make(self, plot: Plot) -> Relief:
        height = plot.at_level(self.height)
        squares = plot.squares(self.size, 0, self.platform)
        tops = height * np.append(0.5, plot.random.uniform(0.01, 1, len(squares) - 1))
        relief = plot.level()
        relief.boxes = [x._replace(top=top) for x, top in zip(squares, tops, strict=True) if top]
        return relief


@dataclass(frozen=True)
class Rough(Tile):
    """Smooth noise.

    Attributes:
        height: The metres from the deepest hollow to the highest bump, at most.
        spacing: The metres between two random heights.
        platform: The side of the platform in metres.
    """

    height: Range = (0.02, 0.1)
    _: KW_ONLY
    spacing: Range = 0.2
    platform: Range = 1.0

    def make(self, plot: Plot) -> Relief:
        places = np.arange(plot.count + 1) / plot.cells(self.spacing)
        knots = np.arange(np.ceil(places[-1]) + 1)
        heights = plot.random.uniform(-0.5, 0.5, (len(knots), len(knots)))
        for axis in range(2):
            heights = np.apply_along_axis(lambda z: np.interp(places, knots, z), axis, heights)
        insets = plot.insets()
        is_rough = (insets > plot.rim) & (insets < plot.inset_of(self.platform))
        return Relief(np.where(is_rough, plot.at_level(self.height) * heights, 0.0))


@dataclass(frozen=True)
class Stones(Tile):
    """Square stepping stones in a pit, whose tops are level with the rim.

    Attributes:
        gap: The metres between two stones. A gap of less than half a cell closes.
        size: The least side of a stone in metres.
        depth: The depth of the pit in metres.
        platform: The least side of the platform in metres.
    """

    gap: Range = (0.1, 0.3)
    _: KW_ONLY
    size: Range = (0.8, 0.4)
    depth: Range = 0.5
    platform: Range = 2.0

    def make(self, plot: Plot) -> Relief:
        if not (gap := round(plot.at_level(self.gap) / plot.cell)):
            return plot.level()
        relief = plot.pit(plot.at_level(self.depth))
        relief.boxes += plot.squares(self.size, gap, self.platform)
        return relief
