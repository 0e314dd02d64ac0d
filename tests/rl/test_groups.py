"""Which groups of an observation an actor and a critic see."""

import pytest
import torch

import clock
import simstate.rl
from helpers import make
from learning import CARTPOLE, same_step
from simstate.rl.groups import select_groups
from simstate_envs import Cartpole

NESTED = ["critic/ground", "critic/mass"]


def groups_of(keys=("policy", "critic", "critics", "goal"), **attributes):
    def observe(task):
        x = task.cartpole.qpos
        return {key: {"mass": x, "ground": x} if key == "critic" else x for key in keys}

    task = type("Grouped", (Cartpole,), {"observe": observe, **attributes})
    return simstate.rl.RslRlEnv(make(task, 2, device="cpu", autoreset_mode="SameStep")).obs_groups


def test_the_group_named_critic_goes_to_the_critic_alone():
    public = ["critics", "goal", "policy"]
    assert groups_of() == {"actor": public, "critic": NESTED + public}
    lone = simstate.rl.RslRlEnv(same_step(CARTPOLE, 2)).obs_groups
    assert lone == {"actor": ["policy"], "critic": ["policy"]}


def test_a_task_says_otherwise_in_its_own_order():
    groups = groups_of(actor_groups=("policy", "critic/mass"), critic_groups=["goal", "critic"])
    assert groups == {"actor": ["policy", "critic/mass"], "critic": ["goal", *NESTED]}


@pytest.mark.parametrize(
    ("attributes", "error", "message"),
    [
        ({"actor_groups": "policy"}, TypeError, r"Grouped.actor_groups must be a tuple of names"),
        ({"critic_groups": ("gaol",)}, ValueError, r"names 'gaol', but .* has the groups .*'goal'"),
        ({"critic_groups": ()}, ValueError, "the critic would see nothing"),
        ({"keys": ["critic"]}, ValueError, "the actor would see nothing; set Grouped.actor_groups"),
    ],
)
def test_bad_groups_are_named(attributes, error, message):
    with pytest.raises(error, match=message):
        groups_of(**attributes)


def test_selected_groups_keep_their_nesting():
    observation = {"a": {"b": 1, "c": 2}, "d": {"e": 3}, "a/b": 4}
    assert select_groups(observation, ["a/c", "a/b_"]) == {"a": {"c": 2}, "a/b": 4}


def test_stable_baselines3_gets_the_actors_groups_alone():
    env = simstate.rl.Sb3Env(same_step("tests/WatchedClock-v0", clock.NUM_ENVS))
    assert list(env.observation_space) == list(env.reset()) == ["counts"]
    for _ in range(2):
        observation, _, _, infos = env.step(torch.zeros(clock.NUM_ENVS, 1).numpy())
    assert list(observation) == list(infos[0]["terminal_observation"]) == ["counts"]
