"""`simstate export`: what it chooses, what it refuses, and that it writes all or nothing."""

import re
import shutil
import signal
import sys
import tracemalloc
from math import nan
from unittest.mock import DEFAULT, Mock

import minari
import pytest

import simstate as ss
from forks import python_for
from helpers import ROOT, in_new_process
from simstate.cli.main import main
from simstate.datasets.export import FORMATS
from simstate.recording import replayer
from simstate.storage.folders import new_folder
from sketched import Sketch, assert_equal, watch


@pytest.fixture
def export(tmp_path, capsys):
    """Exports `tmp_path / "run"` to `tmp_path / "out"`, and gives the last line printed."""

    def export(*flags, status=0):
        paths = [str(tmp_path / name) for name in ("run", "out")]
        assert main(["export", *paths, "--format=minari", *flags]) == status
        out, err = capsys.readouterr()
        return (err if status else out).splitlines()[-1]

    return export


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_faults_and_failures_are_left_out_and_counted(export, tmp_path):
    def meddle(env, time, action):
        action[1] *= nan if time == 0 else 1

    met = watch(tmp_path / "run", meddle=meddle)
    good = [each for each in met.values() if each["success"][-1]]
    steps = sum(len(each["actions"]) for each in good)
    assert export("--successful").endswith(
        f"out: {len(good)} episodes, {steps} steps; "
        f"left out 1 with a fault and {len(met) - len(good) - 1} without success"
    )
    for episode, each in zip(minari.MinariDataset(tmp_path / "out/data"), good, strict=True):
        assert_equal(episode.actions, each["actions"])
    assert names(tmp_path) == ["out", "run"] and names(tmp_path / "out") == ["data"]


def test_the_successes_of_a_recording_of_version_2_come_from_its_replay(export, tmp_path):
    shutil.copytree(ROOT / "tests" / "stored" / "recording-v2-target", tmp_path / "run")
    assert "without success" in export("--successful", "--task=stored_task:stored/Target-v0")
    good = [x.actions for x in ss.Recording(tmp_path / "run").episodes if x.actions[-1] > 0]
    for episode, actions in zip(minari.MinariDataset(tmp_path / "out/data"), good, strict=True):
        assert_equal(episode.actions, actions)


@pytest.mark.parametrize(
    ("recorded", "flags", "message"),
    [
        ({}, ["--option=obs_mode=rgb", "--option=mass=2"], "the option mass would change"),
        ({}, ["--format=lerobot", "--option=gain=2"], "the option gain would change"),
        ({}, ["--option=obs_mod=rgb"], "obs_mod"),
        ({"gain": 0.0, "num_envs": 1}, ["--successful"], "no episode to export, only 1 without"),
        ({"task": "tests/Yard-v0"}, ["--successful"], "'success' .* tests/Yard-v0 lacks"),
    ],
    ids=range(5),
)
def test_bad_input_gets_one_line_and_leaves_nothing(export, tmp_path, recorded, flags, message):
    watch(tmp_path / "run", steps=2, **recorded)
    assert re.match(f"simstate: error: .*{message}", export(*flags, status=1))
    assert names(tmp_path) == ["run"]


def test_a_folder_that_holds_anything_or_is_being_written_is_left_alone(export, tmp_path):
    watch(tmp_path / "run", steps=2)
    with new_folder(tmp_path / "out", "exporting") as draft:
        (draft / "mine").write_text("keep")
        assert "another process is exporting" in export(status=1)
    assert "already exists" in export(status=1) and (tmp_path / "out/mine").read_text() == "keep"
    (tmp_path / "out/mine").unlink()
    assert "3 episodes" in export()


