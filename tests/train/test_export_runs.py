"""`simstate export RUN`, and the policy.onnx that a run's folder holds."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import privileged  # noqa: F401
import simstate_envs.cartpole
from exported import TINY, Exported, assert_near, train
from forks import python_for
from helpers import ROOT
from learning import CARTPOLE, files_of, hash_of, run_script, script
from mishaps import full_disk
from simstate.cli.main import main
from simstate.train import load_policy
from simstate.train.checkpoint import Checkpoint
from simstate.train.folder import Folder

pytestmark = [pytest.mark.usefixtures("learner"), pytest.mark.filterwarnings("always")]
STORED = ROOT / "tests" / "stored"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    train(folder, "tests/Privileged-v0", "--iterations=2")
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture
def export(tmp_path, capsys):
    def export(source, *flags, out="out.onnx", status=0):
        capsys.readouterr()
        assert main(["export", str(source), str(tmp_path / out), *flags]) == status
        return capsys.readouterr()

    return export


def test_another_process_without_the_task_writes_the_bytes_that_training_did(folder, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    command = [python_for("cpu"), "-m", "simstate", "export", folder, "walk.onnx"]
    done = subprocess.run(command, cwd=tmp_path / "elsewhere", capture_output=True, text=True)
    assert done.stdout == (
        "walk.onnx: tests/Privileged-v0 after 2 iterations, from 'policy' (4) to actions (1), "
        "every 0.02 s\n"
    )
    content = (folder / "policy.onnx").read_bytes()
    assert files_of(tmp_path / "elsewhere") == {"walk.onnx": content} and not done.returncode
    for path in (tmp_path.parent, ROOT, sys.prefix, os.path.dirname(torch.__file__), ".py"):
        assert os.fsencode(path) not in content


def test_an_export_draws_nothing_and_replaces_a_file_whole_or_not_at_all(folder, export, tmp_path):
    before, draws = files_of(folder), torch.get_rng_state()
    (tmp_path / "out.onnx").write_text("earlier")
    with full_disk(500):
        assert "File too large. The earlier file is whole" in export(folder, status=1).err
    assert (tmp_path / "out.onnx").read_text() == "earlier" and len(os.listdir(tmp_path)) == 2
    assert not export(folder / "checkpoint.safetensors").err
    assert (tmp_path / "out.onnx").read_bytes() == before["policy.onnx"]
    assert files_of(folder) == before and torch.equal(torch.get_rng_state(), draws)


@pytest.mark.parametrize(
    ("source", "flags", "out", "message"),
    [
        ("run", ["--format=minari"], "a.onnx", "--format is for a recording, and .* is a run"),
        ("run", ["--successful"], "a.onnx", "--successful is for a recording"),
        ("run", ["--instruction="], "a.onnx", "--instruction is for a recording"),
        ("run", ["--task=a:b"], "a.onnx", "cannot import 'a'"),
        ("run", [f"--task={CARTPOLE}"], "a.onnx", "is of tests/Privileged-v0, not simstate/"),
        ("run", ["--device=cpu"], "a.onnx", "--device is for a recording"),
        ("run", ["--option=a=1"], "a.onnx", "the run has no option a, but stagger"),
        ("run", ["--option=stagger=False"], "a.onnx", "only the path of a file in a run's option"),
        ("run", [], "run/checkpoint.safetensors", "OUT must end in .onnx"),
        ("run", [], "missing/a.onnx", "there is no folder"),
        ("run/curve.csv", [], "a.onnx", "is no simstate checkpoint"),
        (".", [], "a.onnx", "neither a run nor a recording: it has no checkpoint.safetensors or"),
        ("missing", [], "a.onnx", "neither a run nor a recording: it does not exist"),
        (STORED / "recording-v3", [], "a.onnx", "is a recording, so give --format lerobot or"),
    ],
    ids=range(14),
)
def test_bad_arguments_write_nothing(
    folder, finished, export, tmp_path, source, flags, out, message
):
    assert re.search(message, export(tmp_path / source, *flags, out=out, status=1).err)
    assert files_of(folder) == files_of(finished) and os.listdir(tmp_path) == ["run"]


def test_a_checkpoint_is_not_replaced_by_its_own_policy(folder, export, tmp_path):
    file = (folder / "checkpoint.safetensors").rename(tmp_path / "out.onnx")
    before = file.read_bytes()
    assert "is the checkpoint itself" in export(file, status=1).err and file.read_bytes() == before


@pytest.mark.parametrize(
    "flags",
    [["--resume"], [*TINY, f"--task={CARTPOLE}", "--overwrite"]],
    ids=["resume", "overwrite"],
)
def test_a_folder_never_holds_the_policy_of_other_weights(folder, finished, tmp_path, flags):
    def iterate(run, env, ppo):
        if (folder / "policy.onnx").exists():
            seen.append(Exported(folder / "policy.onnx").metadata["weights_sha256"])
            assert seen[-1] == hash_of(folder)
        if run.iteration == 3:
            raise KeyboardInterrupt
        return script().iterate(run, env, ppo)

    seen = []
    flags = [*flags, "--iterations=5", "--checkpoint-every=1", "--out", folder]
    assert run_script(*flags, iterate=iterate) == 130
    assert seen == [hash_of(finished)] and not (folder / "policy.onnx").exists()
    assert run_script("--resume", "--out", folder) == 0
    task = f"--task={Folder(folder).load().plan.task}"
    assert run_script(*TINY, task, "--iterations=5", "--out", tmp_path / "whole") == 0
    assert files_of(folder)["policy.onnx"] == files_of(tmp_path / "whole")["policy.onnx"]


def test_a_policy_that_cannot_be_written_costs_neither_the_run_nor_its_exit_code(
    tmp_path, monkeypatch, capsys
):
    def save_policy(self, content, own=Folder.save_policy):
        with full_disk(500):
            own(self, content)

    monkeypatch.setattr(Folder, "save_policy", save_policy)
    train(tmp_path, CARTPOLE)
    assert "the run is saved, but policy.onnx is not: cannot write" in capsys.readouterr().err
    assert sorted(files_of(tmp_path)) == ["checkpoint.safetensors", "curve.csv", "manifest.json"]


def assert_is_policy_of(file, run):
    actor = load_policy(run, "cpu")
    policy = Exported(file)
    obs = {name: torch.randn(5, shape[1]) for name, shape in policy.inputs.items()}
    assert_near(policy(obs)["actions"], actor(obs))
    return policy.metadata


@pytest.mark.parametrize("name", ["v1", "v1-groups", "v2", "v3", "v4"])
def test_a_released_checkpoint_is_exported_at_once_as_after_a_resume(name, export, tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    shutil.copy(STORED / f"checkpoint-{name}.safetensors", run / "checkpoint.safetensors")
    before = hash_of(run)
    err = export(run).err
    assert ("does not describe its env" in err) == (name != "v4") and "networks" not in err
    assert run_script("--resume", "--out", run) == 0  # whose actor the script makes
    direct, resumed = (
        assert_is_policy_of(x, run) for x in (tmp_path / "out.onnx", run / "policy.onnx")
    )
    assert direct == resumed and direct["actuators"][0]["from_action"]["range"] == [-1, 1]
    assert direct["weights_sha256"] == before and direct["control_period"] == 0.02


def test_an_old_checkpoint_says_what_its_weights_cannot_tell(export, tmp_path, monkeypatch):
    stored = STORED / "checkpoint-v1-groups.safetensors"
    obs = {"policy": torch.randn(5, 4), "critic": torch.randn(5, 6)}
    expected = load_policy(stored, "cpu")(obs)
    monkeypatch.setattr("simstate.train.rebuilding.registered_tasks", list)
    monkeypatch.setattr("simstate.train.rebuilding._OWN_SCRIPTS", ())
    err = export(stored).err
    assert "joined in the order of their names" in err and "taken to be ELU" in err
    joined = {"policy": torch.cat([obs["critic"], obs["policy"]], dim=1)}
    assert_near(Exported(tmp_path / "out.onnx")(joined)["actions"], expected)

    recurrent = Checkpoint.load(stored)
    recurrent.learner["actor_state_dict"]["rnn.rnn.weight_ih_l0"] = torch.zeros(4, 10)
    (tmp_path / "rnn").write_bytes(recurrent.to_bytes())
    assert "its actor is not of the kind of" in export(tmp_path / "rnn", status=1).err


def test_a_checkpoint_without_its_env_is_described_by_its_task_if_that_is_unchanged(
    export, tmp_path, monkeypatch
):
    run = tmp_path / "run"
    train(run, CARTPOLE)
    folder = Folder(run)
    folder.checkpoint.write_bytes(replace(folder.load(), interface=None).to_bytes())
    assert "the metadata is of its task alone" in export(run).err
    found = assert_is_policy_of(tmp_path / "out.onnx", run)
    assert [x["name"] for x in found["joints"]] == ["slider", "hinge"]
    assert found["actuators"][0]["gear"] == 15 and "from_action" in found["actuators"][0]

    model = tmp_path / "cartpole.xml"
    model.write_text(simstate_envs.cartpole.MODEL.read_text().replace('gear="15"', 'gear="16"'))
    changes = [
        ("simstate_envs.cartpole.MODEL", model, "its model has changed"),
        ("simstate.train.rebuilding.registered_tasks", list, "no installed package has simstate/"),
    ]
    for name, value, cause in changes:
        with monkeypatch.context() as patch:
            patch.setattr(name, value)
            assert cause in export(run).err
        found = assert_is_policy_of(tmp_path / "out.onnx", run)
        assert not found.keys() & {"joints", "actuators", "control_period"}

    monkeypatch.setattr("simstate.recording.setup.source_hash", str)
    assert "the control period and from_action are those of today's code" in export(run).err
