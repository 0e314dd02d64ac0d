"""State that a task keeps in its attributes is refused, and constants there are not."""

import copy
import json
import logging
from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch

import simstate as ss
from helpers import MODES, Yard, assert_same_bits, make, random_actions
from simstate_envs import Cartpole


@dataclass(slots=True)
class Config:
    speed: float = 1.0
    weights: dict = field(default_factory=lambda: {"speed": 1.0})


class Filter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.last = 1.0, torch.zeros(1)
        self.register_buffer("total", torch.zeros(1))


def config_of_classes():
    class Settings:
        class rewards:
            speed = 1.0

    return Settings


def holding(value, hook=None, change=None):
    """A task whose attribute `kept` is `value`, and which calls `change` on it in `hook`."""

    class Holder(Cartpole):
        def build(self, builder):
            super().build(builder)
            self.kept = value

    def changed(self, *arguments):
        change(self.kept)
        return getattr(Cartpole, hook)(self, *arguments)

    return type("Holder", (Holder,), {hook: changed} if hook else {})


@pytest.mark.parametrize(
    "hook", ["reset", "act", "before_substep", "after_substep", "evaluate", "observe"]
)
def test_a_tensor_that_a_hook_changes_is_refused_when_the_env_is_made(device, hook):
    task = holding(torch.zeros(2, device=device), hook, lambda kept: kept[:1].fill_(0))
    with pytest.raises(RuntimeError, match=r"changed Holder.kept in place.*add_field"):
        make(task, 2, device=device)


@pytest.mark.parametrize(
    ("value", "change", "path"),
    [
        ({"a": (torch.zeros(1),)}, lambda x: x["a"][0].add_(1), r"\['a'\]\[0\]"),
        (SimpleNamespace(last=torch.zeros(1)), lambda x: x.last.zero_(), r"\.last"),
        (SimpleNamespace(last=None), lambda x: setattr(x, "last", torch.zeros(1)), r"\.last"),
        (torch.nn.BatchNorm1d(1), lambda x: x(torch.rand(2, 1)), r"\.\w+"),
        (ss.Pose(), lambda x: x.p.add_(1), ""),
        (np.zeros(2), lambda x: np.add(x, 1, out=x), ""),
        (deque(maxlen=2), lambda x: x.append(torch.zeros(1)), ""),
        ([], lambda x: x.append(1), ""),
        (Filter(), lambda x: x.last.add_(1), r"\.last"),
        (Filter(), lambda x: setattr(x, "total", x.total + 1), r"\.total"),
    ],
    ids=range(10),
)
def test_so_is_state_deeper_inside_an_attribute(value, change, path):
    with pytest.raises((RuntimeError, AttributeError), match=f"Holder.kept{path} .*add_field"):
        make(holding(value, "act", change), 2, device="cpu")


def test_a_change_that_only_comes_later_is_refused_then():
    class Late(holding(torch.zeros(1))):
        def act(self, action):
            if (action == 1).any():
                self.kept.add_(1)

    env = make(Late, 1, device="cpu")
    env.reset(seed=0)
    with pytest.raises(RuntimeError, match="changed Late.kept in place"):
        env.step([[1.0]])


def test_a_dict_or_list_cannot_change_after_the_build(device):
    given = {"speed": 1, "feet": [1, 2], "names": {"a"}}
    task = make(type("Shared", (holding(given),), {"shared": [1]}), 2, device=device).task
    for change in (
        lambda: task.kept.__setitem__("speed", 5),
        lambda: task.kept.update(speed=5),
        lambda: task.kept["feet"].append(3),
        lambda: task.kept["names"].add("b"),
        lambda: task.shared.clear(),
    ):
        with pytest.raises(
            TypeError, match=r"Shared\.(kept|shared).* cannot change.*add_parameter"
        ):
            change()
    assert task.kept == given and json.dumps(task.kept["feet"]) == "[1, 2]"
    mine = copy.deepcopy(task.kept)
    mine["feet"].append(3)
    given["speed"] = 2
    assert (mine["feet"], task.kept["speed"]) == ([1, 2, 3], 1)


