"""Motors, speed limits, delays and numbers by pattern, against their equations."""

import math

import numpy as np
import pytest
import torch

import simstate as ss
from helpers import assert_close, assert_same_bits

INERTIA = 0.02
WHEELS = ("left_hip", "left_knee", "right_knee")


@pytest.fixture
def wheels(tmp_path):
    """Makes a builder with three wheels on one stand, whose URDF allows 10 N m and 5 rad/s."""

    def add(limit='effort="10" velocity="5"', inertia=INERTIA):
        moments = " ".join(
            f'i{x}="{inertia * (x[0] == x[1])}"' for x in ["xx", "yy", "zz", "xy", "xz", "yz"]
        )
        parts = "".join(
            f'<link name="{name}"><inertial><mass value="1"/><inertia {moments}/></inertial></link>'
            f'<joint name="{name}" type="continuous"><parent link="stand"/><child link="{name}"/>'
            f"<limit {limit}/></joint>"
            for name in WHEELS
        )
        path = tmp_path / "wheels.urdf"
        path.write_text(f'<robot name="wheels"><link name="stand"/>{parts}</robot>')
        builder = ss.SceneBuilder()
        return builder, builder.add_articulation("robot", path, default_qpos=[0.3, 0, 0])

    return add


def dc_motor(asked, speed, limit, stall, top):
    most = np.clip(stall * (1 - speed / top), -limit, limit)
    least = np.clip(stall * (-1 - speed / top), -limit, limit)
    return np.clip(asked, least, most)


def test_forces_follow_a_dc_motors_line(wheels, physics):
    builder, robot = wheels()
    builder.add_position_servos(robot, "left_hip", kp=20, kd=0.5)
    builder.add_velocity_servos(robot, "left_knee", kd=2, velocity_limit=8, stall_force=25)
    builder.add_motors(robot, "right_knee", force_limit=6)
    builder.enable(["gains", "force_limit"], robot)
    scene = builder.build(200, **physics)
    assert_close(robot.ctrl, [0.3, 0, 0])
    assert_close(robot.kp, [20, 0, 0])
    assert_close(robot.force_limit, [10, 10, 6])
    random = np.random.default_rng(0)
    qpos, qvel, ctrl = random.uniform(-1, 1, (3, 200, 3)) * np.array([1, 12, 1])[:, None, None]
    ctrl *= [1, 10, 10]
    scale = np.where(np.arange(200)[:, None] % 2, random.uniform(0.5, 2, (200, 1)), 1)
    robot.set_qpos(qpos)
    robot.set_qvel(qvel)
    robot.set_ctrl(ctrl)
    robot.set_kp(20 * scale, actuators="left_hip")
    robot.set_kd([0.5, 2] * scale, actuators="left_.*")
    robot.set_force_limit([10, 10, 6] * scale)
    scene.step()
    asked = [20, 0, 0] * scale * (ctrl - qpos) + [0.5, 2, 0] * scale * ([0, 1, 0] * ctrl - qvel)
    asked[:, 2] = ctrl[:, 2]
    expected = dc_motor(asked, qvel, [10, 10, 6] * scale, [10, 25, 6] * scale, np.array([5, 8, 5]))
    assert_close(robot.actuator_forces, expected, atol=1e-3)


@pytest.mark.parametrize("inertia", [INERTIA, 1e-3])
def test_a_servo_keeps_to_the_velocity_in_a_urdf(wheels, inertia, physics):
    builder, robot = wheels(inertia=inertia)
    builder.add_position_servos(robot, kp=200, kd=5, velocity_limit={"right_knee": math.inf})
    scene = builder.build(1, **physics)
    robot.set_ctrl([2, -2, 2])
    speeds = torch.stack([scene.step() or robot.qvel[0] for _ in range(160)]).abs().amax(dim=0)
    assert_close(speeds[:2], 5, atol=1e-3)
    assert speeds[2] > 25
    assert_close(robot.qpos[0, :2], [2, -2], atol=1e-3)


@pytest.mark.parametrize("limit", ['effort="10" velocity="0"', 'effort="10"'])
def test_a_motor_with_no_speed_limit_accelerates_evenly(wheels, limit):
    builder, robot = wheels(limit)
    assert builder.add_motors(robot) == list(WHEELS)
    scene = builder.build(1, device="cpu")
    robot.set_ctrl([1, -3, 40])
    scene.step(20)
    assert_close(robot.qvel, np.array([1, -3, 10]) * 0.1 / INERTIA, atol=1e-4)


def test_a_huge_effort_loses_no_force_in_float32(wheels, physics):
    builder, robot = wheels('effort="1e9" velocity="2"')
    builder.add_motors(robot)
    scene = builder.build(1, **physics)
    robot.set_qvel([1.0, 1.0, 1.0])
    robot.set_ctrl([0.5, -0.5, 0])
    scene.step()
    assert_close(robot.actuator_forces, [0.5, -0.5, 0], atol=0.02)


