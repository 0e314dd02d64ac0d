"""Prepares a URDF's links for MuJoCo: their inertias, their shapes, and the meshes of those."""

import math
import xml.etree.ElementTree as ET
from pathlib import Path

import mujoco
import numpy as np

from simstate.assets import files
from simstate.assets.editing import ensure_child
from simstate.assets.looks import UNSET_RGBA, Looks, UrdfMaterial
from simstate.assets.mesh_paths import MeshFinder
from simstate.assets.meshes import Triangles, read_mesh
from simstate.assets.repairs import Repairs
from simstate.assets.urdf_elements import number, numbers

_INERTIA_ENTRIES = {
    "ixx": (0, 0),
    "iyy": (1, 1),
    "izz": (2, 2),
    "ixy": (0, 1),
    "ixz": (0, 2),
    "iyz": (1, 2),
}
_DENSITY = 1000  # kg/m³
_THINNEST = 1e-3  # m
# The attributes that give each shape's size, and how many numbers each holds.
_SIZES = {
    "box": {"size": 3},
    "sphere": {"radius": 1},
    "cylinder": {"radius": 1, "length": 1},
    "capsule": {"radius": 1, "length": 1},
}
_HIDDEN_GROUP = 3


def repair_inertial(link: ET.Element, repairs: Repairs) -> None:
    """Replace a link's impossible inertia with the nearest that a body can have."""
    if (inertial := link.find("inertial")) is None:
        return
    mass_element = ensure_child(inertial, "mass")
    element = ensure_child(inertial, "inertia")
    mass = number(link, mass_element, "value")
    if mass < 0:
        raise ValueError(f"link {link.get('name')!r} has a negative mass, {mass:g}")
    inertia = np.zeros((3, 3))
    for key, (i, j) in _INERTIA_ENTRIES.items():
        inertia[i, j] = inertia[j, i] = number(link, element, key)

    # An inertia is possible if the second moments of its mass, about each axis, are not negative.
    moments, axes = np.linalg.eigh(np.trace(inertia) / 2 * np.eye(3) - inertia)
    if mass == 0:
        if inertia.any():
            repairs.add("the inertia of a link with no mass was dropped", str(link.get("name")))
        inertia[:] = 0
    elif moments[0] < 1e-9 * moments[2] or moments[2] < 1e-13:
        is_rounding = moments[0] > -1e-6 * moments[2] and moments[2] >= 1e-13
        if moments[2] < 1e-13:
            moments[:] = _ball_inertia(mass) / 2
        moments = moments.clip(min=(1e-9 if is_rounding else 1e-3) * moments[2] + 1e-13)
        inertia = moments.sum() * np.eye(3) - axes @ np.diag(moments) @ axes.T
        if not is_rounding:
            repairs.add("an impossible or zero inertia was replaced", str(link.get("name")))
    mass_element.set("value", repr(mass))
    element.attrib.update(
        {key: repr(float(inertia[place])) for key, place in _INERTIA_ENTRIES.items()}
    )


