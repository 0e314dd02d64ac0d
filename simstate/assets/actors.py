"""An actor's shapes and options, and the body that they become in a scene."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from simstate.assets import limits
from simstate.assets.arguments import resolve_color, resolve_placement
from simstate.assets.editing import quietly
from simstate.assets.looks import LAST_SHOWN_GROUP, UNSET_RGBA, paint, reporting
from simstate.assets.materials import MaterialOptions, read_material, surface_of
from simstate.assets.shapes import Piece, Shape
from simstate.compute.options import check_keys, positive_number
from simstate.engines.shapes import GEOM_FIELDS, Variants, inertial_of


class ShapeOptions(MaterialOptions, total=False):
    """The keywords that `SceneBuilder.add_box` and the other shapes take. All are optional.

    Those of `MaterialOptions` are among them.

    Attributes:
        mass: The mass in kg, in place of a density. Every variant then has it.
        pose: Where the actor starts and where a reset puts it, in the world frame. It is a `Pose`,
            or a position in metres and a wxyz quaternion of shape `(7,)`. By default it is the
            origin.
        color: Red, green, blue and optional alpha, each from 0 to 1. It replaces the colours and
            textures of a mesh file.
        kinematic: Whether the actor moves only when its pose is written. By default it is free.
        collide: Whether it collides with anything, which it does by default.
    """

    mass: float | None
    pose: Any
    color: Sequence[float] | None
    kinematic: bool
    collide: bool


def geom_attributes(options: ShapeOptions) -> dict[str, Any]:
    """Check a shape's options, and return the attributes that they give its geoms, but the mass."""
    check_keys("a shape", options, ShapeOptions.__annotations__)
    attributes = surface_of(read_material(options))
    if (color := options.get("color")) is not None:
        attributes["rgba"] = resolve_color(color)
    if not options.get("collide", True):
        attributes["contype"] = attributes["conaffinity"] = 0
    return attributes