@pytest.mark.parametrize("order", [1, -1])
def test_the_narrowest_pattern_counts_in_any_order(wheels, order):
    builder, robot = wheels()
    kp = dict([(".*_knee", 200), ("left_knee", 300), (".*", 100)][::order])
    builder.add_position_servos(robot, kp=kp, kd=5, force_limit={"left_.*": 4}, armature={})
    builder.build(1, device="cpu")
    assert robot.kp.tolist() == [[100, 300, 200]] and robot.force_limit.tolist() == [[4, 4, 10]]


def delayed(wheels, physics):
    builder, robot = wheels('effort="100"')
    builder.add_motors(robot, "left_.*", max_delay=4)
    builder.add_motors(robot, "right_knee")
    return builder.build(5, **physics), robot


def forces_under(scene, robot, controls):
    forces = []
    for control in controls:
        robot.set_ctrl([control] * 3)
        scene.step()
        forces.append(robot.actuator_forces.cpu())
    return torch.stack(forces)


def test_each_env_gets_its_controls_late_by_its_own_substeps(wheels, physics):
    scene, robot = delayed(wheels, physics)
    scene.step(3000)  # the clock is float32 on MuJoCo Warp
    robot.set_delay(torch.arange(5))
    forces = forces_under(scene, robot, range(1, 10))
    late = (np.arange(1, 10)[:, None] - np.arange(5)).clip(min=0)
    assert_close(forces[..., :2], late[..., None])
    assert_close(forces[..., 2], np.arange(1, 10)[:, None])
    assert robot.delay.tolist() == [0, 1, 2, 3, 4]


def test_the_rounding_of_the_clock_never_lengthens_a_delay(wheels):
    scene, robot = delayed(wheels, {"device": "cpu"})
    robot.set_delay(torch.arange(5))
    controls = np.arange(1, 10)
    for power in range(8):  # a sum is rounded in another way after each power of two
        scene.step(int((2**power - scene.time[0]) / scene.timestep))
        assert_close(forces_under(scene, robot, controls)[-1, :, 0], 9 - np.arange(5))


def test_what_is_on_its_way_is_in_snapshots_and_gone_after_a_reset(wheels, physics):
    scene, robot = delayed(wheels, physics)
    robot.set_delay(3)
    forces_under(scene, robot, [1, 2, 3])
    snapshot = scene.snapshot()
    first = forces_under(scene, robot, [0] * 4)
    assert first[:, 0, 0].tolist() == [1, 2, 3, 0]
    scene.restore(snapshot)
    scene.reset(env_ids=1)
    assert robot.delay.tolist() == [3, 0, 3, 3, 3]
    robot.set_delay(3)
    again = forces_under(scene, robot, [0] * 4)
    assert not again[:, 1].any()
    assert_same_bits(again[:, 2:], first[:, 2:])


@pytest.mark.parametrize("delay", [5, -1, 0.02, math.nan])
def test_a_delay_that_the_buffer_cannot_hold_is_refused(wheels, delay, device):
    scene, robot = delayed(wheels, {"device": device})
    with pytest.raises(ValueError, match="whole number of substeps from 0 to its max_delay of 4"):
        robot.set_delay(torch.full((5,), delay, device=device))
        scene.check()
    assert not robot.delay.any()


def test_a_delay_needs_a_buffer(wheels):
    builder, robot = wheels()
    builder.add_motors(robot)
    builder.build(2, device="cpu")
    assert robot.delay.tolist() == [0, 0]
    with pytest.raises(ValueError, match="pass max_delay="):
        robot.set_delay(1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"kp": {".*_ankle": 1, ".*": 2}}, ValueError, r"no joint '\.\*_ankle'; its joints are"),
        ({"kp": {"left_.*": 1}}, ValueError, "no pattern in kp matches right_knee"),
        ({"kd": {".*": -1}}, ValueError, "kd must be finite"),
        ({"kd": {".*": [1, 2]}}, TypeError, "kd must be a number"),
        ({"velocity_limit": 0}, ValueError, "velocity_limit must be finite and positive"),
        ({"velocity_limit": 3, "force_limit": math.inf}, ValueError, "needs a force_limit"),
        ({"velocity_limit": math.inf, "stall_force": 9}, ValueError, "needs a velocity_limit"),
        ({"max_delay": 0.02}, TypeError, "max_delay must be an int"),
        ({"max_delay": -1}, ValueError, "max_delay must be at least 0"),
        ({"effort": 3}, TypeError, "no option 'effort'; its options are: kp, kd, force_limit"),
    ],
)
def test_bad_arguments_name_their_cause_and_add_nothing(wheels, options, error, message):
    builder, robot = wheels()
    with pytest.raises(error, match=message):
        builder.add_position_servos(robot, **{"kp": 1, "kd": 1} | options)
    assert robot.actuator_names == []
