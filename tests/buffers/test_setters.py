import numpy as np
import pytest
import torch

import simstate as ss
from helpers import assert_same_bits, build_yard, rows, state_of


@pytest.fixture
def yard(device, backend):
    return build_yard(3, device=device, backend=backend)


def poses(count, device="cpu"):
    value = rows(count, 7, device)
    value[:, 3:] /= value[:, 3:].norm(dim=1, keepdim=True)
    return value


def test_selector_forms_agree(device, backend):
    value, results = poses(3, device), []
    mask = torch.tensor([False, True, False, True, False, True, False], device=device)
    for selector in (
        {"mask": mask},
        {"env_ids": [1, 3, -2]},
        {"env_ids": slice(1, None, 2)},
        {"env_ids": mask.nonzero()[:, 0]},
    ):
        yard = build_yard(7, device=device, backend=backend)
        yard.box.set_pose(value, **selector)
        assert_same_bits(yard.box.pose.raw_pose[mask], value)
        results.append(state_of(yard.scene))
        assert_same_bits(results[-1], results[0])


def test_rows_follow_the_order_of_ids_and_the_last_duplicate_wins(device, backend):
    yard, value = build_yard(6, device=device, backend=backend), rows(3, 3, device)
    yard.goal.set(value[:2], env_ids=[5, 1])
    yard.goal.set(value, env_ids=torch.tensor([2, 0, 2], device=device))
    assert_same_bits(yard.goal.value[[5, 1, 2, 0]], value[[0, 1, 2, 1]])


@pytest.mark.parametrize(
    ("value", "selector", "error", "message"),
    [
        (np.ones(7), {"env_ids": [3]}, IndexError, "3, out of range for 3 envs"),
        (np.ones(7), {"env_ids": [0, -4]}, IndexError, "-4, out of range"),
        (np.ones(7), {"env_ids": np.array([2**64 - 1], np.uint64)}, IndexError, "out of range"),
        (np.ones(7), {"env_ids": [0.0]}, TypeError, "must be integers"),
        (np.ones(7), {"env_ids": [True, False, True]}, TypeError, "pass bools as mask"),
        (np.ones(7), {"env_ids": [[0]]}, ValueError, "flat list"),
        (np.ones(7), {"mask": [True, False]}, ValueError, r"shape \(3,\).*got \(2,\)"),
        (np.ones(7), {"mask": np.ones((3, 1), bool)}, ValueError, r"got \(3, 1\)"),
        (np.ones(7), {"mask": torch.ones(3)}, TypeError, "dtype bool"),
        (np.ones(7), {"mask": [True] * 3, "env_ids": [0]}, ValueError, "not both"),
        (np.ones((2, 7)), {}, ValueError, r"box.pose .*\(3, 7\).*got \(2, 7\)"),
        (np.ones((3, 7)), {"env_ids": [0, 1]}, ValueError, r"\(2, 7\).*got \(3, 7\)"),
        (np.ones((2, 7)), {"mask": [True, False, False]}, ValueError, r"true entry.*got \(2, 7\)"),
        (np.ones((3, 6)), {"mask": [False] * 3}, ValueError, r"got \(3, 6\)"),
        (1.0, {}, ValueError, r"got \(\)"),
        (torch.ones(7, dtype=torch.complex64), {}, TypeError, "real numbers"),
        ("pose", {}, TypeError, "real numbers"),
        (None, {}, TypeError, "NoneType"),
        ([[1] * 7, [1] * 6, [1] * 7], {}, ValueError, "equal length"),
    ],
)
def test_bad_input_writes_nothing(yard, value, selector, error, message):
    before = state_of(yard.scene)
    with pytest.raises(error, match=message):
        yard.box.set_pose(value, **selector)
    assert_same_bits(state_of(yard.scene), before)
    yard.box.set_pose(poses(3))
    assert_same_bits(yard.box.pose.raw_pose, poses(3))


@pytest.mark.parametrize("num_envs", [65_535, 65_536, 1_000_000])
def test_large_batches(device, backend, num_envs):
    tensor = torch.zeros(num_envs, 13, device=device)
    actor = ss.RigidBodyBuffer(tensor, backend=backend).actor(range(num_envs))
    value = rows(7, num_envs, device).T
    actor.set_pose(value, mask=torch.zeros(num_envs, dtype=torch.bool))
    assert not tensor.any()
    actor.set_pose(value)
    actor.set_linear_velocity(rows(1, 3, device).expand(num_envs, 3))
    actor.set_angular_velocity([7, 8, 9], env_ids=-1)
    assert torch.equal(tensor[:, :7], value)
    assert tensor[-2:, 7:].tolist() == [[1, 2, 3, 0, 0, 0], [1, 2, 3, 7, 8, 9]]


def test_the_value_may_be_a_view_of_the_destination(device, backend):
    tensor = rows(500, 13, device)
    before = tensor.clone()
    actor = ss.RigidBodyBuffer(tensor, backend=backend).actor(range(499, -1, -1))
    actor.set_state(tensor)
    assert torch.equal(tensor, before.flip(0))

    yard = build_yard(3, device=device, backend=backend)
    yard.crane.set_qvel(rows(3, 5))
    yard.crane.set_qvel(yard.scene.qvel[:2, :5], env_ids=[1, 2])
    assert_same_bits(yard.crane.qvel, rows(3, 5)[[0, 0, 1]])


