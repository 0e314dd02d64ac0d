"""Joints that follow others: URDF's mimic joints, and MJCF's linear joint equalities."""

from dataclasses import dataclass

import mujoco
import numpy as np


@dataclass(frozen=True)
class Mimic:
    """A joint at `offset + multiplier * leader`."""

    leader: str
    offset: float
    multiplier: float


def read_mimics(model: mujoco.MjModel) -> dict[str, Mimic]:
    mimics = {}
    for each in map(model.equality, range(model.neq)):
        couples_joints = each.type[0] == mujoco.mjtEq.mjEQ_JOINT and each.obj2id[0] >= 0
        if couples_joints and each.active0[0] and not each.data[2:5].any():
            joint, leader = model.joint(each.obj1id[0]), model.joint(each.obj2id[0])
            offset = joint.qpos0[0] + each.data[0] - each.data[1] * leader.qpos0[0]
            mimics[joint.name] = Mimic(leader.name, float(offset), float(each.data[1]))
    return mimics


def with_coupled_joints(
    qpos: dict[str, np.ndarray], mimics: dict[str, Mimic]
) -> dict[str, np.ndarray]:
    """`qpos`, and every other joint that those in it settle."""
    qpos = dict(qpos)
    for _ in mimics:  # a leader may itself follow
        for joint, mimic in mimics.items():
            if mimic.leader in qpos:
                qpos.setdefault(joint, mimic.offset + mimic.multiplier * qpos[mimic.leader])
            elif joint in qpos and mimic.multiplier:
                qpos[mimic.leader] = (qpos[joint] - mimic.offset) / mimic.multiplier
    return qpos
