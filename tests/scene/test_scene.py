"""The physics behind the buffers, on every engine and backend."""

import itertools

import mujoco
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import (
    CRANE_WEIGHT,
    assert_close,
    assert_same_bits,
    body_state,
    build_yard,
    enable_all,
    in_plain_mujoco,
    shake,
    state_of,
)
from simstate_envs import quadruped


def test_links_equal_mujocos_after_writes_without_a_step(setup):
    yard = build_yard(4, **setup)
    for seed in (0, 1):
        shake(yard, seed)
        for robot, env in itertools.product((yard.crane, yard.crawler), range(4)):
            model, data = in_plain_mujoco(robot, env)
            for name, link in robot.links_map.items():
                assert_close(link.state[env], body_state(model, data, name))
    assert not yard.scene.time.any()
    yard.scene.step()
    assert_same_bits(yard.crawler.links_map["trunk"].state, yard.crawler.state)


def test_steps_follow_plain_mujoco(setup):
    yard = build_yard(2, **setup)
    shake(yard)
    yard.crawler.set_pose(ss.Pose([0, 0, 5], yard.crawler.pose.q))  # clear of the ground
    references = {}
    for robot in (yard.crane, yard.crawler):
        robot.set_ctrl([0.3, -0.2])
        references[robot] = in_plain_mujoco(robot, 1)
    yard.scene.step(20)
    for robot, (model, data) in references.items():
        mujoco.mj_step(model, data, 20)
        mujoco.mj_forward(model, data)
        for name, link in list(robot.links_map.items())[1:]:
            assert_close(link.state[1], body_state(model, data, name), atol=2e-4)
    assert_close(yard.scene.time, 0.1)


def test_reads_and_undone_writes_change_nothing(setup):
    def run(meddle):
        yard = build_yard(3, **setup)
        shake(yard)
        for _ in range(4):
            yard.scene.step(5)
            meddle(yard)
        yard.scene.step(50)
        return state_of(yard.scene)

    def write_and_undo(yard, read):
        saved = yard.crawler.state, yard.crane.qpos, yard.crane.pose
        yard.crawler.set_pose(ss.Pose([3, 3, 3]))
        yard.crane.set_qpos(torch.ones(6))
        yard.crane.set_pose(ss.Pose())
        if read:
            assert yard.crawler.links_map["shin"].pose.p[0, 2] > 2.5
        yard.crawler.set_state(saved[0])
        yard.crane.set_qpos(saved[1])
        yard.crane.set_pose(saved[2])

    untouched = run(lambda yard: None)
    assert_same_bits(run(lambda yard: write_and_undo(yard, read=True)), untouched)
    assert_same_bits(run(lambda yard: write_and_undo(yard, read=False)), untouched)


def test_velocities_are_in_world_axes_at_the_origin(setup):
    yard = build_yard(1, **setup)
    crawler = yard.crawler
    crawler.set_pose(ss.Pose.from_euler([0, 0, 5], [0.7, -0.4, 0.2]))
    crawler.set_angular_velocity([0, 0, 2])
    crawler.set_linear_velocity([0.5, 0, 0])
    before = crawler.pose
    yard.scene.step()
    turn = (crawler.pose * before.inv()).q
    assert_close(2 * turn[:, 1:] / 0.005, [0, 0, 2], atol=0.02)
    assert_close(crawler.angular_velocity, [0, 0, 2], atol=0.02)
    assert_close((crawler.pose.p - before.p) / 0.005, crawler.linear_velocity, atol=1e-3)
    assert_close(crawler.linear_velocity, [0.5, 0, -9.81 * 0.005], atol=0.01)


def test_direct_writes_into_the_buffers_count(setup):
    direct, by_setter = build_yard(2, **setup), build_yard(2, **setup)
    scene = direct.scene
    bodies = scene.rigid_body_state.view(2, scene.num_bodies, 13)
    bodies[1, scene.body_names.index("box"), 2] = 1.0
    scene.qpos[1, 0] = 0.5
    scene.ctrl[0, 0] = 30.0
    by_setter.box.set_pose(ss.Pose([0, 0, 1]), env_ids=1)
    by_setter.crane.set_qpos([0.5], joints="lift", env_ids=1)
    by_setter.crane.set_ctrl([30], actuators="hoist", env_ids=0)
    assert_same_bits(*(yard.crane.links_map["tip"].state for yard in (direct, by_setter)))
    for yard in (direct, by_setter):
        yard.scene.step(10)
    assert_same_bits(bodies.flatten(0, 1), by_setter.scene.rigid_body_state)  # link rows too


