"""A recording keeps its steps through Ctrl-C, forks, a full disk, and damage to its folder."""

import errno
import gc
import json
import multiprocessing
import os
import re
import shutil
import threading
from contextlib import ExitStack
from math import inf, nan
from pathlib import Path
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
from safetensors.numpy import load_file

import simstate as ss
from helpers import ROOT, assert_same_bits, make, play, random_actions
from mishaps import at_each_line, ctrl_c_at, full_disk, no_room_beyond, strict_json
from simstate.cli.main import main
from simstate.recording.reader import Reader, key_of
from simstate.verification.fresh import FreshRuns
from simstate.verification.report import Skipped
from simstate.verification.trial import Trial
from simstate_envs import Cartpole

pytestmark = pytest.mark.filterwarnings("always", "ignore:.*fork.*:DeprecationWarning")
CARTPOLE = "simstate/Cartpole-v0"


class Optioned(Cartpole):
    def __init__(self, **options):
        super().__init__()


ss.register("tests/Optioned-v0", Optioned)
ss.register("tests/Locked-v0", Optioned, guard=threading.Lock())


def cartpoles(device="cpu", **options):
    options = {"episode_length": 6, "autoreset_mode": "SameStep", "on_fault": "ignore"} | options
    return make(CARTPOLE, 2, device=device, **options)


def record(path, steps, env=None, **options):
    recorder = ss.Recorder(env or cartpoles(), path, **options)
    recorder.reset(seed=0)
    play(recorder, random_actions(recorder, steps))
    return recorder


def lengths(path):
    """Of the first env's episodes."""
    trajectories = Reader(path).trajectories()
    return trajectories["length"][trajectories["env"] == 0].tolist() if trajectories else []


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def steps_of(path):
    recording = Reader(path)
    trajectories = recording.trajectories()
    read = recording.read([key_of(trajectories, i) for i in range(len(trajectories["env"]))])
    return [[take["steps/action"], take["steps/state_hash"]] for take in read]


def fork(work):
    gc.collect()  # or the child would collect engines of other tests, whose threads it lacks
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(60)
    return child.exitcode


@pytest.mark.parametrize("clear", [shutil.rmtree, lambda path: path.rename(path.with_name("old"))])
def test_a_forgotten_recorder_leaves_the_next_recording_alone(tmp_path, clear):
    first = record(tmp_path / "run", 3)
    clear(tmp_path / "run")
    record(tmp_path / "run", 5).close()
    before = files(tmp_path / "run")
    with pytest.raises(FileNotFoundError, match="deleted, moved or replaced"):
        first.flush()
    with pytest.warns(RuntimeWarning, match="steps 1 to 3 of a recording are lost: .* moved"):
        del first
        gc.collect()
    assert files(tmp_path / "run") == before and lengths(tmp_path / "run") == [5]


def test_an_env_records_again_after_its_first_recording_was_deleted(tmp_path):
    env = cartpoles()
    first = record(tmp_path, 1, env, chunk_steps=2)
    (tmp_path / "recording.json").unlink()
    with pytest.raises(BlockingIOError, match="a Recorder there is still open"):
        ss.Recorder(env, tmp_path)
    with pytest.warns(RuntimeWarning, match="Its Recorder has stopped") as warned:
        play(env, random_actions(env, 5))
    record(tmp_path, 4, env).close()
    with pytest.raises(FileNotFoundError, match="deleted, moved or replaced"):
        first.close()
    assert len(warned) == 1 and lengths(tmp_path) == [4]
    first._at_the_end.detach()


def test_a_recorder_stays_with_its_folder(tmp_path, monkeypatch):
    """Through a change of the working folder or of a link, and a move that is undone."""
    monkeypatch.chdir(tmp_path)
    for name in ("a", "b"):
        Path(name).mkdir()
    Path("latest").symlink_to("a")
    env = record("latest", 3)
    Path("latest").unlink()
    Path("latest").symlink_to("b")
    monkeypatch.chdir("b")
    (tmp_path / "a").rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="deleted, moved or replaced"):
        env.close()
    (tmp_path / "moved").rename(tmp_path / "a")
    env.close()
    assert lengths(tmp_path / "a") == [3] and not files(tmp_path / "b")
    assert sorted(files(tmp_path / "a")) == ["chunk-000000.safetensors", "recording.json"]


def test_a_forked_worker_keeps_its_own_steps_and_writes_none_of_its_parents(tmp_path):
    inherited, kept = record(tmp_path / "parent", 3), []
    before = files(tmp_path / "parent")

    def work():
        with pytest.raises(RuntimeError, match="only the process that began recording"):
            inherited.flush()
        inherited._at_the_end()  # as at the exit of a child of `os.fork`
        kept.append(record(tmp_path / "worker", 5))

    assert fork(work) == 0
    assert lengths(tmp_path / "worker") == [5] and files(tmp_path / "parent") == before
    inherited.close()
    assert lengths(tmp_path / "parent") == [3]


