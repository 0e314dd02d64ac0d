"""State that a task keeps in its attributes is refused, and constants there are not."""

import copy
import json
import logging
from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace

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
    ],
    ids=range(8),
)
def test_so_is_state_deeper_inside_an_attribute(value, change, path):
    with pytest.raises((RuntimeError, AttributeError), match=f"Holder.kept{path} .*add_field"):
        make(holding(value, "act", change), 2, device="cpu")


def test_a_change_that_only_comes_later_is_refused_then():
    class Late(holding(torch.zeros(1))):
        def act(self, action):
            if action.any():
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
        (lambda: np.ones(2), lambda x: x.fill(5), ""),
    ],
    ids=range(4),
)
def test_any_other_change_is_refused_at_the_next_step(device, make_value, change, path):
    env = make(holding(make_value()), 1, device=device)
    env.reset(seed=0)
    change(env.task.kept)
    with pytest.raises(AttributeError, match=f"Holder.kept{path} cannot change.*add_parameter"):
        env.step([[0.0]])
    assert env.episode_step == 0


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
