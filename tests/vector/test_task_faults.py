"""A NaN in a reward, an observation or a field is a fault of its env, and names its source."""

import re
import warnings
from math import inf, nan

import pytest
import torch

import simstate as ss
from helpers import MODES, assert_same_bits, leaves, make, play, random_actions
from simstate_envs import Cartpole

OTHERS = [0, 1, 3]
MESSAGES = {
    "reward": "evaluate() returned a reward that is not finite",
    "infinite reward": "evaluate() returned a reward that is not finite",
    "observation": "observe() returned NaN as observation['inner']['grid'] at index 1, 40",
    "act": "act() wrote NaN to the field 'memory'",
    "after_substep": "after_substep() wrote NaN to the field 'memory'",
    "evaluate": "evaluate() wrote NaN to the field 'best'",
    "outside": "code outside the hooks wrote NaN to the field 'memory'",
}


class Spoiled(Cartpole):
    """Env 2 gets a NaN from `source` in the second step of its first episode."""

    def __init__(self, source=None):
        self.source = source

    def build(self, builder):
        super().build(builder)
        self.memory = builder.add_field("memory", shape=3)
        self.best = builder.add_field("best", dtype=torch.float64, default=7, persistent=True)
        self.is_victim = torch.arange(self.num_envs, device=self.device) == 2

    def spoil(self, source, value, step, bad=nan):
        is_due = self.is_victim & (self.episode == 0) & (self.episode_step == step)
        is_due = is_due.view(-1, *[1] * (value.ndim - 1)) & (source == self.source)
        return torch.where(is_due, bad, value)

    def reset(self):
        super().reset()
        self.memory.set(self.spoil("reset", self.memory.value, 0))

    def act(self, action):
        super().act(action)
        self.memory.set(self.spoil("act", self.memory.value + 1, 1))

    def after_substep(self, i):
        self.memory.set(self.spoil("after_substep", self.memory.value, 1))

    def evaluate(self):
        self.best.set(self.spoil("evaluate", self.best.value, 2))
        reward = self.spoil("reward", super().evaluate().reward, 2)
        reward = self.spoil("infinite reward", reward, 2, -inf)
        return ss.Outcome(reward, info={"memory": self.memory.value})

    def observe(self):
        grid = torch.ones(self.num_envs, 2, 50, device=self.device)
        grid[:, 1, 40] = self.spoil("observation", grid[:, 1, 40], 2)
        state = self.spoil("first observation", super().observe(), 0)
        return {"state": state, "step": self.episode_step, "inner": {"grid": grid}}


def finish(env):
    if env.device.type == "cuda":
        torch.cuda.synchronize()
    env.close()


@pytest.mark.grid
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("source", MESSAGES)
def test_it_ends_that_env_in_that_step_and_names_the_hook_and_key(device, backend, source, mode):
    options = {"autoreset_mode": mode, "device": device, "backend": backend}
    env, clean = make(Spoiled, 4, source=source, **options), make(Spoiled, 4, **options)
    actions = random_actions(env, 6)
    for each in (env, clean):
        each.reset(seed=0)
        assert not each.step(actions[0])[4]["fault"].any()
    if source == "outside":
        env.task.memory.set([0, nan, 0], env_ids=2)
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = observation, reward, terminated, truncated, info = env.step(actions[1])
        assert info["fault"].tolist() == [0, 0, ss.Fault.TASK, 0]
        assert terminated.tolist() == [0, 0, 1, 0] and not truncated.any() and reward[2] == 0
        assert not any(x[2].any() for x in leaves(info.get("final_obs", observation)))
        assert all(x.isfinite().all() for x in leaves(result))
        assert_same_bits(result, clean.step(actions[1]), rows=OTHERS)
        assert env.task.best.value.tolist() == [7] * 4

        if mode.value == "NextStep":
            assert_same_bits(env.step(actions[2]), clean.step(actions[2]), rows=OTHERS)
        elif mode.value == "Disabled":
            env.reset(options={"reset_mask": terminated})
        clean.reset(options={"reset_mask": terminated})
        assert_same_bits(play(env, actions[3:]), play(clean, actions[3:]))
        finish(env)
    (warning,) = caught
    assert str(warning.message).startswith(f"{MESSAGES[source]} in env 2 (episode 0), which ended")


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("reset", "reset() wrote NaN to the field 'memory'"),
        ("first observation", "observe() returned NaN as observation['state'] at index 0"),
    ],
)
def test_a_nan_at_a_reset_gives_zeros_and_ends_the_first_step(device, mode, source, message):
    class Later(Spoiled):
        episode = property(lambda self: super().episode % 2)  # so episode 2 is spoiled too

    options = {"autoreset_mode": mode, "episode_length": 2, "on_fault": "ignore"}
    env = make(Later, 4, source=source, device=device, **options)
    observations, faults = [env.reset(seed=0)[0]], []
    for observation, *_, info in play(env, random_actions(env, 6)):
        observations.append(observation)
        faults.append(info["fault"].tolist())
    assert all(x.isfinite().all() for x in leaves(observations))
    starts = [0, 3] if mode.value == "SameStep" else [0, 5]
    assert faults == [[0, 0, ss.Fault.TASK * (step in starts), 0] for step in range(6)]
    assert not any(observations[step]["inner"]["grid"][2].any() for step in starts)

    env = make(Spoiled, 4, source=source, on_fault="raise", device=device)
    env.reset(seed=0)
    with pytest.raises(RuntimeError, match=re.escape(f"{message} in env 2 (episode 0)")):
        env.step(torch.zeros(4, 1))
        finish(env)


