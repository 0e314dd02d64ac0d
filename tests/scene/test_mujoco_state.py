"""`get_mujoco_state` and `set_mujoco_state`, against plain MuJoCo on the same files."""

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import (
    MODELS,
    assert_close,
    assert_same_bits,
    body_state,
    build_yard,
    in_plain_mujoco,
    make,
    no_host_sync,
    play,
    random_actions,
    shake,
)
from simstate.vector.fusion import program

C = {"device": "cpu", "engine": "mujoco"}
NQ, NV = 22, 19  # of the yard: the crane, the box and the crawler


def everything(scene):
    return scene.snapshot().data.parts()


def random_state(count, seed=0):
    """Float64 rows for the yard, with unit quaternions."""
    random = np.random.default_rng(seed)
    qpos, qvel = random.normal(size=(count, NQ)), random.normal(size=(count, NV))
    for start in (2, 9, 16):
        qpos[:, start : start + 4] /= np.linalg.norm(qpos[:, start : start + 4], axis=1)[:, None]
    return qpos, qvel


@pytest.mark.parametrize(
    "file", ["mixed", "workshop", "everything", "crawler", "crane", "kitchen_sink/scene"]
)
def test_a_files_own_qpos_and_qvel_place_its_bodies_and_step_as_in_mujoco(file):
    builder = ss.SceneBuilder()
    robot = builder.add_articulation("robot", MODELS / f"{file}.xml")
    integrator = builder.option.integrator
    scene = builder.build(2, **C)
    model = mujoco.MjModel.from_xml_path(str(MODELS / f"{file}.xml"))
    model.opt.timestep, model.opt.integrator = scene.timestep, integrator
    data = mujoco.MjData(model)
    random = np.random.default_rng(0)
    mujoco.mj_integratePos(model, data.qpos, random.normal(size=model.nv), 0.02)
    data.qvel = random.normal(size=model.nv)

    scene.set_mujoco_state(data.qpos, data.qvel)
    assert_same_bits(scene.get_mujoco_state(), in_float32(data.qpos, data.qvel), 1, ...)
    probe = mujoco.MjData(model)
    probe.qpos, probe.qvel = data.qpos, data.qvel
    mujoco.mj_forward(model, probe)
    bodies = {**robot.links_map, **robot.actors_map}
    for name in filter(None, (model.body(i).name for i in range(1, model.nbody))):
        assert_close(bodies[name].state, body_state(model, probe, name))

    scene.step(5)
    mujoco.mj_step(model, data, 5)
    parts = everything(scene)  # whose float64 shows that nothing was rounded on the way
    assert_close(parts["engine/qpos"], data.qpos, atol=1e-10)
    assert_close(parts["engine/qvel"], data.qvel, atol=1e-9)


def in_float32(*arrays):
    return [np.float32(array) for array in arrays]


def test_several_parts_lie_in_the_order_of_adding(setup):
    yard = build_yard(3, **setup)
    shake(yard)
    yard.box.set_state([1, 2, 3, 0.5, 0.5, 0.5, 0.5, 4, 5, 6, 7, 8, 9])  # x to y, y to z, z to x
    qpos, qvel = yard.scene.get_mujoco_state()
    crane, crawler = (in_plain_mujoco(robot, 2)[1] for robot in (yard.crane, yard.crawler))
    assert_close(qpos[2], [*crane.qpos, 1, 2, 3, 0.5, 0.5, 0.5, 0.5, *crawler.qpos])
    assert_close(qvel[2], [*crane.qvel, 4, 5, 6, 8, 9, 7, *crawler.qvel])

    other = build_yard(3, **setup)
    other.crane.set_pose(yard.crane.pose)
    other.scene.set_mujoco_state(qpos, qvel)
    assert_close(other.scene.rigid_body_state, yard.scene.rigid_body_state)
    assert_same_bits(other.scene.get_mujoco_state(), (qpos, qvel))


def test_reading_and_writing_back_change_nothing(physics):
    yard = build_yard(3, **physics)
    shake(yard)
    yard.scene.step(2)
    yard.box.set_angular_velocity([1, 2, 3], env_ids=0)
    yard.crawler.set_pose([np.nan] * 7, env_ids=1)
    before = everything(yard.scene)
    yard.scene.set_mujoco_state(*yard.scene.get_mujoco_state())
    assert_same_bits(everything(yard.scene), before)


def test_selections_are_a_setters_and_leave_the_other_envs_alone(setup):
    yard = build_yard(4, **setup)
    scene = yard.scene
    qpos, qvel = random_state(4)
    mask = [True, False, False, True]
    for rows, selection, scope, expected in [
        (slice(4), {"mask": mask}, [True] * 4, {0: 0, 3: 3}),
        ([2, 1], {"mask": mask}, [True] * 4, {0: 2, 3: 1}),
        (slice(3), {"env_ids": [1, -1, 1]}, [True] * 4, {1: 2, 3: 1}),
        (1, {}, mask, {0: 1, 3: 1}),
        (1, {"env_ids": []}, mask, {}),
    ]:
        scene.reset()
        shake(yard)
        before = everything(scene)
        with scene.only(scope):
            scene.set_mujoco_state(qpos[rows], qvel[rows], **selection)
        written = list(expected), list(expected.values())
        assert_same_bits(scene.get_mujoco_state(), in_float32(qpos, qvel), *written)
        assert_same_bits(everything(scene), before, [i for i in range(4) if i not in expected])


