"""Buffers of other simulators. `buffers/test_setters_property.py` covers each setter's writes."""

import gc
import subprocess
import sys

import numpy as np
import pytest
import torch
import warp as wp

import simstate as ss
from helpers import assert_close, assert_same_bits, deterministic, rows
from simstate.compute.streams import start_warp

from_parts = ss.RigidBodyBuffer.from_parts


def zeros(count, dtype, device="cpu", **more):
    start_warp()
    return wp.zeros(count, dtype=dtype, device=device, **more)


def arm(dof=2, root=None, **more):
    return ss.JointBuffer(qpos=rows(3, 4)).articulation([2, 0], dof, root, **more)


def test_parts_are_read_where_they_lie(device, backend):
    pose, twist, force = rows(4, 7, device), rows(4, 6, device), rows(4, 4, device)
    buffer = from_parts(
        pose=pose,
        linear_velocity=twist[:, 3:],
        angular_velocity=twist[:, :3],
        force=force,
        quat_order="xyzw",
        backend=backend,
    )
    for envs in ([2, 0], [1, 3]):
        actor = buffer.actor(envs)
        twist.add_(1)
        state = torch.cat([pose[:, [0, 1, 2, 6, 3, 4, 5]], twist[:, 3:], twist[:, :3]], dim=1)
        assert_same_bits(actor.state, state[envs])
        assert_same_bits(actor.force, force[envs, :3])
        actor.force.zero_()
        assert force.all() and actor.force.is_contiguous()


def test_warp_arrays_are_adopted_in_newtons_order(device, backend):
    poses = zeros(3, wp.transform, device, requires_grad=True)
    twists, wrenches = (zeros(3, wp.spatial_vector, device) for _ in range(2))
    with torch.inference_mode(), torch.device("meta"):
        buffer = from_parts(
            pose=poses,
            linear_velocity=twists,
            angular_velocity=twists,
            force=wrenches,
            torque=wrenches,
            backend=backend,
        )
    actor = buffer.actor([2, 0])
    actor.set_state(rows(2, 13))
    actor.set_force([1, 2, 3], env_ids=0)
    actor.set_torque([4, 5, 6], env_ids=0)
    buffer.check()
    assert poses.numpy()[2].tolist() == [1, 2, 3, 5, 6, 7, 4]
    assert twists.numpy()[0].tolist() == [21, 22, 23, 24, 25, 26]
    assert wrenches.numpy().tolist() == [[0] * 6, [0] * 6, [1, 2, 3, 4, 5, 6]]
    del poses, twists, wrenches, buffer
    gc.collect()
    others = [wp.full(21, 9.0, device=device) for _ in range(8)]
    assert_same_bits(actor.state, rows(2, 13))
    assert others[0].numpy()[0] == 9


def test_values_and_masks_may_be_warp_arrays(device, backend):
    poses = zeros(2, wp.transform, device)
    actor = from_parts(pose=poses, backend=backend).actor([0, 1])
    value = wp.array(rows(2, 7).numpy(), dtype=wp.transform, device=device)
    actor.set_pose(value, mask=wp.array([False, True], dtype=bool, device=device))
    assert poses.numpy().tolist() == [[0] * 7, [8, 9, 10, 11, 12, 13, 14]]
    assert actor.pose.q[1].tolist() == [14, 11, 12, 13]


def test_warps_rotations_are_xyzw_wherever_a_pose_is_taken(device):
    turn = wp.quat_from_axis_angle(wp.vec3(1, 0, 0), 0.5)
    transform = wp.transform(wp.vec3(1, 2, 3), turn)
    expected = ss.Pose.from_euler([1, 2, 3], [0.5, 0, 0]).raw_pose.expand(2, 7)
    builder = ss.SceneBuilder()
    ball = builder.add_sphere("ball", 0.1, pose=transform)
    builder.build(2, device="cpu")
    assert_close(ball.pose.raw_pose, expected)
    actor = from_parts(pose=zeros(2, wp.transform, device)).actor([0, 1])
    transforms = wp.array([transform] * 2, dtype=wp.transform, device=device)
    turns = wp.array([turn] * 2, dtype=wp.quat, device=device)
    poses = [ss.Pose([1, 2, 3], q) for q in (turn, [turn, turn], turns)]
    poses += [ss.Pose.from_xyzw([1, 2, 3], turns), ss.Pose.from_raw(transforms)]
    for body in (ball, actor):
        for value in (transform, [transform] * 2, transforms, *poses):
            body.set_pose(ss.Pose())
            body.set_pose(value)
            assert_close(body.pose.raw_pose, expected)

    free_joints = zeros(2, wp.transform, device)
    ss.JointBuffer(qpos=free_joints).articulation([0, 1], 7).set_qpos(transforms)
    assert_same_bits(free_joints.numpy(), transforms.numpy())


