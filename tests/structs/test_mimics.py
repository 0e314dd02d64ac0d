"""Setters move a mimic joint and its leader together."""

from contextlib import nullcontext

import mujoco
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import assert_close, assert_same_bits, no_host_sync

BODIES = "".join(
    f'<body pos="{i} 0 0"><joint name="{name}" {more}/><geom size="0.1"/></body>'
    for i, (name, more) in enumerate(
        {"ball": 'type="ball"', "c": "", "a": 'ref="0.5"', "b": 'type="slide"', "free": ""}.items()
    )
)
# So b = 0.1 - 2 (a - 0.5), and c = 0.3 + b / 2.
GEARS = f"""<mujoco><compiler angle="radian"/><option gravity="0 0 0"/>
<worldbody>{BODIES}</worldbody>
<equality><joint joint1="c" joint2="b" polycoef="0.3 0.5 0 0 0"/>
<joint joint1="b" joint2="a" polycoef="0.1 -2 0 0 0"/></equality></mujoco>"""


def build(**options):
    builder = ss.SceneBuilder()
    robot = builder.add_articulation("gears", mujoco.MjSpec.from_string(GEARS))
    return robot, builder.build(4, **{"device": "cpu", **options})


def chain(a):
    b = 0.1 - 2 * (np.asarray(a) - 0.5)
    return np.stack([a, b, 0.3 + b / 2], axis=-1)


@pytest.mark.parametrize("selection", ["mask", "rows of the mask", "env_ids", "only"])
def test_followers_move_in_the_selected_envs_alone(device, backend, selection):
    robot, scene = build(device=device, backend=backend)
    robot.set_qpos(torch.full((7 + 1,), torch.nan), env_ids=2)
    before, mask = robot.qpos, torch.tensor([False, True, False, True], device=device)
    values = torch.tensor([[9, 9], [1, 0.25], [9, 9], [2, -0.75]], device=device)
    value, chosen = {
        "mask": (values, {"mask": mask}),
        "rows of the mask": (values[mask], {"mask": mask}),
        "env_ids": (values[[3, 1]], {"env_ids": [3, 1]}),
        "only": (values, {}),
    }[selection]
    with nullcontext() if chosen else scene.only(mask):
        robot.set_qpos(value, joints=["free", "a"], **chosen)
    assert_close(robot.get_qpos(["a", "b", "c"])[mask], chain([0.25, -0.75]))
    assert_close(robot.get_qpos("free")[mask], [[1], [2]])
    assert_same_bits(robot.qpos[~mask], before[~mask])


@pytest.mark.parametrize("joint", ["a", "b", "c"])
def test_any_joint_of_a_chain_moves_the_others_so_that_no_step_jerks(joint):
    robot, scene = build()
    column, speeds = "abc".index(joint), [0.5, -1, -0.5]
    robot.set_qpos([chain(0.9)[column]], joints=joint)
    robot.set_qvel([speeds[column]], joints=joint)
    assert_close(robot.get_qpos(["a", "b", "c"]), chain(0.9))
    scene.step(2)
    assert_close(robot.get_qvel(["a", "b", "c"]), speeds)


def test_a_follower_that_is_given_keeps_its_value():
    robot, _ = build()
    robot.set_qpos([0.2, 0.4], joints=["a", "b"])
    assert_close(robot.get_qpos(["a", "b", "c"]), [0.2, 0.4, 0.5])
    robot.set_qpos([1, 0, 0, 0, 4, 5, 6, 7])
    assert_close(robot.qpos, [1, 0, 0, 0, 4, 5, 6, 7])


def test_writing_a_leader_back_or_a_bad_value_changes_nothing():
    robot, scene = build()
    scene.step(3)  # it starts away from its constraints
    before = robot.qpos, robot.qvel
    robot.set_qpos(robot.get_qpos("a"), joints="a")
    robot.set_qvel(robot.get_qvel("a"), joints="a")
    with pytest.raises(ValueError, match="quaternion that is not zero"):
        robot.set_qpos([0, 0, 0, 0, 1], joints=["ball", "a"])
    assert_same_bits((robot.qpos, robot.qvel), before)


@pytest.mark.cuda
def test_followers_move_inside_a_graph(backend):
    robot, _ = build(device="cuda", backend=backend)
    value, mask = torch.zeros(4, 1, device="cuda"), torch.ones(4, dtype=torch.bool, device="cuda")
    robot.set_qpos(value, joints="a", mask=mask)
    with no_host_sync():
        robot.set_qpos(value, joints="a", mask=mask)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        robot.set_qpos(value, joints="a", mask=mask)
    value.fill_(0.75)
    mask[0] = False
    graph.replay()
    assert_close(robot.get_qpos(["a", "b", "c"]), chain([0, 0.75, 0.75, 0.75]))
