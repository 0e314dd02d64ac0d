"""Applies the limits and mimics of a URDF's joints that MuJoCo's parser would refuse or drop."""

import math
import xml.etree.ElementTree as ET

import mujoco

from simstate.assets.repairs import Repairs
from simstate.assets.urdf_elements import number

LIMITED = ("revolute", "prismatic")
_ONE_AXIS = (*LIMITED, "continuous")


def repair_joints(robot: ET.Element, repairs: Repairs) -> dict[str, float]:
    """Rewrite the limits and mimics of a URDF's joints, so that MuJoCo's parser takes them.

    Returns:
        The position of each joint that has no room to move, for `constrain_joints`.
    """
    joints = {joint.get("name", ""): joint for joint in robot.findall("joint")}
    held = {}
    for name, joint in joints.items():
        by_mimic = _repair_mimic(joint, joints, repairs)
        by_limits = _repair_limits(joint, repairs)
        if (position := by_limits if by_mimic is None else by_mimic) is not None:
            held[name] = position
            _remove_bounds(joint)
    return held


def constrain_joints(spec: mujoco.MjSpec, held: dict[str, float]) -> None:
    """Hold each joint in `held` at its position by an equality, and stiffen all equalities.

    A held joint stays a joint, so that `qpos` has a column for each that the file lets move.
    """
    for name, position in held.items():
        equality = spec.add_equality(type=mujoco.mjtEq.mjEQ_JOINT, name1=name)
        equality.objtype = mujoco.mjtObj.mjOBJ_JOINT
        equality.data[:5] = [position, 0, 0, 0, 0]
    for equality in spec.equalities:  # a gear or a stop is stiffer than MuJoCo's default constraint
        equality.solref = [0.005, 1]
        equality.solimp[:2] = [0.99, 0.999]


def bounds(joint: ET.Element) -> tuple[float, float] | None:
    """Return the lower and upper limit of a revolute or prismatic joint, each 0 by default.

    Any other joint, or one without a `<limit>`, gives `None`.
    """
    if joint.get("type") not in LIMITED or (limit := joint.find("limit")) is None:
        return None
    return number(joint, limit, "lower", finite=False), number(joint, limit, "upper", finite=False)


def velocity_limit(robot: ET.Element, name: str) -> float:
    """Return the `velocity` of a joint's `<limit>`, or infinity unless that is positive."""
    for joint in robot.findall("joint"):
        if joint.get("name") == name and (limit := joint.find("limit")) is not None:
            velocity = number(joint, limit, "velocity", finite=False)
            return velocity if velocity > 0 else math.inf
    return math.inf


def _repair_mimic(
    joint: ET.Element, joints: dict[str, ET.Element], repairs: Repairs
) -> float | None:
    """Remove a joint's mimic unless it couples two joints of one axis each.

    Returns:
        The mimic's offset if its leader is fixed, which is where the joint is held, or else `None`.
    """
    if (mimic := joint.find("mimic")) is None:
        return None
    name = joint.get("name", "")
    kind = joint.get("type")
    leader = mimic.get("joint", "")
    if kind != "fixed" and leader not in joints:
        raise ValueError(f"joint {name!r} mimics the unknown joint {leader!r}")
    if kind in _ONE_AXIS and joints[leader].get("type") in _ONE_AXIS:
        return None
    joint[:] = [element for element in joint if element.tag != "mimic"]
    if kind in _ONE_AXIS and joints[leader].get("type") == "fixed":
        repairs.add("a joint that mimics a fixed one is held at its offset", name)
        return number(joint, mimic, "offset")
    if kind != "fixed":
        repairs.add("a mimic was dropped, since it or its leader has several axes", name)
    return None


def _repair_limits(joint: ET.Element, repairs: Repairs) -> float | None:
    """Check and complete a joint's limits, and return its position if they hold it in place."""
    name = joint.get("name", "")
    kind = joint.get("type")
    limit = joint.find("limit")
    if limit is None:
        if kind in LIMITED and joint.find("mimic") is None:
            repairs.add("a revolute or prismatic joint with no <limit> is unlimited", name)
        return None
    if {"lower", "upper"} & limit.attrib.keys():  # the other defaults to zero
        limit.attrib = {"lower": "0", "upper": "0", **limit.attrib}
    if kind == "planar":
        repairs.add("the <limit> of a planar joint applies only to its first axis", name)
    if (found := bounds(joint)) is None:
        return None
    lower, upper = found
    if lower > upper:
        raise ValueError(
            f"joint {name!r} has a lower limit of {lower:g}, above its upper limit of {upper:g}; "
            "swap them"
        )
    if lower < upper:
        return None
    if joint.find("mimic") is not None:  # or it would lock its leader too
        repairs.add("a mimic joint follows its leader, though its limits leave no room", name)
        return None
    if lower == 0:
        repairs.add(
            "a joint whose limits are both 0 or left out is held at 0 "
            "(to free it, give it limits or make it continuous)",
            name,
        )
    return lower


def _remove_bounds(joint: ET.Element) -> None:
    for limit in joint.findall("limit"):
        limit.attrib = {k: x for k, x in limit.attrib.items() if k not in ("lower", "upper")}
