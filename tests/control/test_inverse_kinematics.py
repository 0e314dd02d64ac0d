"""`solve_ik` finds poses that MuJoCo's own kinematics confirm."""

import math

import mujoco
import pytest
import torch

import robots
import simstate as ss
from helpers import assert_close, assert_same_bits, state_of
from robots import ARMS, DOWN, TOOLS, tool_poses

pytestmark = pytest.mark.filterwarnings("ignore:.* was mended")
# A slide, a ball, an offset hinge with a reference, and a hinge that follows that one.
ODD = """<mujoco><compiler angle="radian"/><default><geom size="0.01" contype="0"/></default>
<worldbody><body name="base" pos="0 0 1"><freejoint/><geom/>
  <body pos="0.1 0 0" euler="0.3 0 0"><joint name="rail" type="slide" axis="0 1 0"/>
    <joint name="turn" axis="0 0 1" pos="0.02 0 0"/><geom/>
    <body pos="0 0 0.2"><joint name="ball" type="ball" pos="0 0.05 0"/><geom/>
      <body pos="0.2 0 0"><joint name="lead" axis="0 1 0" ref="0.4" range="-1 1.5"/><geom/>
        <body name="tip" pos="0.2 0 0"><joint name="follow" axis="0 1 0" pos="0 0 0.1"/><geom/>
          <site name="tool" pos="0.1 0.02 0" euler="0 1 0"/>
</body></body></body></body></body></worldbody>
<equality><joint joint1="follow" joint2="lead" polycoef="0.1 0.5"/></equality></mujoco>"""


def arm_of(name, num_envs, device="cpu", declare=None):
    builder = ss.SceneBuilder()
    arm = robots.add(builder, name)
    if declare:
        declare(builder, arm)
    return builder.build(num_envs, device=device), arm


def random_qpos(arm, seed=0):
    rng = ss.Random(seed, len(arm.qpos), device=arm.qpos.device)
    return rng.uniform("qpos", *arm.joint_limits.T)


def on(device, pose):
    return ss.Pose.from_raw(pose.raw_pose.to(device))


def assert_within_limits(arm, qpos):
    low, high = arm.joint_ranges.unbind(dim=2)
    assert ((qpos >= low) & (qpos <= high)).all()


@pytest.mark.parametrize("name", robots.FILES)
def test_it_reaches_almost_any_reachable_pose_from_rest(name, device):
    scene, arm = arm_of(name, 1000, device)
    rng = ss.Random(1, 1000, device=device)
    arm.set_pose(root := ss.Pose(rng.normal("base", shape=3), rng.quaternion("turn")))
    wanted = tool_poses(name, random_qpos(arm))
    before = state_of(scene)
    qpos, converged = arm.solve_ik(TOOLS[name], root * on(device, wanted), joints=ARMS[name])
    assert_same_bits(state_of(scene), before)
    found = tool_poses(name, qpos)
    is_there = ((found.p - wanted.p).norm(dim=1) < 1e-3) & (found.angle_to(wanted) < math.pi / 180)
    assert is_there.float().mean() > 0.98 and (is_there != converged.cpu()).sum() <= 1
    assert_within_limits(arm, qpos)
    assert_same_bits(qpos[:, 7:], arm.qpos[:, 7:])


def test_an_envs_answer_is_the_same_alone_and_other_targets_give_others(device):
    _, arm = arm_of("panda", 300, device)
    _, alone = arm_of("panda", 1, device)
    targets = on(device, tool_poses("panda", random_qpos(arm))).raw_pose
    batch = arm.solve_ik("panda_hand_tcp", targets)
    for env in (0, 77, 299):
        assert_same_bits(alone.solve_ik("panda_hand_tcp", targets[env]), batch, 0, env)
    assert len(batch[0].unique(dim=0)) == 300


def test_a_target_out_of_reach_gives_the_nearest_point_and_never_nan(device):
    _, arm = arm_of("ur5", 6, device)
    far = [[2, 0, 0.5], [0, -30, 10], [0, 0, 1.2], [1e30, 0, 0], [math.nan, 0, 0], [math.inf, 0, 0]]
    qpos, converged = arm.solve_ik("tool0", far)
    assert not converged.any()
    assert_within_limits(arm, qpos)
    _, many = arm_of("ur5", 3000)
    tried = tool_poses("ur5", random_qpos(many)).p
    targets = torch.tensor(far[:3])
    missed = (tool_poses("ur5", qpos[:3]).p - targets).norm(dim=1)
    assert (missed < torch.cdist(targets, tried).amin(dim=1)).all()
    assert_same_bits(qpos[4:], arm.qpos[4:])
    qpos, converged = arm.solve_ik("tool0", ss.Pose(far[:3] * 2, DOWN))
    assert qpos.isfinite().all() and not converged.any()


