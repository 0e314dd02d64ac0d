"""Trying a task's hooks for "from_action" costs a run no weight, checkpoint or exit code."""

import shutil
import warnings
from pathlib import Path

import gymnasium as gym
import pytest
import torch

import simstate as ss
import simstate_envs.cartpole
from exported import TINY, Exported, train
from learning import hash_of, run_script, script
from simstate.cli.main import main
from simstate.train import export_policy
from simstate.train.folder import Folder

pytestmark = [pytest.mark.usefixtures("learner"), pytest.mark.filterwarnings("always")]
calls = []  # a global, which nothing puts back
in_act = []


class Pusher(ss.Task):
    timestep, substeps, episode_length = 0.01, 2, 30
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, file=simstate_envs.cartpole.MODEL):
        self.file = file

    def build(self, builder):
        self.cart = builder.add_articulation("cart", self.file)
        self.phase = builder.add_field("phase")
        self.gain = builder.add_parameter("gain", 0.5)

    def reset(self):
        self.phase.set(self.rng.uniform("phase", 0.995, 0.999))

    def act(self, action):
        for each in in_act:
            action = each(self, action)
        self.cart.set_ctrl(self.gain.value * action.clamp(-1, 1))

    def evaluate(self):
        return ss.Outcome(-self.cart.qpos[:, 0].abs(), self.episode_step >= 5)

    def observe(self):
        return torch.cat([self.cart.qpos, self.cart.qvel], dim=1)


class Tabled(Pusher):
    """Looks up tables that cover only the states which its episodes reach."""

    def act(self, action):
        slider = self.cart.qpos[:, 0]
        for index in (self.episode_step, 5 * self.phase.value, 2 * slider + 2.5):
            action = action * torch.ones(5, device=self.device)[index.long(), None]
        super().act(action)


PUSHER = "tests/Pusher-v0"
ss.register(PUSHER, Pusher)
ss.register("tests/Tabled-v0", Tabled)


@pytest.fixture(autouse=True)
def _plain_act():
    yield
    in_act.clear()


def formula_in(file):
    return Exported(file).metadata["actuators"][0].get("from_action")


def test_no_hook_runs_for_a_trial_before_the_last_weights_are_on_disk(tmp_path):
    def count(task, action):
        calls.append(len(Folder(out).load().curve) if Folder(out).checkpoint.exists() else None)
        return action * min(1, len(calls) / 100)

    in_act.append(count)
    counts, hashes = [], []
    for every in (1, 50):
        calls.clear()
        out = tmp_path / str(every)
        flags = ["--iterations=3", f"--checkpoint-every={every}", "--num-envs=64"]
        train(out, PUSHER, *flags)
        counts.append(sum(x in (0, 1, 2) for x in calls))
        hashes.append(hash_of(out))
    assert counts == [3 * 4] * 2 and hashes[0] == hashes[1]  # the iterations' own steps


def test_a_task_that_indexes_by_its_state_has_a_formula(tmp_path, device):
    train(tmp_path, "tests/Tabled-v0", f"--device={device}", "--num-envs=64")
    assert formula_in(tmp_path / "policy.onnx")["scale"] == 0.5


def test_a_trial_that_warns_writes_and_raises_costs_the_formula_alone(tmp_path, capsys):
    def fuss(task, action):
        if (action.abs() > 10).any():
            warnings.warn("far too large", stacklevel=1)
            task.gain.set(9.0)
            raise ValueError("too large")
        return action

    train(tmp_path / "plain", PUSHER)
    in_act.append(fuss)
    train(tmp_path / "fussy", PUSHER)
    err = capsys.readouterr().err
    assert "the run is saved, but its policy has no from_action: too large" in err
    assert "far too large" not in err and formula_in(tmp_path / "fussy" / "policy.onnx") is None
    for name in ("plain", "fussy"):
        assert run_script("--resume", "--iterations=2", "--out", tmp_path / name) == 0
    assert hash_of(tmp_path / "plain") == hash_of(tmp_path / "fussy")


def test_a_stopped_run_gets_its_formula_from_its_task_wherever_its_files_are(
    tmp_path, monkeypatch, capsys
):
    def iterate(run, env, ppo):
        if run.iteration:
            raise KeyboardInterrupt
        env.env.task.gain.set(0.75)  # as a curriculum does
        return script().iterate(run, env, ppo)

    run, out, file = tmp_path / "run", tmp_path / "out.onnx", tmp_path / "cart.xml"
    shutil.copy(simstate_envs.cartpole.MODEL, file)
    flags = [f"--task={Path(__file__).stem}:{PUSHER}", f"--option=file={file}", "--iterations=9"]
    assert run_script(*TINY, *flags, "--checkpoint-every=1", "--out", run, iterate=iterate) == 130
    moved = file.rename(tmp_path / "moved.xml")
    with pytest.warns(UserWarning, match="has no from_action unless .* there is no model file"):
        assert export_policy(run, out)["actuators"][0]["gear"] == 15
    assert formula_in(out) is None

    command = ["export", str(run), str(out), f"--option=file={moved}", flags[0]]
    assert main(command) == 0 and formula_in(out)["scale"] == 0.75
    assert bytes(tmp_path) not in out.read_bytes()

    monkeypatch.setattr("simstate.recording.setup.source_hash", str)
    assert main(command) == 0 and formula_in(out) is None
    assert "its code has changed since" in capsys.readouterr().err
