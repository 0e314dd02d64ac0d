"""Quaternions of other lengths, and bad input that only the GPU sees."""

import math

import mujoco
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import (
    Yard,
    assert_close,
    assert_same_bits,
    build_yard,
    enable_all,
    make,
    no_host_sync,
    state_of,
)

HALF = math.sqrt(0.5)


@pytest.fixture
def yard(device, backend):
    return build_yard(3, device=device, backend=backend)


def test_a_quaternion_of_any_length_gives_its_rotation(yard, device):
    pose = ss.Pose([0, 0, 1], torch.tensor([1.0, 1, 0, 0], device=device))
    assert_close(pose.rotate([0, 0, 1]), [0, -1, 0])
    assert_close(pose.to_matrix()[:3, 2], [0, -1, 0])
    assert_close((pose.inv() * pose).to_matrix(), torch.eye(4))
    for body in (yard.box, yard.paddle, yard.crane, yard.crawler):
        body.set_pose(pose, env_ids=1)
        body.set_state([0, 0, 1, 0, 0, 0, -3, *[0] * 6], env_ids=2)
        assert_close(body.pose.q[1:], [[HALF, HALF, 0, 0], [0, 0, 0, -1]])
    yard.crane.set_qpos([0.1, 0.2, 0, 2, 0, 0])
    assert_close(yard.crane.qpos, [0.1, 0.2, 0, 1, 0, 0])


def test_a_unit_quaternion_keeps_its_bits(device, backend):
    yard, q = build_yard(500, device=device, backend=backend), np.random.default_rng(0).normal
    q = q(size=(500, 4)).astype(np.float32)
    q /= np.linalg.norm(q, axis=1, keepdims=True)
    yard.paddle.set_pose(ss.Pose(q=q))
    assert_same_bits(yard.paddle.pose.q, q)


def test_a_zero_quaternion_is_an_error_unless_its_row_is_not_selected(yard):
    before, rows = state_of(yard.scene), np.ones((3, 13))
    rows[:, 7:] = rows[2] = 0
    for write, value in (
        (yard.box.set_pose, rows[:, :7]),
        (yard.paddle.set_state, rows),
        (yard.crane.set_qpos, rows[:, :6]),
    ):
        with pytest.raises(ValueError, match="not zero, and got zeros for env 2"):
            write(value)
        assert_same_bits(state_of(yard.scene), before)
    yard.box.set_pose(rows[:, :7], mask=[True, True, False])
    assert_close(yard.box.pose.q[:2], 0.5)


def test_each_ball_joint_is_screened_on_its_own(device, backend):
    builder, spec = ss.SceneBuilder(), mujoco.MjSpec()
    body, joints = spec.worldbody, mujoco.mjtJoint
    for name in ("hip", "knee", "ankle"):
        body = body.add_body()
        body.add_joint(name=name, type=joints.mjJNT_HINGE if name == "knee" else joints.mjJNT_BALL)
        body.add_geom(size=[0.1, 0, 0])
    leg = builder.add_articulation("leg", spec)
    scene = builder.build(3, device=device, backend=backend)
    unit, long, zero = [0.6, 0, 0, 0.8], [0, 3, 4, 0], [0, 0, 0, 0]
    scaled = [0, 0.6, 0.8, 0]

    leg.set_qpos([[*unit, 2, *long], [*long, 2, *unit], [*long, 2, *long]])
    assert_close(leg.qpos, [[*unit, 2, *scaled], [*scaled, 2, *unit], [*scaled, 2, *scaled]])
    leg.set_qpos([5, *unit, *long], joints=["knee", "ankle", "hip"], env_ids=[0, 2])
    assert_close(leg.qpos, [[*scaled, 5, *unit], [*scaled, 2, *unit], [*scaled, 5, *unit]])

    before = leg.qpos
    with pytest.raises(ValueError, match="got zeros for env 1"):
        leg.set_qpos(torch.tensor([*unit, 1, *zero], device=device), env_ids=1)
        scene.check()
    assert_same_bits(leg.qpos, before)


