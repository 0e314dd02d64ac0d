"""A run's folder stays whole through --overwrite, a full disk and odd names in its curve."""

import io
import json
import os
import shutil
import threading
from contextlib import suppress
from math import inf, nan
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open

import simstate as ss
from helpers import ROOT
from learning import SMALL, curve_of, files_of, hash_of, run_script, script
from mishaps import at_each_line, ctrl_c_at, full_disk, strict_json
from simstate.storage.formats import Format
from simstate.train.curve import Curve
from simstate.train.folder import Folder
from simstate_envs import Cartpole

FLAGS = [*SMALL, "--device=cpu", "--iterations=2", "--set=epochs=1", "--set=mini_batches=1"]
PLAY = ["--play", "--device=cpu", "--option=episode_length=2", "--video-steps=0"]
# A key of `info`, and its column in curve.csv.
COLUMNS = {
    "=1+1": "'=1+1",
    " @SUM(A1)": "' @SUM(A1)",
    "-x": "'-x",
    "'-x": "''-x",
    "a\rb": "a\rb",
    'c\n"d",e\\': 'c\n"d",e\\',
    "$\\bad{$": "$\\bad{$",
    "weights_sha256": "info/weights_sha256",
    "iteration": "info/info/iteration",
    "info/iteration": "info/iteration",
}


class Wordy(Cartpole):
    episode_length = 4

    def __init__(self, **options):
        super().__init__()

    def evaluate(self):
        outcome, ones = super().evaluate(), torch.ones(self.num_envs)
        info = {name: i * ones for i, name in enumerate(COLUMNS)} | {"far": inf * ones}
        return ss.Outcome(outcome.reward, outcome.terminated, info=info)


ss.register("tests/Wordy-v0", Wordy)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert run_script(*FLAGS, "--out", folder) == 0
    (folder / "evaluation.json").write_text("of the old run")
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def after_iterating(mishap, iteration=0):
    def iterate(run, env, ppo):
        numbers = script().iterate(run, env, ppo)
        return (run.iteration == iteration and mishap(ppo)) or numbers

    return iterate


def ctrl_c(_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        (ctrl_c, "interrupted"),
        (lambda ppo: {"note": "text"}, "iterate must return numbers, but 'note' is 'text'"),
        (lambda ppo: next(ppo.critic.parameters()).data.fill_(nan) is None, "no longer finite"),
        (
            lambda ppo: ppo.optimizer.param_groups[0].update(guard=threading.Lock()),
            "checkpoint.safetensors: JSON cannot hold lock, which is at learner/",
        ),
    ],
    ids=range(4),
)
def test_overwrite_keeps_the_old_run_until_the_new_one_has_an_iteration(
    folder, finished, capsys, mishap, message
):
    flags = [*FLAGS, "--seed=1", "--overwrite", "--out", folder]
    assert run_script(*flags, iterate=after_iterating(mishap)) in (1, 130)
    err = capsys.readouterr().err
    assert message in err and "the earlier run was not replaced" in err
    assert files_of(folder) == files_of(finished)


def test_overwrite_takes_over_after_one_iteration_and_never_mixes_two_runs(
    folder, finished, tmp_path, capsys
):
    flags = [*FLAGS, "--seed=1", "--overwrite", "--out", folder]
    assert run_script(*flags, iterate=after_iterating(ctrl_c, 1)) == 130
    assert "--resume goes on after iteration 1" in capsys.readouterr().err
    old, checkpoint = files_of(finished), Folder(folder).load()

    def replace(name, action):
        target = Folder(shutil.copytree(finished, tmp_path / name))
        watched = at_each_line(
            ("train/folder.py", "storage/files.py"), lambda x: action(x, target.path)
        )
        with suppress(KeyboardInterrupt), target.locked(), watched:
            target.save(checkpoint, {})
        return visible(target.path)

    def visible(path):
        return {name: x for name, x in files_of(path).items() if not name.startswith(".")}

    seen = []  # what a crash at each line would leave
    new = replace("whole", lambda place, path: seen.append((place, visible(path))))
    assert sorted(new) == ["checkpoint.safetensors", "curve.csv", "manifest.json"]
    assert len({file for (file, _), _ in seen}) == 2
    for _, found in seen:
        assert "checkpoint.safetensors" in found
        assert found.items() <= old.items() or found.items() <= new.items()
    for i, place in enumerate({place for place, found in seen if found not in (old, new)}):
        found = replace(str(i), lambda now, _, place=place: ctrl_c_at(place)(now))
        assert found.keys() == new.keys() and found["curve.csv"] == new["curve.csv"]


