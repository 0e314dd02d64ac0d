"""Servos, their gains, and selections by pattern."""

import math

import mujoco
import pytest
import torch

import simstate as ss
from helpers import CRANE_WEIGHT, MODELS, assert_close, assert_same_bits, build_yard


def servo_yard(num_envs, **options):
    """The yard's sizes, so its kernels, but with servos added after both robots."""
    builder = ss.SceneBuilder()
    builder.add_ground()
    crane = builder.add_articulation("crane", MODELS / "crane.xml", actuators=False)
    builder.add_box("box", 0.05, pose=ss.Pose([0, 0, 0.05]))
    crawler = builder.add_articulation("crawler", MODELS / "crawler.xml")
    builder.add_position_servos(crane, "lift", kp=200, kd=40, force_limit=50)
    builder.add_velocity_servos(crane, "swing", kd=5, armature=0.1)
    builder.enable("gains", [crane, crawler])
    return crane, crawler, builder.build(num_envs, **options)


def test_a_servo_settles_where_its_gain_says(setup):
    crane, crawler, scene = servo_yard(4, **setup)
    assert crane.actuator_names == ["lift", "swing"] and crawler.ctrl.shape == (4, 2)
    crane.set_ctrl([0.3, 1])
    crane.set_kp([[400], [1000]], actuators="lift", env_ids=[1, 2])
    crane.set_kd([80, 0.05], env_ids=2)
    assert_close(crane.kp, [[200, 0], [400, 0], [1000, 0], [200, 0]])
    scene.step()
    assert_close(crane.actuator_forces, [[50, 5], [50, 5], [50, 0.05], [50, 5]])
    assert not crawler.actuator_forces.any()
    scene.step(500)
    assert_close(crane.qpos[:, 0], 0.3 - CRANE_WEIGHT / crane.kp[:, 0], atol=1e-3)
    assert_close(crane.actuator_forces[:, 0], CRANE_WEIGHT, atol=0.1)
    assert_close(crane.qvel[[0, 1, 3], 1], 5 / 5.05, atol=0.01)  # against the joint's damping
    assert crane.qvel[2, 1] < 0.5
    scene.reset(env_ids=2)
    assert_close(crane.kd[2], [40, 5])
    assert crane.actuator_forces.any(dim=1).tolist() == [True, True, False, True]


def test_only_servos_have_gains():
    crane, crawler, _ = servo_yard(1, device="cpu")
    with pytest.raises(ValueError, match="only position servos.*'crane/swing'"):
        crane.set_kp([1, 1])
    with pytest.raises(ValueError, match="only position and velocity servos.*'crawler/knee'"):
        crawler.set_kd([1, 1])
    with pytest.raises(ValueError, match="crane.kd must be finite and not negative, got -1"):
        crane.set_kd([1, -1])


def test_a_files_own_servo_takes_gains_and_its_defaults_stay_out_of_added_ones():
    builder = ss.SceneBuilder()
    robot = builder.add_articulation("robot", MODELS / "kitchen_sink" / "scene.xml", keyframe=0)
    names = builder.add_position_servos(robot, kp=[1, 2], kd=0, force_limit=math.inf)
    assert names == ["shoulder", "elbow"]  # not the ball joint, nor the one that follows
    assert builder.add_velocity_servos(robot, "elbow", kd=4) == ["elbow_velocity"]
    builder.enable("gains", robot)
    scene = builder.build(1, device="cpu")
    assert_close(robot.ctrl, [0.3, 0.5, 0.3, 0.2, 0])
    robot.set_ctrl(robot.ctrl + torch.tensor([0.5, 0, 10, 10, 10]))
    robot.set_kp([60], actuators="lift")
    scene.step()
    assert_close(robot.actuator_forces, [30, 0.5, 10, 20, 40])


