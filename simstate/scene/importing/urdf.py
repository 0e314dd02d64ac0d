"""Parses a URDF file with MuJoCo's parser, having done what that leaves undone."""

import os
import re
import xml.etree.ElementTree as ET
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from xml.parsers import expat

import mujoco

from simstate.scene.importing import files, meshes
from simstate.scene.importing.mending import Repairs, mend_inertial, mend_massless

_KEPT = ("link", "joint", "material", "mujoco")
_XACRO = re.compile(r"<xacro:|\$\{|\$\((?:find|arg|eval|env|optenv)\b")
_HIDDEN_GROUP = 3


def is_urdf(path: Path, text: str) -> bool:
    root = re.search(r"<([\w:]+)", text)
    return root[1] == "robot" if root else path.suffix.lower() == ".urdf"


def refuse_xacro(path: Path, text: str) -> None:
    """Plugin blocks are skipped: an expanded file may keep substitutions there."""
    used = re.sub(r"<(gazebo|ros2_control)\b[^>]*(?<!/)>.*?</\1>", "", text, flags=re.S)
    if path.suffix.lower() == ".xacro" or (is_urdf(path, text) and _XACRO.search(used)):
        raise ValueError(
            f"{path} is a xacro template. Expand it, and load the result: "
            f"`pip install xacro`, then `xacro '{path}' -o robot.urdf`"
        )


def parse_urdf(
    path: Path, text: str, package_dirs: Sequence[Path], repairs: Repairs
) -> mujoco.MjSpec:
    robot = _parse_xml(text)
    robot[:] = [element for element in robot if element.tag in _KEPT]
    _check_tree(robot)
    mesh_dir = _set_compiler(robot)
    stand_ins: dict[Path, str] = {}
    for link in robot.findall("link"):
        mend_inertial(link, repairs)
        _tidy_shapes(link)
        for mesh in link.findall("*/geometry/mesh"):
            found = _find_mesh(mesh.get("filename", ""), link, path, mesh_dir, package_dirs)
            # MuJoCo names a mesh by its file, and wants a suffix that it knows.
            name = stand_ins.setdefault(found, f"{found.name} ({len(stand_ins)}).stl")
            mesh.set("filename", name)

    spec = _to_spec(robot)
    _fill_meshes(spec, {name: found for found, name in stand_ins.items()})
    mend_massless(spec, repairs)
    for mimic in spec.equalities:  # a gear is stiffer than MuJoCo's default constraint
        mimic.solref, mimic.solimp[:2] = [0.005, 1], [0.99, 0.999]
    for body in spec.bodies:
        if not all(geom.contype for geom in body.geoms):  # it has visuals, so only those show
            for geom in body.geoms:
                geom.group = _HIDDEN_GROUP if geom.contype else geom.group
    return spec


def _parse_xml(text: str) -> ET.Element:
    """Without namespaces, since files use prefixes that they never declare."""

    def refuse_entity(name: str, *_: object) -> None:
        raise ValueError(f"it declares the XML entity {name!r}, and entities are not supported")

    tree, parser = ET.TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = tree.start, tree.end
    parser.EntityDeclHandler = refuse_entity
    try:
        parser.Parse(text.rstrip("\0"), True)
    except expat.ExpatError as error:
        raise ValueError(f"its XML is malformed: {error}") from None
    return tree.close()


def _check_tree(robot: ET.Element) -> None:
    """Also settles two things that MuJoCo's parser would refuse."""
    links = [link.get("name") for link in robot.findall("link")]
    if not links:
        raise ValueError("it has no link")
    for tag in ("link", "joint"):
        for name, count in Counter(each.get("name") for each in robot.findall(tag)).items():
            if count > 1:
                raise ValueError(f"the name of {tag} {name!r} is repeated")
    joints = {joint.get("name"): joint for joint in robot.findall("joint")}
    parents: dict[str, str] = {}
    for name, joint in joints.items():
        parent, child = (_end_of(joint, end, links) for end in ("parent", "child"))
        if child in parents:
            raise ValueError(f"link {child!r} is the child of two joints, but links form a tree")
        parents[child] = parent
        if (mimic := joint.find("mimic")) is not None and joint.get("type") == "fixed":
            joint.remove(mimic)
        elif mimic is not None and mimic.get("joint") not in joints:
            raise ValueError(f"joint {name!r} mimics the unknown joint {mimic.get('joint')!r}")
    for link in parents:
        ancestors = [link]
        while ancestors[-1] in parents and len(ancestors) <= len(parents) + 1:
            ancestors.append(parents[ancestors[-1]])
        if ancestors[-1] in parents:
            raise ValueError(f"the joints above link {link!r} form a loop, but links form a tree")
    for joint in joints.values():  # what a floating joint hangs from is the world
        anchor = _end_of(joint, "parent", links)
        if joint.get("type") == "floating" and anchor not in parents and "world" not in links:
            for element in robot.iter():
                key = {"link": "name", "parent": "link"}.get(element.tag)
                if key and element.get(key) == anchor:
                    element.set(key, "world")
            break


def _end_of(joint: ET.Element, end: str, links: list[str | None]) -> str:
    element = joint.find(end)
    link = None if element is None else element.get("link")
    if link is None or link not in links:
        raise ValueError(f"the {end} of joint {joint.get('name')!r} is the unknown link {link!r}")
    return link


def _set_compiler(robot: ET.Element) -> str:
    """Keeps visuals and fixed links. Returns the file's own `meshdir`."""
    parent = robot
    for tag in ("mujoco", "compiler"):
        found = parent.find(tag)
        parent = ET.SubElement(parent, tag) if found is None else found
    parent.attrib.update(discardvisual="false", fusestatic="false", strippath="false")
    return parent.attrib.pop("meshdir", "")


def _tidy_shapes(link: ET.Element) -> None:
    """Names each after its link, for errors. One of no size is a common way to say "none"."""
    for index, holder in enumerate((*link.findall("visual"), *link.findall("collision"))):
        holder.set("name", f"{holder.tag} {index} of {link.get('name')}")
        shapes = holder.findall("geometry/*")
        sizes = [shape.get(key, "") for shape in shapes for key in ("size", "radius", "length")]
        if not shapes or any(re.fullmatch(r"0\.?0*", word) for word in " ".join(sizes).split()):
            link.remove(holder)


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


def _to_spec(robot: ET.Element) -> mujoco.MjSpec:
    """Gives each element a line of its own, so that the line of an error names its element."""
    lines = ["<robot>", *(ET.tostring(element, "unicode") for element in robot), "</robot>"]
    try:
        return mujoco.MjSpec.from_string("\n".join(lines))
    except ValueError as error:

        def name(match: re.Match[str]) -> str:
            index = int(match[1]) - 2
            known = 0 <= index < len(robot)
            return f" in {robot[index].tag} {robot[index].get('name')!r}" if known else ""

        raise ValueError(re.sub(r", line (\d+)", name, str(error))) from None


def _fill_meshes(spec: mujoco.MjSpec, paths: dict[str, Path]) -> None:
    """A visual mesh may be flat or open, so it is weighed as a shell."""
    colliding = {geom.meshname for geom in spec.geoms if geom.contype}
    inertia = mujoco.mjtMeshInertia
    triangles = {name: meshes.read_mesh(path) for name, path in paths.items()}
    for mesh in spec.meshes:  # one for each scale of a file
        triangles[mesh.file].fill(mesh)
        solid = mesh.name in colliding
        mesh.inertia = inertia.mjMESH_INERTIA_CONVEX if solid else inertia.mjMESH_INERTIA_SHELL
