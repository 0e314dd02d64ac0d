"""The adapter, against rsl-rl itself."""

from collections import defaultdict

import gymnasium as gym
import pytest
import torch

import clock
import simstate as ss
import simstate.rl
from helpers import assert_close, no_host_sync
from learning import CARTPOLE, assert_equal, assert_repeats, clocks, flat, same_step

pytestmark = pytest.mark.usefixtures("learner")
GAMMA = 0.9


def runner_of(env, steps, log_dir=None, **algorithm):
    from rsl_rl.runners import OnPolicyRunner

    groups = sorted(env.get_observations().keys())
    network = {"class_name": "MLPModel", "hidden_dims": [8]}
    config = {
        "num_steps_per_env": steps,
        "save_interval": 100,
        "obs_groups": {"actor": groups, "critic": groups, "rnd_state": groups},
        "actor": {**network, "distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": network,
        "algorithm": {"class_name": "PPO", "gamma": GAMMA, "num_learning_epochs": 1, **algorithm},
    }
    return OnPolicyRunner(env, config, log_dir, device=str(env.device))


def test_it_trains_cartpole_repeatably(device):
    def train(seed):
        ss.seed_everything(seed)
        runner = runner_of(simstate.rl.RslRlEnv(same_step(CARTPOLE, 8, device), seed=seed), 16)
        start = flat(runner.alg.actor)
        runner.learn(3, init_at_random_ep_len=True)
        return start, flat(runner.alg.actor)

    assert_repeats(train)


def test_its_storage_and_log_hold_the_true_transitions(device, tmp_path, monkeypatch):
    logged = defaultdict(list)
    monkeypatch.setattr(
        "torch.utils.tensorboard.SummaryWriter.add_scalar",
        lambda _, tag, value, step: logged[tag].append(float(value)),
    )
    runner = runner_of(simstate.rl.RslRlEnv(clocks(device), seed=0), 6, str(tmp_path))
    runner.learn(1)

    stored, true = runner.alg.storage, clock.transitions(6)
    done = true["terminated"] | true["timed_out"]
    assert_equal(stored.observations["counts"], true["before"])
    assert_equal(stored.dones, done)
    kept = stored.actions[:-1, :, 0].cpu() * torch.tensor(~done[:-1])
    assert_equal(stored.observations["inner/action"][1:], kept)
    bootstrap = GAMMA * stored.values[..., 0].cpu().numpy() * true["timed_out"]
    assert_close(stored.rewards[..., 0], true["reward"] + bootstrap)
    assert (bootstrap != 0).sum() == 2

    for name, mean in clock.MEANS_OF_SIX_STEPS.items():
        assert logged[f"Episode/{name}"] == [pytest.approx(mean)]
    assert logged["Training/mean_reward"] == [pytest.approx(clock.MEANS_OF_SIX_STEPS["return"])]


def test_its_sac_stores_final_observations():
    from rsl_rl.runners import OffPolicyRunner

    env, groups = simstate.rl.RslRlEnv(clocks(), seed=0), ["counts"]
    noise = {"class_name": "SquashedGaussianDistribution"}
    config = {
        "num_steps_per_env": 6,
        "obs_groups": {"actor": groups, "critic": groups},
        "actor": {"class_name": "MLPModel", "hidden_dims": [8], "distribution_cfg": noise},
        "critic": {"class_name": "QMLPModel", "hidden_dims": [8]},
        "algorithm": {"class_name": "SAC"},
    }
    runner = OffPolicyRunner(env, config)
    runner.learn(1)
    stored, true = runner.alg.storage, clock.transitions(6)
    assert_equal(stored.observations["counts"][:6], true["before"])
    assert_equal(stored.next_observations["counts"][:6], true["after"])


def test_setting_the_episode_lengths_brings_time_outs_forward():
    env = simstate.rl.RslRlEnv(same_step(CARTPOLE, 3, episode_length=4), seed=0)
    env.episode_length_buf = torch.tensor([3, 0, 2])
    extras = [env.step(torch.zeros(3, 1))[3] for _ in range(4)]
    assert [x["time_outs"].nonzero().flatten().tolist() for x in extras] == [[0], [2], [], [1]]
    assert [x["log"].get("Episode/length") for x in extras] == [1, 2, None, 4]
    assert env.episode_length_buf.tolist() == [3, 0, 2]


def test_its_curiosity_reward_runs():
    curiosity = {"num_outputs": 2, "predictor_hidden_dims": [4], "target_hidden_dims": [4]}
    env = simstate.rl.RslRlEnv(same_step(CARTPOLE, 4), seed=0)
    runner = runner_of(env, 4, rnd_cfg={**curiosity, "weight": 1.0})
    runner.learn(1)
    assert runner.alg.rnd.weight == pytest.approx(0.02)  # scaled by a step's duration


def test_actions_of_any_shape_are_one_row_and_discrete_ones_are_refused():
    env = simstate.rl.RslRlEnv(clocks(action_space=gym.spaces.Box(-1, 1, (2, 2))), seed=0)
    assert env.num_actions == 4
    assert_equal(env.step(torch.ones(3, 4))[0]["inner/action"], [4, 4, 4])
    with pytest.raises(TypeError, match="needs a Box of floats.*Discrete"):
        simstate.rl.RslRlEnv(clocks(action_space=gym.spaces.Discrete(2)))


@pytest.mark.cuda
def test_a_step_never_waits_for_the_gpu():
    env = simstate.rl.RslRlEnv(same_step("simstate/Ant-v0", 64, "cuda", episode_length=3), seed=0)
    actions = torch.zeros(64, 8, device="cuda")
    with torch.inference_mode(), no_host_sync():
        steps = [env.step(actions) for _ in range(6)]
    assert env.env.graph and all(x.is_cuda for x in (steps[0][0]["policy"], *steps[0][1:3]))
    assert steps[5][3]["log"]["Episode/length"].tolist() == [3] * 64