def test_a_force_limit_replaces_the_joints_own():
    spec = mujoco.MjSpec.from_file(str(MODELS / "crane.xml"))
    spec.joint("lift").actfrcrange = [-1, 1]
    builder = ss.SceneBuilder()
    crane = builder.add_articulation("crane", spec, actuators=False)
    builder.add_position_servos(crane, "lift", kp=2000, kd=100, force_limit=100)
    builder.build(1, device="cpu").step(200)
    assert_close(crane.qpos[0, 0], -CRANE_WEIGHT / 2000, atol=1e-4)


@pytest.mark.parametrize(
    ("joints", "options", "error", "message"),
    [
        ("elbow", {}, ValueError, "no joint 'elbow'; its joints are: lift, swing, swivel"),
        (".*_hip", {}, ValueError, r"'\.\*_hip'.*matches none"),
        ("*ing", {}, ValueError, "regular expression"),
        ("swivel", {}, ValueError, "ball joint"),
        ("swiv.*", {}, ValueError, "no joint.*that a servo can drive"),
        ("lift", {}, ValueError, "already has a position servo"),
        ("swing", {"kp": -1}, ValueError, "kp must be finite and positive"),
        ("swing", {"kp": None}, TypeError, "kp"),
        ("swing", {"kd": [1, 2]}, ValueError, "one for each of the 1 joints"),
        ("swing", {"force_limit": 0}, ValueError, "force_limit"),
    ],
)
def test_bad_servos(joints, options, error, message):
    builder = ss.SceneBuilder()
    crane = builder.add_articulation("crane", MODELS / "crane.xml", actuators=False)
    builder.add_position_servos(crane, "lift", kp=1, kd=1)
    with pytest.raises(error, match=message):
        builder.add_position_servos(crane, joints, **{"kp": 1, "kd": 1, **options})
    with pytest.raises(ValueError, match="not added to this builder"):
        ss.SceneBuilder().add_position_servos(crane, kp=1, kd=1)
    builder.build(1, device="cpu")
    assert crane.actuator_names == ["lift"] and crane.ctrl.shape == (1, 1)


def test_patterns_select_in_the_order_given(backend):
    crane = build_yard(2, device="cpu", backend=backend).crane
    assert crane.find_joints(["sw.*", "lift"]) == ["swing", "swivel", "lift"]
    assert crane.find_links("b.*") == [crane.links_map["base"], crane.links_map["boom"]]
    crane.set_qvel([1, 2, 3, 4, 5], joints=["sw.*", "lift"], env_ids=1)
    assert crane.qvel.tolist() == [[0] * 5, [5, 1, 2, 3, 4]]
    assert_same_bits(crane.get_qvel("sw.*"), crane.qvel[:, 1:])
    assert_same_bits(crane.get_qpos(["swivel", "lift"]), crane.qpos[:, [2, 3, 4, 5, 0]])
    with pytest.raises(ValueError, match="'swing' is repeated"):
        crane.get_qpos(["swing", "sw.*"])
    with pytest.raises(ValueError, match="no joint 'swi'"):
        crane.get_qpos("swi")


def test_a_small_force_limit_leaves_the_joints_own_on_other_actuators():
    spec = mujoco.MjSpec.from_file(str(MODELS / "crane.xml"))
    spec.joint("lift").actfrcrange = [-CRANE_WEIGHT, CRANE_WEIGHT]
    builder = ss.SceneBuilder()
    crane = builder.add_articulation("crane", spec)
    builder.add_velocity_servos(crane, "lift", kd=1, force_limit=0.5)
    scene = builder.build(1, device="cpu")
    crane.set_ctrl([1000], actuators="hoist")
    scene.step(10)
    assert_close(crane.qvel, 0)
    with pytest.raises(ValueError, match="no actuator 'elbow'"):
        crane.set_ctrl([1], actuators="elbow")


def test_a_robot_without_actuators_says_how_to_get_some():
    builder = ss.SceneBuilder()
    crane = builder.add_articulation("crane", MODELS / "crane.xml", actuators=False)
    builder.build(1, device="cpu")
    with pytest.raises(ValueError, match="actuators are: none; add_position_servos"):
        crane.set_ctrl([1, 2])
