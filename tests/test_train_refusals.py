"""Bad options fail before anything is built, and no run's files are lost."""

import shutil

import gymnasium as gym
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import clock
import simstate as ss
from learning import SMALL, curve_of, files_of, hash_of, run_script, script

FLAGS = [*SMALL, "--device=cpu", "--iterations=2"]


class Chooser(clock.Clock):
    action_space = gym.spaces.Discrete(2)


ss.register("tests/Chooser-v0", Chooser)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert run_script(*FLAGS, "--out", folder) == 0
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture
def refused(capsys, monkeypatch):
    """Runs the script, and checks that it fails with one line before any scene is built."""

    def run(message, *flags):
        with monkeypatch.context() as patch:
            patch.setattr(ss.SceneBuilder, "build", lambda *_, **__: pytest.fail("it was built"))
            assert run_script(*flags) == 1
        assert message in capsys.readouterr().err.splitlines()[-1]

    return run


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--task=simstate/Cartpol-v0", "Did you mean simstate/Cartpole-v0?"),
        ("--task=tests/Chooser-v0", "needs a Box of floats"),
        ("--seed=-1", "seed must be at least 0"),
        ("--num-envs=0", "--num-envs must be at least 1"),
        ("--iterations=0", "--iterations must be at least 1"),
        ("--threads=0", "--threads must be at least 1"),
        ("--checkpoint-every=0", "--checkpoint-every must be at least 1"),
        ("--device=tpu", "device must be"),
        ("--set=gama=0.9", "there is no setting 'gama'"),
        ("--set=gamma=high", "--set gamma must be a number"),
        ("--set=gamma=1.5", "gamma and lam must be at most 1"),
        ("--set=steps=0", "--set steps must be at least 1"),
        ("--set=hidden=[]", "--set hidden must be like"),
        ("--set=hidden=[8,0.5]", "each of --set hidden must be an int"),
        ("--set=deterministic=no", "--set deterministic must be like True"),
        ("--set=mini_batches=1000", "mini_batches must be at most"),
        ("--option=env_offset=3", "--option cannot set env_offset"),
        ("--option=names={1}", "a checkpoint cannot keep --option names"),
        ("--option=colour=red", "takes no arguments"),
        ("--option=episode_length=0", "episode_length must be at least 1"),
        ("--video-steps=3", "--video-steps needs --play"),
    ],
)
def test_a_bad_option_costs_no_run(flag, message, folder, refused):
    before = files_of(folder)
    refused(message, *FLAGS, flag, "--overwrite", "--out", folder)
    assert files_of(folder) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (FLAGS, "already holds a run; go on with --resume"),
        (["--resume", "--overwrite"], "--overwrite starts a new run"),
        (["--resume", "--seed=1"], "--seed was 0, and is 1"),
        (["--resume", "--num-envs=8"], "--num-envs was 16, and is 8"),
        (["--resume", "--set=steps=9"], "--set steps was 8, and is 9"),
        (["--resume", "--option=stagger=False"], "--option stagger was True"),
        (["--resume", "--task=simstate/Ant-v0"], "is of simstate/Cartpole-v0, not simstate/Ant-v0"),
        (["--resume", "--iterations=1"], "the run has done 2"),
        (["--play", "--play-seed=0"], "is the seed of the training"),
        (["--play", "--seed=4"], "use --play-seed"),
        (["--play", "--video-envs=0"], "--video-envs must be at least 1"),
    ],
)
def test_a_run_is_not_changed_unasked(flags, message, folder, refused):
    before = files_of(folder)
    refused(message, *flags, "--out", folder)
    assert files_of(folder) == before


def test_what_is_missing_is_named(tmp_path, refused):
    refused("give --out", *FLAGS)
    refused("give --task", "--out", tmp_path / "new")
    refused("there is no run to resume", *FLAGS, "--resume", "--out", tmp_path / "new")
    refused("there is no checkpoint file", "--play", "--out", tmp_path / "new")
    assert not (tmp_path / "new").exists()
    (tmp_path / "file").touch()
    refused("--out must be a folder", *FLAGS, "--out", tmp_path / "file")


def test_overwrite_replaces_the_runs_own_files_alone(folder, finished):
    (folder / "notes.txt").write_text("mine")
    (folder / "play.mp4").write_text("of the old run")
    assert run_script(*FLAGS, "--seed=1", "--overwrite", "--out", folder) == 0
    assert hash_of(folder) != hash_of(finished) and len(curve_of(folder)) == 2
    assert (folder / "notes.txt").read_text() == "mine" and not (folder / "play.mp4").exists()


def test_a_run_killed_before_its_first_checkpoint_resumes_from_the_start(tmp_path, finished):
    assert run_script(*FLAGS, "--resume", "--out", tmp_path) == 0
    assert hash_of(tmp_path) == hash_of(finished)


def test_a_damaged_foreign_or_newer_checkpoint_is_refused(folder, refused):
    path = folder / "checkpoint.safetensors"
    whole, arrays = path.read_bytes(), load_file(path)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    for data in (whole[:-100], whole[:-1] + bytes([whole[-1] ^ 1])):
        path.write_bytes(data)
        refused("truncated or damaged", *FLAGS, "--resume", "--out", folder)
        assert path.read_bytes() == data
    save_file(arrays, path, metadata | {"format_version": "2"})
    refused("newer format version 2", "--resume", "--out", folder)
    torch.save({"weights": torch.zeros(3)}, path)
    refused("is no simstate checkpoint", "--play", "--out", folder)


def test_a_failed_write_or_divergence_keeps_the_last_checkpoint(folder, finished, capsys):
    def diverge(run, env, ppo):
        numbers = script().iterate(run, env, ppo)
        next(ppo.critic.parameters()).data.fill_(torch.nan)
        return numbers

    def fill_the_disk(run, env, ppo):
        def write_half(path, data):
            path.write_text("half")
            raise OSError("No space left on device")

        patch.setattr("pathlib.Path.write_bytes", write_half)
        return script().iterate(run, env, ppo)

    for iterate, message in ((diverge, "no longer finite"), (fill_the_disk, "No space left")):
        with pytest.MonkeyPatch.context() as patch:
            assert run_script("--resume", "--iterations=3", "--out", folder, iterate=iterate) == 1
        assert message in capsys.readouterr().err
        assert hash_of(folder) == hash_of(finished)
        assert files_of(folder).keys() == files_of(finished).keys()


@pytest.mark.filterwarnings("always")
def test_resuming_under_other_conditions_is_warned_of(folder, monkeypatch, capsys):
    monkeypatch.setattr("simstate.repro.conditions._device_model", lambda _: "an abacus")
    assert run_script("--resume", "--iterations=3", "--out", folder) == 0
    assert "may differ from an unbroken run's: the device was a CPU" in capsys.readouterr().err