def test_a_list_of_tensors(yard, device):
    yard.goal.set(list(rows(3, 3, device)))
    assert_same_bits(yard.goal.value, rows(3, 3))


def test_scopes_nest_and_end(yard, device):
    mask = torch.tensor([True, True, False], device=device)
    with yard.scene.only(mask):
        mask.fill_(False)
        with pytest.raises(ZeroDivisionError), yard.scene.only([False, True, True]):
            yard.goal.set(rows(3, 3) * 10)
            _ = 1 / 0
        yard.goal.set([0, 0, 0], env_ids=[0, 2])
    assert yard.goal.value.tolist() == [[0, 0, 0], [40, 50, 60], [1, 2, 3]]
    yard.goal.set([5, 5, 5])
    assert (yard.goal.value == 5).all()
    with pytest.raises(ValueError, match=r"shape \(3,\)"), yard.scene.only([True]):
        pass


def test_reads_are_copies(yard):
    before = state_of(yard.scene)
    tip = yard.crane.links_map["tip"]
    for read in (yard.box.pose.p, yard.box.state, yard.crane.qpos, tip.state, yard.goal.value):
        read.fill_(9)
    assert_same_bits(state_of(yard.scene), before)


def test_joint_selections(yard):
    yard.crane.set_qpos([5.0], joints="lift")  # beyond its limit
    yard.crane.set_qpos(torch.zeros(3, 0), joints=[])
    assert yard.crane.qpos.tolist() == [[5, 0, 1, 0, 0, 0]] * 3
    with pytest.raises(ValueError, match="no joint 'elbow'; its joints are: lift, swing, swivel"):
        yard.crane.set_qpos([0], joints=["elbow"])
    with pytest.raises(ValueError, match="'hoist' is repeated"):
        yard.crane.set_ctrl([0, 0], actuators=["hoist", "hoist"])
    with pytest.raises(TypeError, match="set's order"):
        yard.crane.set_qvel([0, 0], joints={"lift", "swing"})
    with pytest.raises(KeyError, match="no link 'claw'; its links are: base, carriage"):
        yard.crane.links_map["claw"]


def test_links_cannot_be_set(yard):
    tip = yard.crane.links_map["tip"]
    with pytest.raises(TypeError, match="set_qpos"):
        tip.pose = ss.Pose()
    with pytest.raises(TypeError, match="follows from its articulation"):
        tip.set_linear_velocity([0, 0, 0])


def test_kinematic_bodies_take_no_velocity(yard):
    for body in (yard.paddle, yard.crane):
        before = body.state
        body.set_state(before)
        for write in (
            lambda body=body: body.set_linear_velocity([1, 0, 0]),
            lambda body=body: body.set_angular_velocity([1, 0, 0]),
            lambda body=body: body.set_state(np.ones(13)),
        ):
            with pytest.raises(ValueError, match="takes no velocity"):
                write()
        assert_same_bits(body.state, before)


def test_a_velocity_in_a_row_that_is_not_selected_does_not_count(yard):
    state, first = np.ones((yard.scene.num_envs, 13)), np.arange(yard.scene.num_envs) == 0
    state[0, 7:] = 0
    expected = yard.paddle.state
    expected[0, :3], expected[0, 3:7] = 1, 0.5
    yard.paddle.set_state(state, mask=first)
    with yard.scene.only(first):
        yard.paddle.set_state(torch.tensor(state, device=yard.scene.device))
    yard.scene.check()
    assert_same_bits(yard.paddle.state, expected)


def test_assigning_points_to_the_setter(yard):
    with pytest.raises(AttributeError, match=r"call set_qpos\(\)"):
        yard.crane.qpos = 0
    with pytest.raises(AttributeError, match=r"call set\(\)"):
        yard.goal.value = 0


def test_a_lazily_negated_value_in_a_buffer_from_inference_mode(device, backend):
    with torch.inference_mode():
        states = torch.zeros(2, 13, device=device)
    actor = ss.RigidBodyBuffer(states, backend=backend).actor([1])
    actor.set_linear_velocity(torch.full((3,), 1j, device=device).conj().imag)
    assert states[:, 7].tolist() == [0, -1]


@pytest.mark.cuda
def test_setters_and_steps_work_in_the_callers_own_graph(backend):
    eager, graphed = (build_yard(3, device="cuda", backend=backend) for _ in range(2))
    mask = torch.tensor([True, False, False], device="cuda")

    def work(yard):
        yard.box.set_pose(ss.Pose([0, 0, 0.5]), mask=mask)
        yard.crane.set_qpos([0.25], joints=["swing"], env_ids=[2])
        yard.scene.step()

    for yard in (eager, graphed):
        work(yard)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work(graphed)
    for i in range(2000):  # pushes the graph's constants out of the cache
        graphed.goal.set([i, i, i])
    graphed.goal.set([1, 2, 3])
    mask.logical_not_()
    graph.replay()
    work(eager)
    assert_same_bits(state_of(graphed.scene), state_of(eager.scene))