def test_quaternions_are_scaled_to_unit_length(physics):
    yard = build_yard(2, **physics)
    qpos, qvel = random_state(2)
    long = qpos.copy()
    long[:, [*range(2, 6), *range(16, 20)]] *= 3
    yard.scene.set_mujoco_state(long, qvel)
    assert_close(yard.scene.get_mujoco_state()[0], qpos)
    assert_close(yard.crawler.pose.q, qpos[:, 16:20])


def test_bad_arguments_raise_before_anything_is_written(setup):
    scene = build_yard(3, **setup).scene
    qpos, qvel = random_state(3)
    zero = qpos.copy()
    zero[1, 2:6] = 0
    before = everything(scene)
    order = r"qvel takes one row of shape \(19,\).* holds: crane/lift \(slide\), .* box \(free\)"
    for error, message, arguments, selection in [
        (ValueError, order, (qpos, qpos), {}),
        (ValueError, "qpos takes one row", (qpos[:2], qvel), {}),
        (ValueError, "not zero, and got zeros for env 1$", (zero, qvel), {}),
        (ValueError, "zeros for env 2$", (zero[1], qvel[1]), {"env_ids": 2}),
        (TypeError, "qvel must be a tensor", (qpos, None), {}),
        (IndexError, "env_ids holds 3", (qpos[0], qvel[0]), {"env_ids": [0, 3]}),
        (ValueError, "not both", (qpos, qvel), {"env_ids": 0, "mask": [True] * 3}),
    ]:
        with pytest.raises(error, match=message):
            scene.set_mujoco_state(*arguments, **selection)
    assert_same_bits(everything(scene), before)
    scene.set_mujoco_state(zero, qvel, mask=[True, False, True])  # that row is not selected
    scene.close()
    with pytest.raises(RuntimeError, match="closed"):
        scene.get_mujoco_state()


def test_a_scene_with_nothing_that_moves_has_empty_rows():
    builder = ss.SceneBuilder()
    builder.add_sphere("marker", 0.1, kinematic=True)
    scene = builder.build(2, **C)
    scene.set_mujoco_state([], [])
    assert [x.shape for x in scene.get_mujoco_state()] == [(2, 0), (2, 0)]


class Spinner(ss.Task):
    """It starts from a MuJoCo state, and its action is the spin of the envs that push upwards."""

    timestep, substeps, episode_length = 0.005, 1, 3
    action_space = gym.spaces.Box(-1, 1, (3,))

    def build(self, builder):
        self.ball = builder.add_sphere("ball", 0.1)

    def reset(self):
        self.scene.set_mujoco_state([0, 0, 1, 0.5, 0.5, 0.5, 0.5], [0] * 6)

    def act(self, action):
        qpos, qvel = self.scene.get_mujoco_state()
        with self.scene.only(action[:, 2] > 0):
            self.scene.set_mujoco_state(qpos, torch.cat([qvel[:, :3], 2 * action], dim=1))
        self.ball.set_linear_velocity(self.ball.angular_velocity + 1)

    def evaluate(self):
        return ss.Outcome(self.scene.get_mujoco_state()[1][:, 0])

    def observe(self):
        return torch.cat(self.scene.get_mujoco_state(), dim=1)


@pytest.mark.filterwarnings("error:compile=True")
@pytest.mark.parametrize("compiles", [False, True])
def test_hooks_use_them_in_a_graph_and_compiled(device, compiles, monkeypatch):
    if device == "cpu":  # the fused graphs run op by op, since torch's compiler is slow
        monkeypatch.setattr(program, "compile_graph", lambda graph, *_: graph)
    env = make(Spinner, 8, device=device, compile=compiles)
    assert env.runner.has_graph == (device == "cuda")
    start = env.reset(seed=0)[0]
    actions = random_actions(env, 4)
    results = play(env, actions)
    spin = torch.where(actions[0, :, 2:] > 0, 2 * actions[0], 0)
    assert 0 < spin.any(dim=1).sum() < 8
    assert_close(results[0][0][:, 10:], spin)
    assert_close(results[0][1], spin[:, 2] + 1)  # the body's z is the world's x
    assert_same_bits(results[3][0], start)


def test_observe_may_not_write():
    class Writer(Spinner):
        def observe(self):
            self.reset()

    with pytest.raises(RuntimeError, match=r"observe\(\) wrote qpos"):
        make(Writer, 2, **C)


@pytest.mark.cuda
def test_on_a_gpu_nothing_waits_and_a_zero_quaternion_drops_its_env():
    scene = build_yard(3, device="cuda").scene
    qpos, qvel = (torch.tensor(x, dtype=torch.float32, device="cuda") for x in random_state(3))
    qpos[1, 9:13] = 0
    scene.set_mujoco_state(*scene.get_mujoco_state())
    before = everything(scene)
    with no_host_sync():
        scene.set_mujoco_state(qpos, qvel)
        state = scene.get_mujoco_state()
    with pytest.raises(ValueError, match="zeros for env 1.* dropped that row"):
        scene.check()
    assert_same_bits(state, (qpos, qvel), [0, 2])
    assert_same_bits(everything(scene), before, 1)
