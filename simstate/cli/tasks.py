"""The commands `list`, `run` and `verify`, which work on registered tasks."""

import hashlib
import inspect
import time
from collections.abc import Sequence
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
from simstate.storage.text import format_table
from simstate.vector.actions import random_actions, random_steps
from simstate.vector.discovery import find_task, registered_tasks
from simstate.vector.env import TaskVectorEnv
from simstate.vector.results import map_tensors
from simstate.verification.checks import verify


def list_tasks(modules: Sequence[str]) -> None:
    """Import `modules`, and print each task's id beside the first line of its docstring."""
    tasks = registered_tasks(modules).items()
    docs = [(task_id, inspect.cleandoc(task.__doc__ or "")) for task_id, task in tasks]
    print(format_table([(task_id, doc.partition("\n")[0]) for task_id, doc in docs]))


def verify_task(task_id: str, options: list[tuple[str, Any]], **flags: Any) -> int:
    """Verify a task or a model, print the report, and return 1 if a check failed."""
    stated = {name: value for name, value in flags.items() if value is not None}
    report = verify(task_id, **stated | dict(options))
    print(report)
    return 0 if report.ok else 1


def run_task(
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
    """Step a task with seeded random actions, and print its rate, guarantee and state hash."""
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
    clip = VideoClip(env, video, video_envs)
    clip.add_frame()
    returns = torch.zeros(num_envs, dtype=torch.float32, device=where)
    start = time.perf_counter()
    actions = random_steps(rng, env.single_action_space)
    for _ in trange(steps, desc="stepping", unit="step"):
        observation, reward, *_ = env.step(next(actions))
        returns += reward
        clip.add_frame()
    mean_reward = returns.mean().item() / steps  # waits for the device
    seconds = time.perf_counter() - start

    scene = env.scene
    scene.check()
    clip.write()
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
    """Say which capacities overflowed and in how many envs, or else "none"."""
    describe = scene.simulation.engine.overflows.describe
    overflows = scene.overflows().items()
    found = (describe(name, f"{len(envs)} envs, first {envs[0]}") for name, envs in overflows)
    return "; ".join(found) or "none"


def _state_hash(env: TaskVectorEnv, observation: Any, returns: torch.Tensor) -> str:
    """Return the SHA-256 of the final state, and of the reward that each env collected."""
    scene = env.scene
    state = (scene.rigid_body_state, scene.qpos, scene.qvel, scene.ctrl)
    fields = tuple(field.value for field in scene.fields.values())
    everything = (state, fields, env.episode, env.episode_step, observation, returns)
    digest = hashlib.sha256()
    map_tensors(lambda tensor: digest.update(tensor.cpu().numpy().tobytes()), everything)
    return digest.hexdigest()
