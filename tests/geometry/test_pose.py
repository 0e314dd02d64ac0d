import math

import mujoco
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import assert_close, assert_same_bits


def random_poses(count, seed=0, device="cpu"):
    rng = np.random.default_rng(seed)
    q = rng.normal(size=(count, 4))
    q /= np.linalg.norm(q, axis=1, keepdims=True)
    return ss.Pose(torch.tensor(rng.normal(size=(count, 3)), device=device), q)


def matrices(pose):
    result = np.tile(np.eye(4), (len(pose), 1, 1))
    for matrix, raw in zip(result, pose.raw_pose.double().cpu().numpy(), strict=True):
        rotation = np.zeros(9)
        mujoco.mju_quat2Mat(rotation, raw[3:])
        matrix[:3, :3], matrix[:3, 3] = rotation.reshape(3, 3), raw[:3]
    return result


def test_defaults_broadcasting_and_copying():
    assert ss.Pose().raw_pose.tolist() == [0, 0, 0, 1, 0, 0, 0]
    p = torch.ones(5, 3, dtype=torch.float64)
    pose = ss.Pose(p, [0, 0, 0, 1])
    p.zero_()
    assert pose.raw_pose.dtype == torch.float32
    assert pose.raw_pose.tolist() == [[1, 1, 1, 0, 0, 0, 1]] * 5


def test_algebra_equals_matrices(device):
    a, b = random_poses(50, 0, device), random_poses(50, 1, device)
    assert_close(a.to_matrix(), matrices(a))
    assert_close(matrices(a * b), matrices(a) @ matrices(b))
    assert_close(matrices(a.inv()), np.linalg.inv(matrices(a)))
    assert_close(a.rotate([1, 2, 3]), matrices(a)[:, :3, :3] @ [1, 2, 3])
    one = random_poses(1, 2)  # on the host
    assert_close(matrices(one[0] * a), matrices(one) @ matrices(a))
    assert_close(matrices(a * one[0]), matrices(a) @ matrices(one))


def test_from_matrix_handles_half_turns():
    pose = ss.Pose(q=np.concatenate([np.eye(4), random_poses(200).q]), p=[1, 2, 3])
    assert_close(matrices(ss.Pose.from_matrix(matrices(pose))), matrices(pose))
    assert not ss.Pose.from_matrix(matrices(pose)[:, :3, :3]).p.any()


def test_euler_angles_equal_mujocos():
    angles = np.random.default_rng(0).uniform(-1, 1, (200, 3)) * [3.1, 1.5, 3.1]
    pose = ss.Pose.from_euler([0, 0, 0], angles)
    for q, euler in zip(pose.q, angles, strict=True):
        expected = np.zeros(4)
        mujoco.mju_euler2Quat(expected, euler, "XYZ")
        assert_close(q, expected)
    assert_close(pose.to_euler(), angles)
    assert_close(ss.Pose(q=-pose.q).to_euler(), angles)


@pytest.mark.parametrize("pitch", [math.pi / 2, -math.pi / 2, math.pi / 2 - 1e-4])
def test_euler_angles_keep_the_rotation_in_gimbal_lock(pitch):
    pose = ss.Pose.from_euler(None, [[0.3, pitch, -1.1], [0, pitch, 0]])
    assert_close(matrices(ss.Pose.from_euler(None, pose.to_euler())), matrices(pose))


def test_xyzw():
    pose = ss.Pose.from_xyzw([0, 0, 0], [1, 2, 3, 4])
    assert pose.q.tolist() == [4, 1, 2, 3]
    assert pose.to_xyzw().tolist() == [1, 2, 3, 4]


def test_indexing_reaches_only_batch_axes():
    pose = random_poses(6)
    for index in (2, slice(1, 4), [5, 0], torch.arange(6) > 3, None):
        assert_same_bits(pose[index].raw_pose, pose.raw_pose[index])
    with pytest.raises(IndexError):
        pose[0][0]


OPERATIONS = {
    "multiply": lambda pose: (pose * pose).raw_pose,
    "inv": lambda pose: pose.inv().raw_pose,
    "rotate": lambda pose: pose.rotate(pose.p),
    "matrix": lambda pose: ss.Pose.from_matrix(pose.to_matrix()).raw_pose,
    "to_euler": lambda pose: pose.to_euler(),
    "from_euler": lambda pose: ss.Pose.from_euler(pose.p, pose.p).raw_pose,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_row_does_not_depend_on_its_batch(name, device):
    poses, operation = random_poses(301, device=device), OPERATIONS[name]
    alone = torch.cat([operation(poses[i : i + 1]) for i in range(len(poses))])
    assert_same_bits(operation(poses), alone)


@pytest.mark.cuda
@pytest.mark.parametrize("name", [name for name in OPERATIONS if "euler" not in name])
def test_cpu_and_gpu_agree(name):
    assert_same_bits(*(OPERATIONS[name](random_poses(999, device=d)) for d in ("cpu", "cuda")))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ss.Pose([1, 2]), r"p must have shape \(\.\.\., 3\), got \(2,\)"),
        (lambda: ss.Pose(np.zeros((2, 3)), np.ones((3, 4))), r"\(2, 3\) and \(3, 4\)"),
        (lambda: random_poses(2) * random_poses(3), "do not broadcast"),
        (lambda: ss.Pose.from_matrix(np.eye(2)), r"got \(2, 2\)"),
    ],
)
def test_bad_shapes(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_heading_is_the_yaw_whatever_the_roll_and_pitch(device):
    angles = ss.Random(0, 500, device=device).uniform("angles", [-3, -1.5, -3.1], [3, 1.5, 3.1])
    pose = ss.Pose.from_euler(None, angles)
    assert_close(pose.heading, angles[:, 2])
    assert_close(ss.Pose(q=-3 * pose.q).heading, angles[:, 2])
    assert_same_bits(pose[7].heading, pose.heading[7])
    assert ss.Pose(q=[[1, 0, 1, 0], [0, 0, 0, 1]]).heading.tolist() == [0, np.float32(np.pi)]


def test_angle_to_is_the_short_way_round_and_exact_for_small_angles(device):
    rng = ss.Random(0, 6, device=device)
    angles = torch.tensor([0, 1e-4, 1, 3, np.pi, 5], device=device)
    axes = torch.nn.functional.normalize(rng.normal("axes", shape=3))
    turn = torch.cat([(angles[:, None] / 2).cos(), (angles[:, None] / 2).sin() * axes], dim=1)
    start = ss.Pose(rng.normal("p", shape=3), rng.quaternion("q"))
    end = start * ss.Pose(q=turn)
    expected = [0, 1e-4, 1, 3, np.pi, 2 * np.pi - 5]
    assert_close(start.angle_to(end), expected, atol=1e-6)
    assert_close(end.angle_to(ss.Pose(q=-2 * start.q)), expected, atol=1e-6)
    assert start[:, None].angle_to(end).shape == (6, 6)
    with pytest.raises(TypeError, match="takes a Pose"):
        start.angle_to(turn)
