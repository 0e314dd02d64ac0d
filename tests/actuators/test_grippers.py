"""Real arms and grippers work with the gains that users bring."""

import math

import mujoco
import numpy as np
import pytest
import torch

import robots
import simstate as ss
from helpers import assert_close, assert_same_bits, compiled
from robots import DOWN, GAINS
from simstate_envs import push_cube

pytestmark = pytest.mark.filterwarnings("ignore:.* was mended")
NO_SPEED_LIMIT = {**GAINS, "velocity_limit": math.inf}


def panda(physics, num_envs=4, servos=GAINS, declare=None):
    """A Panda and a 40 mm cube. The cube's friction gives it the say in its contacts."""
    builder = ss.SceneBuilder()
    builder.add_ground()
    arm = robots.add(builder, "panda")
    builder.add_position_servos(arm, **servos)
    cube = builder.add_box("cube", 0.02, friction=0.8, pose=ss.Pose([1.5, 0, 0.02]))
    if declare:
        declare(builder, arm)
    return builder.build(num_envs, **physics), arm, cube


def history(scene, read, steps):
    rows = []
    for _ in range(steps):
        scene.step()
        rows.append(read())
    return torch.stack(rows).cpu()


def swings(speeds):
    """How far each speed travels, over its peak. Going up and down once makes 2."""
    return speeds.diff(dim=0).abs().sum(dim=0) / speeds.abs().amax(dim=0).clamp(min=0.1)


@pytest.mark.parametrize("servos", [NO_SPEED_LIMIT, GAINS, {"kp": 1000, "kd": 100}], ids=str)
def test_a_saturated_servo_moves_as_its_gains_say(servos, physics):
    scene, arm, _ = panda(physics, servos=servos)
    steps = torch.tensor([0.01, 0.1, 0.3, 1.0])[:, None] * torch.tensor([1, -1, 1, 1, 1, 1, 1, 0])
    arm.set_ctrl(arm.ctrl + steps.to(scene.device))
    speeds = history(scene, lambda: arm.qvel[:, :7], 400)
    peaks = speeds.abs().amax(dim=(0, 2))
    assert (peaks < 10.5 * steps[:, 0]).all() and peaks[1] > 0.7  # kp / kd times the step
    assert swings(speeds).max() < 3
    assert_close(arm.qpos[:, :8], arm.ctrl, atol=1e-3)
    if "velocity_limit" not in servos:
        assert peaks.max() < 1.05 * 2.61  # the file's


@pytest.mark.parametrize("integrator", ["EULER", "RK4", "IMPLICIT", "IMPLICITFAST"])
@pytest.mark.parametrize("name", robots.FILES)
def test_servos_are_calm_in_any_pose_under_any_integrator(name, integrator):
    builder = ss.SceneBuilder()
    builder.option.integrator = getattr(mujoco.mjtIntegrator, f"mjINT_{integrator}")
    arm = robots.add(builder, name, self_collision=False)
    builder.add_position_servos(arm, **NO_SPEED_LIMIT)
    scene = builder.build(32, device="cpu")
    low, high = arm.joint_limits.T
    rng = ss.Random(0, 32)
    arm.set_qpos(rng.uniform("start", low, high)[:, :7], joints=arm.joint_names[:7])
    arm.set_ctrl(arm.qpos[:, :8] * 0.8 + 0.1 * (low + high)[:8])
    scene.step(600)
    assert arm.qvel.abs().max() < 1e-3
    assert_close(arm.qpos[:, :8], arm.ctrl, atol=1e-3)


SLIDER = """<mujoco><option gravity="0 0 0"/><worldbody><body><body>
  <joint name="x" type="slide" axis="1 0 0" {joint}/><geom size="0.1" mass="{mass}"/>
</body></body></worldbody>
<tendon><fixed name="t"><joint joint="x" coef="1"/></fixed></tendon>
<actuator>{actuator}</actuator></mujoco>"""
SERVO = '<position kp="1000" kv="100" joint="x" forcerange="-10 10"/>'


def slider(mass, actuator=SERVO, joint="", enable=(), **options):
    builder = ss.SceneBuilder()
    spec = mujoco.MjSpec.from_string(SLIDER.format(mass=mass, actuator=actuator, joint=joint))
    if "tendon" not in actuator:
        spec.delete(spec.tendon("t"))
    robot = builder.add_articulation("slider", spec)
    builder.enable(list(enable), robot)
    return builder.build(2, **{"device": "cpu", **options}), robot


