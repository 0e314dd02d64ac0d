"""Recording a batch, and replaying one episode of it alone."""

import gc
import json
import re
import shutil
import signal
import sys
from math import nan
from pathlib import Path
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers.vector import ArrayConversion, RescaleAction
from PIL import Image

import simstate as ss
import simstate_envs
from forks import python_for
from helpers import (
    MODES,
    TASKS,
    Yard,
    assert_same_bits,
    in_new_process,
    make,
    no_host_sync,
    play,
    random_actions,
    shrink_pictures,
)
from simstate.cli.main import main
from simstate.recording.reader import Reader

YARD = "tests/Yard-v0"


@pytest.fixture
def replay(capsys, tmp_path):
    """Runs the command on the recording in `tmp_path / "run"`, and gives what it printed."""

    def replay(env=None, episode=None, *more, status=0):
        named = [f"--{k}={v}" for k, v in {"env": env, "episode": episode}.items() if v is not None]
        assert main(["replay", str(tmp_path / "run"), *named, *map(str, more)]) == status
        out, err = capsys.readouterr()
        return out + "".join(re.findall("^simstate: .*\n", err, re.M))

    return replay


@pytest.fixture
def record(tmp_path):
    def record(task, num_envs, env_ids=None, recorder=(), **options):
        env = make(task, num_envs, **{"device": "cpu", "on_fault": "ignore"} | options)
        return ss.Recorder(env, tmp_path / "run", env_ids, **dict(recorder))

    return record


def run_and_close(env, steps, seed=7):
    env.reset(seed=seed)
    results = play(env, random_actions(env, steps))
    env.close()
    return results


