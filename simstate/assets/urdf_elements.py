"""Reads the values in a URDF's elements, and reports the physics that the import does not read."""

import difflib
import math
import xml.etree.ElementTree as ET

import mujoco
import numpy as np

from simstate.assets.repairs import Repairs

_MOST_DISAGREEMENT = 1e-2  # rad, between two forms of a rotation that were rounded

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
_ORIGIN_ATTRIBUTES = ("xyz", "rpy", "quat_xyzw")
_MUJOCO_SECTIONS = ("compiler", "option", "size", "visual", "statistic", "asset")
_SPRINGS = ("stiffness", "spring_stiffness", "springStiffness", "armature")
_LOOPS = ("loop_joint", "constraint", "drake:ball_constraint", "drake:linear_bushing_rpy")
_FRICTIONS = ("lateral_friction", "mu", "mu1", "mu2")
_IGNORED = "what the import does not read was ignored"


def numbers(
    owner: ET.Element, element: ET.Element, key: str, count: int, *, finite: bool = True
) -> list[float]:
    """Return the `count` numbers in an attribute, or zeros if it is left out.

    `owner` is the link or joint that an error names. With `finite`, infinities are refused.
    """
    text = element.get(key, "0 " * count)
    try:
        values = [float(word) for word in text.split()]
    except ValueError:
        values = []
    if len(values) != count or any(math.isnan(x) or (finite and math.isinf(x)) for x in values):
        wanted = "a number" if count == 1 else f"{count} numbers"
        raise ValueError(f"{_label(owner)} has {element.tag} {key}={text!r}, not {wanted}")
    return values


def number(owner: ET.Element, element: ET.Element, key: str, *, finite: bool = True) -> float:
    """Return the one number in an attribute, as `numbers` does."""
    return numbers(owner, element, key, 1, finite=finite)[0]


def convert_quaternions(owner: ET.Element) -> None:
    """Restate each `quat_xyzw` in a link or joint as `rpy`, which is all that MuJoCo reads."""
    for origin in owner.iterfind(".//origin[@quat_xyzw]"):
        quat = np.roll(numbers(owner, origin, "quat_xyzw", 4), 1)
        if not quat.any():
            raise ValueError(f"{_label(owner)} has a quat_xyzw of zeros, which is no rotation")
        quat /= np.linalg.norm(quat)
        if "rpy" not in origin.attrib:
            origin.set("rpy", " ".join(map(repr, _to_rpy(quat))))
            continue
        stated = np.zeros(4)
        mujoco.mju_euler2Quat(stated, np.array(numbers(owner, origin, "rpy", 3)), "XYZ")
        if abs(stated @ quat) < math.cos(_MOST_DISAGREEMENT / 2):
            raise ValueError(
                f"{_label(owner)} has an origin whose rpy and quat_xyzw disagree; remove one"
            )


def report_ignored(robot: ET.Element, repairs: Repairs) -> None:
    """Add to `repairs` what a URDF says about its physics that the import does not apply.

    What only concerns a controller, a sensor or another engine's solver is passed over, since most
    files have some.
    """
    for tag in _misspelt(robot):
        repairs.add(_IGNORED, f"<{tag}>")
    for element in robot.findall("mujoco/*"):
        if element.tag not in _MUJOCO_SECTIONS:
            repairs.add(_IGNORED, f"<{element.tag}> in <mujoco>")
    for element in (*(x for x in robot if x.tag in _LOOPS), *robot.findall("gazebo/joint[child]")):
        repairs.add("a joint that closes a loop was ignored", element.get("name", element.tag))
    for owner in (*robot.findall("link"), *robot.findall("joint")):
        for what in _unread(owner):
            repairs.add(_IGNORED, f"{what} of {owner.get('name')}")
    for joint in robot.findall("joint[limit]"):
        moves = joint.get("type") != "fixed" and joint.find("mimic") is None
        if moves and _float_or_none(joint.findall("limit")[0].get("effort")) == 0:
            repairs.add("an effort of 0 was taken for no force limit", joint.get("name", ""))
    for link in robot.findall("link[collision]"):
        frictions = (x.get("value", x.text) for x in link.iter() if x.tag in _FRICTIONS)
        if any(_float_or_none(text) not in (None, 1) for text in frictions):
            repairs.add("the friction in a link was ignored, and is 1", link.get("name", ""))


def _to_rpy(quat: np.ndarray) -> tuple[float, float, float]:
    """Return the roll, pitch and yaw of a wxyz quaternion, in radians.

    Roll is read after the yaw is undone, so it is also right at a pitch of a quarter turn.
    """
    matrix = np.zeros((3, 3))
    mujoco.mju_quat2Mat(matrix.reshape(9), quat)
    yaw = math.atan2(matrix[1, 0], matrix[0, 0])
    cos = math.cos(yaw)
    sin = math.sin(yaw)
    x = cos * matrix[0] + sin * matrix[1]
    y = cos * matrix[1] - sin * matrix[0]
    return math.atan2(-y[2], y[1]), math.atan2(-matrix[2, 0], x[0]), yaw


def _label(owner: ET.Element) -> str:
    return f"{owner.tag} {owner.get('name')!r}"


def _unread(owner: ET.Element) -> list[str]:
    """Describe what is misspelt or unsupported in a link or joint, outside its visuals."""
    read = (child for child in owner if child.tag in _CHILDREN[owner.tag])
    found = []
    for element in (owner, *(each for child in read for each in child.iter())):
        found += [f"<{tag}>" for tag in _misspelt(element)]
        for key, text in element.attrib.items():
            if (
                (element.tag == "origin" and key not in _ORIGIN_ATTRIBUTES)
                or (element.tag == "dynamics" and key in _SPRINGS and _float_or_none(text))
                or _resembles(key, _ATTRIBUTES.get(element.tag, ()))
            ):
                found.append(f"{element.tag} {key}=")
    return found


def _misspelt(element: ET.Element) -> list[str]:
    """Return the tags of an element's children that nearly match one which is read."""
    return [x.tag for x in element if _resembles(x.tag, _CHILDREN.get(element.tag, ()))]


def _resembles(name: str, known: tuple[str, ...]) -> bool:
    return name not in known and bool(difflib.get_close_matches(name.lower(), known, cutoff=0.8))


def _float_or_none(text: str | None) -> float | None:
    try:
        return float(text or "")
    except ValueError:
        return None
