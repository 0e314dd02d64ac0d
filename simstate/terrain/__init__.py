"""Rough ground for legged robots: a `Terrain`, and the kinds of tile that it is made of."""

from simstate.terrain.terrain import Terrain
from simstate.terrain.tiles import Blocks, Flat, Rough, Slope, Stairs, Stones

__all__ = ["Blocks", "Flat", "Rough", "Slope", "Stairs", "Stones", "Terrain"]
