"""The shapes that `SceneBuilder.add_compound` and `add_variants` make actors of."""

from simstate.assets.shapes import Box, Capsule, Cylinder, Mesh, Shape, Sphere

__all__ = ["Box", "Capsule", "Cylinder", "Mesh", "Shape", "Sphere"]
