"""Files of every released format version keep opening, and bad ones say what is wrong."""

import json
import pickle
import re
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import simstate as ss
import stored_task
from helpers import assert_same_bits, make, play, random_actions, shrink_pictures
from simstate.cli.main import main

STORED = Path(__file__).parents[1] / "stored"
SNAPSHOT = STORED / "snapshot-v1-mujoco.safetensors"


@pytest.mark.parametrize(("version", "engine"), [(1, "mujoco"), (1, "mujoco_warp"), (2, "mujoco")])
def test_a_snapshot_goes_on_as_the_run_that_made_it(version, engine):
    env, restored = (make("stored/Ball-v0", 2, device="cpu", engine=engine) for _ in range(2))
    env.reset(seed=7)
    actions = random_actions(env, 10)
    play(env, actions[:2])
    env.task.strength.set(2)
    observation = play(env, actions[2:4])[-1][0]

    snapshot = ss.Snapshot.load(STORED / f"snapshot-v{version}-{engine}.safetensors")
    assert_same_bits(restored.restore(snapshot), observation)
    assert restored.task.floor.touching.all() and restored.task.strength.value == 2
    assert_same_bits(play(restored, actions[4:]), play(env, actions[4:]))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_recording_lists_replays_and_plays_back(capsys, tmp_path, version):
    command = ["replay", str(STORED / f"recording-v{version}")]
    assert main(command) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[5:]]
    assert [(row[3], row[5]) for row in rows] == [("6", "truncated"), ("3", "unfinished")] * 2
    command += ["--task=stored_task:stored/Ball-v0", "--env=1"]
    for episode, steps in ((0, 6), (1, 3)):
        assert main([*command, f"--episode={episode}"]) == 0
        assert f"matched: all {steps} steps" in capsys.readouterr().out
    assert main([*command, "--episode=1", "--playback", f"--video={tmp_path / 'a.gif'}"]) == 0
    assert "4 frames" in capsys.readouterr().out


def test_a_recording_of_several_agents_with_dict_actions_replays(capsys):
    path = STORED / "recording-v4-relay"
    assert (
        main(["replay", str(path), "--task=relay:stored/Relay-v0", "--env=1", "--episode=1"]) == 0
    )
    assert "matched: all" in capsys.readouterr().out
    episode = ss.Recording(path).episodes[0]
    cyd = episode.agents["cyd"]
    assert_same_bits(cyd["reward"], episode.actions["cyd"]["stride"][:, 0] * cyd["active"])


@pytest.mark.parametrize("version", [2, 3])
def test_a_recordings_pictures_are_checked_by_its_own_hash(capsys, monkeypatch, version):
    command = ["replay", str(STORED / f"recording-v{version}-target"), "--env=1", "--episode=0"]
    assert main(command) == 0 and "matched: all 6 steps" in capsys.readouterr().out

    def observe(self, own=stored_task.Target.observe):
        return own(self) | {"rgb": own(self)["rgb"] ^ 1}

    monkeypatch.setattr(stored_task.Target, "observe", observe)
    assert main(command) == 1 and "step 1: the observation\n" in capsys.readouterr().out


def test_mujoco_warp_recordings_of_version_1_with_a_tendon_and_an_overflow(
    capsys, tmp_path, monkeypatch
):
    shrink_pictures(monkeypatch)
    episode = ["--task=stored_task:stored/Winch-v0", "--env=1", "--episode=0"]
    assert main(["replay", str(STORED / "recording-v1-winch"), *episode]) == 0
    assert "matched: all 6 steps" in capsys.readouterr().out

    command = ["replay", str(STORED / "recording-v1-overflowed"), *episode]  # which went on
    assert main([*command, "--playback", f"--video={tmp_path / 'a.gif'}"]) == 0
    assert re.search("6 steps, truncated, fault NJMAX.* 7 frames", capsys.readouterr().out, re.S)
    assert main(command) == 1
    assert "a capacity overflowed in the recorded run" in capsys.readouterr().out


def with_metadata(**changes):
    def write(path):
        with safe_open(SNAPSHOT, "pt") as file:
            save_file(load_file(SNAPSHOT), path, file.metadata() | changes)

    return write


def flip_a_bit(path):
    content = bytearray(SNAPSHOT.read_bytes())
    content[-30] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(SNAPSHOT.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(SNAPSHOT.read_bytes()[:100]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(pickle.dumps({})), "no simstate snapshot"),
        (flip_a_bit, "fails its checksum"),
        (with_metadata(about=json.dumps({})), "fails its checksum"),
        (with_metadata(format_version="99"), "newer format version 99.* upgrade"),
        (with_metadata(format="simstate recording"), "not a simstate snapshot, but a simstate rec"),
        (lambda path: save_file({"weight": torch.ones(1)}, path), "but something else"),
        (lambda path: path.mkdir(), "it is a folder"),
        (lambda path: None, "there is no snapshot file"),
    ],
    ids=range(11),
)
def test_a_bad_snapshot_file_says_why(tmp_path, write, message):
    write(tmp_path / "file")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        ss.Snapshot.load(tmp_path / "file")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    snapshot = ss.Snapshot.load(SNAPSHOT)
    snapshot.save(tmp_path / "file")
    monkeypatch.setattr("os.fsync", Mock(side_effect=OSError("disk full")))
    with pytest.raises(OSError, match="disk full"):
        snapshot[0].save(tmp_path / "file")
    assert [len(ss.Snapshot.load(path)) for path in tmp_path.iterdir()] == [2]
