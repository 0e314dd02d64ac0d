"""`simstate view`: its flags, and what acts in a task."""

import re
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
import torch

import simstate as ss
import spot  # noqa: F401
from forks import python_for
from helpers import MODELS, ROOT, assert_same_bits, in_new_process, leaves, make
from learning import CARTPOLE, SMALL, run_script, same_step, use_actor
from simstate.cli.main import main
from simstate.rl import RslRlEnv
from simstate.train import load_policy
from simstate.train.policy import load_checkpoint
from simstate.vector.env import TaskVectorEnv
from simstate.viewer.live import LiveViewer
from simstate_envs import Quadruped

STORED = ROOT / "tests" / "stored"
PICTURES = STORED / "checkpoint-v3-pictures.safetensors"
CRANE = MODELS / "crane.xml"


@pytest.fixture
def actions_of(monkeypatch):
    """Runs the command for some steps of three envs, with "Reset" pressed before some of them."""
    step = TaskVectorEnv.step

    def run(*arguments, steps=3, resets=()):
        taken, resets = [], list(resets)

        def wait(viewer):
            if len(taken) == steps:
                raise KeyboardInterrupt
            return len(taken) in resets and resets.pop(0) is not None

        with monkeypatch.context() as patch:
            patch.setattr(LiveViewer, "wait", wait)
            patch.setattr(TaskVectorEnv, "step", lambda env, x: taken.append(x) or step(env, x))
            flags = ["--num-envs=3", "--device=cpu", "--port=0"]
            assert main(["view", *map(str, arguments), *flags]) == 130
        return taken

    return run


def test_dict_actions_are_zero_or_follow_the_seed(actions_of):
    task = "relay:stored/Relay-v0"
    space = make(task, 3, device="cpu").action_space
    zero, first, again, other = (
        actions_of(task, *flags)
        for flags in ([], *(["--actions=random", f"--seed={seed}"] for seed in (1, 1, 2)))
    )
    floats = [[x for x in leaves(each) if x.is_floating_point()] for each in (zero, first, other)]
    assert {x.abs().max().item() for x in floats[0]} == {0, 0.25}  # one box begins there
    assert not any(map(torch.equal, *floats[1:]))
    assert not all(map(torch.equal, leaves(first[0]), leaves(first[1])))
    assert_same_bits(first, again)
    assert zero[0].keys() == first[0].keys() == space.keys()


def test_a_policy_from_pixels_gets_its_runs_options(actions_of):
    taken = actions_of("tests/Spot-v0", "--policy", PICTURES, "--seed=5", steps=1)
    env = RslRlEnv(same_step("tests/Spot-v0", 3, obs_mode="rgb+depth+segmentation"), seed=5)
    assert_same_bits(taken[0], load_policy(PICTURES, "cpu")(env.get_observations()))


def test_a_runs_wrappers_are_named_and_its_render_mode_is_left_out(
    actions_of, monkeypatch, capsys, learner
):
    checkpoint = load_checkpoint(STORED / "checkpoint-v4.safetensors")
    monkeypatch.setattr("simstate.cli.policies.load_checkpoint", lambda _: checkpoint)
    checkpoint.plan.options["render_mode"] = "human"
    for wrappers in ([], ["Halving"]):
        checkpoint.interface.wrappers[:] = wrappers
        actions_of(checkpoint.plan.task, "--policy=run", steps=1)
        out, err = capsys.readouterr()
        assert out.count("viewer:") == 1 and ("wrapped its env in Halving" in err) == any(wrappers)


def test_a_runs_model_that_has_moved_is_asked_for_by_its_option(
    actions_of, tmp_path, capsys, learner
):
    task, run = "simstate/Quadruped-v0", tmp_path / "run"
    model = Path(shutil.copy(files("simstate_envs") / "models" / "quadruped.xml", tmp_path))
    flags = [f"--task={task}", f"--option=robot={model}", "--iterations=1", "--device=cpu"]
    assert run_script(*SMALL, *flags, f"--out={run}") == 0
    expected = actions_of(task, "--policy", run)
    moved = model.rename(tmp_path / "moved.xml")
    command = ["view", task, f"--policy={run}"]
    assert main(command) == 1
    assert f"{model}, which is not there; name that file with --option robot=PATH" in (
        capsys.readouterr().err
    )
    assert main([*command, "--option=robot=typo.xml"]) == 1
    assert "typo.xml; give the path" in capsys.readouterr().err
    assert_same_bits(actions_of(task, "--policy", run, f"--option=robot={moved}"), expected)


