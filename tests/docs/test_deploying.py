"""The page on deploying, and its example, which walks without torch and simstate."""

import importlib.util
import re
import shlex
import subprocess

import numpy as np
import pytest
import torch

import simstate_envs.quadruped
from exported import TINY
from forks import PYTHON
from helpers import ROOT, make
from learning import run_script
from simstate.cli.main import main
from simstate.train import load_policy

EXAMPLE = ROOT / "examples" / "walk_in_mujoco.py"
PAGE = (ROOT / "docs" / "deploying.md").read_text(encoding="utf-8")
ALONE = """
import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "simstate", "simstate_envs", "warp", "gymnasium"]))
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def blocks(language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S))


def follow_the_page(folder, *flags):
    """Returns the arguments of its last command."""
    training, export, example = (shlex.split(line) for line in blocks("sh").splitlines())
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert run_script(*training[2:], *flags) == 0 and main(export[1:]) == 0
        exec(blocks("py"), {})
    assert ROOT / example[1] == EXAMPLE
    return example[2:]


def walk(folder, *arguments):
    """Returns the velocity, from a Python that can import none of the training's libraries."""
    command = [PYTHON, "-c", ALONE, EXAMPLE, *map(str, arguments)]
    line = subprocess.check_output(command, cwd=folder, text=True).splitlines()[-1]
    assert line.startswith("measured:")
    return [float(x) for x in re.findall(r"-?\d+\.\d+", line)]


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployed")
    return folder, follow_the_page(folder, *TINY)


def test_the_example_needs_neither_torch_nor_simstate(followed):
    folder, arguments = followed
    assert walk(folder, *arguments, "--seconds=1") == pytest.approx([0, 0, 0], abs=0.4)  # untrained


@pytest.fixture
def example():
    spec = importlib.util.spec_from_file_location("walk_in_mujoco", EXAMPLE)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_the_example_observes_and_controls_as_the_env_does(followed, example, monkeypatch):
    folder, _ = followed
    monkeypatch.setattr(simstate_envs.quadruped, "NOISE", (0.0,) * 33)
    monkeypatch.setattr(simstate_envs.quadruped, "MAX_PUSH", 0.0)
    env = make("simstate/Quadruped-v0", 2, device="cpu")
    obs, _ = env.reset(seed=4)
    env.scene.save_mjcf(folder / "second.xml", 1)
    controller = example.Controller(str(folder / "policy.onnx"))
    robot = example.Robot(str(folder / "second.xml"), controller.joints)
    actor = load_policy(folder / "runs" / "quadruped", "cpu")
    command = env.task.command.value[1].numpy()
    assert controller.gains == pytest.approx(np.full((12, 2), [env.task.kp, env.task.kp / 40]))
    seen = []
    for _ in range(25):
        readings = robot.read()
        np.testing.assert_allclose(controller.observe(readings, command), obs[1], atol=2e-3)
        targets = controller.step(readings, command)
        robot.send(targets)
        robot.wait(controller.period)
        actions = actor({"policy": obs})
        obs, *_ = env.step(actions)
        np.testing.assert_allclose(targets, env.task.robot.ctrl[1], atol=2e-4)
        seen.append(obs[1])
    assert torch.stack(seen).abs().amax(dim=0).min() > 0.01  # no entry agrees by staying zero
    assert (torch.stack(seen)[:, -12:].abs() == 1).any()  # and some actions were clipped


def test_the_examples_robot_starts_with_its_delayed_controls(tmp_path, example):
    env = make("simstate/QuadrupedRough-v0", 1, device="cpu", terrain="flat")
    env.reset(seed=0)
    env.task.robot.set_delay(2)
    env.scene.step(4)
    env.scene.save_mjcf(tmp_path / "env.xml", 0)
    robot = example.Robot(str(tmp_path / "env.xml"), env.task.robot.joint_names)
    robot.wait(env.task.dt)
    env.scene.step(env.task.substeps)
    np.testing.assert_allclose(robot.read().joint_velocities, env.task.robot.qvel[0], atol=1e-3)


@pytest.mark.cuda
def test_a_trained_quadruped_walks_in_plain_mujoco(tmp_path):
    files = follow_the_page(tmp_path)[:2]
    for command in ([0.8, 0, 0], [-0.5, 0.3, 0], [0.4, 0, 0.7]):
        assert walk(tmp_path, *files, "--command", *command) == pytest.approx(command, abs=0.15)