def on_gpu(values):
    return torch.tensor(values, device="cuda")


STILL, MOVING = [0.0, 0, 1, 1, *[0] * 9], [0.0, 0, 1, 1, *[0] * 8, 1]
# The setter, its arguments, a reader, and the error. Env 1 is the one left as it was.
BAD = {
    "id": (
        lambda yard: yard.goal.set,
        ([[7.0] * 3] * 3, [0, 2**40, -1]),
        lambda yard: yard.goal.value,
        (IndexError, "env_ids of goal holds 2147483647, out of range for 3 envs"),
    ),
    "mass": (
        lambda yard: yard.box.set_mass,
        ([2.0, -1, 2], [0, 1, 2]),
        lambda yard: yard.box.mass,
        (ValueError, "box.mass must be finite and positive, and is not for env 1"),
    ),
    "velocity": (
        lambda yard: yard.paddle.set_state,
        ([STILL, MOVING, STILL], [0, 1, 2]),
        lambda yard: yard.paddle.state,
        (ValueError, "takes no velocity, and got one for env 1"),
    ),
    "quaternion": (
        lambda yard: yard.box.set_state,
        ([STILL, [0.0] * 13, STILL], [0, 1, 2]),
        lambda yard: yard.box.state,
        (ValueError, "box.state needs a quaternion that is not zero, and got zeros for env 1"),
    ),
}


@pytest.mark.cuda
@pytest.mark.parametrize("reporter", ["step", "check", "close"])
@pytest.mark.parametrize("kind", BAD)
def test_a_scene_reports_a_bad_row_in_a_cuda_tensor_without_waiting(backend, kind, reporter):
    setter, arguments, read, (error, message) = BAD[kind]
    yard = build_yard(3, enable_all, device="cuda", backend=backend)
    yard.scene.step()
    before, (value, ids) = read(yard), map(on_gpu, arguments)
    with no_host_sync():
        setter(yard)(value, env_ids=ids)
    assert_same_bits(read(yard), before, rows=1)
    assert_same_bits(read(yard), value, rows=[0, 2])
    with pytest.raises(error, match=message):
        getattr(yard.scene, reporter)()
    yard.scene.check()


@pytest.mark.parametrize("reporter", ["step", "close"])
def test_a_task_that_sets_a_negative_mass_raises_on_either_device(device, reporter):
    class Light(Yard):
        def build(self, builder):
            super().build(builder)
            builder.enable("mass", self.yard.box)

        def act(self, action):
            self.yard.box.set_mass(1 + action[:, 0])

    env = make(Light, 2, device=device, on_fault="ignore")
    env.reset(seed=0)
    good, bad = torch.zeros(2, 4), torch.tensor([[0.0] * 4, [-2] * 4])
    with pytest.raises(ValueError, match="box.mass must be finite and positive.* env 1"):
        env.step(bad)[1].cpu()
        env.step(good) if reporter == "step" else env.close()


def test_a_negative_episode_raises_on_either_device(device):
    env = make(Yard, 2, device=device)
    env.reset(seed=0)
    with pytest.raises(ValueError, match="episode must be at least 0 and below 2"):
        env.reset(options={"episode": torch.tensor([3, -1], device=device)})
        env.scene.check()
    assert env.episode[1] == 0


@pytest.mark.cuda
def test_a_foreign_buffer_reports_a_bad_id_at_the_next_write(backend):
    actor = ss.RigidBodyBuffer(torch.zeros(2, 13, device="cuda"), backend=backend).actor([0, 1])
    actor.set_linear_velocity([1, 1, 1], env_ids=on_gpu([-3]))
    assert not actor.state.any()
    with pytest.raises(IndexError, match="holds -3"):
        actor.set_linear_velocity([1, 1, 1])