@pytest.mark.parametrize(
    ("actuator", "joint", "speed"),
    [
        (SERVO, "", 1.0),
        ('<position kp="1000" kv="100" joint="x"/>', 'actuatorfrcrange="-10 10"', 1.0),
        ('<position kp="10" kv="1" gear="10" joint="x" forcerange="-1 1"/>', "", 0.1),
        ('<position kp="1000" kv="100" tendon="t" forcerange="-10 10"/>', "", 1.0),
        ('<velocity kv="100" joint="x" forcerange="-10 10"/>', "", 0.1),
    ],
)
def test_a_files_own_servo_is_stable_too(actuator, joint, speed):
    scene, robot = slider(0.01, actuator, joint)
    robot.set_ctrl([[0.1], [-0.1]])
    speeds = history(scene, lambda: robot.qvel, 200)
    assert speeds.abs().max() < 1.02 * speed and swings(speeds).max() < 2.5


def test_a_joint_that_is_heavy_enough_is_left_as_it_is():
    scene, robot = slider(1.0)
    robot.set_ctrl([100.0])
    scene.step(10)
    assert_close(robot.qvel, 10 / 1.0 * 0.05)
    builder = ss.SceneBuilder()
    builder.add_articulation("arm", push_cube.MODEL)
    assert not compiled(builder).actuator_armature.any()


def test_the_rotor_follows_an_envs_own_damping_and_force_limit(physics):
    weak = '<position kp="100" kv="0.1" joint="x"/>'
    scene, robot = slider(0.01, weak, enable=["gains", "force_limit", "mass"], **physics)

    def run():
        robot.set_force_limit([10.0])
        robot.set_kp([[100.0], [1000.0]])
        robot.set_kd([[2.0], [100.0]])
        robot.set_ctrl([0.1])
        return history(scene, lambda: robot.qvel, 200)

    speeds = run()
    assert speeds[:, 1].abs().max() < 1.01 and swings(speeds).max() < 4
    assert robot.mass_matrix[1, 0, 0] > 0.6 * 0.005 * 100 > 10 * robot.mass_matrix[0, 0, 0]
    robot.set_link_masses(2 * robot.link_masses)  # derives constants while the rotor is large
    scene.step()
    scene.reset()
    assert_same_bits(run(), speeds)


@pytest.mark.parametrize("servos", [NO_SPEED_LIMIT, GAINS, {"kp": 1e4, "kd": 100}], ids=str)
def test_a_mimic_finger_stays_with_its_leader(servos, physics):
    scene, arm, _ = panda(physics, servos=servos)
    for targets in ([0.02, 0, -0.01, -0.1], [0.03, 0.04, 0.05, 0.14]):  # the last at full force
        arm.set_ctrl(torch.tensor(targets)[:, None], actuators=".*finger.*")
        fingers = history(scene, lambda: arm.qpos[:, 7:], 150)
        assert (fingers[..., 0] - fingers[..., 1]).abs().max() < 1e-3
        assert_close(fingers[-1, :, 1], np.clip(targets, 0, 0.04), atol=2e-4)


def test_a_follower_that_is_blocked_stops_its_leader_at_full_force(physics):
    def declare(builder, arm):
        builder.enable("force", arm.links_map["panda_rightfinger"])

    scene, arm, _ = panda(physics, declare=declare)
    arm.set_qpos([0.02], joints="panda_finger_joint1")
    arm.set_ctrl([-1.0], actuators=".*finger.*")
    outwards = arm.links_map["panda_hand"].pose.rotate([0, -1, 0])
    arm.links_map["panda_rightfinger"].set_force(100 * outwards)
    arm.set_qvel(torch.zeros(9))
    fingers = history(scene, lambda: arm.qpos[:, 7:], 20)
    assert (fingers[..., 0] - fingers[..., 1]).abs().max() < 1e-3
    assert_close(arm.actuator_forces[:, 7], -100, atol=1)


