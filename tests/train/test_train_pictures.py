"""Training from pictures."""

import json
import shutil
from contextlib import redirect_stdout

import pytest
import rsl_rl.algorithms
import torch
from tensordict import TensorDict

import simstate as ss
from helpers import ROOT, assert_same_bits
from learning import assert_repeats, curve_of, flat, hash_of, run_script, same_step, script
from simstate.rl import RslRlEnv
from simstate.train import PPO, PictureModel, load_policy
from simstate.train.encoder import Encoder
from spot import EVERY_KIND, SPOT

pytestmark = pytest.mark.usefixtures("learner")
FLAGS = ["--task", SPOT, "--num-envs=64", "--threads=1", "--logger=none"]
FLAGS += [f"--set={x}" for x in ("steps=4", "hidden=[16]", "channels=8", "epochs=2")]
FLAGS += ["--set=mini_batches=4"]
NOISE = {"class_name": "GaussianDistribution", "init_std": 0.5}


def construct(device, kind=PPO, seed=0, options=(), actor=(), critic=(), steps=3, **algorithm):
    ss.seed_everything(seed)
    env = RslRlEnv(same_step(SPOT, 8, device, **{"obs_mode": EVERY_KIND, **dict(options)}), seed=0)
    network = {"class_name": "MLPModel", "hidden_dims": [8], "obs_normalization": True}
    seeing = {**network, "class_name": PictureModel, "channels": 8}
    config = {
        "num_steps_per_env": steps,
        "obs_groups": env.obs_groups,
        "actor": {**seeing, "distribution_cfg": NOISE, **dict(actor)},
        "critic": {**(seeing if env.env.task.is_lone else network), **dict(critic)},
        "multi_gpu": None,
        "algorithm": {"class_name": "PPO", "num_learning_epochs": 1, "num_mini_batches": 2},
    }
    config["algorithm"] |= algorithm
    with redirect_stdout(None):
        return env, kind.construct_algorithm(env.get_observations(), env, config, device)


@pytest.mark.parametrize(
    "flags",
    [
        ["--option=obs_mode=rgb"],
        ["--option=obs_mode=depth"],
        ["--option=obs_mode=segmentation", "--option=is_lone=True"],
    ],
    ids=["rgb", "depth", "ids alone, for the critic too"],
)
def test_the_script_learns_what_only_a_picture_shows(flags, device, tmp_path):
    where = ["--device", device, "--out", tmp_path]
    assert run_script(*FLAGS, *flags, "--iterations=16", *where) == 0
    assert run_script("--play", "--video-steps=0", *where) == 0
    scores = json.loads((tmp_path / "evaluation.json").read_text())
    assert scores["policy"]["error"] < 0.25 and scores["zero actions"]["error"] > 0.4
    curve = curve_of(tmp_path)
    if "--option=is_lone=True" in flags:
        assert "estimate_loss" not in curve[0]
    else:
        assert float(curve[-1]["estimate_loss"]) < 0.2 * float(curve[1]["estimate_loss"])


def test_a_resumed_run_and_a_loaded_policy_have_the_bits_of_the_run(device, tmp_path):
    flags = [*FLAGS, f"--option=obs_mode={EVERY_KIND}", "--num-envs=8", "--device", device]
    kept = {}

    def iterate(run, env, ppo):
        numbers = script().iterate(run, env, ppo)
        obs = env.get_observations()
        kept.update(obs=obs, actions=ppo.get_policy()(obs).detach(), stored=ppo.storage)
        return numbers

    assert run_script(*flags, "--iterations=4", "--out", tmp_path / "whole", iterate=iterate) == 0
    assert run_script(*flags, "--iterations=2", "--out", tmp_path / "resumed") == 0
    assert run_script("--resume", "--iterations=4", "--out", tmp_path / "resumed") == 0
    assert hash_of(tmp_path / "resumed") == hash_of(tmp_path / "whole")
    stored = kept["stored"].observations["front_rgb"]
    assert (stored.dtype, stored.shape) == (torch.uint8, (4, 8, 12, 18, 3))

    policy = load_policy(tmp_path / "resumed", device)
    public = {name: x for name, x in kept["obs"].items() if name != "critic"}
    assert_same_bits(policy(public), kept["actions"])
    assert kept["actions"].std() > 0
    with pytest.raises(ValueError, match=r"'front_rgb' as uint8 .*\(12, 18, 3\), and got float32"):
        policy(public | {"front_rgb": public["front_rgb"] / 255})


@pytest.mark.parametrize(
    "settings",
    [
        {"actor": {"estimate_coef": 1.0}, "use_tf32": True},
        {"options": {"is_lone": True, "size": (128, 128)}, "use_mixed_precision": True},
    ],
    ids=["estimating", "lone"],
)
def test_a_seed_gives_the_same_weights_with_graphs_or_without(device, settings):
    graphs = iter([True, False, True])

    def train(seed):
        env, ppo = construct(device, seed=seed, steps=1, graph=next(graphs), **settings)
        start = flat(ppo.actor)
        for _ in range(3):
            ppo.collect(env)
            ppo.update()
        return start, flat(ppo.actor)

    assert_repeats(train)


