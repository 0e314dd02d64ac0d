"""The builder's methods that add one rigid body."""

from collections.abc import Sequence
from typing import Unpack

from simstate.assets.actors import ActorModel, ShapeOptions
from simstate.assets.shapes import Box, Capsule, Cylinder, Mesh, Shape, Sphere, as_shapes
from simstate.scene.building.base import Building
from simstate.storage.files import PathLike
from simstate.structs.bodies import Actor


class ActorBuilding(Building):
    """The part of `SceneBuilder` that adds actors."""

    def add_box(
        self, name: str, half_size: float | Sequence[float], **options: Unpack[ShapeOptions]
    ) -> Actor:
        """Add a box, centred on the actor's origin.

        Args:
            name: Its name in the scene.
            half_size: Half its size in metres, as one number or along each of its own three axes.
            **options: Its first pose, mass, material and looks, as `ShapeOptions` lists them.
        """
        return self.add_compound(name, [Box(half_size)], **options)

    def add_sphere(self, name: str, radius: float, **options: Unpack[ShapeOptions]) -> Actor:
        """Add a sphere with a `radius` in metres, and the options of `add_box`."""
        return self.add_compound(name, [Sphere(radius)], **options)

    def add_capsule(
        self, name: str, radius: float, half_length: float, **options: Unpack[ShapeOptions]
    ) -> Actor:
        """Add a capsule along its own z axis, with the options of `add_box`.

        Its sizes are in metres, and `half_length` leaves out the caps.
        """
        return self.add_compound(name, [Capsule(radius, half_length)], **options)

    def add_cylinder(
        self, name: str, radius: float, half_length: float, **options: Unpack[ShapeOptions]
    ) -> Actor:
        """Add a cylinder along its own z axis, with sizes in metres and `add_box`'s options."""
        return self.add_compound(name, [Cylinder(radius, half_length)], **options)

    def add_mesh(
        self,
        name: str,
        source: PathLike,
        *,
        scale: float | Sequence[float] = 1.0,
        decompose: bool = False,
        **options: Unpack[ShapeOptions],
    ) -> Actor:
        """Add an actor from a mesh file.

        Args:
            name: Its name in the scene.
            source: An STL, OBJ, DAE, GLB, glTF or PLY file, whose origin is the actor's.
            scale: The factor that takes the file's units to metres, for all three axes or for each.
            decompose: Whether it collides as several convex parts, so that its hollows stay open,
                and not as its convex hull. That needs the extra "decompose". It takes seconds or
                minutes for a new mesh, and is then cached.
            **options: The options of `add_box`.
        """
        self._check_name(name)
        return self.add_compound(name, [Mesh(source, scale=scale, decompose=decompose)], **options)

    def add_compound(
        self, name: str, shapes: Sequence[Shape], **options: Unpack[ShapeOptions]
    ) -> Actor:
        """Add one rigid actor that is made of several shapes, such as a tray.

        Args:
            name: Its name in the scene.
            shapes: A list of `simstate.shapes`, each with its pose in the actor's frame. Where they
                overlap, the mass of both counts.
            **options: The options of `add_box`.
        """
        self._check_name(name)
        model = ActorModel(name, [as_shapes("shapes", shapes)], options)
        return self.blueprint.add_actor(name, model, has_variants=False)

    def add_variants(
        self,
        name: str,
        shapes: Sequence[Shape | Sequence[Shape]],
        **options: Unpack[ShapeOptions],
    ) -> Actor:
        """Add an actor that has one of several shapes in each env, as `set_variant` chooses.

        A new env has the first, and so does one that was reset.

        Args:
            name: Its name in the scene.
            shapes: A list of `simstate.shapes`. An item that is itself a list is a compound.
            **options: The options of `add_box`, which all the variants share.
        """
        self._check_name(name)
        if not isinstance(shapes, list | tuple) or not shapes:
            raise ValueError(f"shapes must be a list with at least one shape, got {shapes!r}")
        model = ActorModel(name, [as_shapes("shapes", each) for each in shapes], options)
        return self.blueprint.add_actor(name, model, has_variants=True)
