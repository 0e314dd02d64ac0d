"""The examples of planning do what they say, and stay short."""

import os
import re
import subprocess

import pytest

from forks import python_for
from helpers import ROOT


def output_of(name, device, *arguments):
    example = ROOT / "examples" / name
    assert example.read_text(encoding="utf-8").count("\n") < 60
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else None
    return subprocess.check_output([python_for(device), example, *arguments], env=env, text=True)


def test_mppi_pushes_the_cube_to_its_goal(device):
    assert "2 of 2 episodes succeeded" in output_of("mppi.py", device, "--episodes=2")


def test_identification_recovers_mass_friction_and_damping(device):
    output = output_of("identify.py", device)
    found = re.search(r"^mass (\S+) kg, friction (\S+), damping (\S+)", output, re.M).groups()
    tolerance = 1e-3 if device == "cpu" else 2e-2  # a GPU has another engine than the log
    assert list(map(float, found)) == pytest.approx([2.4, 0.35, 0.02], rel=tolerance)


def test_the_manual_quotes_the_examples_as_they_are():
    page = (ROOT / "docs" / "planning.md").read_text(encoding="utf-8")
    quotes = re.findall(r"\]\(\.\./(examples/\w+\.py)\).*?```py\n(.*?)```", page, re.S)
    assert len(quotes) == 2
    assert all(code in (ROOT / path).read_text(encoding="utf-8") for path, code in quotes)
