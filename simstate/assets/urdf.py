"""Parses a URDF file with MuJoCo's parser, and does before and after it what that leaves undone."""

import copy
import re
import xml.etree.ElementTree as ET
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import mujoco

from simstate.assets import limits
from simstate.assets.editing import ensure_child
from simstate.assets.looks import Looks
from simstate.assets.mesh_paths import MeshFinder
from simstate.assets.repairs import Repairs, repair_massless_links
from simstate.assets.urdf_elements import convert_quaternions, report_ignored
from simstate.assets.urdf_joints import constrain_joints, repair_joints
from simstate.assets.urdf_links import UrdfShapes, repair_inertial

_KEPT = ("link", "joint", "material", "mujoco")
_PLUGINS = ("gazebo", "ros2_control")  # an expanded file may keep substitutions in these
_SUBSTITUTION = re.compile(r"\$\{|\$\((?:find|arg|eval|env|optenv)\b")


@dataclass(frozen=True)
class Urdf:
    """A URDF file as it is written, of which `parse_urdf` fills in `meshes`, `held` and `looks`.

    Attributes:
        path: The file.
        robot: Its root element.
        package_dirs: The folders to search for ROS packages.
        meshes: The file of each mesh, by its name in the URDF.
        held: The position of each joint that has no room to move, in radians or metres.
        looks: What pictures need of its visuals.
    """

    path: Path
    robot: ET.Element
    package_dirs: Sequence[Path]
    meshes: Mapping[str, Path] = field(default_factory=dict)
    held: Mapping[str, float] = field(default_factory=dict)
    looks: Looks = field(default_factory=Looks)

    @property
    def mesh_dir(self) -> str:
        """The `meshdir` in the file's `<mujoco>` element, or ""."""
        compiler = self.robot.find("mujoco/compiler")
        return "" if compiler is None else compiler.get("meshdir", "")


def is_xacro(robot: ET.Element) -> bool:
    """Return whether a file is a xacro template, with macros or substitutions left to expand."""
    used = (each for child in robot if child.tag not in _PLUGINS for each in child.iter())
    return any(
        x.tag.startswith("xacro:") or _SUBSTITUTION.search(" ".join(x.attrib.values()))
        for x in used
    )


def parse_urdf(urdf: Urdf, repairs: Repairs) -> tuple[mujoco.MjSpec, Urdf]:
    """Return the spec of a URDF, and a copy of `urdf` with its meshes, held joints and looks."""
    limits.check_xml(urdf.robot, {})
    robot = copy.deepcopy(urdf.robot)
    report_ignored(robot, repairs)
    robot[:] = [element for element in robot if element.tag in _KEPT]
    for element in robot.iter():  # no value is text, and `_to_spec` counts lines
        element.text = None
    _check_tree(robot)
    held = repair_joints(robot, repairs)
    _choose_world(robot)
    _set_compiler(robot)
    for element in robot:
        convert_quaternions(element)
    shapes = UrdfShapes(MeshFinder(urdf.path, urdf.mesh_dir, urdf.package_dirs, repairs), repairs)
    for link in robot.findall("link"):
        repair_inertial(link, repairs)
        shapes.prepare(link)

    spec = _to_spec(robot)
    shapes.finish(spec)
    shapes.read_materials(robot)
    repair_massless_links(spec, repairs)
    constrain_joints(spec, held)
    return spec, replace(urdf, meshes=shapes.paths, held=held, looks=shapes.looks)


def _check_tree(robot: ET.Element) -> None:
    """Raise unless the links form trees, since MuJoCo's own errors name no link or joint."""
    links = {link.get("name") for link in robot.findall("link")}
    if not links:
        raise ValueError("it has no link")
    for tag in ("link", "joint"):
        for name, count in Counter(each.get("name") for each in robot.findall(tag)).items():
            if count > 1:
                raise ValueError(f"the name of {tag} {name!r} is repeated")
    parents: dict[str, str] = {}
    for joint in robot.findall("joint"):
        parent = _end_of(joint, "parent", links)
        child = _end_of(joint, "child", links)
        if child in parents:
            raise ValueError(f"link {child!r} is the child of two joints, but links form a tree")
        parents[child] = parent
    for link in parents:
        ancestors = {link}
        top = link
        while top in parents:
            if (top := parents[top]) in ancestors:
                raise ValueError(
                    f"the joints above link {link!r} form a loop, but links form a tree"
                )
            ancestors.add(top)
        limits.check_size(limits.Size({limits.DEPTH: len(ancestors)}), "it has")


def _choose_world(robot: ET.Element) -> None:
    """Rename a link to or from "world", which MuJoCo takes for the world and not for a body.

    The link that a floating joint hangs from becomes the world. A link "world" that has a collision
    shape becomes a fixed base.
    """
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


def _end_of(joint: ET.Element, end: str, links: set[str | None]) -> str:
    """Return the name of a joint's "parent" or "child" link, or raise if it is unknown."""
    element = joint.find(end)
    link = None if element is None else element.get("link")
    if link is None or link not in links:
        raise ValueError(f"the {end} of joint {joint.get('name')!r} is the unknown link {link!r}")
    return link


def _set_compiler(robot: ET.Element) -> None:
    """Have MuJoCo keep visuals and fixed links, and drop `meshdir`, as meshes are found here."""
    compiler = ensure_child(ensure_child(robot, "mujoco"), "compiler")
    compiler.attrib.update(discardvisual="false", fusestatic="false", strippath="false")
    compiler.attrib.pop("meshdir", "")


def _to_spec(robot: ET.Element) -> mujoco.MjSpec:
    """Parse the document with MuJoCo, and have an error name its link or joint.

    Each of those gets a line of its own, so that the line of an error tells which it is.
    """
    lines = ["<robot>", *(ET.tostring(element, "unicode") for element in robot), "</robot>"]
    try:
        return mujoco.MjSpec.from_string("\n".join(lines))
    except ValueError as error:

        def name(match: re.Match[str]) -> str:
            index = int(match[1]) - 2
            known = 0 <= index < len(robot)
            return f" in {robot[index].tag} {robot[index].get('name')!r}" if known else ""

        raise ValueError(re.sub(r", line (\d+)", name, str(error))) from None
