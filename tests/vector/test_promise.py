"""An episode depends on its seed, global id, episode number and actions, and on nothing else."""

import mujoco
import pytest
import torch

import simstate as ss
from helpers import TASKS, assert_same_bits
from promise import check_the_promise, trajectory
from simstate_envs import Ant


@pytest.mark.cuda
@pytest.mark.parametrize("task", TASKS)
def test_any_env_of_4096_replays_alone(task):
    check_the_promise(task, 4096, 1000, alone=(0, 1234, 4095), device="cuda")


class VariedAnt(Ant):
    """Under other solver options, or among balls that add 6 degrees of freedom each."""

    nconmax = njmax = None

    def __init__(self, integrator="implicitfast", balls=0, elliptic=False):
        super().__init__(integrator)
        self.balls, self.elliptic = balls, elliptic

    def build(self, builder):
        super().build(builder)
        if self.elliptic:
            builder.option.cone = mujoco.mjtCone.mjCONE_ELLIPTIC
        for i in range(self.balls):
            builder.add_sphere(f"ball{i}", 0.1, mass=0.2, pose=ss.Pose([0.25 * i - 0.5, 0.4, 0.1]))


@pytest.mark.cuda
@pytest.mark.parametrize(
    "variation", [{"integrator": "rk4"}, {"balls": 5}, {"balls": 3, "elliptic": True}], ids=str
)
def test_the_promise_holds_near_the_limits_of_the_guarantee(variation):
    options = {"device": "cuda", "episode_length": 60, **variation}
    check_the_promise(VariedAnt, 4096, 100, alone=(0, 1234, 4095), **options)


@pytest.mark.grid
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("task", [*TASKS, "tests/Yard-v0"])
def test_any_env_of_a_small_batch_replays_alone(task, mode, physics):
    length, steps = (30, 36) if physics["device"] == "cuda" else (16, 20)
    options = {"episode_length": length, "stagger": True, "autoreset_mode": mode, **physics}
    check_the_promise(task, 19, steps, alone=(0, 7, 18), **options)


@pytest.mark.parametrize("task", TASKS)
def test_two_shards_equal_one_batch(task, physics):
    options = {"steps": 12, "episode_length": 8, **physics}
    shards = [trajectory(task, 3, env_offset=offset, **options) for offset in (0, 3)]
    assert_same_bits(torch.cat(shards), trajectory(task, 6, **options))
