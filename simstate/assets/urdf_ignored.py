"""Lists what a URDF says about its physics that the import does not apply.

What only concerns a controller, a sensor or another engine's solver is passed over, since most
files have some.
"""

import difflib
import xml.etree.ElementTree as ET

from simstate.assets.repairs import Repairs

# The children and the attributes that are read, of the elements where a slip changes the physics.
_CHILDREN = {
    "robot": ("link", "joint"),
    "link": ("inertial", "collision"),
    "inertial": ("origin", "mass", "inertia"),
    "collision": ("origin", "geometry"),
    "joint": ("origin", "axis", "limit", "dynamics", "mimic"),
}
_ATTRIBUTES = {
    "inertia": ("ixx", "iyy", "izz", "ixy", "ixz", "iyz"),
    "limit": ("lower", "upper", "effort"),
    "dynamics": ("damping", "friction"),
    "mimic": ("joint", "multiplier", "offset"),
    "mesh": ("filename", "scale"),
}
_OF_ORIGIN = ("xyz", "rpy", "quat_xyzw")
_OF_MUJOCO = ("compiler", "option", "size", "visual", "statistic", "asset")
_SPRINGS = ("stiffness", "spring_stiffness", "springStiffness", "armature")
_LOOPS = ("loop_joint", "constraint", "drake:ball_constraint", "drake:linear_bushing_rpy")
_FRICTIONS = ("lateral_friction", "mu", "mu1", "mu2")
_IGNORED = "what the import does not read was ignored"


def list_ignored(robot: ET.Element, repairs: Repairs) -> None:
    for tag in _misspelt(robot):
        repairs.add(_IGNORED, f"<{tag}>")
    for element in robot.findall("mujoco/*"):
        if element.tag not in _OF_MUJOCO:
            repairs.add(_IGNORED, f"<{element.tag}> in <mujoco>")
    for element in (*(x for x in robot if x.tag in _LOOPS), *robot.findall("gazebo/joint[child]")):
        repairs.add("a joint that closes a loop was ignored", element.get("name", element.tag))
    for owner in (*robot.findall("link"), *robot.findall("joint")):
        for what in _unread(owner):
            repairs.add(_IGNORED, f"{what} of {owner.get('name')}")
    for joint in robot.findall("joint[limit]"):
        moves = joint.get("type") != "fixed" and joint.find("mimic") is None
        if moves and _value(joint.findall("limit")[0].get("effort")) == 0:
            repairs.add("an effort of 0 was taken for no force limit", joint.get("name", ""))
    for link in robot.findall("link[collision]"):
        frictions = (x.get("value", x.text) for x in link.iter() if x.tag in _FRICTIONS)
        if any(_value(text) not in (None, 1) for text in frictions):
            repairs.add("the friction in a link was ignored, and is 1", link.get("name", ""))


def _unread(owner: ET.Element) -> list[str]:
    """Describes what is misspelt or unsupported in a link or joint, outside its visuals."""
    read = (child for child in owner if child.tag in _CHILDREN[owner.tag])
    found = []
    for element in (owner, *(each for child in read for each in child.iter())):
        found += [f"<{tag}>" for tag in _misspelt(element)]
        for key, text in element.attrib.items():
            if (
                (element.tag == "origin" and key not in _OF_ORIGIN)
                or (element.tag == "dynamics" and key in _SPRINGS and _value(text))
                or _resembles(key, _ATTRIBUTES.get(element.tag, ()))
            ):
                found.append(f"{element.tag} {key}=")
    return found


def _misspelt(element: ET.Element) -> list[str]:
    return [x.tag for x in element if _resembles(x.tag, _CHILDREN.get(element.tag, ()))]


def _resembles(name: str, known: tuple[str, ...]) -> bool:
    return name not in known and bool(difflib.get_close_matches(name.lower(), known, cutoff=0.8))


def _value(text: str | None) -> float | None:
    try:
        return float(text or "")
    except ValueError:
        return None
