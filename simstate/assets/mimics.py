"""Finds the joints that follow others: URDF's mimic joints, and MJCF's linear joint equalities."""

import mujoco

from simstate.structs.mimics import Mimic


def read_mimics(model: mujoco.MjModel) -> dict[str, Mimic]:
    mimics = {}
    for each in map(model.equality, range(model.neq)):
        couples_joints = each.type[0] == mujoco.mjtEq.mjEQ_JOINT and each.obj2id[0] >= 0
        if couples_joints and each.active0[0] and not each.data[2:5].any():
            joint = model.joint(each.obj1id[0])
            leader = model.joint(each.obj2id[0])
            offset = joint.qpos0[0] + each.data[0] - each.data[1] * leader.qpos0[0]
            mimics[joint.name] = Mimic(leader.name, float(offset), float(each.data[1]))
    return mimics
