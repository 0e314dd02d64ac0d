"""The Panda and the UR5 of the package example-robot-data."""

import re
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path

import mujoco
import numpy as np

import simstate as ss

FILES = {"panda": "panda_description/urdf/panda.urdf", "ur5": "ur_description/urdf/ur5_robot.urdf"}
HOMES = {
    "panda": [0, 0.39, 0, -1.96, 0, 2.36, 0.785, 0.04, 0.04],
    "ur5": [0, -1.57, 1.57, -1.57, -1.57, 0],
}
TOOLS = {"panda": "panda_hand_tcp", "ur5": "tool0"}
ARMS = {"panda": "panda_joint.*", "ur5": ".*"}
GAINS = {"kp": 1000, "kd": 100, "force_limit": 100}  # ManiSkill's
DOWN = [0, 1, 0, 0]
_folder = tempfile.TemporaryDirectory()


def installed(name):
    robots = "cmeel.prefix/share/example-robot-data/robots/"
    return Path(metadata.distribution("example-robot-data").locate_file(robots + FILES[name]))


@cache
def unseen(name):
    """The same file without its visuals, which take a second to read."""
    text = re.sub(r"<visual>.*?</visual>", "", installed(name).read_text(), flags=re.S)
    path = Path(_folder.name, f"{name}.urdf")
    path.write_text(text.replace("package://example-robot-data", str(installed(name).parents[3])))
    return path


def add(builder, name, **options):
    options = {"default_qpos": HOMES[name], "gravity_compensation": True, **options}
    return builder.add_articulation(name, unseen(name), **options)


def tool_poses(name, qpos):
    """The tool's pose in the root's frame for each row, from MuJoCo's own reading of the file."""
    model = _kinematic_model(name)
    data, poses = mujoco.MjData(model), []
    for row in qpos.cpu().numpy():
        data.qpos = row
        mujoco.mj_kinematics(model, data)
        poses.append(np.append(data.body(TOOLS[name]).xpos, data.body(TOOLS[name]).xquat))
    return ss.Pose.from_raw(np.array(poses, np.float32))


@cache
def _kinematic_model(name):
    text = re.sub(r"<collision>.*?</collision>", "", unseen(name).read_text(), flags=re.S)
    spec = mujoco.MjSpec.from_string(text)
    spec.compiler.fusestatic = False
    return spec.compile()
