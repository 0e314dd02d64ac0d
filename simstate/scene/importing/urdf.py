"""Parses a URDF file with MuJoCo's parser, having done what that leaves undone."""

import re
import xml.etree.ElementTree as ET
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from xml.parsers import expat

import mujoco

from simstate.scene.importing.editing import ensure_child
from simstate.scene.importing.mending import Repairs, mend_inertial, mend_massless
from simstate.scene.importing.urdf_shapes import UrdfShapes

_KEPT = ("link", "joint", "material", "mujoco")
_XACRO = re.compile(r"<xacro:|\$\{|\$\((?:find|arg|eval|env|optenv)\b")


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
    _mend_joints(robot)
    _check_tree(robot)
    _choose_world(robot)
    mesh_dir = _set_compiler(robot)
    shapes = UrdfShapes(path, mesh_dir, package_dirs, repairs)
    for link in robot.findall("link"):
        mend_inertial(link, repairs)
        shapes.prepare(link)

    spec = _to_spec(robot)
    shapes.finish(spec)
    mend_massless(spec, repairs)
    for mimic in spec.equalities:  # a gear is stiffer than MuJoCo's default constraint
        mimic.solref, mimic.solimp[:2] = [0.005, 1], [0.99, 0.999]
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
    """MuJoCo's own errors for these name no link or joint."""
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
        if (mimic := joint.find("mimic")) is not None and mimic.get("joint") not in joints:
            raise ValueError(f"joint {name!r} mimics the unknown joint {mimic.get('joint')!r}")
    for link in parents:
        ancestors = [link]
        while ancestors[-1] in parents and len(ancestors) <= len(parents) + 1:
            ancestors.append(parents[ancestors[-1]])
        if ancestors[-1] in parents:
            raise ValueError(f"the joints above link {link!r} form a loop, but links form a tree")


def _mend_joints(robot: ET.Element) -> None:
    """Settles what MuJoCo's parser would refuse or misread."""
    for joint in robot.findall("joint"):
        if joint.get("type") == "fixed":
            joint[:] = [element for element in joint if element.tag != "mimic"]
        for limit in joint.findall("limit"):
            if {"lower", "upper"} & limit.attrib.keys():  # the other defaults to zero
                limit.attrib = {"lower": "0", "upper": "0", **limit.attrib}


def _choose_world(robot: ET.Element) -> None:
    """MuJoCo takes a link named "world" for the world, which is never a fixed base."""
    links = {link.get("name"): link for link in robot.findall("link")}
    children = {child.get("link") for child in robot.findall("joint/child")}
    anchors = [each.get("link") for each in robot.findall("joint[@type='floating']/parent")]
    if anchors and anchors[0] not in children and "world" not in links:
        _rename_link(robot, anchors[0], "world")
    elif not anchors and "world" in links and links["world"].find("collision") is not None:
        _rename_link(robot, "world", "world_")


def _rename_link(robot: ET.Element, old: str | None, new: str) -> None:
    for element in robot.iter():
        key = {"link": "name", "parent": "link", "child": "link"}.get(element.tag)
        if key and element.get(key) == old:
            element.set(key, new)


def _end_of(joint: ET.Element, end: str, links: list[str | None]) -> str:
    element = joint.find(end)
    link = None if element is None else element.get("link")
    if link is None or link not in links:
        raise ValueError(f"the {end} of joint {joint.get('name')!r} is the unknown link {link!r}")
    return link


def _set_compiler(robot: ET.Element) -> str:
    """Keeps visuals and fixed links. Returns the file's own `meshdir`."""
    compiler = ensure_child(ensure_child(robot, "mujoco"), "compiler")
    compiler.attrib.update(discardvisual="false", fusestatic="false", strippath="false")
    return compiler.attrib.pop("meshdir", "")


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
