"""How each adapter hands pictures to its library."""

from contextlib import redirect_stdout

import pytest
import stable_baselines3
import torch
from rsl_rl.models import CNNModel
from skrl.utils.spaces.torch import unflatten_tensorized_space
from stable_baselines3.common.torch_layers import NatureCNN
from torchrl.envs.utils import check_env_specs

import simstate.rl
from helpers import assert_same_bits, make
from learning import assert_equal, flat, same_step
from spot import EVERY_KIND, SPOT, Spot

PICTURES = ("front_rgb", "front_depth", "front_segmentation")


def spots(**options):
    return same_step(SPOT, 2, **{"obs_mode": EVERY_KIND, **options})


@pytest.fixture(scope="module")
def first():
    return spots().reset(seed=0)[0]


def test_rsl_rl_gets_pictures_in_their_own_dtype(first):
    env = simstate.rl.RslRlEnv(spots(), seed=0)
    start = env.get_observations()
    final = env.step(torch.zeros(2, 1))[3]["final_obs"]  # the spot stays for its episode
    for name in PICTURES:
        assert start[name].dtype == final[name].dtype == first[name].dtype
        assert_same_bits((start[name], final[name]), (first[name], first[name]))


def test_rsl_rls_own_cnn_gets_channels_first_as_floats_and_a_history_is_flat():
    class Permuted(Spot):
        def observe(self):
            picture = super().observe()["front_rgb"]
            return {"image": picture.permute(0, 3, 1, 2), "critic": picture[:, :5, :, 0]}

    env = simstate.rl.RslRlEnv(make(Permuted, 2, device="cpu", autoreset_mode="SameStep"))
    obs = env.get_observations()
    assert (obs["image"].dtype, obs["critic"].shape) == (torch.float32, (2, 5 * 18))
    cnn = {"output_channels": [2], "kernel_size": 3}
    assert CNNModel(obs, env.obs_groups, "actor", 1, [4], cnn_cfg=cnn)(obs).shape == (2, 1)


@pytest.mark.usefixtures("learner")
def test_stable_baselines3_trains_its_cnn_on_a_picture():
    env = simstate.rl.Sb3Env(spots(obs_mode="rgb", size=(40, 36)))
    settings = {"n_steps": 2, "batch_size": 4, "n_epochs": 1, "seed": 0, "device": "cpu"}
    model = stable_baselines3.PPO("MultiInputPolicy", env, **settings)
    cnn = model.policy.features_extractor.extractors["front_rgb"]
    before = flat(cnn)
    model.learn(4)
    assert isinstance(cnn, NatureCNN) and not torch.equal(flat(cnn), before)
    assert model.observation_space["front_rgb"].shape == (3, 36, 40)


def test_skrls_models_unflatten_the_pictures(first):
    env = simstate.rl.SkrlEnv(spots(), seed=0)
    obs = unflatten_tensorized_space(env.observation_space, env.reset()[0])
    for name in PICTURES:
        assert_equal(obs[name], first[name])


def test_torchrl_gets_pictures_as_they_are(first):
    env = simstate.rl.TorchRlEnv(spots(), seed=0)
    obs = env.reset()["observation"]
    for name in PICTURES:
        assert obs[name].dtype == env.observation_spec["observation", name].dtype
        assert_same_bits(obs[name], first[name])
    with redirect_stdout(None):
        check_env_specs(env)