@pytest.mark.parametrize("task", TASKS)
def test_an_episode_of_a_batch_replays_alone(record, replay, task, physics):
    """On a GPU: env 1234 of 4,096."""
    num_envs, env, length = (4096, 1234, 200) if physics["device"] == "cuda" else (5, 3, 12)
    options = {"episode_length": length, "stagger": True, **physics}
    recorder = record(task, num_envs, [0, env], {"chunk_steps": length // 2 + 1}, **options)
    run_and_close(recorder, 5 * length // 2)
    for episode in (0, 1):
        assert re.search(r"terminated|truncated", out := replay(env, episode))
        assert "matched: all" in out


@pytest.mark.grid
@pytest.mark.parametrize("mode", MODES)
def test_the_listing_agrees_with_what_the_steps_returned(record, replay, tmp_path, setup, mode):
    options = {"autoreset_mode": mode, "env_offset": 100, **setup}
    env, plain = record(YARD, 6, [4, -5], {"chunk_steps": 4}, **options), make(YARD, 6, **options)
    assert_same_bits(env.reset(seed=1), plain.reset(seed=1))
    rewards = {}
    for action in random_actions(env, 22):
        episode, awaits = env.episode.tolist(), env.unwrapped.runner.episodes.awaits_reset.tolist()
        result = _, reward, terminated, truncated, _ = env.step(action)
        assert_same_bits(result, plain.step(action))
        for i in (1, 4):
            if not awaits[i]:
                rewards.setdefault((i, episode[i]), []).append(float(reward[i]))
        if mode.value == "Disabled":
            for each in (env, plain):
                each.reset(options={"reset_mask": terminated | truncated})
    env.close()

    rows = [line.split() for line in replay().splitlines()[5:]]
    assert [tuple(map(int, row[:4])) for row in rows] == [
        (i, episode, 100 + i, len(each)) for (i, episode), each in sorted(rewards.items())
    ]
    returns = [sum(rewards[key]) for key in sorted(rewards)]
    np.testing.assert_allclose([float(row[4]) for row in rows], returns, rtol=1e-5)
    assert "matched" in replay(4, 2) and "env 1, episode 1" in replay(101, 1)


def test_parameters_outside_writes_and_restores_replay(record, replay, physics):
    env = record(YARD, 3, None, {"chunk_steps": 3}, episode_length=None, ending=0, **physics)
    env.reset(seed=[5, 6, 7])
    for step, action in enumerate(random_actions(env, 14)):
        if step % 4 == 1:
            env.task.bonus.set(step)
        if step in (3, 7):
            env.task.yard.box.set_linear_velocity([0, 1, 1], env_ids=2)
        if step == 5:
            snapshot = env.snapshot()
        if step == 10:
            env.restore(snapshot[0], env_ids=1)
        env.step(action)
    env.close()
    assert "matched: all 14 steps repeat bit for bit\n" in replay(0, 0)
    assert "restored before 2 more" in replay(2, 0)
    out = replay(1, 0)
    assert "take 2 of 2" in out and "all 10 steps" in out and "all 4 steps" in out


def test_wrappers_may_lie_inside_and_recording_may_start_late(replay, tmp_path):
    env = make(TASKS[0], 2, device="cpu")
    env = RescaleAction(ArrayConversion(env, env_xp=torch, target_xp=np), 0.0, 10.0)
    env.reset(seed=0)
    env.step(np.full((2, 1), 6, np.float32))
    env = ss.Recorder(env, tmp_path / "run")
    for _ in range(4):
        env.step(np.full((2, 1), 4, np.float32))
    env.flush()
    assert "not closed" in replay() and "2 to 5" in replay() and "matched" in replay(1, 0)


@pytest.mark.parametrize("mode", MODES)
def test_faults_only_keeps_just_the_episodes_with_a_fault(record, replay, physics, mode):
    options = {"episode_length": 9, "ending": 0, "autoreset_mode": mode, **physics}
    env = record(YARD, 5, None, {"faults_only": True, "chunk_steps": 2}, **options)
    env.reset(seed=0)
    for step, action in enumerate(random_actions(env, 40)):
        if step == 7:
            action[3] = nan
        if step == 16:
            env.task.yard.crane.set_qvel([nan], joints="swing", env_ids=1)
        _, _, terminated, truncated, _ = env.step(action)
        if mode.value == "Disabled":
            env.reset(options={"reset_mask": terminated | truncated})
    env.close()
    steps = 7 if mode.value == "NextStep" else 8
    first, second = (" ".join(row.split()) for row in replay().splitlines()[5:])
    assert re.fullmatch(rf"1 1 1 {steps} \S+ terminated, fault STATE", first)
    assert re.fullmatch(r"3 0 3 8 \S+ terminated, fault ACTION", second)
    assert "matched: all 8" in replay(3, 0) and f"matched: all {steps}" in replay(1, 1)


def test_faults_only_keeps_the_end_of_an_endless_episode(record, replay, monkeypatch):
    monkeypatch.setattr("simstate.recording.recorder._PERIOD", 10)
    options = {"episode_length": None, "ending": 0}
    env = record(YARD, 2, None, {"faults_only": True, "chunk_steps": 4}, **options)
    env.reset(seed=0)
    actions = random_actions(env, 75)
    actions[-1, 1] = nan
    play(env, actions)
    assert len(env._session._progress.fault_filter.recent) <= 6
    env.close()
    assert "53 to 75" in replay() and "matched: all 15 steps" in replay(1, 0)


def test_the_step_that_raises_is_recorded(record, replay):
    env = record(YARD, 2, on_fault="raise")
    env.reset(seed=0)
    with pytest.raises(RuntimeError, match="action"):
        env.step(torch.full((2, 4), nan))
    del env
    gc.collect()
    assert "not closed" not in replay() and "fault ACTION\nmatched" in replay(1, 0)


class Drifts(Yard):
    """Stands for a task whose code was edited after the recording."""

    edit = None

    def act(self, action):
        super().act(action + (self.edit == "act") * (self.episode_step == 3)[:, None])

    def evaluate(self):
        return ss.Outcome(super().evaluate().reward + (self.edit == "reward"))

    def observe(self):
        return self.yard.box.state + (self.edit == "observe")


ss.register("tests/Drifts-v0", Drifts)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("act", r"differed at step 4: the state \(bodies/crawler, ctrl/crane"),
        ("reward", r"differed at step 1: reward \(\S+, recorded as"),
        ("observe", "differed at step 1: the observation\n"),
    ],
)
def test_replay_names_the_first_step_that_differs(record, replay, monkeypatch, edit, message):
    run_and_close(record("tests/Drifts-v0", 2, None, {"states": True}), 6)
    monkeypatch.setattr(Drifts, "edit", edit)
    out = replay(1, 0, status=1)
    assert re.search(message, out) and "suspect the task" in out and "matched" not in out


def edit_manifest(folder, edit):
    path = folder / "run" / "recording.json"
    manifest = json.loads(path.read_text())
    edit(manifest)
    path.write_text(json.dumps(manifest))


def test_replay_says_what_differs_about_the_set_up(record, replay, tmp_path):
    run_and_close(record(YARD, 2, ending=0), 6)
    other = {"torch": "1.0", "the device": "an abacus"}
    edit_manifest(tmp_path, lambda manifest: manifest["setup"]["conditions"].update(other))
    assert re.search("matched.*\n.* although the device was an abacus", replay(1, 0))
    out = replay(1, 0, "--option", "ending=1.0", status=1)
    assert "differed at step 1" in out and "terminated (True, recorded as False)" in out
    assert "torch was 1.0, and is 2" in out and "the device was an abacus, and is a CPU" in out
    assert "--option changes ending" in out


def test_videos_of_replay_and_playback_agree(record, replay, tmp_path, physics, monkeypatch):
    if physics["device"] == "cpu":
        shrink_pictures(monkeypatch)
    options = {"episode_length": 3, **physics}
    run_and_close(record(TASKS[2], 2, None, {"states": True}, **options), 5)
    assert "matched" in replay(1, 0, "--video", tmp_path / "replay.gif")
    out = replay(1, 0, "--playback", "--video", tmp_path / "playback.gif", "--device=cpu")
    assert "playback" in out and "match" not in out and "4 frames" in out

    def frame(name, index):
        with Image.open(tmp_path / name) as video:
            video.seek(index)
            return np.asarray(video.convert("RGB"), float)

    def changed(a, b):
        return (abs(a - b).max(axis=2) > 80).mean()

    last = frame("playback.gif", 3)
    assert changed(frame("replay.gif", 3), last) < changed(frame("replay.gif", 0), last) / 3


class Configured(Yard):
    seen = None

    def __init__(self, **options):
        super().__init__()
        Configured.seen = options


ss.register("tests/Configured-v0", Configured, shaping=abs, num_envs=3)


def test_options_come_back_with_their_types(record, replay, tmp_path):
    plain = {"a": (1, [2.5, None]), "b": {1: "x"}, "c": tmp_path, "d": -np.inf}
    arrays = {"e": np.ones((2, 0), np.int16), "f": torch.tensor([0.1])}
    with pytest.warns(UserWarning, match="cannot hold the option lost;"):
        env = record(
            "tests/Configured-v0", 1, lost=print, guarantee=ss.Guarantee.NONE, **plain, **arrays
        )
    run_and_close(env, 2)
    assert "matched" in replay(0, 0)
    assert_same_bits([Configured.seen.pop(name) for name in arrays], list(arrays.values()))
    assert Configured.seen == plain | {"shaping": abs}


KILLED = """
import os, signal, sys, simstate as ss, simstate_envs
from forks import python_for
from helpers import TASKS, make, play, random_actions

env = ss.Recorder(make(TASKS[2], 2, device="cpu"), sys.argv[1], chunk_steps=4)
env.reset(seed=0)
actions = random_actions(env, 30)
play(env, actions[:14])
os.fsync = lambda file: os.kill(os.getpid(), signal.SIGKILL)  # in the middle of a write
play(env, actions[14:])
"""


def test_a_killed_recording_opens_up_to_its_last_whole_chunk(replay, tmp_path):
    assert (
        in_new_process(KILLED, tmp_path / "run", python=python_for("cpu")).returncode
        == -signal.SIGKILL
    )
    assert "not closed" in replay() and "matched: all 12 steps" in replay(1, 0)
    last = tmp_path / "run" / "chunk-000002.safetensors"
    last.write_bytes(last.read_bytes()[:-9])
    out = replay(1, 0)
    assert "matched in part: steps 1 to 8 " in out and "matched: all" not in out
    assert re.search("warning: .* truncated.* Steps 9 to the end of the recording are lost", out)


def test_a_failed_write_loses_no_step(record, replay, monkeypatch, tmp_path):
    env = record(YARD, 1, None, {"chunk_steps": 2}, ending=0)
    env.reset(seed=0)
    actions = random_actions(env, 6)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(Path, "write_bytes", Mock(side_effect=OSError("disk full")))
        play(env, actions)
    play(env, actions[2:5])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(Path, "write_bytes", Mock(side_effect=OSError("disk full")))
        env.close()
    env.close()
    assert "matched: all 5" in replay(0, 0) and len(list((tmp_path / "run").iterdir())) == 4


def cut(folder, name):
    path = folder / "run" / name
    path.write_bytes(path.read_bytes()[:-20])


def set_origin(**fields):
    return lambda folder: edit_manifest(folder, lambda manifest: manifest["origin"].update(fields))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: cut(f, "recording.json"), "recording.json is truncated"),
        (lambda f: (f / "run/recording.json").unlink(), "is no recording"),
        (lambda f: edit_manifest(f, lambda m: m.update(format_version="99")), "newer format"),
        (lambda f: edit_manifest(f, lambda m: m.update(chunks="2")), "number of chunks is '2'"),
        (lambda f: edit_manifest(f, lambda m: m.pop("setup")), "lacks 'setup'"),
        (set_origin(model={"body_mass": "0"}), "model has changed .* body_mass"),
        (set_origin(task_id="this:Task-v0"), "--task module:"),
    ],
    ids=range(7),
)
def test_a_bad_recording_gets_one_line_that_says_why(record, replay, tmp_path, damage, message):
    run_and_close(record(YARD, 2, None, {"chunk_steps": 2}), 4)
    damage(tmp_path)
    last = replay(1, 0, status=1).splitlines()[-1]
    assert re.match(f"simstate: error: .*{message}", last) and "this" not in sys.modules


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 0), "no episode of env 0; its envs are: 1"),
        ((1, 5), "no recorded episode 5; it has: 0"),
        ((None, 0), "both --env and --episode"),
        ((1, 0, "--task", TASKS[0]), f"of the task {YARD}, but --task names {TASKS[0]}"),
        ((1, 0, "--playback", "--video", "a.gif"), "states=True"),
        ((1, 0, "--video", "a.avi"), "must end in .mp4 or .gif"),
        ((1, 0, "--video", "nowhere/a.mp4"), "no folder nowhere"),
    ],
)
def test_bad_arguments_of_replay(record, replay, arguments, message):
    run_and_close(record(YARD, 2, [1], ending=0), 2)
    assert message in replay(*arguments, status=1)


