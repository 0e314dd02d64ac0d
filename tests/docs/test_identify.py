"""The example of identification finds the physics that plain MuJoCo logged with."""

import os
import re
import subprocess

import pytest

from forks import python_for
from helpers import ROOT


def test_the_example_recovers_mass_friction_and_damping(device):
    example = ROOT / "examples" / "identify.py"
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else None
    output = subprocess.check_output([python_for(device), example], env=env, text=True)
    found = re.search(r"^mass (\S+) kg, friction (\S+), damping (\S+)", output, re.M).groups()
    tolerance = 1e-3 if device == "cpu" else 2e-2  # a GPU has another engine than the log
    assert list(map(float, found)) == pytest.approx([2.4, 0.35, 0.02], rel=tolerance)
