"""Reads the numbers in a URDF's attributes, and the rotation of an origin."""

import math
import xml.etree.ElementTree as ET

import mujoco
import numpy as np

_MOST_DISAGREEMENT = 1e-2  # rad, between two forms of a rotation that were rounded


def numbers(
    owner: ET.Element, element: ET.Element, key: str, count: int, *, finite: bool = True
) -> list[float]:
    """Zeros if the attribute is left out. `owner` is the link or joint that an error names."""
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
    return numbers(owner, element, key, 1, finite=finite)[0]


def convert_quaternions(owner: ET.Element) -> None:
    """Restates each `quat_xyzw` in a link or joint as `rpy`, which is all that MuJoCo reads."""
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


def _to_rpy(quat: np.ndarray) -> tuple[float, float, float]:
    """Roll is read after the yaw is undone, so it is also right at a pitch of a quarter turn."""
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
