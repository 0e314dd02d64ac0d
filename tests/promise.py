"""Checks that each env of a batch repeats alone, and under every backend."""

import torch

from helpers import deterministic, leaves, make, random_actions

BRIEF = 2  # steps, in which few episodes end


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
    assert num_envs == 1 or steps == BRIEF or (env.episode > 0).float().mean() > 0.9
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
    # On a CPU each of the other runs shows that the batch repeats.
    on_gpu = options["device"] == "cuda"
    repeats = [{}, {"graph": False}] if on_gpu else []
    for change in ({"backend": "torch"}, *repeats):
        assert_no_env_differs(trajectory(task, num_envs, steps, **options, **change), batch)
    with deterministic():
        assert_no_env_differs(trajectory(task, num_envs, steps, **options), batch)
    other_seed = trajectory(task, num_envs, steps if on_gpu else BRIEF, seed=8, **options)
    assert (other_seed != batch[:, : other_seed.shape[1]]).any(dim=2).any(dim=1).all()