class ActorModel:
    """One rigid body of a scene. Making it checks that each of its variants compiles alone.

    A geom's type is the same in all envs. So the body has as many geoms of each type as any variant
    has, and an env hides those that its own variant does not need.

    Args:
        name: The actor's name.
        variants: The shapes of each variant. Most actors have only one.
        options: The user's options.

    Attributes:
        body_name: The name of its body in the scene's model.
        attributes: What all of its geoms share.
        models: Each variant, compiled alone.
    """

    def __init__(self, name: str, variants: list[list[Shape]], options: ShapeOptions) -> None:
        self.body_name = f"/{name}"
        self.attributes = geom_attributes(options)
        self.material = read_material(options)
        self.kinematic = bool(options.get("kinematic"))
        self._placement = resolve_placement(options.get("pose"))
        mass = options.get("mass")
        self._mass = None if mass is None else positive_number("mass", mass)
        if mass is not None and "density" in self.material:
            raise ValueError(f"give {name!r} a mass or a density, not both")
        self._drawn = [[shape.drawn for shape in shapes] for shapes in variants]
        self._pieces = [[x for shape in shapes for x in shape.pieces] for shapes in variants]
        self._weights = [{"density": self.material.get("density", 1000.0)} for _ in variants]
        self.models = []
        for index in range(len(variants)):
            try:
                self.models.append(self._compile_alone(index))
            except ValueError as error:
                which = f"variant {index} of " if variants[1:] else ""
                raise ValueError(
                    f"{which}{name!r} is too small, flat or light to simulate: {error}"
                ) from None
        self._slots: dict[tuple[Any, int], Piece] = {}
        for pieces in self._pieces:
            self._slots |= {k: x for k, x in _by_slot(pieces).items() if k not in self._slots}

    @property
    def size(self) -> limits.Size:
        """What it adds to a scene's size."""
        return limits.size_of_model(self.models[0]) | limits.Size({limits.GEOMS: len(self._slots)})

    @property
    def variant_of_drawn(self) -> np.ndarray:
        """The variant that each geom of `add_drawn_to` belongs to."""
        return np.repeat(np.arange(len(self._drawn)), [len(each) for each in self._drawn])

    def add_to(self, spec: mujoco.MjSpec) -> None:
        """Add its body to a scene's spec, as its first variant."""
        body = self._add_body(spec, list(self._slots.values()), self._weights[0])
        if self.models[1:]:
            self._take_inertia(body)
            for piece in (x for pieces in self._pieces for x in pieces if x.triangles is not None):
                piece.add_mesh(spec)

    def add_drawn_to(self, spec: mujoco.MjSpec) -> None:
        """Add its body to the spec for pictures, with the whole shapes of all its variants."""
        pieces = [x for each in self._drawn for x in each]
        body = self._add_body(spec, pieces, {})
        self._take_inertia(body)
        self._paint(spec, body.geoms, pieces)

    def keep_variant(self, spec: mujoco.MjSpec, index: int) -> None:
        """Leave one variant's geoms on its body from `add_to`, and give those their looks.

        A mesh is drawn by one more geom, which does not collide. The body's inertia must be
        explicit.
        """
        body = spec.body(self.body_name)
        pieces = _by_slot(self._pieces[index])
        for slot, geom in zip(self._slots, body.geoms, strict=True):
            if (piece := pieces.get(slot)) is None:
                spec.delete(geom)
                continue
            if self.models[1:]:
                geom.pos, geom.quat = piece.placement
                geom.rgba = piece.rgba or self.attributes.get("rgba", UNSET_RGBA)
            if piece.triangles is not None:
                geom.meshname = piece.add_mesh(spec)
                geom.group = LAST_SHOWN_GROUP + 1
            elif self.models[1:]:
                geom.size = piece.size
        meshes = [x for x in self._drawn[index] if x.triangles is not None]
        for piece in meshes:
            piece.add_to(spec, body, self.attributes | {"contype": 0, "conaffinity": 0})
        self._paint(spec, body.geoms[len(pieces) :], meshes)

    def variants_in(self, spec: mujoco.MjSpec, model: mujoco.MjModel) -> Variants:
        """Return its variants in the ids of a scene's `model`, which is `spec` compiled."""
        body = model.body(self.body_name)
        geoms = np.arange(len(self._slots)) + body.geomadr[0]
        count = len(self.models)
        present = np.zeros((count, len(geoms)), bool)
        fields = {x: np.stack([getattr(model, x)[geoms]] * count) for x in GEOM_FIELDS}
        for index, (alone, pieces) in enumerate(zip(self.models, self._pieces, strict=True)):
            slots = [list(self._slots).index(key) for key in _by_slot(pieces)]
            present[index, slots] = True
            for name, values in fields.items():
                values[index, slots] = getattr(alone, name)
            fields["geom_dataid"][index, slots] = [
                -1 if x.triangles is None else model.mesh(x.add_mesh(spec)).id for x in pieces
            ]
        inertials = np.array([inertial_of(alone, 1) for alone in self.models])
        return Variants(body.id, geoms, present, fields, inertials)

    def _compile_alone(self, index: int) -> mujoco.MjModel:
        """Compile one variant, and settle the mass or the density that its geoms get."""

        def compile_with(weight: dict[str, float]) -> mujoco.MjModel:
            spec = mujoco.MjSpec()
            self._add_body(spec, self._pieces[index], weight)
            with quietly():
                return spec.compile()

        weight = self._weights[index]
        if self._mass is not None and len(self._pieces[index]) == 1:
            weight["mass"] = self._mass
        elif self._mass is not None:
            weight["density"] *= self._mass / compile_with(weight).body_mass[1]
        return compile_with(weight)

    def _add_body(
        self, spec: mujoco.MjSpec, pieces: list[Piece], weight: dict[str, float]
    ) -> mujoco.MjsBody:
        p, q = self._placement
        body = spec.worldbody.add_body(name=self.body_name, pos=p, quat=q, mocap=self.kinematic)
        for piece in pieces:
            piece.add_to(spec, body, self.attributes | weight)
        if not self.kinematic:
            body.add_freejoint()
        return body

    def _paint(self, spec: mujoco.MjSpec, geoms: list[mujoco.MjsGeom], pieces: list[Piece]) -> None:
        """Give the geoms of some pieces the looks of their files, unless they have a colour."""
        with reporting(self.body_name[1:]) as problems:
            for geom, piece in zip(geoms, pieces, strict=True):
                if piece.file and piece.rgba is None and "rgba" not in self.attributes:
                    paint(spec, geom, piece.file, problems)

    def _take_inertia(self, body: mujoco.MjsBody) -> None:
        """Give a body the inertia of the first variant, whatever its geoms are."""
        first = self.models[0].body(1)
        body.explicitinertial = True
        body.mass = first.mass[0]
        body.inertia = first.inertia
        body.ipos = first.ipos
        body.iquat = first.iquat


def _by_slot(pieces: list[Piece]) -> dict[tuple[Any, int], Piece]:
    """Key a variant's pieces by their type, and by their place among those of that type."""
    counts = Counter[Any]()
    slots = {}
    for piece in pieces:
        slots[piece.type, counts[piece.type]] = piece
        counts[piece.type] += 1
    return slots
