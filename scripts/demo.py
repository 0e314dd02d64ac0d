"""Steps a batch of each shipped task, then replays one of its envs alone and compares the bits."""

import time
from typing import Any

import gymnasium as gym
import torch
import warp as wp

import simstate as ss
import simstate_envs

TASKS = [f"simstate/{name}-v0" for name in simstate_envs.__all__ if name[0].isupper()]
SEED = 7
STEPS = 250


def play(env: Any, first_id: int, watched: int) -> torch.Tensor:
    """Step a batch, and return the observations of the env with the global id `watched`.

    Each env's actions are drawn for its global id. `first_id` is that of the batch's first env.
    """
    rng = ss.Random(SEED, env.num_envs, device=env.device, env_offset=first_id)
    space = env.single_action_space
    is_dict = isinstance(space, gym.spaces.Dict)
    boxes = space.items() if is_dict else [("action", space)]
    draws = {name: rng.uniform(name, -1, 1, shape=(STEPS, *box.shape)) for name, box in boxes}
    env.reset(seed=SEED)
    rows = []
    for step in range(STEPS):
        action = {name: draw[:, step] for name, draw in draws.items()}
        observation = env.step(action if is_dict else action["action"])[0]
        groups = observation.values() if isinstance(observation, dict) else [observation]
        rows.append(torch.cat([group[watched - first_id] for group in groups]))
    return torch.stack(rows).cpu()


def show(task: str, num_envs: int, watched: int) -> bool:
    """Print a task's speed, and return whether env `watched` gives the same bits alone."""
    batch: Any = gym.make(task, num_envs=num_envs)
    start = time.perf_counter()
    in_batch = play(batch, 0, watched)
    rate = num_envs * STEPS / (time.perf_counter() - start)
    episodes = int(batch.episode.sum()) + num_envs
    print(f"\n{task}: {num_envs:,} envs on {batch.device}, {STEPS} steps of random actions")
    print(f"  {episodes:,} episodes, {rate:,.0f} env steps a second")

    alone = play(gym.make(task, num_envs=1, env_offset=watched), watched, watched)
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