def test_a_first_observation_of_one_tensor_is_zeros_only_where_it_failed(device):
    class Flat(Spoiled):
        def observe(self):
            grid = torch.arange(100.0, device=self.device).expand(4, -1).view(4, 2, 50)
            return self.spoil(None, grid, 0).transpose(1, 2)

    env = make(Flat, 4, on_fault="ignore", device=device)
    expected = torch.arange(100.0).view(2, 50).T * torch.tensor([1, 1, 0, 1]).view(4, 1, 1)
    assert_same_bits(env.reset(seed=0)[0], expected)
    assert_same_bits(env.reset(options={"reset_mask": [True, False, False, False]})[0], expected)
    assert env.step(torch.zeros(4, 1))[4]["fault"].tolist() == [0, 0, ss.Fault.TASK, 0]


def test_a_nan_state_that_evaluate_writes_is_a_fault_of_the_state_at_once(device):
    class Late(Spoiled):
        def evaluate(self):
            robot = next(iter(self.scene.articulations.values()))
            robot.set_qvel(self.spoil(None, robot.qvel, 1))
            return ss.Outcome()

    env = make(Late, 4, on_fault="ignore", device=device)
    env.reset(seed=0)
    observation, *_, info = env.step(torch.zeros(4, 1))
    assert info["fault"].tolist() == [0, 0, ss.Fault.STATE, 0] and not observation["state"][2].any()


def test_what_a_task_means_is_no_fault(device, backend):
    class Meant(Cartpole):
        def build(self, builder):
            super().build(builder)
            self.range = builder.add_field("range")
            self.unknown = builder.add_field("unknown", default=nan)

        def act(self, action):
            self.range.set(-inf)
            self.range.set(nan, mask=self.episode < 0)
            self.unknown.set(self.unknown.value)

        def evaluate(self):
            return ss.Outcome(info={"unknown": self.unknown.value})

        def observe(self):
            return self.range.value

    env = make(Meant, 2, on_fault="raise", device=device, backend=backend)
    env.reset(seed=0)
    observation, *_, info = env.step(torch.zeros(2, 1))
    assert observation.tolist() == [-inf] * 2 and info["unknown"].isnan().all()
    assert not info["fault"].any()


def test_observing_from_outside_flags_nothing(device):
    env = make("simstate/Cartpole-v0", 2, on_fault="raise", device=device)
    env.reset(seed=0)
    robot = next(iter(env.scene.articulations.values()))
    robot.set_qvel([nan, 0])
    assert env.task.observe().isnan().any()
    robot.set_qvel([0, 0])
    assert not env.step(torch.zeros(2, 1))[4]["fault"].any()


@pytest.mark.cuda
def test_an_env_finds_its_own_nan_anywhere_in_a_large_batch():
    class Wide(Cartpole):
        def observe(self):
            column = self.rng.integers("column", 0, 400, per="env")
            is_bad = torch.arange(200, device=self.device) == column[:, None]
            return torch.where(is_bad & (self.episode_step == 2)[:, None], nan, 1.0)

    env = make(Wide, 4096, device="cuda", on_fault="ignore")
    env.reset(seed=0)
    _, (observation, *_, info) = play(env, torch.zeros(2, 4096, 1))
    expected = env.task.rng.integers("column", 0, 400, per="env") < 200
    assert env.graph and 1500 < expected.sum() < 2500
    assert torch.equal(info["fault"] == ss.Fault.TASK, expected)
    assert torch.equal(observation, (~expected)[:, None].float().expand(-1, 200))
