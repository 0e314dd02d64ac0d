"""`verify` passes the shipped tasks, and names the line of a flawed one."""

import inspect
import re
import sys
import threading

import gymnasium as gym
import pytest
import torch

import flawed_tasks
import simstate as ss
from forks import python_for
from helpers import TASKS, Yard
from simstate.cli.main import main
from simstate.verification.audit import Audit
from simstate.verification.trial import Trial
from simstate_envs import Cartpole

# For each flaw: a check that must fail, and what is said of its line.
FLAWS = {
    "TorchRand": ("twice", "torch's global generator, in the op rand"),
    "RareTorchRand": ("no global generator in a hook", "in the op rand_like"),
    "NumpyRandom": ("twice", "NumPy's global generator"),
    "PythonRandom": ("twice", "Python's global generator"),
    "Empty": ("with poisoned memory", "the op empty gives uninitialised memory"),
    "EmptyIntegers": ("with poisoned memory", "reaches the op gt"),
    "BatchMean": ("alone", "the op mean mixes the rows"),
    "Global": ("twice", "changes the global flawed_tasks.calls"),
    "InPlace": ("through snapshot and restore", "changes self.ticks"),
    "SetOfNames": ("in a fresh process", "iterates over a set"),
    "RacyOp": ("twice", "the op racy gives other bits when it is run twice"),
    "SizeDependentOp": ("alone", "other bits in a batch of another size"),
    "FreshGenerator": ("twice", "makes a generator of its own"),
    "Closure": ("through snapshot and restore", "changes the outer variable level"),
    "Position": ("at another position", "numbers the envs by position"),
}


@pytest.fixture
def processes(monkeypatch):
    """Sets how many fresh processes are started. Each takes seconds."""
    return lambda count: monkeypatch.setattr("simstate.verification.fresh._PROCESSES", count)


def results(report):
    return {check.name: check.result for check in report.checks}


def detail(report, name):
    return next(check.detail for check in report.checks if check.name == name)


@pytest.mark.parametrize("task", TASKS)
def test_every_shipped_task_passes(task, physics, processes, monkeypatch):
    on_gpu = physics["device"] == "cuda"
    if not on_gpu:
        processes(physics["engine"] == "mujoco" or task == TASKS[0])
    if (task, physics["engine"]) != (TASKS[0], "mujoco"):  # which gets a real interpreter
        monkeypatch.setattr(sys, "executable", python_for(physics["device"]))
    report = ss.verify(task, steps=60 if on_gpu else 12, **physics)
    assert report.ok and not report.suspects, report
    skipped = [name for name, result in results(report).items() if result == "skipped"]
    assert skipped == ([] if on_gpu else ["without the graph"]) and len(report.checks) == 13


@pytest.mark.parametrize("task", [*TASKS, "tests/Yard-v0"])
def test_no_line_of_a_sound_task_is_suspected(task, device):
    entry_point = gym.spec(task).entry_point
    audit = Audit(Trial(entry_point, 4, 4, 0, {"device": device, "episode_length": 2}), deep=True)
    audit.run()
    assert audit.suspects(processes_differ=True) == []


@pytest.mark.filterwarnings("ignore:the step cannot be captured")
@pytest.mark.parametrize("flaw", FLAWS)
def test_a_flawed_task_fails_and_its_line_is_named(flaw, device, processes):
    check, cause = FLAWS[flaw]
    if flaw in ("Closure", "InPlace") and device == "cuda":  # a graph runs no Python to vary them
        check = "without the graph"
    processes(check == "in a fresh process")
    report = ss.verify(f"flawed/{flaw}-v0", steps=9 if device == "cuda" else 4, device=device)
    assert not report.ok and results(report)[check] == "failed", report
    assert "generator" in check or re.match(
        r"step \d+, env \d+: \S+ is \S+, not", detail(report, check)
    )

    lines, start = inspect.getsourcelines(getattr(flawed_tasks, flaw))
    number = start + next(i for i, line in enumerate(lines) if "# BLAMED" in line)
    assert re.search(f"\n  .*flawed_tasks.py:{number}, `.*`: .*{cause}", str(report)), report
    assert len(report.suspects) == 1 or flaw == "RacyOp"


def test_the_audit_follows_no_code_but_the_tasks(monkeypatch):
    audit, files = Audit(Trial(gym.spec(TASKS[0]).entry_point, 2, 1, 0, {}), deep=True), set()
    monkeypatch.setattr(audit._lines.reader, "visit", lambda at: files.add(at.f_code.co_filename))
    audit.run()
    assert files == {inspect.getfile(Cartpole)}


def test_an_error_in_one_check_fails_it_with_the_line(processes):
    processes(0)
    report = ss.verify("flawed/Squeezes-v0", steps=2, device="cpu")
    assert re.match(r"IndexError: .*flawed_tasks.py:\d+, `.*squeeze", detail(report, "alone"))


def test_what_cannot_run_is_skipped_and_never_passed(processes):
    lock = threading.Lock()

    class Unpicklable(Cartpole):
        def act(self, action):
            with lock:
                super().act(action)

    ss.register("tests/Unpicklable-v0", Unpicklable)
    report = ss.verify("tests/Unpicklable-v0", num_envs=1, steps=3, device="cpu")
    assert report.ok and "cannot be sent" in detail(report, "in a fresh process")
    assert "ok: 8 passed, 5 skipped" in str(report)

    processes(0)
    report = ss.verify(TASKS[0], steps=3, device="cpu", engine="mujoco_warp", guarantee="none")
    assert results(report)["alone"] == "skipped" and "only NONE" in detail(report, "alone")


def test_an_overflow_fails(processes):
    processes(0)
    ss.register("tests/Overflows-v0", Yard, nconmax=1)
    report = ss.verify("tests/Overflows-v0", steps=2, device="cpu", engine="mujoco_warp")
    assert not report.ok and "pass nconmax=" in detail(report, "without faults")
    assert [check.result for check in report.checks].count("failed") == 1
    assert "no cause" not in str(report)


def test_a_task_that_always_gives_nan_fails(processes):
    class Broken(Cartpole):
        def act(self, action):
            super().act(action * torch.nan)

    processes(0)
    ss.register("tests/Broken-v0", Broken, num_envs=4)
    report = ss.verify("tests/Broken-v0", steps=4, device="cpu")
    assert "every env" in detail(report, "without faults") and "step 1, env 0" in str(report)
    assert results(report)["twice"] == "passed" and "cut to 2 steps" in str(report)


def test_torchs_settings_and_the_tracer_are_left_as_they_were(processes):
    processes(0)
    before = sys.gettrace(), torch.get_rng_state().tolist()
    assert ss.verify("tests/Yard-v0", steps=8, device="cpu", autoreset_mode="SameStep").ok
    assert (sys.gettrace(), torch.get_rng_state().tolist()) == before
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.utils.deterministic.fill_uninitialized_memory


def test_the_command_exits_1_on_a_failure(capsys, processes):
    processes(0)
    small = ["--steps=4", "--num-envs=3", "--device=cpu"]
    assert main(["verify", "tests/Yard-v0", *small, "--option", "ending=0.5"]) == 0
    assert "3 envs, 4 steps, seed 0" in capsys.readouterr().out
    assert main(["verify", "flawed_tasks:flawed/BatchMean-v0", *small]) == 1
    assert "not reproducible: 9 passed, 3 failed, 1 skipped" in capsys.readouterr().out
    assert main(["verify", TASKS[0], "--steps=0"]) == 1
    assert "steps must be at least 1" in capsys.readouterr().err
