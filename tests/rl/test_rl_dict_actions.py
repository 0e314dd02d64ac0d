"""How the adapters for one learner lay a `Dict` action out, against Gymnasium's own `flatten`."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, MultiDiscrete

import relay  # noqa: F401
import simstate.rl
from helpers import leaves, no_host_sync
from learning import assert_equal, same_step
from simstate.rl.actions import for_learner

PANEL = "tests/Panel-v0"


def rsl_rl_step(env, rows):
    env = simstate.rl.RslRlEnv(env)
    assert env.num_actions == 15
    return env.step(rows)[0]["policy"]


def skrl_step(env, rows):
    env = simstate.rl.SkrlEnv(env)
    env.connect(None)
    return env.step(rows)[0]


def torchrl_step(env, rows):
    env = simstate.rl.TorchRlEnv(env)
    assert env.action_spec.is_in(rows)
    return env.step(env.reset().set("action", rows))["next", "observation"]


def sb3_step(env, rows):
    env = simstate.rl.Sb3Env(env)
    assert rows[0].cpu().numpy() in env.action_space
    return env.step(rows.cpu().numpy())[0]


@pytest.mark.parametrize("step", [rsl_rl_step, skrl_step, torchrl_step, sb3_step])
def test_a_flattened_action_reaches_the_task_whole(step, device):
    env = same_step(PANEL, 6, device)
    space = env.single_action_space
    space.seed(0)
    actions = [space.sample() for _ in range(6)]
    rows = np.float32([gym.spaces.flatten(space, action) for action in actions])
    seen = step(env, torch.from_numpy(rows).to(device))
    assert_equal(seen[:, :8], np.stack([np.hstack(leaves(action)) for action in actions]))


def test_scores_choose_and_integers_round():
    choices = MultiDiscrete([[2], [3]], start=[[1], [5]])
    space = Dict([("z", Box(0, 9, (1, 2), np.int32)), ("a", choices)])
    flat, to_env = for_learner(space, torch.device("cpu"))
    assert flat.high.tolist() == [9, 9, 1, 1, 1, 1, 1]
    action = to_env([[2.6, 7.2, -0.5, -0.4, 0.1, 0.3, 0.2]])
    assert action["z"].tolist() == [[[3, 7]]] and action["a"].tolist() == [[[2], [6]]]
    with pytest.raises(ValueError, match=r"must have shape \(num_envs, 7\), got \(1, 8\)"):
        to_env(torch.zeros(1, 8))


@pytest.mark.cuda
def test_no_adapter_waits_for_the_gpu_over_it():
    single = simstate.rl.RslRlEnv(same_step(PANEL, 4, "cuda"))
    several = simstate.rl.SkrlMultiAgentEnv(same_step("stored/Relay-v0", 4, "cuda"))
    several.connect(None)
    rows = torch.ones(4, 15, device="cuda")
    actions = {"ann": rows[:, :1], "bob": rows[:, :1], "cyd": rows[:, :3]}
    with no_host_sync():
        seen = single.step(rows)[0]["policy"]
        rewards = several.step(actions)[1]
    assert_equal(seen[0, :8], [1, 1, -1, 1, 1, 1, 0, 0])
    assert_equal(rewards["cyd"], [1] * 4)