@pytest.mark.parametrize(
    ("make_value", "change", "path"),
    [
        (Config, lambda x: setattr(x, "speed", 5), ".speed"),
        (Config, lambda x: x.weights.update(speed=5), ".weights"),
        (lambda: defaultdict(float), lambda x: x.update(speed=5), ""),
        (lambda: [np.ones(2**13), np.ones(2)], lambda x: x[1].fill(5), r"\[1\]"),
        (Filter, lambda x: setattr(x, "gain", 5), ".gain"),
        (config_of_classes, lambda x: setattr(x.rewards, "speed", 5), ".rewards.speed"),
    ],
    ids=range(6),
)
def test_any_other_change_is_refused_at_the_next_step(device, make_value, change, path):
    env = make(holding(make_value()), 1, device=device)
    env.reset(seed=0)
    change(env.task.kept)
    with pytest.raises(AttributeError, match=f"Holder.kept{path} cannot change.*add_parameter"):
        env.step([[0.0]])
    assert env.episode_step == 0


def test_a_change_to_the_class_or_to_the_dict_that_was_given_is_refused():
    given = {"weights": {"speed": 1}}
    task = type("Shared", (holding(given),), {"speed": 1})
    env = make(task, 1, device="cpu")
    task.speed = 5
    with pytest.raises(AttributeError, match="Shared.speed cannot change"):
        env.reset(seed=0)
    task.speed, given["weights"]["speed"] = 1, 5
    with pytest.raises(AttributeError, match=r"Shared.kept\['weights'\] cannot change"):
        env.reset(seed=0)


def test_an_open_archive_and_an_action_that_cannot_be_zero_are_fine(device, tmp_path):
    np.savez(tmp_path / "motion.npz", poses=np.zeros(3))

    class Turning(holding(np.load(tmp_path / "motion.npz"))):
        action_space = gym.spaces.Box(-1, 1, (4,))

        def act(self, action):
            self.cartpole.set_pose(ss.Pose([0, 0, 1], action))

    env = make(Turning, 1, device=device)
    env.reset(seed=0)
    env.task.kept.close()
    env.step([[0.0, 0, 0, 0.5]])
    assert env.task.cartpole.pose.q.tolist() == [[0, 0, 0, 1]]


def test_constants_caches_and_weights_loaded_from_outside_are_fine(device):
    class Helper:
        scale = None

        def __call__(self, x):
            self.scale = torch.ones(1, device=device) if self.scale is None else self.scale
            return self.scale * x

    class Fine(Cartpole):
        def build(self, builder):
            super().build(builder)
            self.net = torch.nn.Linear(1, 1, device=device)
            self.helper, self.log = Helper(), logging.getLogger(__name__)

        @cached_property
        def gain(self):
            return torch.ones(1, device=device)

        def act(self, action):
            self.log.debug("acting")
            super().act(self.gain * self.helper(self.net(action)))

    env = make(Fine, 2, device=device)
    env.reset(seed=0)
    env.task.action_space.sample()
    env.task.net.load_state_dict({"weight": torch.zeros(1, 1), "bias": torch.tensor([0.25])})
    env.step(torch.ones(2, 1))
    assert env.task.cartpole.ctrl.tolist() == [[0.25]] * 2


@pytest.mark.parametrize("mode", MODES)
def test_observe_from_outside_gives_the_observation_that_was_returned(device, mode):
    env = make(Yard, 4, device=device, autoreset_mode=mode)
    observation, _ = env.reset(seed=0)
    for action in random_actions(env, 9):
        with env.scene.only([True, False, False, False]):
            assert_same_bits(env.task.observe(), observation)
            env.task.yard.goal.set([9, 9, 9])
        assert (env.task.yard.goal.value[1:] != 9).all()
        observation = env.step(action)[0]
