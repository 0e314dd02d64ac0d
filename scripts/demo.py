"""Steps a batch of each shipped task, then replays one of its envs alone and compares the bits."""

import time
from itertools import islice
from typing import Any

import gymnasium as gym
import torch
import warp as wp

import simstate as ss
import simstate_envs
from simstate.vector.actions import random_steps

TASKS = [f"simstate/{name}-v0" for name in simstate_envs.__all__ if name[0].isupper()]
SEED = 7
STEPS = 250


def draw_actions(env: Any, first_id: int) -> list[Any]:
    """Draw each env's actions for its global id. `first_id` is that of the batch's first env."""
    rng = ss.Random(SEED, env.num_envs, device=env.device, env_offset=first_id)
    return list(islice(random_steps(rng, env.single_action_space, limit=1), STEPS))


def play(env: Any, actions: list[Any], position: int) -> torch.Tensor:
    """Step a batch, and return the observations of the env at a position in it."""
    env.reset(seed=SEED)
    rows = []
    for action in actions:
        observation = env.step(action)[0]
        groups = observation.values() if isinstance(observation, dict) else [observation]
        rows.append(torch.cat([group[position] for group in groups]))
    return torch.stack(rows).cpu()


def show(task: str, num_envs: int, watched: int) -> bool:
    """Print a task's speed, and return whether env `watched` gives the same bits alone."""
    batch: Any = gym.make(task, num_envs=num_envs)
    actions = draw_actions(batch, 0)
    start = time.perf_counter()
    in_batch = play(batch, actions, watched)
    rate = num_envs * STEPS / (time.perf_counter() - start)
    episodes = int(batch.episode.sum()) + num_envs
    print(f"\n{task}: {num_envs:,} envs on {batch.device}, {STEPS} steps of random actions")
    print(f"  {episodes:,} episodes, {rate:,.0f} env steps a second")

    one = gym.make(task, num_envs=1, env_offset=watched)
    alone = play(one, draw_actions(one, watched), 0)
    same = torch.equal(alone.view(torch.int32), in_batch.view(torch.int32))
    print(f"  env {watched} replayed alone: {'the same bits at every step' if same else 'DIFFERS'}")
    return same


def main() -> None:
    """Show every shipped task, and exit with 1 if a replay differs."""
    wp.config.log_level = wp.LOG_WARNING
    num_envs, watched = (4096, 1234) if torch.cuda.is_available() else (128, 123)
    results = [show(task, num_envs, watched) for task in TASKS]
    raise SystemExit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
