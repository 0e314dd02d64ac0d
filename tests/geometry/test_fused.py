"""Kernels that stand in for many torch ops give what those give."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import simstate as ss
from helpers import Yard, assert_close, assert_same_bits, body_state, in_plain_mujoco, make, shake
from simstate.compute.copies import Copier
from simstate.geometry import fused, rotations


@pytest.mark.parametrize(
    "batches", [((), ()), ((500,), (500,)), ((), (9,)), ((4, 1), (3,)), ((0,), ())]
)
def test_fused_rotations_have_the_bits_of_torch(device, batches, monkeypatch):
    monkeypatch.setattr(fused, "_DEVICES", [device])
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(*batch, 7, generator=generator) for batch in batches)
    for name, other in (("rotate", slice(0, 3)), ("multiply", slice(3, 7))):
        expected = getattr(rotations, name)(a[..., 3:], b[..., other])
        actual = getattr(fused, name)(a.to(device)[..., 3:], b.to(device)[..., other])
        assert_same_bits(actual, expected)


@pytest.mark.filterwarnings("ignore")  # the tracer's, about checks of shapes
def test_a_pose_rotates_under_vmap_and_tracers(device, monkeypatch):
    monkeypatch.setattr(fused, "_DEVICES", [device])
    rng = ss.Random(0, 5, device=device)
    pose, vectors = ss.Pose(q=rng.quaternion("q")[0]), rng.normal("v", shape=3)

    def rotate(v):
        return pose.rotate(v)

    scripted = [torch.jit.trace(rotate, -vectors)] if hasattr(torch.jit, "trace") else []
    for made in (torch.vmap(rotate), make_fx(rotate)(-vectors), *scripted):
        assert_close(made(vectors), rotate(vectors))  # TorchScript fuses multiply-adds


def test_a_copier_copies_every_byte_of_many_tensors(device):
    rng, sizes = np.random.default_rng(0), [0, 1, 7, 8, 9, 2047, 2048, 2049, 70_001]
    kinds = [torch.bool, torch.uint8, torch.float32, torch.int64]
    tensors = [torch.zeros(size, dtype=kind, device=device) for size in sizes for kind in kinds]
    copier, kept = Copier(tensors), []
    for _ in range(2):
        for tensor in tensors:
            tensor.copy_(torch.from_numpy(rng.integers(0, 5, len(tensor))))
        kept.append((copier(), [tensor.clone() for tensor in tensors]))
    for copies, expected in kept:
        assert_same_bits(copies, expected)


@pytest.mark.parametrize("share", [0.01, 0.5, 1])
def test_a_write_to_many_envs_lands_where_numpy_puts_it(device, share):
    rng, count = np.random.default_rng(0), 2**16 + 37
    expected = rng.normal(size=(2 * count, 13)).astype(np.float32)
    tensor, rows = torch.tensor(expected, device=device), rng.permutation(2 * count)[:count]
    buffer = ss.RigidBodyBuffer(tensor, quat_order="xyzw")
    actor, xyzw = buffer.actor(rows), [0, 1, 2, 4, 5, 6, 3, *range(7, 13)]
    values = rng.normal(size=(count, 13)).astype(np.float32)
    mask, scope = rng.random((2, count)) < [[share], [0.9]]
    with buffer.only(scope):
        actor.set_state(values, mask=mask)
    expected[rows[mask & scope]] = values[mask & scope][:, xyzw]
    ids = rng.permutation(count)[: int(share * count)]
    actor.set_linear_velocity(values[: len(ids), :3], env_ids=ids)
    expected[rows[ids], 7:10] = values[: len(ids), :3]
    assert_same_bits(tensor, expected)


def test_a_hook_that_read_a_pose_still_gets_current_velocities(physics):
    class Reader(Yard):
        def reset(self):
            shake(SimpleNamespace(**vars(self.yard), scene=self.scene))

        def observe(self):
            tip = self.yard.crane.links_map["tip"]
            return torch.cat([tip.pose.raw_pose, tip.linear_velocity, tip.angular_velocity], dim=1)

    env = make(Reader, 2, graph=False, **physics)
    observation, _ = env.reset(seed=0)
    for row in range(2):
        expected = body_state(*in_plain_mujoco(env.task.yard.crane, row), "tip")
        assert_close(observation[row], expected, atol=1e-4)


def test_a_reset_restores_wide_and_narrow_fields(device, backend):
    builder = ss.SceneBuilder()
    fields = [builder.add_field(f"f{n}", shape=n, default=np.arange(n)) for n in (3, 5000)]
    scene = builder.build(3, device=device, backend=backend)
    for field in fields:
        field.set(-field.value)
    scene.reset(env_ids=1)
    for field in fields:
        assert_close(field.value, np.outer([-1, 1, -1], np.arange(field.shape[0])))


def test_a_transposed_observation_comes_back_with_plain_strides(physics):
    class Column(Yard):
        def observe(self):
            return torch.stack([self.yard.box.pose.p[:, 2]]).T

    env = make(Column, 3, **physics)
    assert env.reset(seed=0)[0].stride() == env.step(torch.zeros(3, 4))[0].stride() == (1, 1)


def test_evaluate_sees_its_own_writes_and_a_failed_env_as_new(physics):
    class Watcher(Yard):
        before_substep = ss.Task.before_substep

        def evaluate(self):
            crane = self.yard.crane
            tip, qpos = crane.links_map["tip"], crane.qpos
            stepped = tip.pose.p
            crane.set_qpos(qpos[:, :1] + 0.25, joints="lift")
            self.bonus.set(stepped[0, 2])
            return ss.Outcome(tip.pose.p[:, 2] - stepped[:, 2])

    env = make(Watcher, 2, on_fault="ignore", **physics)
    env.reset(seed=0)
    env.task.yard.crane.set_pose(ss.Pose([0, 2, 3]))
    reward = env.step(torch.tensor([[torch.nan] * 4, [0] * 4]))[1]
    assert_close(reward, [0, 0.25])
    assert_close(env.task.bonus.value, 0.5 + 0.3 - 0.2)