@pytest.mark.parametrize("shares", [False, True], ids=["own CNNs", "shared CNNs"])
def test_an_update_gives_the_losses_and_gradients_of_rsl_rl(device, shares):
    results = []
    settings = {"options": {"is_lone": True}, "share_cnn_encoders": True} if shares else {}
    for kind in (PPO, rsl_rl.algorithms.PPO):
        env, ppo = construct(device, kind, actor={"bfloat16": False}, **settings)
        with torch.no_grad():
            for _ in range(3):
                obs, reward, done, _ = env.step(ppo.act(env.get_observations()))
                ppo.process_env_step(obs, reward, done, {})
            ppo.compute_returns(obs)
        losses, _ = ppo.update()
        results.append((losses, [x.grad for x in ppo.actor.parameters()]))
        assert all(x.grad.abs().max() > 0 for x in ppo.actor.cnns.parameters())
    torch.testing.assert_close(*results, rtol=1e-2, atol=1e-3)


def test_the_estimate_adds_its_weighted_error_to_the_loss():
    def gradient(coef):
        settings = {"num_mini_batches": 1, "max_grad_norm": 1e9, "learning_rate": 0.0}
        env, ppo = construct("cpu", actor={"estimate_coef": coef}, **settings)
        ppo.collect(env)
        obs = ppo.storage.observations.flatten(0, 1)
        estimator = ppo.actor.mlp.estimator
        errors = (estimator(ppo.actor.get_latent(obs)) - obs["critic"] / 1.01).abs()
        loss = torch.where(errors < 1, errors**2 / 2, errors - 0.5).mean()
        (own,) = torch.autograd.grad(loss, estimator[0].weight)
        assert ppo.update()[0]["estimate"] == pytest.approx(loss.item())
        return estimator[0].weight.grad, own

    (once, own), (thrice, _) = gradient(1.0), gradient(3.0)
    torch.testing.assert_close(thrice - once, 2 * own)


def test_a_recurrent_critic_trains_beside_an_actor_that_estimates():
    critic = {"class_name": "RNNModel", "rnn_hidden_dim": 4}
    env, ppo = construct("cpu", actor={"estimate_coef": 1.0}, critic=critic)
    ppo.collect(env)
    assert 0 < ppo.update()[0]["estimate"] < 1


@pytest.mark.parametrize("size", [(8, 8), (37, 22), (128, 128), (210, 200)], ids=str)
def test_the_encoder_is_a_strided_convolution_and_a_soft_argmax(size):
    pictures = torch.randint(256, (2, *size, 3), dtype=torch.uint8)
    encoder = Encoder((*size, 3), torch.uint8, 5, bfloat16=True)
    first, *rest = encoder.cnn
    weight = first.weight.view(5, 4, 4, 3).permute(0, 3, 1, 2)
    maps = torch.conv2d((pictures.permute(0, 3, 1, 2) - 128.0) / 64, weight, first.bias, stride=4)
    maps = torch.nn.Sequential(*rest)(maps)
    shares = maps.exp() / maps.exp().sum(dim=(2, 3), keepdim=True)
    x = (shares.sum(dim=2) * torch.linspace(-1, 1, maps.shape[3])).sum(dim=2)
    y = (shares.sum(dim=3) * torch.linspace(-1, 1, maps.shape[2])).sum(dim=2)
    expected = torch.cat([torch.stack([x, y], dim=2).flatten(1), maps.mean(dim=(2, 3))], dim=1)
    torch.testing.assert_close(encoder(pictures), expected, rtol=1e-3, atol=1e-4)
    assert min(maps.shape[2:]) <= 25


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((7, 32, 3), "the picture 'eye' is 32 x 7 pixels, which is too small .* at least 8 x 8"),
        ((3, 32, 32), r"the group 'eye' has the shape \(3, 32, 32\), which is no picture's"),
    ],
)
def test_what_the_cnn_cannot_take_is_named(shape, message):
    obs = TensorDict({"eye": torch.zeros(2, *shape)}, [2])
    with pytest.raises(ValueError, match=message):
        PictureModel(obs, {"actor": ["eye"]}, "actor", 1)


def test_a_rollout_that_cannot_fit_is_refused_with_its_size():
    size = (12 * 18 * 3 + 4 * 4) * 8  # the bytes of one step
    message = rf"{size:,.1f} GiB for the observations of a rollout of {2**30} steps"
    with pytest.raises(MemoryError, match=message):
        construct("cpu", options={"obs_mode": "rgb"}, steps=2**30)


def test_a_visual_mode_has_defaults_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(script(), "VISUAL", {"iterations": 2, "gamma": 0.5})
    for flags, expected in ((["--option=obs_mode=depth"], (2, 0.5)), ([], (1, 0.99))):
        out = tmp_path / str(len(flags))
        assert run_script(*FLAGS, *flags, "--out", out, defaults={"iterations": 1}) == 0
        settings = json.loads((out / "manifest.json").read_text())["settings"]
        assert (len(curve_of(out)), settings["gamma"]) == expected


def test_a_stored_policy_still_finds_the_spot(tmp_path):
    """Made with FLAGS, `--option=obs_mode=rgb+depth+segmentation --iterations=30 --device=cpu`."""
    stored = ROOT / "tests" / "stored" / "checkpoint-v3-pictures.safetensors"
    obs, _ = same_step(SPOT, 64, obs_mode=EVERY_KIND).reset(seed=1)
    spots = obs.pop("critic")
    error = (load_policy(stored, "cpu")(obs)[:, 0] - spots[:, 0]).abs().mean()
    assert error == pytest.approx(0.0455, abs=2e-4)
    shutil.copy(stored, tmp_path / "checkpoint.safetensors")
    assert run_script("--resume", "--iterations=31", "--out", tmp_path) == 0
    assert float(curve_of(tmp_path)[30]["estimate_loss"]) < 0.02
