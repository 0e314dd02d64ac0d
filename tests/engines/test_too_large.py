"""A batch that does not fit its device gets an error that says what did not fit."""

import pytest
import torch

import simstate as ss
from helpers import Yard, add_yard, make

HUGE = 2**45  # floats: more than any address space


def test_a_batch_beyond_the_device_is_refused_before_it_is_allocated(physics):
    builder = ss.SceneBuilder(timestep=0.005)
    yard = add_yard(builder)
    with pytest.raises(MemoryError, match=r"2,000,000,000 envs do not fit on .*GiB for bodies"):
        builder.build(2 * 10**9, **physics)
    with pytest.raises(torch.OutOfMemoryError, match="2,000,000,000 envs do not fit"):
        make(Yard, 2 * 10**9, **physics)
    builder.build(2, **physics).step()
    assert (yard.crawler.linear_velocity[:, 2] < 0).all()


def test_the_largest_need_comes_first_with_its_option(device):
    with pytest.raises(MemoryError, match=r"at least \S+ GiB for contacts \(nconmax=10000000\)"):
        make(Yard, 10_000, device=device, engine="mujoco_warp", nconmax=10**7)


def test_an_allocation_that_fails_is_named(device):
    class Greedy(Yard):
        def observe(self):
            return torch.empty(self.num_envs, HUGE, device=self.device)

    with pytest.raises(MemoryError, match="4 envs do not fit.*no room for the task's tensors"):
        make(Greedy, 4, device=device)


def test_fields_count(device):
    builder = ss.SceneBuilder()
    builder.add_field("map", shape=2**22, dtype=torch.float64)
    with pytest.raises(
        MemoryError, match="100,000 envs do not fit.*at least 3,125.0 GiB for fields"
    ):
        builder.build(100_000, device=device, nconmax=1, njmax=1)


def test_a_tasks_own_error_is_left_alone():
    class Unlucky(Yard):
        def reset(self):
            raise RuntimeError("failed to allocate a seat")

    with pytest.raises(RuntimeError, match="^failed to allocate a seat$"):
        make(Unlucky, 1, device="cpu")
