"""scripts/train.py learns, repeats and resumes."""

import importlib.metadata
import json
import os
import random
import shutil
import signal
import sys
import time

import av
import numpy as np
import pytest
import torch
from PIL import Image

import clock
import simstate as ss
from forks import PYTHON, python_for
from helpers import ROOT
from learning import (
    CARTPOLE,
    SCRIPT,
    SMALL,
    curve_of,
    hash_of,
    run_script,
    script,
    start_script,
)
from simstate.train import load_policy

CPU = [*SMALL, "--device=cpu"]
WITH_REAL_PYTHON = f"""
import runpy, sys
sys.executable = {PYTHON!r}
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
# A task, and the options of its runs.
RUNS = [
    pytest.param(CPU, id="Cartpole-cpu"),
    *(
        pytest.param(["--task", f"simstate/{name}-v0"], id=f"{name}-cuda", marks=pytest.mark.cuda)
        for name in ("Ant", "Quadruped")
    ),
]


def test_cartpole_learns_and_plays(tmp_path, capsys):
    flags = ["--task", CARTPOLE, "--device=cpu", "--threads=1", "--out", tmp_path]
    assert run_script(*flags, picture=True) == 0
    last_line = f"weights sha256: {hash_of(tmp_path)}"
    assert capsys.readouterr().out.splitlines()[-1] == last_line
    curve, manifest = curve_of(tmp_path), json.loads((tmp_path / "manifest.json").read_text())
    assert float(curve[0]["return"]) < 30 and curve[-1]["weights_sha256"] == hash_of(tmp_path)
    assert int(curve[-1]["env_steps"]) == len(curve) * 24 * manifest["num_envs"]
    assert manifest["iterations_done"] == len(curve) and manifest["device"] == "cpu"
    assert manifest["conditions"]["rsl-rl-lib"] == importlib.metadata.version("rsl-rl-lib")
    assert np.asarray(Image.open(tmp_path / "curve.png")).std() > 10

    play = ["--play", "--out", tmp_path, "--device=cpu", "--num-envs=100", "--video-steps=3"]
    assert run_script(*play) == 0
    assert capsys.readouterr().out.splitlines()[-1] == last_line
    scores = json.loads((tmp_path / "evaluation.json").read_text())
    assert scores["seed"] != manifest["seed"] and scores["episodes"] == 100
    assert scores["policy"]["terminated"] <= 0.01 and scores["policy"]["return"] > 495
    assert scores["zero actions"]["terminated"] == 1 and scores["zero actions"]["return"] < 60
    with av.open(tmp_path / "play.mp4") as video:
        assert len(list(video.decode(video=0))) == 3


@pytest.mark.parametrize("run", RUNS)
def test_the_seed_decides_the_weights_and_the_backend_does_not(run, tmp_path):
    variants = {"a": [], "again": [], "torch": ["--backend=torch"], "other": ["--seed=1"]}
    for name, flags in variants.items():
        assert run_script(*run, *flags, "--iterations=6", "--out", tmp_path / name) == 0
    a, again, with_torch, other = (curve_of(tmp_path / name) for name in variants)
    assert a == again == with_torch and sum(int(row["episodes"]) for row in a) > 0
    assert len({row["weights_sha256"] for row in a + other}) == 12
    assert json.loads((tmp_path / "torch" / "manifest.json").read_text())["backend"] == "torch"


@pytest.mark.parametrize("run", RUNS)
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(run, tmp_path, capsys):
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    with start_script(
        *run, "--iterations=100000", "--checkpoint-every=3", "--out", killed
    ) as child:
        try:
            while not (killed / "curve.csv").exists() or not curve_of(killed):
                assert child.poll() is None
                time.sleep(0.01)
            assert run_script("--resume", "--out", killed) == 1
            assert "another process is training" in capsys.readouterr().err
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL
    goal = f"--iterations={len(curve_of(killed)) + 5}"
    assert run_script("--resume", goal, "--out", killed) == 0
    assert run_script(*run, goal, "--out", whole) == 0
    assert hash_of(killed) == hash_of(whole) and curve_of(killed) == curve_of(whole)
    assert not list(killed.glob("*.partial"))


@pytest.fixture
def terminal():
    """Gives Ctrl-C its usual effect. A shell starts a background job with that signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_loses_only_the_work_since_the_checkpoint(tmp_path, capsys, terminal):
    """This script draws from every generator, so each must be in the checkpoint."""
    calls = []

    def iterate(run, env, ppo):
        calls.append(None)
        numbers = script().iterate(run, env, ppo)
        if len(calls) == 6:
            os.kill(os.getpid(), signal.SIGINT)
        return numbers | {"draws": random.random() + np.random.normal() + float(torch.rand(()))}

    flags = [*CPU, "--iterations=9", "--checkpoint-every=4", "--out"]
    assert run_script(*flags, tmp_path / "a", iterate=iterate) == 130
    assert "--resume goes on after iteration 4" in capsys.readouterr().err
    assert run_script("--out", tmp_path / "a", "--resume", iterate=iterate) == 0
    assert json.loads((tmp_path / "a" / "manifest.json").read_text())["checkpoint_every"] == 4
    assert len(calls) == 6 + 5
    assert run_script(*flags, tmp_path / "b", iterate=iterate) == 0
    assert curve_of(tmp_path / "a") == curve_of(tmp_path / "b")