def test_a_stretched_arm_and_a_quaternion_of_either_sign_go_the_short_way():
    _, arm = arm_of("ur5", 2)
    arm.set_qpos(torch.zeros(6))  # stretched out, with two axes of its wrist in line
    near = tool_poses("ur5", torch.tensor([[0.1, -0.1, 0.2, -0.1, 0.1, 0.1]]))
    targets = ss.Pose(near.p, torch.cat([near.q, -3 * near.q]))
    qpos, converged = arm.solve_ik("tool0", targets, restarts=False)
    assert converged.all() and qpos.abs().max() < 0.3
    assert_close(qpos[0], qpos[1], atol=1e-3)


def test_it_keeps_to_each_envs_own_limits_and_starts_where_it_is_told():
    _, arm = arm_of("ur5", 2, declare=lambda builder, arm: builder.enable("joint_range", arm))
    arm.set_joint_ranges([[[0.1, 3]], [[-3, -0.1]]], joints="elbow_joint")
    qpos, converged = arm.solve_ik("tool0", ss.Pose([0.4, 0.1, 0.3], DOWN))
    assert converged.all() and qpos[0, 2] > 0 > qpos[1, 2]
    again, _ = arm.solve_ik("tool0", ss.Pose([0.4, 0.1, 0.3], DOWN), start=qpos, iterations=1)
    assert_same_bits(again, qpos)


def test_slides_balls_mimics_sites_and_a_floating_base(device):
    builder = ss.SceneBuilder()
    robot = builder.add_articulation("odd", mujoco.MjSpec.from_string(ODD))
    added = builder.add_site("added", robot.links_map["tip"], pose=ss.Pose([0, 0.1, 0], DOWN))
    builder.build(50, device=device)
    rng = ss.Random(0, 50, device=device)
    robot.set_pose(ss.Pose(rng.normal("base", shape=3), rng.quaternion("base_turn")))
    robot.set_qpos(rng.quaternion("ball"), joints="ball")
    start = robot.qpos
    for site, handle in (("tool", robot.sites_map["tool"]), ("added", added), (added, added)):
        robot.set_qpos(rng.uniform("joints", -1, 1, shape=3), joints=["rail", "turn", "lead"])
        wanted, answer = handle.pose, robot.qpos
        robot.set_qpos(start)
        qpos, converged = robot.solve_ik(site, wanted)
        assert converged.all()
        assert_close(qpos, answer, atol=1e-3)
        assert_same_bits(qpos[:, 2:6], start[:, 2:6])


def test_mistakes_are_named():
    builder = ss.SceneBuilder()
    arm, other = robots.add(builder, "panda"), robots.add(builder, "ur5")
    box = builder.add_box("box", 0.1)
    on_box = builder.add_site("on_box", box)
    with pytest.raises(RuntimeError, match="no state until its scene is built"):
        arm.solve_ik("panda_hand", [0, 0, 1])
    builder.build(2, device="cpu")
    point = [0, 0, 1]
    for arguments, options, error, message in [
        (("tcp", point), {}, ValueError, "has no site or link name 'tcp'.* panda_hand_tcp"),
        ((on_box, point), {}, ValueError, "is not on a link of Articulation"),
        ((other.links_map["tool0"], point), {}, ValueError, "is not on a link of"),
        ((box, point), {}, TypeError, "expected a site or a link"),
        (("panda_link0", point), {}, ValueError, "no hinge or slide of .* moves"),
        (("panda_hand", point), {"joints": ".*finger.*"}, ValueError, "among joints="),
        (("panda_hand", torch.zeros(3, 7)), {}, ValueError, r"pose must have the shape \(7,\) or"),
        (("panda_hand", point), {"start": [0] * 7}, ValueError, r"start must have the shape \(9,"),
        (("panda_hand", point), {"tolerance": 0}, ValueError, "tolerance must be"),
    ]:
        with pytest.raises(error, match=message):
            arm.solve_ik(*arguments, **options)


def test_a_followers_limits_bind_its_leader():
    builder = ss.SceneBuilder()
    model = ODD.replace('name="follow"', 'name="follow" range="-0.1 0.2"')
    robot = builder.add_articulation("odd", mujoco.MjSpec.from_string(model))
    builder.build(2, device="cpu")
    robot.set_qpos([[1.4], [0.5]], joints="lead")
    target = robot.sites_map["tool"].pose
    qpos, converged = robot.solve_ik("tool", target, joints="lead", start=robot.default_qpos)
    assert converged.tolist() == [False, True]
    assert_close(qpos[:, -1], [0.2, 0.15], atol=1e-4)
