"""The visual and collision shapes of a URDF, and the meshes that they name."""

import os
import re
import xml.etree.ElementTree as ET
from collections.abc import Sequence
from pathlib import Path

import mujoco

from simstate.scene.importing import files
from simstate.scene.importing.mending import Repairs
from simstate.scene.importing.meshes import Triangles, read_mesh

_HIDDEN_GROUP = 3


class UrdfShapes:
    """MuJoCo's parser sees a stand-in name for each mesh, and the spec then gets its triangles."""

    def __init__(
        self, urdf: Path, mesh_dir: str, package_dirs: Sequence[Path], repairs: Repairs
    ) -> None:
        self._places, self._repairs = (urdf, mesh_dir, package_dirs), repairs
        self._stand_ins: dict[Path, str] = {}
        self._triangles: dict[str, Triangles] = {}

    def prepare(self, link: ET.Element) -> None:
        for index, holder in enumerate((*link.findall("visual"), *link.findall("collision"))):
            holder.set("name", f"{holder.tag} {index} of {link.get('name')}")  # for errors
            if _is_empty(holder) or not self._read_mesh(link, holder):
                link.remove(holder)

    def finish(self, spec: mujoco.MjSpec) -> None:
        colliding = {geom.meshname for geom in spec.geoms if geom.contype}
        inertia = mujoco.mjtMeshInertia
        for mesh in spec.meshes:  # one for each scale of a file
            self._triangles[mesh.file].fill(mesh)
            solid = mesh.name in colliding  # a visual one may be flat or open
            mesh.inertia = inertia.mjMESH_INERTIA_CONVEX if solid else inertia.mjMESH_INERTIA_SHELL
        for body in spec.bodies:
            if not all(geom.contype for geom in body.geoms):  # it has visuals, so only those show
                for geom in body.geoms:
                    geom.group = _HIDDEN_GROUP if geom.contype else geom.group

    def _read_mesh(self, link: ET.Element, holder: ET.Element) -> bool:
        """False for a visual that is there but cannot be read: physics can do without it."""
        if (mesh := holder.find("geometry/mesh")) is None:
            return True
        path = _find_mesh(mesh.get("filename", ""), link, *self._places)
        if path not in self._stand_ins:
            files.check_size(path)
            try:
                triangles = read_mesh(path)
            except ValueError as error:
                if holder.tag == "collision":
                    raise
                self._repairs.add("a visual was left out", f"{link.get('name')} ({error})")
                return False
            # MuJoCo names a mesh by its file, and wants a suffix that it knows.
            self._stand_ins[path] = f"{path.name} ({len(self._stand_ins)}).stl"
            self._triangles[self._stand_ins[path]] = triangles
        mesh.set("filename", self._stand_ins[path])
        return True


def _is_empty(holder: ET.Element) -> bool:
    """A shape of no size is a common way to say that there is none."""
    shapes = holder.findall("geometry/*")
    sizes = [shape.get(key, "") for shape in shapes for key in ("size", "radius", "length")]
    return not shapes or any(re.fullmatch(r"0\.?0*", word) for word in " ".join(sizes).split())


def _find_mesh(
    name: str, link: ET.Element, urdf: Path, mesh_dir: str, package_dirs: Sequence[Path]
) -> Path:
    scheme, _, rest = name.strip().replace("\\", "/").rpartition("://")
    folders = [*package_dirs, *Path(os.path.normpath(urdf)).parents, *urdf.resolve().parents]
    if scheme in ("package", "model"):
        package, _, inside = rest.partition("/")
        # The package's folder, by its name; failing that, a folder that stands for it.
        candidates = [each / (inside if each.name == package else rest) for each in package_dirs]
        candidates += [folder / rest for folder in folders]
        candidates += [folder / inside for folder in folders]
        advice = f"pass package_dirs= with the folder of the package {package!r}, or its parent"
    else:
        candidates = [folder / rest for folder in (urdf.parent / mesh_dir, urdf.parent, *folders)]
        advice = f"there is no file at {os.path.normpath(candidates[0])}"
    if mesh_dir:
        candidates.append(urdf.parent / mesh_dir / Path(rest).name)
    for found in filter(None, map(files.existing_file, candidates)):
        return found
    raise FileNotFoundError(
        f"{urdf}: the mesh {name!r} of link {link.get('name')!r} is missing; {advice}"
    )