def test_a_writer_that_dies_before_its_manifest_leaves_the_folder_free(tmp_path):
    def work():
        os.fsync = lambda _: os._exit(9)
        record(tmp_path, 1)

    assert fork(work) == 9 and len(files(tmp_path)) == 2
    record(tmp_path, 2).close()
    assert lengths(tmp_path) == [2] and len(files(tmp_path)) == 2


@pytest.mark.parametrize("faults_only", [False, True])
def test_ctrl_c_at_any_line_loses_no_step_and_repeats_none(tmp_path, device, faults_only):
    """Each run is interrupted at one line of a flush or a close, and goes on."""
    env = cartpoles(device)
    actions = random_actions(env, 5)
    actions[2, 1] = nan
    watched = ("recorder.py", "step_buffer.py", "folder.py", "storage/files.py", "storage/lock.py")
    watched = ("chunks.py",) if faults_only else watched

    def run(name, action):
        recorder = ss.Recorder(env, tmp_path / name, faults_only=faults_only, chunk_steps=2)
        env.reset(seed=0)
        for i, each in enumerate(actions):
            env.step(each)
            if i in (2, 4):
                try:
                    with at_each_line(watched, action):
                        recorder.flush() if i == 2 else recorder._finish()
                except KeyboardInterrupt:
                    action = id
        recorder._finish()
        assert not list((tmp_path / name).glob(".*"))
        return steps_of(tmp_path / name)

    places = []
    expected = run("whole", places.append)
    assert all(any(file.endswith(name) for file, _ in places) for name in watched)
    assert [len(hashes) for _, hashes in expected] == ([3] if faults_only else [5, 3, 2])
    for i, place in enumerate(dict.fromkeys(places)):
        assert_same_bits(run(str(i), ctrl_c_at(place)), expected)


def test_ctrl_c_while_a_step_hashes_its_chunk_loses_no_step(tmp_path, monkeypatch):
    env = record(tmp_path, 1, chunk_steps=2)
    actions = random_actions(env, 3)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "simstate.recording.step_buffer.hash_rows", Mock(side_effect=KeyboardInterrupt)
        )
        env.step(actions[0])
    play(env, actions[1:])
    env.close()
    assert lengths(tmp_path) == [4]


def test_a_full_disk_is_named_and_the_steps_wait_for_room(tmp_path):
    env = cartpoles()
    with pytest.raises(OSError, match="recording.json: .* No part of it was"), full_disk(100):
        ss.Recorder(env, tmp_path)
    env = record(tmp_path, 5, env, chunk_steps=3)
    before = files(tmp_path)
    message = r"chunk-000001\S*: File too large.* earlier chunks are whole, and another flush"
    with pytest.raises(OSError, match=message) as raised, full_disk(100):
        env.close()
    assert raised.value.errno == errno.EFBIG and files(tmp_path) == before
    env.close()
    assert lengths(tmp_path) == [5]


def test_a_read_only_folder_is_named(tmp_path, monkeypatch, capsys):
    snapshot = ss.Snapshot.load(ROOT / "tests" / "stored" / "snapshot-v2-mujoco.safetensors")
    snapshot.save(tmp_path / "old")
    with monkeypatch.context() as patch:
        for name in ("write_bytes", "unlink", "mkdir"):
            patch.setattr(Path, name, Mock(side_effect=OSError(errno.EACCES, "Denied")))
        with pytest.raises(PermissionError, match="cannot write .*old: Denied. The earlier file"):
            snapshot[0].save(tmp_path / "old")
        with pytest.raises(PermissionError, match="cannot write in .*run: Denied"):
            ss.Recorder(cartpoles(), tmp_path / "run")
        patch.setattr(os, "access", lambda *_: False)
        assert main(["run", CARTPOLE, f"--video={tmp_path / 'a.gif'}"]) == 1
    assert capsys.readouterr().err.endswith("a.gif: its folder is read-only\n")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        snapshot.save(tmp_path / "pipe")
    assert len(ss.Snapshot.load(tmp_path / "old")) == 2 and (tmp_path / "pipe").is_fifo()