def test_a_reset_leaves_nothing_behind(setup):
    def play(yard, start):
        for step in range(30):
            yard.paddle.set_pose(ss.Pose([start - 0.004 * step, 0, 0.05]))
            yard.crane.set_ctrl([CRANE_WEIGHT * start, 1])
            if step == 10:
                yard.box.set_force([0, 20 * start, 0])
            yield [*state_of(yard.scene), yard.contact.force, yard.crane.actuator_forces]
            yard.scene.step(2)

    used, neighbour, new = (build_yard(3, enable_all, **setup) for _ in range(3))
    for yard in (used, neighbour):
        yard.crawler.set_torque([0, 0, 1])
        yard.crane.links_map["hook"].set_force([3, 0, 0])
        yard.box.set_mass(0.7)
        yard.box.set_friction(0.3)
        yard.box.set_center_of_mass([0.01, 0, 0])
        yard.crane.set_armature(torch.ones(5))
        yard.crawler.set_damping([1, 1])
        yard.scene.set_gravity([0, 0.5, -8])
        yard.crawler.set_ctrl([1, 1])
        yard.crane.set_pose(ss.Pose([5, 5, 5]))
        yard.goal.set([0, 0, 0])
        list(play(yard, 0.11))
    assert used.box.pose.p[0, 0] < -0.05  # the paddle did push it
    used.scene.reset(env_ids=[1])
    assert_same_bits(state_of(used.scene), state_of(new.scene), rows=1)
    for a, b, c in zip(*(play(yard, 0.12) for yard in (used, new, neighbour)), strict=True):
        assert_same_bits(a, b, rows=1)
        assert_same_bits(a, c, rows=[0, 2])


@pytest.mark.parametrize("guarantee", [ss.Guarantee.NONE, None, ss.Guarantee.REPEATABLE])
def test_a_box_rests_on_a_box(physics, guarantee):
    builder = ss.SceneBuilder()
    builder.add_ground()
    boxes = [builder.add_box(f"box{i}", 0.05, pose=ss.Pose([0, 0, 0.05 + i / 10])) for i in (0, 1)]
    if guarantee is ss.Guarantee.REPEATABLE:  # on a GPU this turns on the engine's ordered atomics
        builder.option.enableflags = mujoco.mjtEnableBit.mjENBL_PRIMALNOSLIP
    scene = builder.build(3, guarantee=guarantee, **physics)
    scene.step(300)
    assert_close(boxes[1].pose.p, [0, 0, 0.15], atol=1e-3)
    assert_close(boxes[1].linear_velocity, 0, atol=1e-3)
    assert scene.overflows() == {}
    if physics["engine"] == "mujoco_warp":
        assert scene.guarantee is (guarantee or ss.Guarantee.BATCH_INVARIANT)


def test_a_scene_without_bodies_steps(physics):
    scene = ss.SceneBuilder().build(2, **physics)
    scene.step(2)
    assert_close(scene.time, 0.01)
    assert scene.rigid_body_state.shape == (0, 13)


@pytest.mark.cuda
def test_work_follows_the_current_stream(backend):
    def run():
        yard = build_yard(64, device="cuda", backend=backend)
        for step in range(3):  # the later passes have nothing left to load, so the host runs ahead
            pose = torch.zeros(64, 7, device="cuda")
            torch.cuda._sleep(100_000_000)
            pose[:, 2:4] = 1 + step
            yard.crawler.set_pose(pose)
            yard.scene.step(3)
            shin = yard.crawler.links_map["shin"].state
        return [tensor.cpu() for tensor in (shin, *state_of(yard.scene))]

    expected = run()
    assert expected[0][0, 2] > 2.9
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_same_bits(run(), expected)


def test_a_closed_scene_says_so():
    yard = build_yard(1, device="cpu")
    yard.scene.close()
    for use in (yard.scene.step, lambda: yard.crane.links_map["tip"].pose):
        with pytest.raises(RuntimeError, match="closed"):
            use()


@pytest.mark.parametrize(
    "wreck",
    [
        lambda robot, scene: robot.set_qpos([0, 50, -100] * 4, env_ids=1),
        lambda robot, scene: robot.set_qvel([1e9] * 12, env_ids=1),
        lambda robot, scene: robot.set_qpos([np.nan] * 12, env_ids=1),
        lambda robot, scene: scene.actors["ball"].set_pose([np.nan] * 7, env_ids=1),
    ],
    ids=range(4),
)
def test_an_env_that_diverges_on_the_c_engine_turns_nan_and_harms_no_other(wreck):
    def build():
        builder, spec = ss.SceneBuilder(), mujoco.MjSpec.from_file(str(quadruped.MODEL))
        for geom in spec.geoms:  # bodies of several geoms, which collide with each other
            geom.contype = geom.conaffinity = 1
            geom.parent.add_geom(size=[0.01, 0, 0], pos=[0.02, 0, 0])
        builder.add_ground()
        robot = builder.add_articulation("robot", spec, keyframe="stand")
        builder.add_sphere("ball", 0.1, kinematic=True, pose=ss.Pose([1, 0, 0]))
        return robot, builder.build(3, device="cpu")

    (robot, scene), (_, clean), (_, new) = build(), build(), build()
    wreck(robot, scene)
    for _ in range(20):
        for each in (scene, clean):
            each.step(10)
        assert_same_bits(state_of(scene), state_of(clean), rows=[0, 2])
    assert robot.qpos[1].isnan().all() and robot.links_map["rear_left_foot"].state[1].isnan().all()
    assert_close(scene.time, 1)
    scene.reset(env_ids=1)
    for each in (scene, new):
        each.step(10)
    assert_same_bits(state_of(scene), state_of(new), rows=1)