def test_a_value_that_only_overlaps_a_part_is_copied_first(device, backend):
    tensor = rows(3000, 13, device)
    before = tensor.clone()
    pose, linear, angular = (wp.from_torch(x) for x in tensor[1:].split([7, 3, 3], dim=1))
    buffer = from_parts(
        pose=pose, linear_velocity=linear, angular_velocity=angular, backend=backend
    )
    buffer.actor(range(2999)).set_state(tensor[:-1])
    assert_same_bits(tensor[1:], before[:-1])


def test_an_env_that_lacks_the_actor_reads_zeros(device, backend):
    tensor = rows(3, 13, device)
    tensor[0] = torch.nan
    tensor[2, 3:7] = torch.tensor([0, 1, 0, 0])  # upside down
    buffer = ss.RigidBodyBuffer(tensor, backend=backend)
    actor = buffer.actor([-1, 2, -1])
    actor.present.fill_(True)
    assert actor.present.tolist() == [False, True, False] and actor.present.device == tensor.device
    assert_same_bits(actor.state, torch.stack([torch.zeros(13), tensor[2].cpu(), torch.zeros(13)]))
    assert_close(actor.projected_gravity, [[0, 0, 0], [0, 0, 1], [0, 0, 0]])
    assert_close(actor.local_linear_velocity, [[0, 0, 0], [34, -35, -36], [0, 0, 0]])

    before = tensor.clone()
    nowhere = buffer.actor([-1, -1])
    nowhere.set_state(rows(2, 13))
    assert_same_bits(tensor, before)
    assert not nowhere.state.any() and buffer.actor([0, 1]).present.all()


def test_joints_are_read_without_their_padding(device, backend):
    names = ["qpos", "qvel", "qf", "target_qpos", "target_qvel"]
    parts = {name: rows(3, 4, device) + 100 * i for i, name in enumerate(names)}
    joints = ss.JointBuffer(**parts, backend=backend)
    robot = joints.articulation([2, -1, 0], dof=3, names=["a", "b1", "b2"])
    for name, tensor in parts.items():
        expected = [tensor[2, :3].tolist(), [0, 0, 0], tensor[0, :3].tolist()]
        assert getattr(robot, name).tolist() == expected
    forms = (["b1", "b2"], "b.", [1, "b2"], [-2, -1], slice(1, None), range(1, 3))
    for form in (*forms, np.array([1, 2]), torch.tensor([1, 2], device=device), [np.int32(1), 2]):
        assert robot.get_qpos(form).tolist() == [[10, 11], [0, 0], [2, 3]]
    assert robot.get_qvel(0).tolist() == [[109], [0], [101]]
    assert (robot.dof, robot.joint_names) == (3, ["a", "b1", "b2"])
    assert robot.present.tolist() == [True, False, True]

    with joints.only([True, True, False], compact=True):
        robot.set_qpos(torch.zeros(2, 0), joints=[])
        joints.articulation([0, 1, 2], dof=0).set_qpos(torch.zeros(2, 0))
    assert_same_bits(parts["qpos"], rows(3, 4))


def test_either_buffers_scope_confines_a_root_and_no_other_actor(device, backend):
    states = torch.zeros(6, 13, device=device)
    bodies = ss.RigidBodyBuffer(states, backend=backend)
    joints = ss.JointBuffer(qpos=torch.zeros(3, 1, device=device), backend=backend)
    cube = bodies.actor([3, 4, 5])
    robot = joints.articulation([0, 1, 2], 1, root=bodies.actor([0, 1, 2]))
    with bodies.only([True, True, False]), joints.only([False, True, True], compact=True):
        robot.set_linear_velocity(rows(2, 3))
        robot.set_qpos(rows(2, 1))
        cube.set_linear_velocity(rows(3, 3))
    assert states[:, 7].tolist() == [0, 1, 0, 1, 4, 0]
    assert robot.qpos.tolist() == [[0], [1], [2]]
    for outer, inner in ((joints, bodies), (bodies, joints)):
        robot.set_angular_velocity([0, 0, 0])
        first, second = [True, True, False], [False, True, True]
        with outer.only(first, compact=True), inner.only(second, compact=True):
            robot.set_angular_velocity(rows(2, 3))
        assert states[:3, 10].tolist() == [0, 1, 0]
    rootless = joints.articulation([0, 1, 2], 1, root=bodies.actor([-1, 1, 2]))
    assert rootless.projected_gravity[:, 2].tolist() == [0, -1, -1]
    robot.pose = ss.Pose([1, 2, 3])
    assert robot.state[:, :4].tolist() == [[1, 2, 3, 1]] * 3


