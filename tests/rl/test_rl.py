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
from learning import CARTPOLE, assert_equal, same_step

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


def rsl_rl_step(env, actions):
    env = simstate.rl.RslRlEnv(env, seed=0)
    before = env.get_observations()["policy"]
    _, _, done, extras = env.step(actions)
    assert extras["log"]["Episode/fault"].tolist() == [1]
    return before, extras["final_obs"]["policy"], done & ~extras["time_outs"], extras["time_outs"]


def skrl_step(env, actions):
    env = simstate.rl.SkrlEnv(env, seed=0)
    env.connect(None)
    before, _ = env.reset()
    _, _, terminated, truncated, infos = env.step(actions)
    return before, infos["final_obs"], terminated[:, 0], truncated[:, 0]


def torchrl_step(env, actions):
    env = simstate.rl.TorchRlEnv(env, seed=0)
    step = env.step(env.reset().set("action", actions))
    after = step["next"]
    return (
        step["observation"],
        after["observation"],
        after["terminated"][:, 0],
        after["truncated"][:, 0],
    )


def sb3_step(env, actions):
    env = simstate.rl.Sb3Env(env, seed=0)
    before = env.reset()
    after, _, done, infos = env.step(actions.cpu().numpy())
    cut_off = np.array([info["TimeLimit.truncated"] for info in infos])
    return before, [after[0], infos[1]["terminal_observation"]], done & ~cut_off, cut_off


def test_a_fault_is_a_cut_off_at_the_last_good_observation(device, name):
    step = dict(zip(LIBRARIES, (rsl_rl_step, skrl_step, torchrl_step, sb3_step), strict=True))[name]
    env = same_step(CARTPOLE, 2, device, on_fault="ignore")
    before, final, terminated, cut_off = step(env, torch.tensor([[1], [torch.nan]], device=device))
    assert terminated.tolist() == [False, False] and cut_off.tolist() == [False, True]
    assert_equal(final[1], before[1])
    assert before[1].all() and (final[0] != before[0]).all()
