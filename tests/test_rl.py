"""What holds for every adapter. Each library has its own file too."""

import sys
import tomllib

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers.vector import ArrayConversion

import simstate as ss
import simstate.rl
from helpers import ROOT, assert_same_bits
from learning import CARTPOLE, same_step

LIBRARIES = {
    "RslRlEnv": ("rsl_rl", "rsl-rl"),
    "SkrlEnv": ("skrl", "skrl"),
    "TorchRlEnv": ("torchrl", "torchrl"),
    "Sb3Env": ("stable_baselines3", "sb3"),
}
FIRST_OBSERVATION = {
    "RslRlEnv": lambda env: env.get_observations()["policy"],
    "SkrlEnv": lambda env: env.reset()[0],
    "TorchRlEnv": lambda env: env.reset()["observation"],
    "Sb3Env": lambda env: env.reset(),
}
pytestmark = pytest.mark.parametrize("name", LIBRARIES)


def test_a_missing_library_gives_its_install_command(name, monkeypatch):
    library, extra = LIBRARIES[name]
    for module in [library, *(each for each in sys.modules if each.startswith(f"{library}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"simstate.rl.{extra.replace('-', '_')}", raising=False)
    with pytest.raises(ImportError, match=rf"{name} needs .* pip install 'simstate\[{extra}\]'"):
        getattr(simstate.rl, name)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert extra in project["optional-dependencies"]


def test_a_wrong_env_is_told_how_to_make_one(name):
    adapter = getattr(simstate.rl, name)
    with pytest.raises(ValueError, match="autoreset_mode='SameStep'.*'NextStep'"):
        adapter(gym.make_vec(CARTPOLE, 2, device="cpu"))
    for env in (gym.make(CARTPOLE, device="cpu"), gym.make_vec("CartPole-v1", 2), CARTPOLE):
        with pytest.raises(TypeError, match=f"{name} wraps a simstate vector env"):
            adapter(env)
    with pytest.raises(TypeError, match="leave out ArrayConversion"):
        adapter(ArrayConversion(same_step(CARTPOLE, 2), torch, np))


def test_the_first_episodes_are_those_of_the_seed_also_through_a_recorder(name, tmp_path):
    recorder = ss.Recorder(same_step(CARTPOLE, 4), tmp_path)
    env = getattr(simstate.rl, name)(recorder, seed=7)
    assert_same_bits(FIRST_OBSERVATION[name](env), same_step(CARTPOLE, 4).reset(seed=7)[0])
    env.close()
    assert recorder.closed and not list(tmp_path.glob("chunk*"))  # no step was taken