def test_options_that_json_or_pickle_cannot_hold(tmp_path):
    loop = []
    loop.append(loop)
    numbers = {"far": [-inf], "gaps": np.array([nan, inf])}
    with pytest.warns(UserWarning, match="cannot hold the option loop;"):
        record(
            tmp_path, 1, make("tests/Optioned-v0", 1, device="cpu", loop=loop, **numbers)
        ).close()
    assert strict_json(tmp_path / "recording.json")["setup"]["unrecorded"] == ["loop"]
    options = Reader(tmp_path).manifest.setup.env_options()
    np.testing.assert_equal({name: options[name] for name in numbers}, numbers)
    with pytest.raises(TypeError, match="the option guard, which cannot be copied"):
        ss.verify("tests/Locked-v0")


def test_verify_says_why_it_has_no_fresh_process():
    def problem(**options):
        trial = Trial(gym.spec("tests/Optioned-v0").entry_point, 1, 1, 0, options)
        with ExitStack() as stack, no_room_beyond(10):
            runs = FreshRuns(trial, [], stack)
        with pytest.raises(Skipped) as raised:
            next(runs.traces())
        return str(raised.value)

    assert problem(size=1, guard=threading.Lock()).startswith("the option guard cannot be sent")
    assert problem(size=1).startswith("cannot write temporary files")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Each env has episodes of 6, 6, 6 and 2 steps, in five chunks of 4 steps."""
    folder = tmp_path_factory.mktemp("whole")
    record(folder, 20, chunk_steps=4).close()
    return folder


def flip_a_bit_of_an_action(path):
    content = bytearray(path.read_bytes())
    content[content.index(load_file(path)["steps/action"].tobytes())] ^= 1
    path.write_bytes(content)


DAMAGES = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-20]),
    "truncated or damaged": lambda path: path.write_bytes(b""),
    "fails its checksum": flip_a_bit_of_an_action,
    "is missing": Path.unlink,
    "another place": lambda path: shutil.copy(path.with_stem("chunk-000003"), path),
}


@pytest.mark.parametrize("cause", DAMAGES)
def test_a_bad_chunk_costs_only_the_episodes_that_it_cuts(whole, tmp_path, capsys, cause):
    folder = shutil.copytree(whole, tmp_path / "run")
    DAMAGES[cause](folder / "chunk-000002.safetensors")
    with pytest.warns(UserWarning, match=f"000002.*{cause}.* Steps 9 to 12 of the recording are"):
        assert lengths(folder) == [6, 2, 6, 2]
    for episode, result in enumerate(["matched: all 6", "matched in part: steps 1 to 2 "]):
        assert main(["replay", str(folder), "--env=1", f"--episode={episode}"]) == 0
        out, err = capsys.readouterr()
        assert out.splitlines()[-1].startswith(result) and "Steps 9 to 12" in err


@pytest.mark.parametrize(
    ("chunks", "closed", "lost", "kept"),
    [
        ([0], True, ["1 to 4"], [6, 6, 2]),
        ([4], True, ["17 to 20"], [6, 6, 4]),
        ([1, 2], False, ["5 to 12"], [4, 6, 2]),
        ([1, 3], True, ["5 to 8", "13 to 16"], [4, 2]),
        (range(5), True, ["1 to 20"], []),
    ],
)
def test_the_lost_steps_are_named(whole, tmp_path, capsys, chunks, closed, lost, kept):
    folder = shutil.copytree(whole, tmp_path / "run")
    for index in chunks:
        (folder / f"chunk-{index:06d}.safetensors").unlink()
    if not closed:
        manifest = strict_json(folder / "recording.json") | {"chunks": None, "steps": None}
        (folder / "recording.json").write_text(json.dumps(manifest))
    assert main(["replay", str(folder)]) == 0
    out, err = capsys.readouterr()
    assert re.findall(r"Steps (\d+ to \d+)", err) == lost and "damaged" in out
    assert [int(line.split()[3]) for line in out.splitlines()[5:] if line[0] == "0"] == kept


def test_an_episode_replays_on_both_sides_of_a_gap_if_a_state_was_stored(tmp_path, capsys):
    env = record(tmp_path, 4, chunk_steps=2)
    env.task.cartpole.set_qvel([0.0, 0.0])
    play(env, random_actions(env, 2))
    env.close()
    (tmp_path / "chunk-000001.safetensors").unlink()
    assert main(["replay", str(tmp_path), "--env=0", "--episode=0"]) == 0
    results = re.findall("^matched.*? repeat", capsys.readouterr().out, re.M)
    assert results == [f"matched in part: steps {x} repeat" for x in ("1 to 2", "5 to 6")]


def test_a_damaged_recording_of_version_1_opens_too(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "stored" / "recording-v1", tmp_path / "run")
    (folder / "chunk-000001.safetensors").write_bytes(b"")
    with pytest.warns(UserWarning, match="Steps 7 to the end of the recording are lost"):
        assert lengths(folder) == [6]
