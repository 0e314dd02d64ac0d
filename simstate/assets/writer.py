"""Turns a spec of attached models into MJCF text that compiles to the same model."""

import xml.etree.ElementTree as ET

import mujoco
import numpy as np

from simstate.assets.editing import quietly

# The gains with which an actuator's `input` only says what its control stands for.
_PLAIN_GAINS = (mujoco.mjtGain.mjGAIN_FIXED.value, mujoco.mjtGain.mjGAIN_AFFINE.value)


def mjcf_text(spec: mujoco.MjSpec, model: mujoco.MjModel) -> str:
    """Return a spec's MJCF with every digit of its numbers. `model` is the spec compiled.

    What only recent releases of MuJoCo can parse is left out where that changes no step.
    """
    _prepare(spec, model)
    with quietly():
        root = ET.fromstring(spec.to_xml())
    needless = [("general", "inheritrange"), ("texture", "embed")]
    if np.isin(model.actuator_gaintype, _PLAIN_GAINS).all():
        needless.append(("general", "input"))
    for tag, attribute in needless:
        for element in root.iter(tag):
            element.attrib.pop(attribute, None)
    _drop_idle_frames(root)
    ET.indent(root)
    text = ET.tostring(root, encoding="unicode") + "\n"
    parsed = mujoco.MjSpec.from_string(text)  # or a file that cannot be opened is found too late
    for kind in ("bodies", "joints", "actuators"):
        if [x.name for x in getattr(parsed, kind)] != [x.name for x in getattr(spec, kind)]:
            raise ValueError(f"MJCF cannot keep the order of the model's {kind}; use to_mujoco")
    return text


def place_body(body: mujoco.MjsBody, position: np.ndarray, quaternion: np.ndarray) -> None:
    """Give a spec's body a pose in its parent's frame, whatever `<frame>` it was in."""
    if body.frame is not None:
        body.set_frame(body.parent.add_frame())
    body.pos = position
    body.quat = quaternion
    body.alt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT


def _prepare(spec: mujoco.MjSpec, model: mujoco.MjModel) -> None:
    """Avoid all that MuJoCo's writer would change."""
    spec.compiler.savecompiled = False  # which would round
    # It writes the bodies of one frame together, which would change the order of `qpos`.
    for body in (x for x in spec.bodies if x.frame is not None):
        place_body(body, model.body(body.name).pos, model.body(body.name).quat)
    # It writes the default classes of attached models as if they had the spec's unit of angle.
    spec.compiler.degree = any(x.compiler.degree for x in spec.joints if x.range.any())
    for sensor in (x for x in spec.sensors if x.objtype == mujoco.mjtObj.mjOBJ_UNKNOWN):
        sensor.objname = ""  # attaching gave it a prefix, which the parser refuses
    for index, actuator in enumerate(spec.actuators):
        if actuator.inheritrange:
            actuator.inheritrange = 0
            actuator.ctrlrange = model.actuator_ctrlrange[model.actuator_ctrladr[index]]
            actuator.actrange = model.actuator_actrange[index]


def _drop_idle_frames(parent: ET.Element) -> None:
    """Put the content of each frame that does nothing in its place."""
    children: list[ET.Element] = []
    for child in parent:
        _drop_idle_frames(child)
        is_idle = child.tag == "frame" and not (child.attrib and len(child))
        children += list(child) if is_idle and "name" not in child.attrib else [child]
    parent[:] = children
