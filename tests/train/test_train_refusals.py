"""Bad options fail before anything is built, and no run's files are lost."""

import shutil
import sys

import gymnasium as gym
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import clock
import simstate as ss
from learning import SMALL, curve_of, files_of, hash_of, run_script, script
from simstate_envs import cartpole

FLAGS = [*SMALL, "--device=cpu", "--iterations=2"]
OWN_TASK = """
import simstate as ss
from simstate_envs import Cartpole

class Own(Cartpole):
    def __init__(self, file):
        self.file = file

    def build(self, builder):
        self.cartpole = builder.add_articulation("cartpole", self.file)

ss.register("tests/Own-v0", Own)
"""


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
        (["--play", "--episodes=0"], "--episodes must be at least 1"),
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


def test_a_run_killed_before_its_first_checkpoint_resumes_from_the_start(
    tmp_path, finished, capsys
):
    assert run_script(*FLAGS, "--resume", "--out", tmp_path) == 0
    assert "has no checkpoint, so a new run starts" in capsys.readouterr().err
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
    save_file(arrays, path, metadata | {"format_version": "99"})
    refused("newer format version 99", "--resume", "--out", folder)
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
    monkeypatch.setattr("simstate.recording.setup.device_model", lambda _: "an abacus")

    def iterate(run, env, ppo):
        return script().iterate(run, env, ppo) | {"gained": run.settings["gained"]}

    edited = {"iterate": iterate, "defaults": {"gained": 2}}
    for goal in (2, 3):  # at first nothing is trained, so the weights are still of the old ones
        assert run_script("--resume", f"--iterations={goal}", "--out", folder, **edited) == 0
        warning = capsys.readouterr().err
        assert "may differ from an unbroken run's: the device was a CPU" in warning
        assert "the hash of the script was" in warning
        assert ("an abacus" in (folder / "manifest.json").read_text()) == (goal == 3)
    assert [row["gained"] for row in curve_of(folder)] == ["", "", "2.0"]


def test_a_task_of_ones_own_is_named_again_and_its_file_may_move(tmp_path, monkeypatch, refused):
    (tmp_path / "own_task.py").write_text(OWN_TASK)
    shutil.copy(cartpole.MODEL, tmp_path / "first.xml")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    task = "--task=own_task:tests/Own-v0"
    assert run_script(*FLAGS, task, "--option=file=first.xml", "--out=run") == 0
    del gym.registry["tests/Own-v0"], sys.modules["own_task"]
    refused("give --task own_task:tests/Own-v0 again", "--resume", "--out=run")

    moved = (tmp_path / "first.xml").rename("moved.xml")
    resume = ["--resume", task, "--iterations=3", "--option=file=moved.xml", "--out=run"]
    assert run_script(*resume) == 0
    moved.write_text(moved.read_text().replace('gear="15"', 'gear="16"'))
    assert run_script(*resume) == 1  # the model has changed
    del gym.registry["tests/Own-v0"]
