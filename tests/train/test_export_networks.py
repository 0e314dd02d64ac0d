"""An exported policy gives, in onnxruntime, the actions that it gives in torch."""

import gymnasium as gym
import numpy as np
import onnx
import pytest
import torch
from rsl_rl.models import MLPModel
from tensordict import TensorDict

import simstate as ss
from exported import Exported, assert_near, train
from helpers import ROOT
from learning import hash_of, same_step, use_actor
from simstate.cli.main import main
from simstate.rl.actions import for_learner
from simstate.train import export_policy, load_policy
from simstate.train.tracing import trace_actor
from simstate_envs import Cartpole
from spot import EVERY_KIND, SPOT

pytestmark = pytest.mark.usefixtures("learner")
spaces = gym.spaces


class FarOff(Cartpole):
    """Its groups lie far from zero, are not in the order of their names, and have odd names."""

    actor_groups = ("z/rates", "actions", "0", "h_in", "späť.1")

    def observe(self):
        qpos, qvel = self.cartpole.qpos, self.cartpole.qvel
        return {
            "z": {"rates": 30 * qvel - 700},
            "actions": 1000 + qpos,
            "0": (qpos[:, :, None] * qvel[:, None] + 50),
            "h_in": self.episode_step[:, None],
            "späť.1": qvel[:, :1] > 0,
            "critic": qpos,
        }


class Planes(Cartpole):
    """Has the floats, with their channels first, that rsl-rl's own CNN takes."""

    critic_groups = ("state",)

    def observe(self):
        state = super().observe()
        ramp = torch.linspace(0, 40, 2 * 12 * 10).view(2, 12, 10)
        return {"state": state, "map": (state.sum(dim=1).view(-1, 1, 1, 1) * ramp).sin()}


class Choosy(Cartpole):
    action_space = spaces.Dict(
        [
            ("push", spaces.Box(-1, 1, (1, 2))),
            ("mode", spaces.Discrete(3, start=5)),
            ("hand", spaces.Dict(grip=spaces.MultiBinary(2), pose=spaces.MultiDiscrete([2, 3]))),
            ("count", spaces.Box(-9, 9, (2,), np.int32)),
        ]
    )

    def act(self, action):
        self.cartpole.set_ctrl(action["push"][:, :, 1])


for each in (FarOff, Planes, Choosy):
    ss.register(f"tests/{each.__name__}-v0", each)


def assert_agree(policy, actor, obs):
    """At the batch of the run, of one env, and of more."""
    for rows in (obs, obs[:1], torch.cat([obs] * 5)[3:]):
        assert_near(policy(rows)["actions"], actor(rows))
    assert actor(obs).std(dim=0).min() > 1e-4


def test_several_groups_far_from_zero_need_no_normaliser_outside(tmp_path):
    obs, actor = train(tmp_path, "tests/FarOff-v0", "--iterations=3")
    policy = Exported(tmp_path / "policy.onnx")
    sizes = {"z/rates": 2, "actions": 2, "0": 4, "h_in": 1, "späť.1": 1}
    assert list(policy.inputs.items()) == [(name, ["batch", n]) for name, n in sizes.items()]
    groups = policy.metadata["observation_groups"]
    assert [(x["name"], x["size"]) for x in groups] == list(sizes.items())
    assert policy.outputs == {"output/actions": ["batch", 1]}
    assert actor.obs_normalizer.mean.abs().max() > 900
    for rows in (obs, obs[:1], torch.cat([obs] * 500)):
        assert_near(policy(rows)["output/actions"], actor(rows))
    assert actor(obs).std() > 0.01
    onnx.checker.check_model(tmp_path / "policy.onnx", full_check=True)