def test_a_full_disk_is_named_and_costs_no_file(folder, finished, capsys):
    for flags in (["--resume", "--iterations=3"], [*FLAGS, "--overwrite"]):
        with full_disk(4000):
            assert run_script(*flags, "--out", folder) == 1
        message = "checkpoint.safetensors: File too large. The earlier file is whole\n"
        assert capsys.readouterr().err.endswith(message)
    with full_disk(100):
        assert run_script(*PLAY, "--out", folder) == 1
    out, err = capsys.readouterr()
    assert "zero actions" in out and "evaluation.json: File too large. The earlier file" in err
    assert files_of(folder) == files_of(finished)


def test_a_setting_that_cannot_be_stored_is_named_before_the_run(tmp_path, capsys):
    assert run_script(*FLAGS, "--out", tmp_path, defaults={"guard": threading.Lock()}) == 1
    assert "a checkpoint cannot keep the setting guard" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_run_stays_with_its_folder(finished, tmp_path, monkeypatch, capsys):
    def build(run):
        os.chdir(tmp_path / "elsewhere")
        return script().build(run)

    def swap(_):
        (tmp_path / "run").rename(tmp_path / "moved")
        shutil.copytree(finished, tmp_path / "run")

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    flags = [*FLAGS, "--seed=1", "--checkpoint-every=1", "--out=run"]
    assert run_script(*flags, build=build, iterate=after_iterating(swap, 1)) == 1
    assert "was deleted, moved or replaced after training began" in capsys.readouterr().err
    assert len(curve_of(tmp_path / "moved")) == 1 and not list(Path().iterdir())
    assert files_of(tmp_path / "run") == files_of(finished)

    def build_while_overwritten(run):
        shutil.copytree(finished, run.out, dirs_exist_ok=True)
        return script().build(run)

    assert run_script(*PLAY, "--out", tmp_path / "moved", build=build_while_overwritten) == 1
    assert "was deleted or replaced meanwhile" in capsys.readouterr().err
    assert files_of(tmp_path / "moved").items() >= files_of(finished).items()


def test_a_users_text_stays_text_and_survives_a_resume(tmp_path, capsys):
    def iterate(run, env, ppo):
        script().iterate(run, env, ppo)
        return {"weights_sha256": nan, "-x": 0.5, 7: 7}

    flags = [*FLAGS, "--task=tests/Wordy-v0", "--option=limits={(1, 2): -1e999}", "--out", tmp_path]
    assert run_script(*flags, iterate=iterate) == 0
    (tmp_path / "curve.csv").write_text("as a spreadsheet;saved it", "utf-16")
    assert run_script("--resume", "--iterations=3", "--out", tmp_path, iterate=iterate) == 0
    expected = {column: f"{i}.0" for i, column in enumerate(COLUMNS.values())}
    expected |= {"script/weights_sha256": "nan", "script/-x": "0.5", "7": "7.0", "far": "inf"}
    rows = curve_of(tmp_path)
    assert [{name: row[name] for name in expected} for row in rows] == [expected] * 3
    assert len(rows[2]) == len(expected) + 8 and rows[2]["weights_sha256"] == hash_of(tmp_path)
    assert strict_json(tmp_path / "manifest.json")["options"]["limits"] == {"(1, 2)": "-Infinity"}

    capsys.readouterr()
    assert run_script(*PLAY, "--out", tmp_path) == 0
    scores = strict_json(tmp_path / "evaluation.json")["policy"]
    assert [scores[name] for name in COLUMNS] == list(range(10)) and scores["far"] == "Infinity"
    out = capsys.readouterr().out
    assert "\na\\rb " in out and len(out.splitlines()) == len(scores) + 4


@pytest.mark.filterwarnings("error")
def test_any_name_can_be_plotted():
    curve = Curve()
    curve.add(10, 1, {"$\\bad{$\r\t": inf}, {}, "0")
    assert np.asarray(Image.open(io.BytesIO(curve.draw("$\\bad{$")))).std() > 0


def test_a_run_of_version_1_resumes_with_a_carriage_return_in_its_curve(tmp_path):
    """That version wrote the name without quotes."""
    with safe_open(ROOT / "tests" / "stored" / "checkpoint-v1.safetensors", "numpy") as file:
        arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
        about = json.loads(file.metadata()["about"])
    text = arrays["curve"].tobytes().replace(b"action_std", b"=a\r\\b")
    arrays["curve"] = np.frombuffer(text.replace(b"value_loss", b'"c\r,""\n"'), np.uint8)
    Format("checkpoint", ()).save(tmp_path / "checkpoint.safetensors", arrays, about)
    for goal in (3, 4):
        assert run_script("--resume", f"--iterations={goal}", "--out", tmp_path) == 0
    for name in ("'=a\r\\b", 'c\r,"\n'):
        assert [bool(row[name]) for row in curve_of(tmp_path)] == [True, True, True, False]
