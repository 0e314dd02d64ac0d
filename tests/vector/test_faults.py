"""A NaN ends its env alone."""

import warnings
from functools import cache
from math import inf, nan

import gymnasium as gym
import pytest
import torch

import simstate as ss
from helpers import (
    MODES,
    TASKS,
    Yard,
    assert_same_bits,
    enable_all,
    leaves,
    make,
    no_host_sync,
    play,
    random_actions,
    state_of,
)

OTHERS = [0, 1, 3]
POISONS = {
    "pose": lambda yard: yard.box.set_pose([nan] * 7, env_ids=2),
    "huge velocity": lambda yard: yard.box.set_linear_velocity([1e30, 0, 0], env_ids=2),
    "joint": lambda yard: yard.crane.set_qvel([inf], joints="swing", env_ids=2),
    "fixed base": lambda yard: yard.crane.set_pose([0, 0, -inf, 1, 0, 0, 0], env_ids=2),
    "control": lambda yard: yard.crane.set_ctrl([nan, 0], env_ids=2),
    "force": lambda yard: yard.box.set_force([0, nan, 0], env_ids=2),
    "divergence": lambda yard: yard.box.set_force([0, 0, 1e38], env_ids=2),
    "action": None,
}


class Exposed(Yard):
    """It would carry a NaN from the physics into a persistent field."""

    def build(self, builder):
        super().build(builder)
        enable_all(builder, self.yard)
        self.highest = builder.add_field("highest", persistent=True)

    def after_substep(self, i):
        self.highest.set(torch.maximum(self.highest.value, self.yard.box.pose.p[:, 2]))


def finish(env):
    """Lets the device catch up, so that the next call hears of its faults."""
    if env.device.type == "cuda":
        torch.cuda.synchronize()


@cache
def never_poisoned(**options):
    """Tests share it, because a seeded reset leaves nothing of the episodes before."""
    return make(Exposed, 4, **options)


@pytest.mark.grid
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("poison", POISONS)
def test_a_poisoned_env_ends_alone_and_resets_as_new(setup, poison, mode):
    options = {"autoreset_mode": mode, "ending": 0, "on_fault": "ignore", **setup}
    env = make(Exposed, 4, **options)
    clean = never_poisoned(**options) if env.device.type == "cpu" else make(Exposed, 4, **options)
    actions = random_actions(env, 6)
    for each in (env, clean):
        each.reset(seed=0)
        each.task.yard.box.set_mass(2.0)
        each.step(actions[0])
    bad = actions[1].clone()
    if poison == "action":
        bad[2, 1] = nan
    else:
        POISONS[poison](env.task.yard)
    result = _, reward, terminated, truncated, info = env.step(bad)

    kind = ss.Fault.ACTION if poison == "action" else ss.Fault.STATE
    assert info["fault"].tolist() == [0, 0, kind, 0] and terminated.tolist() == [0, 0, 1, 0]
    assert reward[2] == 0 and not truncated.any() and (poison != "action" or bad[2, 1].isnan())
    assert all(x.isfinite().all() for x in leaves((result, state_of(env.scene))))
    assert_same_bits(result, clean.step(actions[1]), rows=OTHERS)
    if mode.value == "NextStep":
        result = env.step(actions[2] * torch.tensor([1, 1, nan, 1], device=env.device)[:, None])
        assert_same_bits(result, clean.step(actions[2]), rows=OTHERS)
        assert not result[4]["fault"].any()
    elif mode.value == "Disabled":
        result = env.step(actions[2])
        assert_same_bits(result, clean.step(actions[2]), rows=OTHERS)
        assert result[2][2] and result[4]["fault"][2] == kind
        env.reset(options={"reset_mask": terminated})
    else:
        assert info["_final_info"][2] and info["final_info"]["fault"][2] == kind

    clean.reset(options={"reset_mask": terminated})
    for name in ("lifetime", "highest"):  # persistent
        clean.scene.fields[name].set(env.scene.fields[name].value, mask=terminated)
    assert_same_bits(play(env, actions[3:]), play(clean, actions[3:]))
    assert_same_bits(state_of(env.scene), state_of(clean.scene))