@pytest.mark.parametrize("mode", ["rgb", "rgbd"])
def test_a_policy_from_a_cameras_pixels(tmp_path, mode):
    options = [f"--option=obs_mode={mode}", "--option=camera_size=26,17"]
    obs, actor = train(tmp_path, "simstate/PickCube-v0", *options, "--iterations=2")
    policy = Exported(tmp_path / "policy.onnx")
    groups = [(x["name"], x["shape"], x["dtype"]) for x in policy.metadata["observation_groups"]]
    assert groups == [
        *([("front_depth", [17, 26, 1], "float32")] if mode == "rgbd" else []),
        ("front_rgb", [17, 26, 3], "uint8"),
        ("proprioception", [36], "float32"),
    ]
    assert_agree(policy, actor, obs)
    dark = obs.clone().set("front_rgb", obs["front_rgb"] // 2)
    assert abs(policy(dark)["actions"] - policy(obs)["actions"]).max() > 1e-3
    (camera,) = policy.metadata["cameras"]
    assert camera["size"] == [26, 17] and np.allclose(
        np.array(camera["intrinsics"])[:2, 2], [12.5, 8]
    )


@pytest.mark.filterwarnings("ignore:.*does not describe its env")
def test_a_released_policy_from_colours_depth_and_ids(tmp_path):
    stored = ROOT / "tests" / "stored" / "checkpoint-v3-pictures.safetensors"
    assert main(["export", str(stored), str(tmp_path / "policy.onnx")]) == 0
    policy, actor = Exported(tmp_path / "policy.onnx"), load_policy(stored, "cpu")
    obs = TensorDict(same_step(SPOT, 16, obs_mode=EVERY_KIND).reset(seed=1)[0], [16])
    assert_agree(policy, actor, obs)
    assert abs(policy(obs)["actions"][:, 0] - obs["critic"][:, 0].numpy()).mean() < 0.1
    ids = torch.randint_like(obs["front_segmentation"], -(2**31), 2**31 - 1)
    assert_agree(policy, actor, obs.set("front_segmentation", ids))


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_recurrent_policy_hands_its_state_from_step_to_step(tmp_path, monkeypatch, kind):
    use_actor(monkeypatch, class_name="RNNModel", rnn_type=kind, rnn_hidden_dim=5, rnn_num_layers=2)
    obs, actor = train(tmp_path, "simstate/Cartpole-v0")
    policy = Exported(tmp_path / "policy.onnx")
    letters = "hc" if kind == "lstm" else "h"
    assert policy.inputs == {"policy": ["batch", 4]} | {f"{x}_in": [2, "batch", 5] for x in letters}
    for rows in (obs, obs[:1]):
        actor.reset()
        state = {f"{x}_in": np.zeros((2, len(rows), 5), np.float32) for x in letters}
        actions = []
        for _ in range(6):
            results = policy({**rows, **state})
            state = {f"{x}_in": results[f"{x}_out"] for x in letters}
            assert_near(results["actions"], actor(rows))
            actions.append(results["actions"])
        assert abs(actions[-1] - actions[0]).max() > 1e-4


def test_rsl_rls_own_cnn(tmp_path, monkeypatch):
    cnn = {"output_channels": [4, 4], "kernel_size": 3, "padding": "circular"}
    cnn |= {"norm": ["batch", "layer"], "max_pool": [True, False], "global_pool": "avg"}
    use_actor(monkeypatch, class_name="CNNModel", cnn_cfg=cnn)
    obs, actor = train(tmp_path, "tests/Planes-v0")
    assert_agree(Exported(tmp_path / "policy.onnx"), actor, obs)


ACTIVATIONS = "selu relu crelu lrelu tanh sigmoid softplus gelu swish mish identity"
NOISES = ["HeteroscedasticGaussian", "SquashedGaussian", "Beta"]


@pytest.mark.parametrize(
    "settings",
    [
        *({"activation": name} for name in ACTIVATIONS.split()),
        *({"distribution_cfg": {"class_name": f"{name}Distribution"}} for name in NOISES),
        {"network_cfg": {"class_name": "ResidualMLP", "hidden_dim": 8}},
    ],
    ids=[*ACTIVATIONS.split(), *NOISES, "residual"],
)
def test_rsl_rls_other_layers_and_distributions(tmp_path, settings):
    torch.manual_seed(0)
    obs = TensorDict({"x": 3 * torch.randn(8, 5)}, [8])
    actor = MLPModel(obs, {"actor": ["x"]}, "actor", 2, [8], **settings).requires_grad_(False)
    model = trace_actor(actor.eval(), {"x": ([5], "float32")}, lambda actions: {})
    onnx.save(model, tmp_path / "policy.onnx")
    assert_agree(Exported(tmp_path / "policy.onnx"), actor, obs)


def test_a_dict_action_comes_out_as_the_env_was_given_it(tmp_path):
    obs, actor = train(tmp_path, "tests/Choosy-v0")
    obs = obs.apply(lambda x: 40 * x)
    policy = Exported(tmp_path / "policy.onnx")
    results = policy(obs)
    assert_near(results.pop("actions"), actor(obs))
    given = for_learner(Choosy.action_space, torch.device("cpu")).to_env(actor(obs))
    given |= {f"hand/{name}": x for name, x in given.pop("hand").items()}
    assert results.keys() == {f"actions/{name}" for name in given}
    for name, expected in given.items():
        assert results[f"actions/{name}"].dtype == expected.numpy().dtype
        assert_near(results[f"actions/{name}"], expected)
    assert {5, 6, 7} >= set(results["actions/mode"]) and results["actions/count"].any()
    assert policy.metadata["actuators"][0]["from_action"]["index"] == 1


class Doubling(MLPModel):
    def get_latent(self, obs, *arguments):
        return 2 * super().get_latent(obs, *arguments)


class Counting(MLPModel):
    def get_latent(self, obs, *arguments):
        latent = super().get_latent(obs, *arguments)
        return latent.reshape(len(latent), -1)


class Peeking(MLPModel):
    def get_latent(self, obs, *arguments):
        latent = super().get_latent(obs, *arguments)
        return latent / float(latent.abs().max())


class Exotic(MLPModel):
    def get_latent(self, obs, *arguments):
        return torch.special.i0e(super().get_latent(obs, *arguments))


def test_a_model_of_the_users_own(tmp_path, monkeypatch):
    use_actor(monkeypatch, class_name=Doubling)
    obs, actor = train(tmp_path, "simstate/Cartpole-v0")
    assert_agree(policy := Exported(tmp_path / "policy.onnx"), actor, obs)
    assert export_policy(tmp_path, tmp_path / "again.onnx") == policy.metadata
    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "policy.onnx").read_bytes()