def test_the_innermost_compact_scope_orders_the_rows(device, backend):
    qpos = torch.zeros(4, 1, device=device)
    joints = ss.JointBuffer(qpos=qpos, backend=backend)
    robot = joints.articulation(range(4), 1)
    mask = torch.tensor([True, False, True, True], device=device)
    with joints.only(mask, compact=True):
        mask.fill_(False)
        with joints.only([False, True, True, True]):
            robot.set_qpos(rows(3, 1))
        assert qpos[:, 0].tolist() == [0, 0, 2, 3]
        with (
            pytest.raises(ZeroDivisionError),
            joints.only([False, True, True, False], compact=True),
        ):
            robot.set_qpos([[7], [8]])
            _ = 1 / 0
        robot.set_qpos(rows(3, 1) * 10, mask=[True, True, False, False])
    assert qpos[:, 0].tolist() == [10, 0, 8, 3]
    robot.set_qpos(rows(4, 1))
    assert_same_bits(qpos, rows(4, 1))


@pytest.mark.parametrize("num_envs", [6, 70_000])
def test_a_compact_value_of_the_wrong_length_writes_nothing(device, backend, num_envs):
    memory = torch.zeros(num_envs + 2, 16, device=device)
    pose, linear, angular, qpos = memory[1:-1].split([7, 3, 3, 3], dim=1)
    parts = {"pose": pose, "linear_velocity": linear, "angular_velocity": angular}
    root = from_parts(**parts, backend=backend).actor(range(num_envs))
    joints = ss.JointBuffer(qpos=qpos, backend=backend)
    robot = joints.articulation(range(num_envs), 3, root)
    for count, lengths in ((3, (0, 2, 4, num_envs, num_envs + 1)), (0, (2,))):
        mask = torch.arange(num_envs, device=device) >= num_envs - count
        for setter, width in ((robot.set_qpos, 3), (robot.set_state, 13)):
            for length in lengths:
                problem = rf"articulation.(qpos|state) takes one row.*(\({count}, |made {count} )"
                with pytest.raises(ValueError, match=problem), joints.only(mask, compact=True):
                    setter(rows(length, width, device))
                    joints.check()
                joints.check()
            with pytest.raises(ValueError, match=r"got \(3, 2\)"), joints.only(mask, compact=True):
                setter(rows(3, 2, device))
    with joints.only(mask, compact=True):
        robot.set_state([])
    joints.check()
    assert not memory.any()


@pytest.mark.cuda
def test_the_next_write_reports_a_wrong_length_and_a_host_mask_does_at_once(backend):
    joints = ss.JointBuffer(qpos=torch.zeros(3, 1, device="cuda"), backend=backend)
    robot = joints.articulation([0, 1, 2], 1)
    with joints.only(torch.ones(3, dtype=torch.bool, device="cuda"), compact=True):
        robot.set_qpos(rows(2, 1))
    assert not robot.qpos.any()
    with pytest.raises(ValueError, match="dropped all its rows"):
        robot.set_qpos([1])
    with pytest.raises(ValueError, match=r"got \(2, 1\)"), joints.only([True] * 3, compact=True):
        robot.set_qpos(rows(2, 1, "cuda"))