def test_a_finished_run_extends_with_its_own_options(tmp_path, capsys):
    """Yard has a dict observation, a persistent field and a parameter."""
    flags = [*CPU, "--task=helpers:tests/Yard-v0", "--option=ending=0.05", "--seed=3"]
    assert run_script(*flags, "--iterations=2", "--out", tmp_path / "a") == 0
    short = hash_of(tmp_path / "a")
    assert run_script("--resume", "--out", tmp_path / "a") == 0  # nothing is left to do
    assert capsys.readouterr().out.endswith(f"weights sha256: {short}\n")
    assert run_script("--resume", "--iterations=5", "--out", tmp_path / "a") == 0
    assert run_script(*flags, "--iterations=5", "--out", tmp_path / "b") == 0
    assert curve_of(tmp_path / "a") == curve_of(tmp_path / "b")
    assert hash_of(tmp_path / "a") == hash_of(tmp_path / "b") != short


def test_a_recurrent_policy_with_a_schedule_and_a_recorder_resumes(device, tmp_path, monkeypatch):
    def configure(run):
        config = plain(run)
        for name, kind in (("actor", "gru"), ("critic", "lstm")):
            config[name] = config[name] | {"class_name": "RNNModel", "rnn_type": kind}
            config[name]["rnn_hidden_dim"] = 4
        return config

    def build(run):
        env, ppo = script().build(run)
        if not run.is_play:
            recorders.append(ss.Recorder(env.env, run.out / f"from-{run.iteration}", [0]))
        return env, ppo

    def iterate(run, env, ppo):
        ppo.entropy_coef = run.settings["bonus"] * run.iteration
        return script().iterate(run, env, ppo) | {"iteration": run.iteration}

    def train(name, *flags):
        own = {"build": build, "iterate": iterate, "defaults": {"bonus": -1.0}}
        assert (
            run_script(*SMALL, f"--device={device}", *flags, "--out", tmp_path / name, **own) == 0
        )

    plain, recorders = script().configure, []
    monkeypatch.setattr(script(), "configure", configure)
    train("a", "--iterations=2", "--set=bonus=-0.5")
    train("a", "--iterations=4", "--resume")
    train("a", "--play", "--video-steps=0", "--option=episode_length=3")
    train("b", "--iterations=4", "--set=bonus=-0.5")
    assert curve_of(tmp_path / "a") == curve_of(tmp_path / "b")
    assert [float(row["script/iteration"]) for row in curve_of(tmp_path / "a")] == [0, 1, 2, 3]
    assert sorted(path.name for path in (tmp_path / "a").glob("from-*")) == ["from-0", "from-2"]
    for recorder in recorders:
        recorder.close()


def test_the_curve_and_the_scores_are_the_episodes_own(tmp_path):
    flags = ["--task=tests/Clock-v0", "--num-envs=3", "--device=cpu", "--option=stagger=False"]
    assert run_script(*flags, "--set=steps=6", "--iterations=2", "--out", tmp_path) == 0
    for i, row in enumerate(curve_of(tmp_path), 1):
        assert (row["iteration"], row["env_steps"], row["episodes"]) == (f"{i}", f"{18 * i}", "7")
        means = {name: float(row[name]) for name in clock.MEANS_OF_SIX_STEPS}
        assert means == pytest.approx(clock.MEANS_OF_SIX_STEPS)

    assert run_script("--play", "--out", tmp_path, "--device=cpu", "--video-steps=0") == 0
    scores = json.loads((tmp_path / "evaluation.json").read_text())["policy"]
    assert (scores["return"], scores["success"]) == pytest.approx((19 / 3, 2 / 3))
    assert not (tmp_path / "play.mp4").exists()


