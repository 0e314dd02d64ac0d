"""What each network sees, and the policy that a checkpoint alone gives."""

import json
import shutil
import sys

import pytest
import torch
from rsl_rl.models import MLPModel

import privileged
from benchmarks import rsl_rl_baseline
from helpers import ROOT, assert_same_bits
from learning import SMALL, curve_of, hash_of, run_script, script, use_actor
from simstate.train import load_policy

FLAGS = [*SMALL, "--task=tests/Privileged-v0", "--device=cpu", "--iterations=2"]
PLAY = ["--play", "--device=cpu", "--num-envs=50", "--video-steps=0"]


def train_and_keep(*flags, source=None):
    """Returns the last observation, and what the trained actor makes of it."""
    source, kept = source or script(), []

    def iterate(run, env, ppo):
        numbers = source.iterate(run, env, ppo)
        kept[:] = env.get_observations(), ppo.get_policy()(env.get_observations()).detach()
        return numbers

    assert run_script(*flags, build=source.build, iterate=iterate) == 0
    return kept


@pytest.mark.parametrize("source", [None, rsl_rl_baseline], ids=["ours", "rsl-rl"])
def test_the_policy_needs_neither_its_script_nor_the_critics_group(source, tmp_path, capsys):
    obs, actions = train_and_keep(*FLAGS, "--out", tmp_path, source=source)
    seen = "the actor sees: 'policy' (4)\nthe critic sees: 'critic' (6), 'policy' (4)\n"
    assert capsys.readouterr().out.startswith(seen)
    networks = json.loads((tmp_path / "manifest.json").read_text())["networks"]
    assert networks["obs_groups"] == {"actor": ["policy"], "critic": ["critic", "policy"]}
    assert networks["configs"]["critic"]["hidden_dims"] == [8]
    draws = torch.get_rng_state()
    for path in (tmp_path, str(tmp_path / "checkpoint.safetensors")):
        assert_same_bits(load_policy(path, "cpu")({"policy": obs["policy"]}), actions)
    assert torch.equal(torch.get_rng_state(), draws) and actions.std() > 0


def test_a_run_keeps_its_groups_when_its_task_names_others(tmp_path, monkeypatch):
    assert run_script(*FLAGS, "--iterations=3", "--out", tmp_path / "whole") == 0
    assert run_script(*FLAGS, "--out", tmp_path / "resumed") == 0
    monkeypatch.setattr(privileged.Privileged, "actor_groups", ("critic",))
    assert run_script("--resume", "--iterations=3", "--out", tmp_path / "resumed") == 0
    assert hash_of(tmp_path / "resumed") == hash_of(tmp_path / "whole")


def test_a_released_checkpoint_gives_its_actor_every_group(tmp_path, capsys):
    """Made by version 0.1.0 with SMALL, `--num-envs=4 --seed=5 --iterations=3 --device=cpu`.

    The scores and the next iteration are those of that release.
    """
    stored = ROOT / "tests" / "stored" / "checkpoint-v1-groups.safetensors"
    shutil.copy(stored, tmp_path / "checkpoint.safetensors")
    assert run_script(*PLAY, "--out", tmp_path) == 0
    scores = json.loads((tmp_path / "evaluation.json").read_text())["policy"]
    assert (scores["return"], scores["terminated"]) == pytest.approx((19.62, 0.94))
    assert load_policy(tmp_path, "cpu").obs_groups == ["critic", "policy"]

    before = hash_of(tmp_path)
    assert run_script("--resume", "--out", tmp_path) == 0
    assert "the actor sees: 'critic' (6), 'policy' (4)\n" in capsys.readouterr().out
    assert hash_of(tmp_path) == before and load_policy(tmp_path, "cpu").obs_dim == 10
    assert run_script("--resume", "--iterations=4", "--out", tmp_path) == 0
    row = curve_of(tmp_path)[3]
    assert float(row["value_loss"]) == pytest.approx(0.0673272, rel=1e-3)
    assert float(row["action_std"]) == pytest.approx(0.521377, rel=1e-4)


class Doubled(MLPModel):
    def get_latent(self, *arguments):
        return 2 * super().get_latent(*arguments)


def test_a_model_of_the_users_own_loads_once_they_have_imported_it(tmp_path, monkeypatch):
    use_actor(monkeypatch, class_name=Doubled)
    obs, actions = train_and_keep(*FLAGS, "--out", tmp_path)
    assert_same_bits(load_policy(tmp_path, "cpu")(obs), actions)
    monkeypatch.delitem(sys.modules, __name__)
    with pytest.raises(ValueError, match="Doubled', which is no torch module that has been imp"):
        load_policy(tmp_path)
    assert __name__ not in sys.modules


def test_a_configuration_that_no_file_can_hold_still_trains(tmp_path, monkeypatch):
    use_actor(monkeypatch, hidden_dims=range(4, 6))
    assert run_script(*FLAGS, "--out", tmp_path) == 0
    with pytest.raises(ValueError, match="does not describe its actor"):
        load_policy(tmp_path)