def test_a_task_that_has_changed_under_its_policy_is_warned_of(
    actions_of, tmp_path, monkeypatch, capsys, learner
):
    task = "simstate/Quadruped-v0"
    flags = [f"--task={task}", "--device=cpu", f"--out={tmp_path}"]
    assert run_script(*SMALL, *flags, "--iterations=1") == 0

    def warnings_of(*options):
        capsys.readouterr()
        actions_of(task, "--policy", tmp_path, *options, steps=1)
        short = ["--episodes=1", "--video-steps=0", "--option=episode_length=2"]
        assert run_script(*flags, "--play", *short, *options) == 0
        return re.findall("not as the policy learnt it: (.*)", capsys.readouterr().err)

    assert warnings_of() == []
    viewing, playing = warnings_of(f"--option=stance={[0.0, 0.7, -1.4] * 4}")
    assert viewing == playing and viewing.count(";") == 4 and viewing.endswith(" more")
    assert re.match(r"the default_position of robot/\w+ was 0.75, and is 0.7; ", viewing)
    monkeypatch.setattr(Quadruped, "substeps", 2 * Quadruped.substeps)
    monkeypatch.setattr("simstate.recording.setup.source_hash", lambda _: "edited")
    expected = "its code has changed; the control period was 0.02 s, and is 0.04 s"
    assert warnings_of() == [expected] * 2

    assert main(["view", task, f"--policy={tmp_path / 'policy.onnx'}"]) == 1
    assert "give the folder of the run that it was exported from" in capsys.readouterr().err


def test_a_recurrent_policy_forgets_at_a_reset(actions_of, tmp_path, monkeypatch, learner):
    use_actor(monkeypatch, class_name="RNNModel", rnn_hidden_dim=4)
    assert run_script(*SMALL, "--iterations=1", "--device=cpu", f"--out={tmp_path}") == 0
    taken = actions_of(CARTPOLE, "--policy", tmp_path, steps=4, resets=[2])
    env, expected = RslRlEnv(same_step(CARTPOLE, 3), seed=0), []
    for _ in range(2):
        policy = load_policy(tmp_path, "cpu")
        for _ in range(2):
            expected.append(policy(env.get_observations()))
            env.step(expected[-1])
        env.batch.restart(None)
    assert_same_bits(taken, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([CRANE, "--seed=0", "--option=a=1"], "is a model, which takes no --option or --seed"),
        ([CARTPOLE, "--no-fixed-base"], "is a task, which takes no --fixed-base"),
        ([STORED / "recording-v3", "--policy=x"], "is a recording, which takes no --policy"),
        ([STORED / "recording-v3", "--episode=0"], "both --env and --episode"),
        ([STORED / "recording-v3", "--env=9"], "holds no episode of env 9"),
        ([STORED], "is no recording"),
        ([STORED / "corrected" / "lid"], "is a training run"),
        (["runs/missing"], "Nor is there a recording"),
        (["missing.urdf"], "missing.urdf"),
        ([CARTPOLE, "--num-envs=0"], "--num-envs"),
        ([CARTPOLE, "--policy", PICTURES, "--actions=zero"], "not both"),
        ([CARTPOLE, "--policy", PICTURES], f"is of tests/Spot-v0, not {CARTPOLE}"),
        (
            ["tests/Spot-v0", "--policy", PICTURES, "--option=obs_mode=rgb"],
            "it sees 'front_depth' of shape [12, 18, 1], and the env gives no such group",
        ),
    ],
    ids=range(13),
)
def test_bad_input_is_refused_before_a_server_starts(capsys, arguments, message):
    assert main(["view", *map(str, arguments), "--port=0"]) == 1
    out, err = capsys.readouterr()
    assert message in err and "viewer:" not in out


def test_a_closed_recording_without_episodes_is_refused(capsys, tmp_path):
    ss.Recorder(make(CARTPOLE, 1, device="cpu"), tmp_path, faults_only=True).close()
    assert main(["view", str(tmp_path), "--port=0"]) == 1
    assert "holds no episode" in capsys.readouterr().err


def test_ctrl_c_ends_the_process():
    program = """
import signal, sys
from simstate.cli.main import main
from simstate.viewer.pace import Pace
Pace._claim = lambda _: signal.raise_signal(signal.SIGINT)
sys.exit(main(sys.argv[1:]))
"""
    options = {"python": python_for("cpu"), "capture_output": True, "text": True, "timeout": 300}
    done = in_new_process(program, "view", CARTPOLE, "--port=0", "--device=cpu", **options)
    assert done.returncode == 130 and "Traceback" not in done.stderr
    assert "viewer: http://127.0.0.1:" in done.stdout