def grasp(scene, arm, cube, targets):
    """Close on the cube where it lies, and lift it."""
    tool = arm.links_map["panda_hand_tcp"]
    cube.set_pose(ss.Pose([0.6, 0, 0.02]))
    arm.set_qpos(arm.solve_ik(tool, ss.Pose([0.6, 0, 0.02], DOWN))[0])
    arm.set_ctrl(torch.cat([arm.qpos[:, :7], arm.qpos.new_tensor(targets)[:, None]], dim=1))
    scene.step(100)
    for point in ([0.6, 0, 0.06], [0.5, 0, 0.3]):
        arm.set_ctrl(arm.solve_ik(tool, ss.Pose(point, DOWN))[0][:, :7], actuators="panda_joint.*")
        scene.step(200)
    assert_close(cube.pose.p, [0.5, 0, 0.3], atol=0.006)
    return lambda: (tool.pose.inv() * cube.pose).p


def test_fingers_sink_under_a_millimetre_and_hold_a_cube_for_ten_seconds(physics):
    scene, arm, cube = panda(physics, 3)
    in_hand = grasp(scene, arm, cube, [0, -0.01, -0.1])
    assert_close(arm.actuator_forces[:, 7], [-20, -30, -100], atol=1)
    assert_close(arm.qpos[:, 7:], 0.0195, atol=0.0005)
    before = in_hand()
    scene.step(2000)
    assert (in_hand() - before).norm(dim=1).max() < 1e-3


def test_a_cube_stays_in_a_hand_that_shakes(physics):
    scene, arm, cube = panda(physics, 8)
    in_hand = grasp(scene, arm, cube, [-0.01] * 8)
    middle, rng = arm.ctrl[:, :7], ss.Random(0, 8, device=scene.device)
    for jolt in rng.uniform("jolts", -0.1, 0.1, shape=(40, 7)).unbind(dim=1):
        arm.set_ctrl(middle + jolt, actuators="panda_joint.*")
        scene.step(10)
    assert in_hand().norm(dim=1).max() < 0.01


def test_contacts_are_firm_only_where_servos_drive_fingers():
    def depths(with_servos):
        builder = ss.SceneBuilder()
        arm = robots.add(builder, "panda")
        builder.add_position_servos(arm, None if with_servos else "panda_joint[1-4]", **GAINS)
        builder.add_ground()
        return compiled(builder).geom("/ground").solimp[:2].tolist()

    assert depths(False) == [0.9, 0.95] and depths(True) == [0.995, 0.9999]


@pytest.mark.parametrize("name", robots.FILES)
def test_with_gravity_compensation_an_arm_holds_any_pose(name, physics):
    def sag(compensated):
        builder = ss.SceneBuilder()
        arm = robots.add(builder, name, gravity_compensation=compensated, self_collision=False)
        builder.add_position_servos(arm, robots.ARMS[name], kp=100, kd=20)
        scene = builder.build(16, **physics)
        count = len(arm.actuator_names)
        low, high = arm.joint_limits[:count].T
        qpos = ss.Random(0, 16, device=scene.device).uniform("pose", low, high)
        arm.set_qpos(qpos, joints=robots.ARMS[name])
        arm.set_ctrl(qpos)
        tool = arm.links_map[robots.TOOLS[name]]
        before = tool.pose.p
        scene.step(400)
        return (tool.pose.p - before).norm(dim=1).max()

    assert sag(True) < 1e-4 and sag(False) > 0.1


def test_a_soft_servo_on_a_light_arm_keeps_to_its_speed_limit():
    builder = ss.SceneBuilder()
    file = robots.installed("panda").parents[2] / "so_arm_description" / "urdf" / "so100.urdf"
    arm = builder.add_articulation("arm", file, self_collision=False, gravity_compensation=True)
    builder.add_position_servos(arm, kp=20, kd=1)
    scene = builder.build(1, device="cpu")
    arm.set_ctrl([1.0], actuators=arm.actuator_names[0])
    assert history(scene, lambda: arm.qvel, 800).abs().max() < 1.1  # the file's limit is 1
    assert_close(arm.qpos[0, 0], 1, atol=1e-3)


def test_a_weak_servo_with_huge_gains_still_moves_and_only_trembles():
    scene, robot = slider(0.001, '<position kp="1e5" kv="2000" joint="x" forcerange="-0.1 0.1"/>')
    robot.set_ctrl([0.02])
    path = history(scene, lambda: robot.qpos, 200)
    assert_close(path[100:], 0.02, atol=1e-3)
