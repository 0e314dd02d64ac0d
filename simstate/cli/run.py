"""`simstate run`: steps a task with seeded random actions, and reports on the run."""

import hashlib
import time
from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch
from tqdm import trange

from simstate.cli.progress import kernel_progress
from simstate.cli.tasks import find_task
from simstate.compute.options import whole_number
from simstate.engines.choice import resolve_engine
from simstate.random.cursor import resolve_seed
from simstate.random.generator import Random
from simstate.vector.env import TaskVectorEnv
from simstate.vector.results import map_tensors


def run(
    task_id: str,
    num_envs: int,
    steps: int,
    seed: int,
    device: str | None,
    backend: str | None,
    engine: str | None,
) -> None:
    task_id = find_task(task_id)
    whole_number("--num-envs", num_envs)
    whole_number("--steps", steps)
    resolve_seed(seed)
    engine, where = resolve_engine(engine, device)

    with kernel_progress():
        options: dict[str, Any] = {"device": where, "backend": backend, "engine": engine}
        env = cast(TaskVectorEnv, gym.make_vec(task_id, num_envs, **options))
        rng = Random(seed, num_envs, device=where, backend=backend)
        env.reset(seed=seed)
        env.step(_random_actions(rng, env.single_action_space))  # keeps compiling out of the rate

    env.reset(seed=seed)
    returns = torch.zeros(num_envs, dtype=torch.float32, device=where)
    start = time.perf_counter()
    for step in trange(steps, desc="stepping", unit="step"):
        rng.seek(step=torch.full((), step, device=where))
        observation, reward, *_ = env.step(_random_actions(rng, env.single_action_space))
        returns += reward
    mean_reward = returns.mean().item() / steps  # waits for the device
    seconds = time.perf_counter() - start

    scene = env.scene
    scene.check()
    graph = ", one graph a step" if env.graph else ""
    print(f"task: {task_id}, {num_envs} envs, {steps} steps, seed {seed}")
    print(f"device: {where}, engine {scene.engine}, backend {scene.backend}{graph}")
    print(f"rate: {num_envs * steps / seconds:,.0f} env steps a second")
    print(f"episodes: {int(env.episode.sum()) + num_envs} started, mean reward {mean_reward:.3f}")
    print(f"guarantee: {scene.guarantee.name} ({scene.guarantee_reason})")
    print(f"capacity overflow: {_describe_overflows(scene.overflows())}")
    print(f"state hash: {_state_hash(env, observation, returns)}")
    env.close()


def _random_actions(rng: Random, space: Any) -> torch.Tensor:
    """Uniform over the space. An open end of a Box is cut off 1 beyond zero or the other end."""
    if not isinstance(space, gym.spaces.Box):
        start = getattr(space, "start", 0)
        binary = isinstance(space, gym.spaces.MultiBinary)
        count = 2 if binary else space.nvec if hasattr(space, "nvec") else space.n
        return rng.integers("action", start, start + count, shape=space.shape)
    low = np.where(space.bounded_below, space.low, np.minimum(space.high, 0) - 1)
    high = np.where(space.bounded_above, space.high, np.maximum(space.low, 0) + 1)
    if low.dtype.kind == "f":
        return rng.uniform("action", low, high)
    return rng.integers("action", low, high.astype(np.int64) + 1)


def _describe_overflows(overflows: dict[str, list[int]]) -> str:
    if not overflows:
        return "none"
    found = (f"{name} in {len(envs)} envs, first {envs[0]}" for name, envs in overflows.items())
    return f"{'; '.join(found)}. The guarantee is void: raise {' and '.join(overflows)}"


def _state_hash(env: TaskVectorEnv, observation: Any, returns: torch.Tensor) -> str:
    """SHA-256 of the final state, and of the reward that each env collected on the way."""
    scene = env.scene
    state = (scene.rigid_body_state, scene.qpos, scene.qvel, scene.ctrl)
    fields = tuple(field.value for field in scene.fields.values())
    everything = (state, fields, env.episode, env.episode_step, observation, returns)
    digest = hashlib.sha256()
    map_tensors(lambda tensor: digest.update(tensor.cpu().numpy().tobytes()), everything)
    return digest.hexdigest()