@pytest.mark.parametrize(
    ("kind", "cause"),
    [(Counting, "the batch's size"), (Peeking, "a Python value"), (Exotic, "aten::special_i0e")],
)
def test_a_model_that_onnx_cannot_hold_is_refused_and_keeps_its_run(
    tmp_path, monkeypatch, capsys, kind, cause
):
    use_actor(monkeypatch, class_name=kind)
    train(tmp_path, "simstate/Cartpole-v0")
    out, err = capsys.readouterr()
    assert out.endswith(f"weights sha256: {hash_of(tmp_path)}\n")
    assert "the run is saved, but policy.onnx is not" in err and cause in err
    assert main(["export", str(tmp_path), str(tmp_path / "policy.onnx")]) == 1
    assert f"a {kind.__name__}: " in capsys.readouterr().err
    assert not (tmp_path / "policy.onnx").exists()


@pytest.mark.cuda
def test_a_policy_trained_on_a_gpu_in_tf32_and_bfloat16_is_exported_in_float32(tmp_path):
    options = ["--option=obs_mode=rgbd", "--option=camera_size=64,64", "--num-envs=64"]
    flags = [*options, "--device=cuda", "--iterations=5", "--set=channels=32"]
    obs, live = train(tmp_path, "simstate/PickCube-v0", *flags)
    policy = Exported(tmp_path / "policy.onnx")
    assert_agree(policy, load_policy(tmp_path, "cpu"), obs)
    assert abs(policy(obs)["actions"] - live(obs.cuda()).cpu().numpy()).max() < 0.05
    assert [x["from_action"]["scale"] for x in policy.metadata["actuators"]] == [0.04] * 7 + [0.02]
