"""An episode depends on its seed, global id, episode number and actions, and on nothing else."""

import pytest
import torch

from helpers import TASKS, assert_same_bits, deterministic, leaves, make, random_actions


def trajectory(task, num_envs, steps, *, seed=7, env_offset=0, **options):
    """`(num_envs, steps, n)`: the bits of all that each step returned, and of every body."""
    env = make(task, num_envs, env_offset=env_offset, **options)
    env.reset(seed=seed)
    bodies, rows = env.scene.rigid_body_state.view(num_envs, -1), []
    for action in random_actions(env, steps, env_offset):
        parts = (*leaves(env.step(action)), bodies, env.episode)
        rows.append(torch.cat([part.reshape(num_envs, -1).float() for part in parts], dim=1))
    result = torch.stack(rows, dim=1)
    assert result.isfinite().all()
    assert num_envs == 1 or (env.episode > 0).float().mean() > 0.9
    assert env.scene.guarantee.name == "BATCH_INVARIANT" and env.scene.overflows() == {}
    assert env.graph == (env.device.type == "cuda" and options.get("graph", True))
    env.close()
    return result.view(torch.int32)


def assert_no_env_differs(actual, expected):
    differs = (actual != expected).any(dim=2)
    assert not differs.any(), (
        f"{differs.any(dim=1).sum()} envs differ, first at step {differs.any(dim=0).int().argmax()}"
    )


def check_the_promise(task, num_envs, steps, alone, **options):
    batch = trajectory(task, num_envs, steps, **options)
    for env in alone:
        replay = trajectory(task, 1, steps, env_offset=env, **options)
        assert_no_env_differs(replay, batch[env : env + 1])
    for change in ({}, {"backend": "torch"}, {"graph": False}):
        assert_no_env_differs(trajectory(task, num_envs, steps, **options, **change), batch)
    with deterministic():
        assert_no_env_differs(trajectory(task, num_envs, steps, **options), batch)
    other_seed = trajectory(task, num_envs, steps, seed=8, **options)
    assert (other_seed != batch).any(dim=2).any(dim=1).all()


@pytest.mark.cuda
@pytest.mark.parametrize("task", TASKS)
def test_any_env_of_4096_replays_alone(task):
    check_the_promise(task, 4096, 1000, alone=(0, 1234, 4095), device="cuda")


@pytest.mark.parametrize("task", [*TASKS, "tests/Yard-v0"])
def test_any_env_of_a_small_batch_replays_alone(task, physics):
    options = {"episode_length": 30, "stagger": True, "autoreset_mode": "SameStep", **physics}
    check_the_promise(task, 19, 60, alone=(0, 7, 18), **options)


@pytest.mark.parametrize("task", TASKS)
def test_two_shards_equal_one_batch(task, physics):
    options = {"steps": 12, "episode_length": 8, **physics}
    shards = [trajectory(task, 3, env_offset=offset, **options) for offset in (0, 3)]
    assert_same_bits(torch.cat(shards), trajectory(task, 6, **options))
