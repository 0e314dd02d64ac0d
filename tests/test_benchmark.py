"""The benchmark command."""

import os
import subprocess
import sys

import pytest
import torch

from helpers import ROOT, TASKS


@pytest.fixture
def python(tmp_path, device):
    """Runs Python in an empty folder, where `device` is the default."""
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else None
    return lambda *arguments: subprocess.check_output(
        [sys.executable, *arguments], cwd=tmp_path, env=env, text=True
    )


def test_the_benchmark_measures_training(monkeypatch, capsys, learner):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from benchmarks import training

    for measure in (training.measure_adapter, training.measure_training):
        measure(4, torch.device("cpu"), 2, 1)
    output = capsys.readouterr().out
    assert "| `RslRlEnv.step` |" in output and output.count("deterministic algorithms |") == 2


def test_the_benchmark_prints_its_tables(python):
    small = ["--num-envs=16", "--repeats=1", "--steps=4", "--long-steps=4", "--tasks", TASKS[4]]
    parts = ["--parts", "setters", "steps", "debugging", "memory"]
    output = python(ROOT / "scripts" / "benchmark.py", *small, *parts)
    assert "| a step, recording 16 envs |" in output
    assert output.count("| `set_pose`") == 2 and output.count(f"| {TASKS[4]} |") == 2
