import os
import re
import subprocess
import sys

import gymnasium as gym
import pytest
import torch

import simstate as ss
from helpers import MODELS, TASKS, Yard
from simstate.cli.main import main

OWN_TASK = '''
import simstate as ss
from simstate_envs import Cartpole

class Brief(Cartpole):
    """Three steps of Cartpole."""
    episode_length = 3

ss.register("own/Brief-v0", Brief)
'''


def run(capsys, *arguments):
    assert main(["run", "--num-envs", "3", "--steps", "8", *arguments]) == 0
    return capsys.readouterr()


def last_line(text):
    return text.splitlines()[-1]


def test_list(capsys):
    assert main(["list"]) == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert set(TASKS) <= set(listed) and "Ant-v5" not in listed


@pytest.mark.parametrize("task", TASKS)
def test_run_reports_and_its_hash_follows_the_seed_alone(capsys, task, physics):
    where = [task, "--device", physics["device"], "--engine", physics["engine"]]
    out, err = run(capsys, *where)
    assert "env steps a second" in out and "guarantee: BATCH_INVARIANT" in out
    assert "capacity overflow: none" in out and "8/8" in err
    assert re.fullmatch("state hash: [0-9a-f]{64}", last_line(out))
    assert last_line(run(capsys, *where, "--backend", "torch").out) == last_line(out)
    assert last_line(run(capsys, *where, "--seed", "1").out) != last_line(out)


def test_an_error_in_a_hook_names_its_line(capsys):
    class Mistaken(Yard):
        def observe(self):
            return torch.ones(2) + torch.ones(3)

    ss.register("tests/Mistaken-v0", Mistaken)
    assert main(["run", "tests/Mistaken-v0", "--device=cpu"]) == 1
    assert re.search(r"error: .*test_cli.py:\d+, `return torch.ones", capsys.readouterr().err)


def test_run_reports_an_overflow(capsys):
    ss.register("tests/Cramped-v0", Yard, nconmax=1)
    out, _ = run(capsys, "tests/Cramped-v0", "--engine", "mujoco_warp")
    assert re.search("capacity overflow: contacts overflowed .* pass nconmax=\\d+", out)


@pytest.mark.parametrize(
    "space",
    [
        gym.spaces.Discrete(3, start=-1),
        gym.spaces.MultiDiscrete([2, 5]),
        gym.spaces.MultiBinary(3),
        gym.spaces.Box(2, float("inf"), (2,)),
        gym.spaces.Box(0, 3, (2,), dtype=int),
    ],
    ids=str,
)
def test_run_draws_actions_within_any_space(capsys, space):
    seen = []

    class Watches(Yard):
        action_space = space

        def act(self, action):
            seen.extend(action.clone())

    gym.registry.pop("tests/Watches-v0", None)
    ss.register("tests/Watches-v0", Watches)
    run(capsys, "tests/Watches-v0", "--device", "cpu")
    assert all(action.numpy() in space for action in seen) and len(torch.stack(seen).unique()) > 1


def test_a_users_task_has_one_hash_under_any_hash_seed(tmp_path, device):
    (tmp_path / "own.py").write_text(OWN_TASK)
    command = [sys.executable, "-P", "-m", "simstate", "run", "own:own/Brief-v0", "--steps", "9"]
    outputs = [
        subprocess.check_output(
            [*command, "--device", device],
            cwd=tmp_path,
            env={**os.environ, "PYTHONHASHSEED": hash_seed},
            text=True,
        )
        for hash_seed in ("1", "2")
    ]
    assert "episodes: 192 started" in outputs[0]
    assert last_line(outputs[0]) == last_line(outputs[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["simstate/Ant"], "Did you mean simstate/Ant-v0"),
        (["CartPole-v1"], "no simstate task 'CartPole-v1'"),
        (["nowhere:Task-v0"], "cannot import 'nowhere'"),
        ([TASKS[0], "--num-envs", "0"], "--num-envs must be at least 1"),
        ([TASKS[0], "--steps", "0"], "--steps must be at least 1"),
        ([TASKS[0], "--seed", "-1"], "seed must be at least 0"),
        ([TASKS[0], "--device", "cuda:99"], "cuda:99"),
    ],
)
def test_bad_arguments_give_one_line(capsys, arguments, message):
    assert main(["run", *arguments]) == 1
    out, err = capsys.readouterr()
    assert not out and message in err and err.count("\n") == 1


def test_inspect_describes_a_robot(capsys):
    assert main(["inspect", str(MODELS / "crane.xml")]) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert "fixed base, 5 degrees of freedom" in out and "boom carriage 0.5" in out
    assert "lift slide -1 to 1 none 0" in out and "swivel ball none none 1 0 0 0" in out
    assert "hoist motor lift" in out
    assert "mujoco: BATCH_INVARIANT" in out and "mujoco_warp: BATCH_INVARIANT" in out


def test_inspect_names_the_guarantee_or_what_stops_an_engine(capsys, tmp_path):
    assert main(["inspect", str(MODELS / "kitchen_sink" / "scene.xml"), "--no-fixed-base"]) == 0
    out = capsys.readouterr().out
    assert "floating base" in out and "mujoco_warp: BATCH_INVARIANT (constraints" in out
    (tmp_path / "robot.xml").write_text(
        '<mujoco><extension><plugin plugin="mujoco.pid"/></extension><worldbody><body>'
        '<joint name="j"/><geom size="1"/></body></worldbody>'
        '<actuator><plugin plugin="mujoco.pid" joint="j"/></actuator></mujoco>'
    )
    assert main(["inspect", str(tmp_path / "robot.xml")]) == 0
    assert re.search("mujoco_warp: refused.*plugins", capsys.readouterr().out)
    assert main(["inspect", str(tmp_path / "none.urdf")]) == 1
    assert "there is no model file" in capsys.readouterr().err