@pytest.mark.parametrize("task", TASKS)
def test_shipped_tasks_survive_nan_in_most_envs(task, physics):
    n = 4096 if physics["device"] == "cuda" else 6
    env, clean = (make(task, n, on_fault="ignore", **physics) for _ in range(2))
    for each in (env, clean):
        each.reset(seed=0)
    for step, action in enumerate(random_actions(env, 6)):
        if step == 2:
            env.scene.qvel[2::2] = nan
        bad = action.clone()
        bad[3::2] = inf if step == 4 else 0
        result = env.step(bad)
        assert all(x.isfinite().all() for x in leaves(result))
        assert_same_bits(result, clean.step(action), rows=[0, 1])
        assert result[4]["fault"].count_nonzero() == (n // 2 - 1) * (step in (2, 4))


class Row(ss.Task):
    """Its boxes overlap until `reset` lays them out, and the origin is its goal."""

    action_space = gym.spaces.Box(-1, 1, ())
    nconmax, njmax = 20, 100

    def build(self, builder):
        builder.add_ground()
        self.boxes = [builder.add_box(f"box{i}", 0.1) for i in range(4)]
        self.wins = builder.add_field("wins", dtype=int, persistent=True)

    def reset(self):
        for i, box in enumerate(self.boxes):
            box.set_pose(ss.Pose([i + 1, 0, 0.099]))

    def act(self, action):
        pass

    def evaluate(self):
        self.wins.set(self.wins.value + (self.boxes[0].pose.p[:, 0] < 0.5))
        return ss.Outcome()

    def observe(self):
        return self.boxes[0].state


@pytest.mark.parametrize("mode", MODES)
def test_failed_envs_take_no_contacts_and_earn_nothing(physics, mode):
    env, clean = (make(Row, 8, autoreset_mode=mode, on_fault="ignore", **physics) for _ in range(2))
    for each in (env, clean):
        each.reset(seed=0)
    for _ in range(3):
        result = env.step([0] + [nan] * 7)
        assert_same_bits(result, clean.step([0] * 8), rows=0)
    assert env.scene.overflows() == {} and not env.task.wins.value.any()


def test_a_nan_from_the_last_substep_hook_does_not_reach_evaluate():
    class Late(Yard):
        def after_substep(self, i):
            self.yard.crane.set_qpos([nan if i else 0], joints="swing", env_ids=0)

    env = make(Late, 2, on_fault="ignore", device="cpu")
    env.reset(seed=0)
    result = env.step(torch.zeros(2, 4))
    assert result[4]["fault"].tolist() == [1, 0] and all(x.isfinite().all() for x in leaves(result))


def test_a_snapshot_holds_a_fault(physics):
    env = make(Yard, 2, autoreset_mode="Disabled", on_fault="ignore", ending=0, **physics)
    env.reset(seed=0)
    healthy = env.snapshot()
    observation = env.step(torch.full((2, 4), nan))[0]
    failed = env.snapshot()
    assert env.restore(healthy)["state"].any()
    assert not env.step(torch.zeros(2, 4))[2].any()
    assert_same_bits(env.restore(failed), observation)
    assert env.step(torch.zeros(2, 4))[2].all()


def test_each_kind_warns_once_and_names_the_envs(physics):
    env = make(Yard, 4, ending=0, **physics)
    env.reset(seed=0, options={"episode": 17})
    bad = torch.zeros(4, 4)
    bad[[1, 3], 0] = nan
    with warnings.catch_warnings(record=True, action="always") as caught:
        for step in range(8):
            if step == 4:
                POISONS["pose"](env.task.yard)
            env.step(bad)
            finish(env)
    first, second = (str(warning.message) for warning in caught)
    assert "action was not finite in env 1 (episode 17), env 3 (episode 17)," in first
    assert "state was not finite in env 2 (episode 17)," in second
    assert caught[0].filename == __file__


def test_on_fault_raise_stops_and_the_env_goes_on(physics):
    env = make(Yard, 4, on_fault="raise", ending=0, **physics)
    env.reset(seed=0)
    for _ in range(2):
        POISONS["joint"](env.task.yard)
        with pytest.raises(RuntimeError, match="state was not finite in env 2"):
            for _ in range(2):
                env.step(torch.zeros(4, 4))
                finish(env)
        assert not env.step(torch.zeros(4, 4))[4]["fault"].any()
    with pytest.raises(ValueError, match="on_fault must be one of 'warn', 'raise', 'ignore'"):
        make(Yard, 1, on_fault="stop")


@pytest.mark.cuda
@pytest.mark.parametrize("graph", [True, False])
def test_a_fault_is_heard_of_without_a_sync_and_at_the_latest_on_closing(graph):
    env = make(Yard, 4, device="cuda", graph=graph)
    env.reset(seed=0)
    bad = torch.full((4, 4), nan, device="cuda")
    with pytest.warns(RuntimeWarning, match="action was not finite"):
        with no_host_sync():
            torch.cuda._sleep(2_000_000_000)
            env.step(bad)
            assert not torch.cuda.current_stream().query()
        env.close()


def test_the_names_of_faults_are_refused_for_a_tasks_own_use():
    class Option(Yard):
        def __init__(self, on_fault="limp"):
            super().__init__()

    class Entry(Yard):
        def evaluate(self):
            return ss.Outcome(info={"fault": self.steps.value})

    with pytest.raises(TypeError, match="Option has a parameter on_fault.*rename"):
        make(Option, 2, device="cpu")
    with pytest.raises(ValueError, match="cannot have the key 'fault'.*rename"):
        make(Entry, 2, device="cpu")


def test_a_task_keeps_its_infinities():
    class Own(Yard):
        def build(self, builder):
            super().build(builder)
            self.best = builder.add_field("best", default=inf)

        def observe(self):
            return self.best.value

    env = make(Own, 2, device="cpu")
    env.reset(seed=0)
    with pytest.warns(RuntimeWarning, match="action"):
        observation, *_, info = env.step([[0] * 4, [nan] * 4])
    assert observation.tolist() == [inf, 0] and info["fault"].tolist() == [0, 2]
