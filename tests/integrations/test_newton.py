"""Our setters over Newton's own arrays, against Newton's selection API and through its solvers."""

from functools import cache
from types import SimpleNamespace

import newton
import newton.examples
import numpy as np
import pytest
import torch
import warp as wp

import simstate as ss
from helpers import assert_same_bits, deterministic
from simstate.compute.streams import warp_stream

WORLDS = 5
DONE = [False, True, False, True, True]
TIMESTEP = 1e-3


@cache
def ants(device):
    """Newton's own ant, which floats and has 8 hinges."""
    ant, worlds = newton.ModelBuilder(), newton.ModelBuilder()
    ant.add_mjcf(newton.examples.get_asset("nv_ant.xml"), ignore_names=["floor", "ground"])
    ant.joint_target_ke[6:] = [5.0] * 8
    ant.joint_target_kd[6:] = [0.1] * 8
    worlds.replicate(ant, WORLDS)
    return worlds.finalize(device=device)


def simulation(model, solver):
    state, spare, control = model.state(), model.state(), model.control()

    def step(pairs):
        for _ in range(pairs):
            solver.step(state, spare, control, None, TIMESTEP)
            solver.step(spare, state, control, None, TIMESTEP)

    return SimpleNamespace(state=state, control=control, step=step)


def by_world(array):
    return wp.to_torch(array).view(WORLDS, -1)


def adopt_joints(sim, backend, names=None):
    q, qd = by_world(sim.state.joint_q), by_world(sim.state.joint_qd)
    roots = ss.RigidBodyBuffer.from_parts(
        pose=q[:, :7],
        linear_velocity=qd[:, :3],
        angular_velocity=qd[:, 3:6],
        quat_order="xyzw",
        backend=backend,
    )
    joints = ss.JointBuffer(
        qpos=q[:, 7:],
        qvel=qd[:, 6:],
        qf=by_world(sim.control.joint_f)[:, 6:],
        target_qpos=by_world(sim.control.joint_target_q)[:, 7:],
        target_qvel=by_world(sim.control.joint_target_qd)[:, 6:],
        backend=backend,
    )
    return joints, joints.articulation(range(WORLDS), 8, roots.actor(range(WORLDS)), names=names)


def draws(device, seed):
    rng = ss.Random(seed, WORLDS, device=device)
    pose = ss.Pose.from_euler(rng.normal("p", shape=3), rng.normal("euler", shape=3))
    twist, *rest = (rng.normal(f"{i}", shape=8) / 4 for i in range(6))
    return pose, twist[:, :6].contiguous(), *rest


def transforms(pose):
    return torch.cat([pose.p, pose.q[:, [1, 2, 3, 0]]], dim=1)


def assert_same_state(ours, theirs, device):
    """Newton's solvers add with atomics, so on a GPU two runs agree only closely."""
    for name in ("joint_q", "joint_qd", "body_q", "body_qd"):
        actual, expected = (getattr(sim.state, name).numpy() for sim in (ours, theirs))
        assert np.isfinite(actual).all()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3 * (device == "cuda"))


@pytest.mark.parametrize("compact", [False, True], ids=["per env", "compact"])
def test_a_reset_of_some_worlds_equals_that_of_newtons_selection(device, backend, compact):
    model = ants(device)
    solver = newton.solvers.SolverFeatherstone(model)
    ours, theirs, untouched = (simulation(model, solver) for _ in range(3))
    whole = newton.selection.ArticulationView(model, "ant")
    hinges = newton.selection.ArticulationView(
        model, "ant", exclude_joint_types=[newton.JointType.FREE]
    )
    joints, ant = adopt_joints(ours, backend, hinges.joint_dof_names)
    ours.step(2)
    untouched.state.assign(ours.state)
    theirs.state.assign(ours.state)
    pose, twist, qpos, qvel, qf, targets, speeds = draws(device, seed=0)
    done = torch.tensor(DONE, device=device)

    given = done if compact else slice(None)
    with deterministic(), joints.only(done, compact=compact):
        ant.set_pose(pose[given])
        ant.set_linear_velocity(twist[given, :3])
        ant.set_angular_velocity(twist[given, 3:])
        ant.set_qpos(qpos[given, 0::2], joints="hip_.")
        ant.set_qpos(qpos[given, 1::2], joints="ankle_.")
        ant.set_qvel(qvel[given])
        ant.set_qf(qf[given])
        ant.set_target_qpos(targets[given])
        ant.set_target_qvel(speeds[given])
    joints.check()

    def warp(tensor, dtype=None):
        return wp.from_torch(tensor[:, None], dtype)

    mask = wp.from_torch(done)
    whole.set_root_transforms(theirs.state, warp(transforms(pose), wp.transform), mask=mask)
    whole.set_root_velocities(theirs.state, warp(twist, wp.spatial_vector), mask=mask)
    hinges.set_dof_positions(theirs.state, warp(qpos), mask=mask)
    hinges.set_dof_velocities(theirs.state, warp(qvel), mask=mask)
    hinges.set_dof_forces(theirs.control, warp(qf), mask=mask)
    hinges.set_attribute("joint_target_q", theirs.control, warp(targets), mask=mask)
    hinges.set_attribute("joint_target_qd", theirs.control, warp(speeds), mask=mask)

    for part, names in (
        ("state", ("joint_q", "joint_qd")),
        ("control", ("joint_f", "joint_target_q", "joint_target_qd")),
    ):
        for name in names:
            assert_same_bits(*(by_world(getattr(getattr(x, part), name)) for x in (ours, theirs)))
    for sim in (ours, theirs):
        whole.eval_fk(sim.state, mask=mask)
    for sim in (ours, theirs, untouched):
        sim.step(10)
    assert_same_state(ours, theirs, device)
    moved = (by_world(ours.state.joint_q) - by_world(untouched.state.joint_q)).abs().amax(dim=1)
    assert (moved > 1e-3).tolist() == DONE

    assert_same_bits(ant.qpos, wp.to_torch(hinges.get_dof_positions(ours.state))[:, 0])
    assert_same_bits(transforms(ant.pose), wp.to_torch(whole.get_root_transforms(ours.state))[:, 0])


