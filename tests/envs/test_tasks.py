"""The shipped tasks do what they say."""

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import MODELS, TASKS, assert_close, assert_same_bits, make, random_actions
from picker import pick
from pusher import Pusher
from simstate_envs import pick_cube, quadruped


def test_ant_with_rk4_follows_gymnasiums_ant_v5():
    env = gym.make("simstate/Ant-v0", device="cpu", integrator="rk4")
    reference = gym.make(
        "Ant-v5", include_cfrc_ext_in_observation=False, contact_cost_weight=0
    ).unwrapped
    env.reset(seed=0)
    reference.reset(seed=0)
    # A start that float32 holds exactly, so both engines get the same float64 state.
    ant, start = env.task.ant, np.array([0, 0, 0.625, 1, 0, 0, 0, 0.25, 0, 0, 0, 0.5, 0.125])
    ant.set_state(start)
    qpos, qvel = ant.qpos[0].numpy(), ant.qvel[0].numpy()
    mujoco.mj_resetData(reference.model, reference.data)
    reference.set_state(np.append(start[:7], qpos), np.append(start[7:], qvel))

    touched = False
    for action in np.random.default_rng(0).uniform(-0.5, 0.5, (200, 8)).astype(np.float32):
        observation, reward, terminated, *_ = env.step(action)
        expected, expected_reward, expected_terminated, *_ = reference.step(action)
        spin = slice(16, 19)  # goes through world axes and back
        assert_same_bits(np.delete(observation, spin), np.delete(expected, spin).astype(np.float32))
        assert_close(observation[spin], expected[spin])
        # Ant-v5 takes the torso's position from inside the last substep.
        assert reward == pytest.approx(expected_reward, abs=0.1)
        assert terminated == expected_terminated
        touched |= reference.data.ncon > 0
    assert touched


def test_ant_starts_as_ant_v5_does():
    observations, _ = make("simstate/Ant-v0", 2000, device="cpu").reset(seed=0)
    reference = gym.make("Ant-v5", include_cfrc_ext_in_observation=False)
    expected = np.stack([reference.reset(seed=seed)[0] for seed in range(2000)])
    expected[:, 1:5] /= np.linalg.norm(expected[:, 1:5], axis=1, keepdims=True)
    assert_close(observations.mean(0), expected.mean(0), atol=0.012)
    assert_close(observations.std(0), expected.std(0), atol=0.008)


def test_ant_refuses_an_unknown_integrator():
    with pytest.raises(ValueError, match="'implicitfast', 'rk4'"):
        gym.make("simstate/Ant-v0", integrator="euler")


@pytest.mark.parametrize("task", TASKS)
def test_the_engines_agree_over_ten_steps(task, device):
    exact = make(task, 16, device="cpu", engine="mujoco")
    fast = make(task, 16, device=device, engine="mujoco_warp")
    assert_close(fast.reset(seed=0)[0], exact.reset(seed=0)[0])
    for action in random_actions(exact, 10):
        assert_close(fast.step(action)[0], exact.step(action)[0], atol=1e-3)


def first_episodes(env, policy):
    """For each env: whether its first episode terminated before the time limit."""
    observation, _ = env.reset(seed=0)
    ended = torch.zeros(env.num_envs, dtype=torch.bool, device=env.device)
    for _ in range(env.episode_length):
        observation, _, terminated, _, _ = env.step(policy(observation))
        ended |= terminated
    assert env.scene.overflows() == {}
    return ended


def test_cartpole_falls_alone_and_stands_under_feedback(physics):
    env = make("simstate/Cartpole-v0", 8, **physics)
    gains = torch.tensor([0.2, 4.0, 0.3, 1.0], device=env.device)
    assert first_episodes(env, lambda observation: torch.zeros(8, 1)).all()
    assert not first_episodes(env, lambda observation: observation @ gains[:, None]).any()


def test_a_scripted_policy_solves_push_cube_and_doing_nothing_does_not(physics):
    env = make("simstate/PushCube-v0", 32, autoreset_mode="Disabled", **physics)
    assert first_episodes(env, Pusher()).float().mean() > 0.9
    assert not first_episodes(env, lambda observation: torch.zeros(32, 7)).any()


def test_a_cube_that_slides_through_the_goal_is_no_success():
    env = make("simstate/PushCube-v0", 2, device="cpu")
    env.reset(seed=0)
    env.task.cube.set_pose(ss.Pose(env.task.goal.value))
    env.task.cube.set_linear_velocity([[0, 0, 0], [0.5, 0, 0]])
    *_, info = env.step(torch.zeros(2, 7))
    assert ((env.task.cube.pose.p - env.task.goal.value).norm(dim=1) < 0.015).all()
    assert info["success"].tolist() == [True, False]


def batch_for(physics):
    return {"cuda": 1024, "cpu": 32 if physics["engine"] == "mujoco" else 10}[physics["device"]]


