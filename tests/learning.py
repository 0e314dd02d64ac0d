"""What the tests of the adapters and of training share."""

import csv
import hashlib
import importlib.util
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from functools import cache
from unittest import mock

import gymnasium as gym
import numpy as np
import safetensors.numpy
import torch

import clock
from helpers import ROOT, assert_same_bits, bits, environment_for_tests

SCRIPT = ROOT / "scripts" / "train.py"
CARTPOLE = "simstate/Cartpole-v0"
SMALL = ["--task", CARTPOLE, "--num-envs=16", "--threads=1", "--set=steps=8", "--set=hidden=[8]"]
DISCRETE_ACTIONS = [
    gym.spaces.Discrete(3, start=5),
    gym.spaces.MultiDiscrete([2, 3]),
    gym.spaces.MultiBinary(2),
]


def same_step(task, num_envs, device="cpu", **options):
    return gym.make_vec(task, num_envs, device=device, autoreset_mode="SameStep", **options)


def clocks(device="cpu", **options):
    return same_step("tests/Clock-v0", clock.NUM_ENVS, device, **options)


def assert_equal(actual, expected):
    """Of any dtypes. `actual` may have a last axis of one."""
    actual = torch.as_tensor(actual).detach().cpu().double().numpy()
    expected = torch.as_tensor(expected).detach().cpu().double().numpy()
    assert actual.shape in (expected.shape, (*expected.shape, 1))
    np.testing.assert_array_equal(actual.reshape(expected.shape), expected)


def assert_repeats(train):
    """`train(seed)` returns the parameters before and after some updates."""
    (start, first), (_, again), (_, other) = train(0), train(0), train(1)
    assert_same_bits(again, first)
    assert first.isfinite().all()
    assert (bits(first) != bits(start)).mean() > 0.5 and (bits(first) != bits(other)).mean() > 0.5


def flat(module):
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach().clone()


@contextmanager
def torch_left_as_it_was():
    threads, cudnn = torch.get_num_threads(), torch.backends.cudnn.deterministic
    deterministic = torch.are_deterministic_algorithms_enabled()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(deterministic)
        torch.backends.cudnn.deterministic = cudnn


@cache
def script():
    spec = importlib.util.spec_from_file_location("train_script", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_script(*arguments, build=None, iterate=None, defaults=(), picture=False):
    """In this process and without curve.png, which saves seconds. Returns the exit code."""
    s = script()
    argv = [str(argument) for argument in arguments]
    defaults = s.DEFAULTS | dict(defaults)
    drawing = nullcontext() if picture else mock.patch("simstate.train.folder.Folder.draw")
    with torch_left_as_it_was(), drawing:
        torch.set_num_threads(1)  # tests run side by side, and a second thread would spin
        hooks = (build or s.build, iterate or s.iterate)
        return s.main(*hooks, defaults, s.TUNED, visual=s.VISUAL, argv=argv)


def start_script(*arguments, python=sys.executable, script=SCRIPT, launcher=(), **options):
    """In a new process, which can import the tests' modules."""
    command = [python, *launcher, *map(str, (script, *arguments))]
    env = environment_for_tests() | options.pop("env", {})
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True, **options)


def curve_of(folder):
    with (folder / "curve.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def hash_of(folder):
    """As the docs define it, from the checkpoint's tensors."""
    arrays = safetensors.numpy.load_file(folder / "checkpoint.safetensors")
    models = ("learner/actor_state_dict/", "learner/critic_state_dict/")
    names = sorted(name for name in arrays if name.startswith(models))
    assert any("obs_normalizer" in name for name in names)
    return hashlib.sha256(b"".join(arrays[name].tobytes() for name in names)).hexdigest()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def use_actor(monkeypatch, **changes):
    """Has the training script make another actor."""

    def configure(run):
        config = plain(run)
        return config | {"actor": config["actor"] | changes}

    plain = script().configure
    monkeypatch.setattr(script(), "configure", configure)