def test_bad_arguments_of_the_recorder_leave_no_folder(record, tmp_path):
    for call, error, message in [
        (lambda: record(YARD, 2, [2]), IndexError, "out of range"),
        (lambda: record(YARD, 2, []), ValueError, "at least one env"),
        (lambda: record(YARD, 2, None, {"chunk_steps": 0}), ValueError, "chunk_steps"),
        (lambda: ss.Recorder(gym.make(YARD), tmp_path / "run"), TypeError, "num_envs=N"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not list(tmp_path.iterdir())
    run_and_close(record(YARD, 1), 1)
    with pytest.raises(FileExistsError, match="new or empty folder"):
        record(YARD, 1)
    assert len(Reader(tmp_path / "run").trajectories()["env"]) == 1


@pytest.mark.cuda
def test_recording_does_not_wait_for_the_device(record, replay):
    env = record(TASKS[1], 64, None, {"chunk_steps": 8}, device="cuda")
    env.reset(seed=0)
    actions = random_actions(env, 40)
    with no_host_sync():
        play(env, actions)
    env.close()
    assert "matched" in replay(63, 0)


@pytest.mark.cuda
def test_a_gpu_run_differs_on_a_cpu_and_says_so(record, replay):
    run_and_close(record(TASKS[0], 2, device="cuda"), 40)
    out = replay(1, 0, "--device=cpu", status=1)
    assert "the device was NVIDIA" in out and "and is a CPU" in out


def test_a_recording_holds_no_path_but_the_one_that_was_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(simstate_envs.quadruped.MODEL, "dog.xml")
    ss.register("tests/Dog-v0", simstate_envs.Quadruped, package_dirs=[tmp_path])
    env = ss.Recorder(make("tests/Dog-v0", 1, device="cpu", robot=Path("dog.xml")), "run")
    env.reset(seed=0)
    env.step(torch.zeros(1, 12))
    env.close()
    text = (tmp_path / "run" / "recording.json").read_text()
    assert '"dog.xml"' in text and tmp_path.name not in text
    assert main(["replay", "run", "--env=0", "--episode=0"]) == 0
    del gym.registry["tests/Dog-v0"]