def test_a_scripted_policy_picks_the_cube_and_doing_nothing_does_not(physics):
    env = make("simstate/PickCube-v0", batch_for(physics), autoreset_mode="Disabled", **physics)
    task = env.task
    share = first_episodes(env, lambda observation: pick(env, observation)).float().mean()
    print(f"picked in {share:.1%} of {env.num_envs} envs")
    assert share >= 0.9
    held = (task.cube.pose.p - task.goal.value).norm(dim=1) < pick_cube.GOAL_RADIUS
    assert held.float().mean() >= 0.9  # still, at the end of the episode
    lift = -task.grip.total_force[held, 2] / (task.cube.mass[held] * 9.81)
    assert_close(lift.median(), 1, atol=0.01)
    assert task.cube.mass.std() > 0.04 and task.cube.friction.std() > 0.1

    env.reset(seed=0)
    for _ in range(30):  # the fingers close on air
        *_, info = env.step(-torch.eye(8)[7].expand(env.num_envs, 8))
        assert not info["grasped"].any() and not info["success"].any()


def test_the_quadruped_stands_through_its_pushes(physics):
    env = make("simstate/Quadruped-v0", batch_for(physics), autoreset_mode="Disabled", **physics)
    robot, pushes = env.task.robot, []

    def stand(observation):
        pushes.append(robot.force.any(dim=1))
        return torch.zeros(env.num_envs, 12)

    assert not first_episodes(env, stand).any()
    assert (robot.pose.p[:, 2] > 0.25).all() and (robot.projected_gravity[:, 2] < -0.98).all()
    assert (torch.stack(pushes).sum(dim=0) >= 4 * quadruped.PUSH_STEPS).all()
    carried = env.task.feet.total_force[:, 2] / (9.81 * robot.link_masses.sum(dim=1))
    assert_close(carried.median(), 1, atol=0.02)
    trunk, foot = robot.root_link.mass, robot.links_map["rear_left_foot"].friction
    assert 4.8 <= trunk.min() < trunk.max() <= 7.8 and 0.4 <= foot.min() < foot.max() <= 1.2


def test_the_quadrupeds_observation_is_noisy_and_its_air_time_counts():
    env = make("simstate/Quadruped-v0", 256, device="cpu")
    observation, _ = env.reset(seed=0)
    robot = env.task.robot
    assert_close(observation[:, :3].abs().max(), 0.1, atol=0.002)  # it is at rest
    assert_close(observation[:, 9:21], robot.qpos - robot.default_qpos, atol=0.0101)
    assert_same_bits(observation[:, 33:36], env.task.command.value)
    robot.set_pose(ss.Pose([0, 0, 1]), env_ids=0)
    for _ in range(10):
        env.step(torch.zeros(256, 12))
    assert_close(env.task.air_time.value[0], 10 * env.task.dt)
    assert env.task.air_time.value[1:].median() == 0
    robot.set_pose(ss.Pose.from_euler([0, 0, 0.3], [2, 0, 0]), env_ids=1)
    assert env.step(torch.zeros(256, 12))[2].nonzero().tolist() == [[1]]


def large_quadruped_urdf(path):
    """40 kg and long in the leg. Its knees' axes oppose its hips', and it has no feet."""

    def link(name, mass, shape, xyz="0 0 0"):
        inertia = " ".join(f'i{axis}{axis}="{mass / 50}"' for axis in "xyz")
        return (
            f'<link name="{name}"><inertial><origin xyz="{xyz}"/><mass value="{mass}"/>'
            f'<inertia {inertia}/></inertial><collision><origin xyz="{xyz}"/>'
            f"<geometry>{shape}</geometry></collision></link>"
        )

    def joint(parent, child, xyz, axis, lower, upper):
        return (
            f'<joint name="{child}" type="revolute"><parent link="{parent}"/>'
            f'<child link="{child}"/><origin xyz="{xyz}"/><axis xyz="{axis}"/>'
            f'<limit lower="{lower}" upper="{upper}" effort="150"/></joint>'
        )

    parts, bone = [link("body", 28, '<box size="0.7 0.3 0.2"/>')], '<sphere radius="0.03"/>'
    for leg, xyz in enumerate(["0.35 0.25 0", "0.35 -0.25 0", "-0.35 0.25 0", "-0.35 -0.25 0"]):
        a, b, c = (f"{part}{leg}" for part in "abc")
        parts += [link(a, 1.5, bone), link(b, 1, bone, "0 0 -0.15"), link(c, 0.5, bone, "0 0 -0.3")]
        parts += [joint("body", a, xyz, "1 0 0", -1, 1), joint(a, b, "0 0 0", "0 1 0", -2, 2)]
        parts += [joint(b, c, "0 0 -0.3", "0 -1 0", 0.4, 2.4)]
    path.write_text(f'<robot name="large">{"".join(parts)}</robot>')
    return path


def test_another_quadrupeds_file_stands_too(tmp_path):
    urdf = large_quadruped_urdf(tmp_path / "large.urdf")
    env = make("simstate/Quadruped-v0", 8, device="cpu", robot=urdf, episode_length=300)
    assert_close(env.task.robot.default_qpos, [0, 0.7, 1.4] * 4)
    assert env.task.body.height == pytest.approx(0.6 * np.cos(0.7) + 0.03, abs=0.002)
    assert not first_episodes(env, lambda observation: torch.zeros(8, 12)).any()

    stance = {"b.": 0.5, "c.": 1.0}
    env = make("simstate/Quadruped-v0", 1, device="cpu", robot=urdf, stance=stance)
    assert env.task.body.height == pytest.approx(0.6 * np.cos(0.5) + 0.03, abs=0.002)
    with pytest.raises(ValueError, match="four legs of three joints.*hip, knee"):
        make("simstate/Quadruped-v0", 1, robot=MODELS / "crawler.xml")