@pytest.mark.parametrize("dof", [1, 9, 32, 45])
@pytest.mark.parametrize("layout", ["packed", "strided", "shuffled with gaps"])
def test_large_batches_equal_numpy(device, backend, dof, layout):
    """From 65,536 envs on, a GPU has another kernel, in which 32 threads share several envs."""
    rng, n = np.random.default_rng(dof), 70_001 if device == "cuda" else 101
    expected = rng.random((2 * n, dof + (layout != "packed")), np.float32)
    places = {"packed": np.arange(n) + 1, "strided": np.arange(n) * 2}.get(layout)
    if places is None:
        places = np.where(rng.random(n) < 0.2, -1, rng.permutation(2 * n)[:n])
    qpos = torch.tensor(expected, device=device)
    joints = ss.JointBuffer(qpos=qpos, backend=backend)
    robot = joints.articulation(places, dof)
    for i, share in enumerate([0, 0.05, 0.5, 0.97, 1, 1]):
        mask = rng.random(n) < share
        on_device = torch.tensor(mask, device=device)
        columns = rng.permutation(dof)[: (dof + 1) // 2] if i % 2 else None
        chosen = np.arange(dof) if columns is None else columns
        for is_compact in (False, True):
            values = rng.random((n, len(chosen)), np.float32)
            written = mask & (places >= 0)
            expected[np.ix_(places[written], chosen)] = values[written]
            with deterministic(i > 2), joints.only(on_device, compact=is_compact):
                robot.set_qpos(values[mask] if is_compact else values, joints=columns)
            joints.check()
            assert_same_bits(qpos, expected)


def pose_only():
    return from_parts(pose=rows(2, 7)).actor([0, 1])


def scopes_of_two_sizes():
    bodies = ss.RigidBodyBuffer(rows(3, 13))
    joints = ss.JointBuffer(qpos=rows(3, 1))
    robot = joints.articulation([0, 1], 1, bodies.actor([0, 1]))
    bodies.actor([2])
    with bodies.only([True]), joints.only([True, True]):
        robot.set_pose(ss.Pose())


TWIST = rows(2, 6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: from_parts(), ValueError, "at least one of pose"),
        (lambda: from_parts(pose=rows(2, 13)), ValueError, r"pose must have shape \(rows, 7\)"),
        (lambda: from_parts(force=TWIST), ValueError, r"\(rows, 3\) or \(rows, 4\), got \(2, 6\)"),
        (lambda: from_parts(pose=zeros(2, wp.spatial_vector)), ValueError, r"got \(2, 6\)"),
        (lambda: from_parts(pose=zeros(2, wp.transformd)), TypeError, "pose must be a float32"),
        (lambda: from_parts(pose=rows(2, 7), force=rows(3, 3)), ValueError, "got 2 and 3"),
        (lambda: from_parts(force=TWIST[:, :3], torque=TWIST[:, 2:5]), ValueError, "share memory"),
        (lambda: from_parts(pose=zeros((2, 1), wp.transform)), ValueError, r"array\[:, i\]"),
        (lambda: ss.JointBuffer(qpos=zeros((2, 1, 3), float)), ValueError, r"array\[:, i\]"),
        (lambda: from_parts(force=TWIST[:, :1].expand(2, 3)), ValueError, "force is expanded"),
        (lambda: from_parts(force=rows(2, 3), quat_order="w"), ValueError, "'wxyz', 'xyzw'"),
        (lambda: from_parts(force=rows(0, 3)).actor([-1]), IndexError, "has no rows"),
        (lambda: from_parts(force=rows(2, 3)).actor([-2]), IndexError, "or -1 for an env"),
        (lambda: from_parts(force=rows(2, 3)).only([True], compact="no"), TypeError, "compact"),
        (lambda: pose_only().set_force([0, 0, 0]), TypeError, "from_parts its force"),
        (lambda: pose_only().state, TypeError, "its linear_velocity and angular_velocity"),
        (lambda: pose_only().set_mass(1), TypeError, "no mass: its buffers hold only its pose"),
        (lambda: ss.JointBuffer(), ValueError, "at least one of qpos"),
        (lambda: ss.JointBuffer(qpos=zeros(4, float)), ValueError, "for a flat array"),
        (lambda: ss.JointBuffer(qpos=rows(2, 7), qvel=TWIST), ValueError, "free or ball joint"),
        (lambda: ss.JointBuffer(qf=np.zeros((2, 2))), TypeError, "qf must be a float32"),
        (lambda: arm(dof=5), ValueError, "only 4 columns"),
        (lambda: arm(dof=2.0), TypeError, "dof must be an int"),
        (lambda: arm(names=["a"]), ValueError, "2 distinct names"),
        (lambda: arm(names=["a", "a"]), ValueError, "2 distinct names"),
        (lambda: arm(names=[0, 1]), TypeError, "strings"),
        (lambda: arm(root=arm()), TypeError, "actor of a RigidBodyBuffer"),
        (lambda: arm(root=from_parts(pose=rows(1, 7)).actor([0])), ValueError, "root has 1 envs"),
        (lambda: arm().set_pose(ss.Pose()), TypeError, "articulation its root"),
        (lambda: arm().qvel, TypeError, "give JointBuffer its qvel"),
        (lambda: arm().set_qpos([0], joints=2), IndexError, "joint 2 is out of range for 2"),
        (lambda: arm().set_qpos([0, 0], joints=[1, -1]), ValueError, "joint 1 is repeated"),
        (lambda: arm().set_qpos([0], joints="a"), ValueError, "pass names="),
        (lambda: arm().set_qpos([0], joints=[True, False]), TypeError, "column numbers or names"),
        (lambda: arm().set_qpos([0], joints=[1.0]), TypeError, "column numbers or names"),
        (lambda: arm().set_qpos([0, 0], joints={0, 1}), TypeError, "a set's order"),
        (lambda: arm(names=["a", "b"]).get_qpos("c"), ValueError, "its joints are: a, b"),
        (lambda: arm().set_qpos(rows(2, 4)), ValueError, r"\(2, 2\).*got \(2, 4\)"),
        (lambda: setattr(arm(), "qpos", 0), AttributeError, r"call set_qpos\(\)"),
        (scopes_of_two_sizes, ValueError, "masks of 1 and of 2 envs"),
    ],
)
def test_bad_parts_and_joints(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.cuda
def test_parts_and_roots_are_on_one_device():
    with pytest.raises(ValueError, match="pose and force must be on one device"):
        from_parts(pose=rows(2, 7), force=rows(2, 3, "cuda"))
    with pytest.raises(ValueError, match="root is on cuda:0"):
        arm(root=from_parts(pose=rows(2, 7, "cuda")).actor([0, 1]))


def test_a_foreign_buffer_reads_wxyz_and_is_not_copied(device, backend):
    tensor = rows(4, 13, device)
    buffer = ss.RigidBodyBuffer(tensor, backend=backend, quat_order="xyzw")
    actor = buffer.actor([2, 0])
    assert actor.pose.q.tolist() == [[33, 30, 31, 32], [7, 4, 5, 6]]
    tensor[0, 7] = -1
    assert actor.state[1].tolist() == [1, 2, 3, 7, 4, 5, 6, -1, 9, 10, 11, 12, 13]
    with buffer.only([False, True]):
        actor.pose = ss.Pose()
    buffer.check()
    assert tensor[[0, 2], :7].tolist() == [[0, 0, 0, 0, 0, 0, 1], list(range(27, 34))]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ss.RigidBodyBuffer(torch.zeros(4, 12)), ValueError, r"\(rows, 13\)"),
        (lambda: ss.RigidBodyBuffer(rows(4, 13).double()), TypeError, "float32"),
        (lambda: ss.RigidBodyBuffer(np.zeros((4, 13))), TypeError, "ndarray"),
        (lambda: ss.RigidBodyBuffer(rows(1, 13).expand(4, 13)), ValueError, "share memory"),
        (lambda: ss.RigidBodyBuffer(rows(4, 13), quat_order="xyz"), ValueError, "'wxyz', 'xyzw'"),
        (lambda: ss.RigidBodyBuffer(rows(4, 13), backend="jax"), ValueError, "'warp', 'torch'"),
        (lambda: ss.RigidBodyBuffer(rows(4, 13)).actor([1, 1]), ValueError, "row 1 is repeated"),
        (lambda: ss.RigidBodyBuffer(rows(4, 13)).actor([4]), IndexError, "rows 0 to 3"),
        (lambda: ss.RigidBodyBuffer(rows(4, 13)).actor([]), ValueError, "one row per env"),
        (lambda: ss.RigidBodyBuffer(rows(4, 13)).actor([0.5]), TypeError, "integers"),
    ],
)
def test_bad_foreign_buffers(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_foreign_buffer_needs_no_engine():
    code = """
import sys, torch, simstate as ss
ss.RigidBodyBuffer(torch.zeros(2, 13)).actor([1]).set_pose(ss.Pose())
ss.JointBuffer(qpos=torch.zeros(2, 1)).articulation([1], 1).set_qpos([1])
assert not {"mujoco", "mujoco_warp"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
