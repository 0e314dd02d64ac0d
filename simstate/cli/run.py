"""`simstate run`: steps a task with seeded random actions, and reports on the run."""

import hashlib
import time
from typing import Any, cast

import gymnasium as gym
import torch
from tqdm import trange

from simstate.compute.options import whole_number
from simstate.console.video import VideoClip
from simstate.engines.choice import resolve_engine
from simstate.random.counters import resolve_seed
from simstate.random.generator import Random
from simstate.rendering.video import check_video_path
from simstate.scene.scene import Scene
from simstate.vector.discovery import find_task
from simstate.vector.env import TaskVectorEnv
from simstate.vector.results import map_tensors
from simstate.vector.spaces import random_actions


def run(
    task_id: str,
    num_envs: int,
    steps: int,
    seed: int,
    device: str | None,
    backend: str | None,
    engine: str | None,
    video: str | None,
    video_envs: int,
) -> None:
    task_id = find_task(task_id)
    whole_number("--num-envs", num_envs)
    whole_number("--steps", steps)
    whole_number("--video-envs", video_envs)
    resolve_seed(seed)
    if video is not None:
        check_video_path(video)
    engine, where = resolve_engine(engine, device)

    options: dict[str, Any] = {"device": where, "backend": backend, "engine": engine}
    env = cast(TaskVectorEnv, gym.make_vec(task_id, num_envs, **options).unwrapped)
    rng = Random(seed, num_envs, device=where, backend=backend)
    env.reset(seed=seed)
    env.step(random_actions(rng, env.single_action_space))  # keeps compiling out of the rate

    env.reset(seed=seed)
    film = VideoClip(env, video, video_envs)
    film.add_frame()
    returns = torch.zeros(num_envs, dtype=torch.float32, device=where)
    start = time.perf_counter()
    for step in trange(steps, desc="stepping", unit="step"):
        rng.seek(step=torch.full((), step, device=where))
        observation, reward, *_ = env.step(random_actions(rng, env.single_action_space))
        returns += reward
        film.add_frame()
    mean_reward = returns.mean().item() / steps  # waits for the device
    seconds = time.perf_counter() - start

    scene = env.scene
    scene.check()
    film.write()
    graph = ", one graph a step" if env.graph else ""
    print(f"task: {task_id}, {num_envs} envs, {steps} steps, seed {seed}")
    print(f"device: {where}, engine {scene.engine}, backend {scene.backend}{graph}")
    print(f"rate: {num_envs * steps / seconds:,.0f} env steps a second")
    print(f"episodes: {int(env.episode.sum()) + num_envs} started, mean reward {mean_reward:.3f}")
    print(f"guarantee: {scene.guarantee.name} ({scene.guarantee_reason})")
    print(f"capacity overflow: {_describe_overflows(scene)}")
    print(f"state hash: {_state_hash(env, observation, returns)}")
    env.close()


def _describe_overflows(scene: Scene) -> str:
    describe = scene.simulation.engine.overflows.describe
    overflows = scene.overflows().items()
    found = (describe(name, f"{len(envs)} envs, first {envs[0]}") for name, envs in overflows)
    return "; ".join(found) or "none"


def _state_hash(env: TaskVectorEnv, observation: Any, returns: torch.Tensor) -> str:
    """SHA-256 of the final state, and of the reward that each env collected on the way."""
    scene = env.scene
    state = (scene.rigid_body_state, scene.qpos, scene.qvel, scene.ctrl)
    fields = tuple(field.value for field in scene.fields.values())
    everything = (state, fields, env.episode, env.episode_step, observation, returns)
    digest = hashlib.sha256()
    map_tensors(lambda tensor: digest.update(tensor.cpu().numpy().tobytes()), everything)
    return digest.hexdigest()