@pytest.mark.parametrize(("format", "package"), [("lerobot", "pyarrow"), ("minari", "h5py")])
def test_a_missing_extra_is_named(export, monkeypatch, format, package):
    monkeypatch.delitem(sys.modules, f"simstate.datasets.{format}", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    assert export(f"--format={format}", status=1).endswith(f"pip install 'simstate[{format}]'")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_an_export_that_is_interrupted_leaves_nothing(export, tmp_path, monkeypatch, format, error):
    watch(tmp_path / "run", steps=8)
    rerun_together = Mock(wraps=replayer.rerun_together, side_effect=[DEFAULT, error])
    monkeypatch.setattr(replayer, "rerun_together", rerun_together)
    monkeypatch.setattr(replayer, "_MOST_ENVS", 2)
    is_full = isinstance(error, OSError)
    last = export(f"--format={format}", "--option=obs_mode=rgb", status=1 if is_full else 130)
    assert rerun_together.call_count == 2 and names(tmp_path) == ["run"]
    assert not is_full or re.search("cannot write .*out: .*No space left", last)


KILLED = """
import os, signal, sys, sketched
from simstate.cli.main import main
from simstate.datasets import lerobot

lerobot._Writer.finish = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
main(["export", *sys.argv[1:], "--format=lerobot"])
"""


def test_a_killed_export_leaves_a_hidden_draft_that_the_next_one_clears(export, tmp_path):
    watch(tmp_path / "run", steps=2)
    killed = in_new_process(KILLED, tmp_path / "run", tmp_path / "out", python=python_for("cpu"))
    assert killed.returncode == -signal.SIGKILL and names(tmp_path) == [".out.partial", "run"]
    export()
    assert names(tmp_path) == ["out", "run"] and not list(tmp_path.rglob("*.parquet"))


@pytest.mark.parametrize("format", FORMATS)
def test_memory_does_not_grow_with_the_number_of_episodes(export, tmp_path, monkeypatch, format):
    episode_bytes = 7 * 48 * 48 * 11
    monkeypatch.setattr(replayer, "_MOST_BYTES", 5 * episode_bytes)
    rerun_together = replayer.rerun_together
    held = []

    def measure(*arguments):
        tracemalloc.start()
        held.append(tracemalloc.get_traced_memory()[0])
        return rerun_together(*arguments)

    monkeypatch.setattr(replayer, "rerun_together", measure)
    watch(tmp_path / "run", num_envs=24, steps=6, gain=0.0)
    try:
        export(f"--format={format}", "--option=obs_mode=all", "--option=size=48,48")
    finally:
        tracemalloc.stop()
    assert len(held) >= 6 and held[-1] - held[1] < 8 * episode_bytes


def test_the_example_clones_a_script(tmp_path, capfd):
    small = ["--num-envs=4", "--steps=45", "--updates=20", "--device=cpu", f"--out={tmp_path}"]
    program = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    example = ROOT / "examples" / "clone_behaviour.py"
    in_new_process(program, example, *small, python=python_for("cpu"), check=True)
    assert re.search(r"4 new episodes: the script 100.0%, the clone \d", capfd.readouterr().out)


def test_an_empty_folder_keeps_its_mode_and_the_current_one_is_refused(
    export, tmp_path, monkeypatch
):
    watch(tmp_path / "run", steps=2)
    (tmp_path / "out").mkdir(mode=0o700)
    monkeypatch.chdir(tmp_path / "out")
    assert "name a new folder in it" in export(status=1)
    monkeypatch.chdir(tmp_path)
    export()
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o700


def test_among_minaris_own_data_sets_the_path_is_the_id(export, tmp_path, monkeypatch):
    watch(tmp_path / "run", steps=2)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    assert "such as pick-v0" in export(status=1) and names(tmp_path) == ["run"]
    paths = [str(tmp_path / name) for name in ("run", "me/pick-v0")]
    assert main(["export", *paths, "--format=minari"]) == 0
    assert minari.load_dataset("me/pick-v0").id == "me/pick-v0"


def test_lerobot_gets_no_statistics_that_are_not_finite(export, tmp_path, monkeypatch):
    monkeypatch.setattr(Sketch, "observe", lambda task: task.puck.pose.p + float("inf"))
    watch(tmp_path / "run", steps=2)
    assert "observation.state is not finite" in export("--format=lerobot", status=1)