def test_the_strided_arrays_of_a_selection_can_be_adopted(device, backend):
    model = ants(device)
    state = model.state()
    view = newton.selection.ArticulationView(
        model, "ant", exclude_joint_types=[newton.JointType.FREE]
    )
    expected = by_world(state.joint_q).clone()
    expected[3, 7:] = torch.arange(8)
    joints = ss.JointBuffer(qpos=view.get_dof_positions(state)[:, 0], backend=backend)
    joints.articulation(range(WORLDS), 8).set_qpos(torch.arange(8), env_ids=3)
    assert_same_bits(by_world(state.joint_q), expected)


def test_bodies_and_forces_follow_newtons_laws(device, backend):
    """The odd worlds have a second body, which is the actor."""
    worlds = newton.ModelBuilder()
    for world in range(WORLDS):
        builder = newton.ModelBuilder()
        for _ in range(1 + world % 2):
            builder.add_body(mass=2.0, inertia=wp.diag(wp.vec3(4.0)))
        worlds.add_world(builder)
    model = worlds.finalize(device=device)
    state, after = model.state(), model.state()
    bodies = ss.RigidBodyBuffer.from_parts(
        pose=state.body_q,
        linear_velocity=state.body_qd,
        angular_velocity=state.body_qd,
        force=state.body_f,
        torque=state.body_f,
        backend=backend,
    )
    actor = bodies.actor([-1, 2, -1, 5, -1])
    with bodies.only([True, False, True, True, False], compact=True):
        actor.set_pose(ss.Pose.from_euler([[9, 9, 9], [9, 9, 9], [1, 2, 3]], [0, 0, torch.pi / 2]))
        actor.set_linear_velocity([1, 0, 0])
        actor.set_force([0, 20, 2 * 9.81])
        actor.set_torque([0, 0, 8])
    turned = wp.transform_point(wp.transform(*state.body_q.numpy()[5]), wp.vec3(1, 0, 0))
    np.testing.assert_allclose(turned, [1, 3, 3], atol=1e-6)

    solver = newton.solvers.SolverSemiImplicit(model, angular_damping=0.0)
    solver.step(state, after, model.control(), None, 0.1)
    state.assign(after)
    expected = [[0, 0, -0.981, 0, 0, 0], [1, 1, 0, 0, 0, 0.2]]
    np.testing.assert_allclose(actor.state[[1, 3], 7:].cpu(), expected, atol=1e-5)
    np.testing.assert_allclose(actor.pose.p[3].cpu(), [1.1, 2.1, 3], atol=1e-5)


@pytest.mark.cuda
def test_writes_on_torchs_default_stream_keep_their_order_with_newtons(backend):
    model = ants("cuda")
    state = model.state()
    actor = ss.RigidBodyBuffer.from_parts(pose=state.body_q, backend=backend).actor([0])
    actor.set_pose(ss.Pose())
    pose = ss.Pose([1, 2, 3]).raw_pose.cuda()
    torch.cuda._sleep(200_000_000)
    actor.set_pose(pose)
    assert wp.clone(state.body_q).numpy()[0].tolist() == [1, 2, 3, 0, 0, 0, 1]


@pytest.mark.cuda
def test_a_reset_and_newtons_step_share_a_graph(backend):
    model = ants("cuda")
    solver = newton.solvers.SolverFeatherstone(model)
    eager, graphed = simulation(model, solver), simulation(model, solver)
    pose, _, qpos, *_ = draws("cuda", seed=1)
    done = torch.zeros(WORLDS, dtype=torch.bool, device="cuda")

    def reset_and_step(sim):
        joints, ant = adopt_joints(sim, backend)

        def work():
            with joints.only(done):
                ant.set_pose(pose)
                ant.set_qpos(qpos)
            sim.step(1)

        return work

    works = [reset_and_step(eager), reset_and_step(graphed)]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with deterministic():
        for work in works:
            work()
        with (
            torch.cuda.graph(graph, stream=stream),
            wp.ScopedStream(warp_stream(0), sync_enter=False),  # a lasting `wp.stream_from_torch()`
            wp.ScopedCapture(external=True),
        ):
            works[1]()
    for mask in (DONE, [False] * WORLDS):
        done.copy_(torch.tensor(mask))
        works[0]()
        graph.replay()
    assert_same_state(graphed, eager, "cuda")
    assert ((by_world(graphed.state.joint_q)[:, :3] - pose.p).norm(dim=1) < 0.2).tolist() == DONE
