"""The shipped tasks do what they say."""

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch

from helpers import TASKS, assert_close, assert_same_bits, make, random_actions
from pusher import Pusher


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