def test_the_scores_are_those_of_evaluate_whatever_the_batch(tmp_path):
    assert run_script(*CPU, "--iterations=1", "--out", tmp_path) == 0
    play = ["--play", "--out", tmp_path, "--device=cpu", "--video-steps=0", "--play-seed=5"]
    policy = load_policy(tmp_path, "cpu")
    report = ss.evaluate(CARTPOLE, policy, episodes=20, seed=5, device="cpu", progress=False)
    assert len(report.episodes["return"].unique()) > 3
    for num_envs in (3, 20):
        assert run_script(*play, "--episodes=20", f"--num-envs={num_envs}") == 0
        scores = json.loads((tmp_path / "evaluation.json").read_text())
        assert scores["episodes"] == 20 and scores["policy"] == report.means
        assert tuple(scores["intervals"]["policy"]["return"]) == report.intervals["return"]


def test_a_task_without_a_time_limit_trains_and_plays(tmp_path, monkeypatch):
    monkeypatch.setattr("simstate.train.play._UNLIMITED_STEPS", 5)
    flags = ["--option=episode_length=None", "--iterations=1", "--out", tmp_path]
    assert run_script(*CPU, *flags) == 0
    assert run_script("--play", "--out", tmp_path, "--device=cpu", "--video-steps=0") == 0
    assert json.loads((tmp_path / "evaluation.json").read_text())["zero actions"]["length"] == 5


def test_check_finds_two_fresh_processes_alike(tmp_path):
    """The two are real interpreters. Only the process that starts them is a fork."""
    launcher = ["-c", WITH_REAL_PYTHON]
    flags = [*CPU, "--iterations=4", "--check"]
    with start_script(*flags, python=python_for("cpu"), launcher=launcher) as child:
        assert run_script(*CPU, "--iterations=4", "--out", tmp_path) == 0
        lines = child.communicate()[0].splitlines()
    assert lines == ["both runs agree in all 4 iterations", f"weights sha256: {hash_of(tmp_path)}"]
    assert child.returncode == 0


def test_check_names_the_first_iteration_that_differs(tmp_path, monkeypatch, capsys):
    """In a copy of the script, away from the others, that takes noise from the system."""
    text, line = SCRIPT.read_text(), "    losses, stats = ppo.update()\n"
    flaw = "    env.calls = getattr(env, 'calls', 0) + 1\n    env.calls == 3 and torch.seed()\n"
    (tmp_path / "copy_of_train.py").write_text(text.replace(line, flaw + line))
    monkeypatch.setattr("simstate.train.command._script", lambda: [tmp_path / "copy_of_train.py"])
    monkeypatch.setattr(sys, "executable", python_for("cpu"))
    flags = [*CPU, "--iterations=4", "--out", tmp_path / "run"]
    assert run_script(*flags, "--check") == 1
    output = capsys.readouterr().out
    assert output.startswith("the runs first differ at iteration 3:\n")
    assert "weights_sha256: " in output and "return: " not in output
    assert len(curve_of(tmp_path / "run")) == 4


@pytest.mark.parametrize(
    ("version", "loss", "std"),
    [
        (1, 0.0619129, 0.495913),
        (2, 0.0619129, 0.495913),
        (3, 0.061582, 0.495799),
        (4, 0.061582, 0.495799),
    ],
)
def test_a_checkpoint_of_each_format_version_resumes(tmp_path, capsys, version, loss, std):
    """Made by the script with SMALL, `--num-envs=4 --seed=5 --iterations=3 --device=cpu`."""
    stored = ROOT / "tests" / "stored" / f"checkpoint-v{version}.safetensors"
    shutil.copy(stored, tmp_path / "checkpoint.safetensors")
    before = hash_of(tmp_path)
    assert run_script("--resume", "--out", tmp_path) == 0
    assert capsys.readouterr().out.endswith(f"weights sha256: {before}\n")
    assert hash_of(tmp_path) == before
    assert run_script("--resume", "--iterations=4", "--out", tmp_path) == 0
    row = curve_of(tmp_path)[3]  # as the release that wrote it went on, on any processor
    assert (row["env_steps"], row["episodes"], row["length"]) == ("128", "2", "13.0")
    assert float(row["value_loss"]) == pytest.approx(loss, rel=1e-3)
    assert float(row["action_std"]) == pytest.approx(std, rel=1e-4)
