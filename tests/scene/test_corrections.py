"""Files of 0.1.0 open with the models that it read wrongly, unless the user changed those."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import simstate as ss
from helpers import assert_close, assert_same_bits, make, play, random_actions, shrink_pictures
from learning import curve_of, hash_of, run_script
from simstate.cli.main import main
from stored_corrections import KINDS

pytestmark = pytest.mark.filterwarnings("ignore:.* holds no last", "ignore:.* was mended")
STORED = Path(__file__).parents[1] / "stored" / "corrected"
CAUSES = {
    "Options": ["the options that a model file states"],
    "Lid": ["a fixed base now collides"],
    "Carried": ["moves the actors of its file"],
    "Prop": ["is now the articulation's root"],
    "Room": ["is now the articulation's root"],
    "Pair": ["the options that a model file states", "is now the articulation's root"],
    "Sunken": ["keeps to the velocity of its <limit>", "starts clear of the ground"],
    "Slippery": ["that a low friction needs"],
    "Quaternion": ["scale a quaternion"],
    "Misread": [
        *("its leader together", "quat_xyzw", "a size of zero", "limits leave no room"),
        *("the centre of mass of a link", "drive fingers are now firm"),
    ],
    "Stairs": ["delay or filter now starts", "all the bodies that are fixed to the world"],
    "Unsound": ["a NaN in a reward, an observation or a field"],
    "Gripper": ["drive fingers are now firm", "now has a rotor"],
    "Mended": ["from the package that it names", "limits leave no room"],
}


def env_of(kind, **options):
    return make(f"stored/{kind}-v0", 2, device="cpu", **options)


def snapshot_of(kind):
    return STORED / kind.lower() / "snapshot.safetensors"


@pytest.mark.parametrize("kind", KINDS)
def test_a_snapshot_restores_whole_also_after_it_is_saved_again(kind, tmp_path):
    env, stored = env_of(kind), load_file(snapshot_of(kind))
    ss.Snapshot.load(snapshot_of(kind)).save(tmp_path / "again")
    env.restore(ss.Snapshot.load(tmp_path / "again"))
    root = stored.get("state/bodies/robot/trunk", stored["state/bodies/robot"])
    assert_same_bits(
        (env.task.robot.state, env.task.robot.qpos), (root, stored["state/qpos/robot"])
    )
    assert_same_bits(env.snapshot().data.parts()["engine/qpos"], stored["state/engine/qpos"])
    assert env.episode_step.tolist() == [2, 2]
    assert env.step(torch.zeros(2, 1))[0].isfinite().all()


def test_values_of_bodies_follow_them_into_a_model_with_other_ids():
    restored, env = env_of("Prop"), env_of("Prop")
    restored.restore(ss.Snapshot.load(snapshot_of("Prop")))
    env.reset(seed=7)
    actions = random_actions(env, 5)
    play(env, actions[:2])
    stored, parts = (each.snapshot().data.parts() for each in (restored, env))
    assert not stored.pop("readings/contact_times").any()  # which the file lacks
    assert_same_bits(stored, {name: parts[name] for name in stored})
    assert_same_bits(play(restored, actions[2:]), play(env, actions[2:]))

    room = env_of("Room")
    room.restore(ss.Snapshot.load(snapshot_of("Room")))
    assert_close(room.task.robot.actors_map["far"].pose.raw_pose, [2, 1, 2, 1, 0, 0, 0])


def test_state_that_was_in_attributes_starts_at_its_default():
    env = env_of("Attribute")
    env.reset(seed=0)
    env.step(torch.ones(2, 1))
    with pytest.warns(UserWarning, match="the snapshot holds no last"):
        env.restore(ss.Snapshot.load(snapshot_of("Attribute")))
    assert not env.task.last.value.any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("option", "named"), [("mass", "body_mass"), ("wind", "opt.wind\n")])
def test_a_model_that_the_user_changed_is_still_refused(kind, option, named):
    with pytest.raises(ValueError, match=f"the model has changed.* differs in {named}"):
        env_of(kind, **{option: 2}).restore(ss.Snapshot.load(snapshot_of(kind)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_recording_lists_plays_back_and_names_the_correction(kind, capsys, tmp_path, monkeypatch):
    shrink_pictures(monkeypatch)
    command = ["replay", str(STORED / kind.lower() / "recording")]
    assert main(command) == 0
    assert capsys.readouterr().out.count("unfinished") == 2
    command += [f"--task=stored_corrections:stored/{kind}-v0", "--env=1", "--episode=0"]
    status, output = main(command), capsys.readouterr().out
    causes = [line for line in output.splitlines() if "was corrected since" in line]
    assert status == (kind in CAUSES) and len(causes) == len(CAUSES.get(kind, ()))
    assert all(cause in output for cause in CAUSES.get(kind, ["matched: all 4 steps"]))

    playback = [*command, "--playback", f"--video={tmp_path / 'a.gif'}"]
    assert main([*playback, "--option=mass=2"]) != 0
    assert "the model has changed" in capsys.readouterr().err
    assert main(playback) == 0 and "5 frames" in capsys.readouterr().out


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_plays_and_resumes(kind, tmp_path):
    shutil.copy(STORED / kind.lower() / "checkpoint.safetensors", tmp_path)
    command = [f"--task=stored_corrections:stored/{kind}-v0", "--out", tmp_path]
    before = hash_of(tmp_path)
    assert run_script(*command, "--play", "--video-steps=0") == 0
    assert json.loads((tmp_path / "evaluation.json").read_text())["weights_sha256"] == before
    assert run_script(*command, "--resume", "--iterations=2") == 0
    row = curve_of(tmp_path)[1]  # whose episodes began before the stop
    assert (row["episodes"], row["length"]) == ("2", "6.0") or float(row["length"]) < 6
    assert np.isfinite(float(row["value_loss"])) and hash_of(tmp_path) != before