class UrdfShapes:
    """The visual and collision shapes of one URDF, on their way through MuJoCo's parser.

    The parser sees a placeholder name for each mesh, and the spec then gets its triangles.

    Attributes:
        paths: The file of each mesh, by its name in the URDF.
        looks: What pictures need of the visuals.
    """

    def __init__(self, finder: MeshFinder, repairs: Repairs) -> None:
        self._finder = finder
        self._repairs = repairs
        self.paths: dict[str, Path] = {}
        self.looks = Looks()
        self._placeholders: dict[Path, str] = {}
        self._triangles: dict[str, Triangles] = {}

    def prepare(self, link: ET.Element) -> None:
        """Repair a link's shapes and read their meshes, and remove those that are of no use."""
        for index, holder in enumerate((*link.findall("visual"), *link.findall("collision"))):
            holder.set("name", f"{holder.tag} {index} of {link.get('name')}")  # for errors
            if not (self._repair_size(link, holder) and self._read_mesh(link, holder)):
                link.remove(holder)

    def read_materials(self, robot: ET.Element) -> None:
        """Note the material of each visual, once all links are prepared.

        MuJoCo reads no texture, and gives a material without a colour that of another.
        """
        named: dict[str | None, ET.Element] = {}
        for material in (*robot.findall("material"), *robot.findall("link/visual/material")):
            if material.get("name") and len(material):
                named.setdefault(material.get("name"), material)
        for link in robot.findall("link"):
            for visual in link.findall("visual"):
                material = next(visual.iterfind("material"), ET.Element("material"))
                material = material if len(material) else named.get(material.get("name"), material)
                color = material.find("color[@rgba]")
                stated = UNSET_RGBA if color is None else color.attrib["rgba"].split()
                rgba = tuple(np.nan_to_num(np.array(stated, np.float32)))  # MuJoCo allows NaN
                texture = self._find_texture(link, material)
                self.looks.visuals[visual.attrib["name"]] = UrdfMaterial(rgba, texture)

    def finish(self, spec: mujoco.MjSpec) -> None:
        """Fill in the parsed spec's meshes, and hide the collision shapes of links with visuals."""
        colliding = {geom.meshname for geom in spec.geoms if geom.contype}
        inertia = mujoco.mjtMeshInertia
        sources = {placeholder: path for path, placeholder in self._placeholders.items()}
        for mesh in spec.meshes:  # one for each scale of a file
            self.looks.meshes[mesh.name] = sources[mesh.file]
            self._triangles[mesh.file].fill(mesh)
            solid = mesh.name in colliding  # a visual one may be flat or open
            mesh.inertia = inertia.mjMESH_INERTIA_CONVEX if solid else inertia.mjMESH_INERTIA_SHELL
        for body in spec.bodies:
            if not all(geom.contype for geom in body.geoms):  # it has visuals, so only those show
                for geom in body.geoms:
                    geom.group = _HIDDEN_GROUP if geom.contype else geom.group

    def _find_texture(self, link: ET.Element, material: ET.Element) -> Path | None:
        """Return the file of a material's texture, or `None` if it has none or that is missing."""
        if name := next((x.get("filename") for x in material.iterfind("texture")), None):
            try:
                return self._finder.find(name, link.get("name", ""), "texture")
            except (OSError, ValueError) as error:
                self._repairs.add("a texture was left out", f"{link.get('name')} ({error})")
        return None

    def _repair_size(self, link: ET.Element, holder: ET.Element) -> bool:
        """Thicken a flat shape, and return whether to keep the `<visual>` or `<collision>`.

        One of no size at all is dropped, since that is a common way to say that there is none.
        """

        def report(what: str) -> None:
            if holder.tag == "collision":
                self._repairs.add(what, link.get("name", ""))

        shapes = holder.findall("geometry/*")
        if sum(shape.tag in (*_SIZES, "mesh") for shape in shapes) > 1:
            report("of several shapes in one <geometry>, only one collides")
        sizes = {shape: sizes_of(link, shape) for shape in shapes if shape.tag in _SIZES}
        if not shapes or any(not any(map(any, each.values())) for each in sizes.values()):
            report("a collision shape of no size was left out")
            return False
        for shape, size in sizes.items():
            if shape.tag == "capsule" and size["length"] == [0]:
                shape.tag = "sphere"
                continue
            for key in (key for key, values in size.items() if 0 in values):
                least = _THINNEST / 2 if key == "radius" else _THINNEST
                shape.set(key, " ".join(repr(value or least) for value in size[key]))
                report("a collision shape of no thickness was made 1 mm thick")
        return True

    def _read_mesh(self, link: ET.Element, holder: ET.Element) -> bool:
        """Read the mesh of a `<visual>` or `<collision>`, and return whether to keep that.

        A visual whose file is there but cannot be read is dropped, since physics can do without it.
        """
        if (mesh := holder.find("geometry/mesh")) is None:
            return True
        if (name := mesh.get("filename", "")) not in self.paths:
            self.paths[name] = self._finder.find(name, link.get("name", ""))
        path = self.paths[name]
        if path not in self._placeholders:
            files.check_size(path)
            try:
                triangles = read_mesh(path)
            except ValueError as error:
                if holder.tag == "collision":
                    raise
                self._repairs.add("a visual was left out", f"{link.get('name')} ({error})")
                return False
            # MuJoCo names a mesh by its file, and wants a suffix that it knows.
            self._placeholders[path] = f"{path.name} ({len(self._placeholders)}).stl"
            self._triangles[self._placeholders[path]] = triangles
        mesh.set("filename", self._placeholders[path])
        return True


def sizes_of(link: ET.Element, shape: ET.Element) -> dict[str, list[float]]:
    """Return the numbers of a shape's size in metres, by attribute. A mesh has none."""
    counts = _SIZES.get(shape.tag, {})
    for key in counts:
        if key not in shape.attrib:
            raise ValueError(f"link {link.get('name')!r} has a {shape.tag} with no {key}")
    return {key: numbers(link, shape, key, count) for key, count in counts.items()}


def _ball_inertia(mass: float) -> float:
    """Return the moment of inertia of a ball of water with this mass, in kg m²."""
    return 0.4 * mass * (3 * mass / (4 * math.pi * _DENSITY)) ** (2 / 3)
