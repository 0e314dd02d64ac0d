"""Checks the arguments of an evaluation, makes its env, and remarks on its results."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any

import gymnasium as gym
import torch
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from simstate.compute.options import flag, whole_number
from simstate.console.video import VideoClip
from simstate.engines.choice import resolve_engine
from simstate.engines.guarantee import Guarantee
from simstate.evaluation.options import EpisodeOptions
from simstate.evaluation.player import Player
from simstate.evaluation.policy import BlockPolicy, Policy, has_memory
from simstate.evaluation.report import Evaluation
from simstate.random.counters import COUNTER_LIMIT, resolve_seed
from simstate.rendering.video import check_video_path
from simstate.storage.files import PathLike
from simstate.structs.names import list_briefly
from simstate.vector.discovery import find_task
from simstate.vector.env import TaskVectorEnv
from simstate.vector.faults import Fault

NUM_ENVS = 64
# The rows in a call of the policy. A CPU pays for each row, and a GPU for each call.
POLICY_BATCH = {"cpu": 64, "cuda": 1024}


def evaluate(
    task: str | VectorEnv[Any, Any, Any],
    policy: Policy,
    episodes: int = 100,
    seed: int | None = 0,
    num_envs: int | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    policy_batch: int | None = None,
    video: PathLike | None = None,
    progress: bool = True,
    **env_options: Any,
) -> Evaluation:
    """Play a number of episodes, each once and to its end, and report their statistics.

    Episode `i` is the first episode of the env with the global id `env_offset + i`. Its numbers
    have the same bits for any `num_envs` and any `episodes`, because the policy always gets it in
    the same row of a batch of `policy_batch` rows.

    Args:
        task: A task's registered id or `module:Id`. Or a vector env that gives tensors, with any
            wrappers, which afterwards is back in the state that it had.
        policy: A function from observations, of shape `(policy_batch, ...)` or a dict of such, to
            as many actions; or a model of rsl-rl, as from `load_policy`. If it has memory, it needs
            a method `reset()`. It may draw from the global generators of torch, NumPy and Python.
        episodes: The number of episodes.
        seed: The seed of the episodes and of the policy's draws. `None` takes one from the
            operating system.
        num_envs: The most episodes to play at once. By default it is 64, or the given env's.
        options: Options for `reset`. Each has a row for every episode, or one for all.
        policy_batch: The number of rows in each call of the policy, on which the bits do depend.
            By default it is 64 on a CPU and 1,024 on a GPU.
        video: An .mp4 or .gif file, into which to film the first episode.
        progress: Whether to show a progress bar.
        **env_options: With an id, the options of its env and its own, such as `device`,
            `episode_length` or `env_offset`.

    Returns:
        An `Evaluation`, with a row for each episode, and means with confidence intervals.
    """
    if not callable(policy):
        raise TypeError(f"policy must be a function from observations to actions, got {policy!r}")
    episodes = whole_number("episodes", episodes, below=COUNTER_LIMIT)
    seed = resolve_seed(seed)
    progress = flag("progress", progress)
    if num_envs is not None:
        num_envs = whole_number("num_envs", num_envs)
    if policy_batch is not None:
        policy_batch = whole_number("policy_batch", policy_batch)
    if video is not None:
        check_video_path(video)

    with ExitStack() as stack:
        if isinstance(task, str):
            size = min(num_envs or NUM_ENVS, episodes)
            env = stack.enter_context(closing(_make(task, size, policy, policy_batch, env_options)))
        else:
            env = _given(task, num_envs, policy_batch, env_options)
            with suppress(ResetNeeded):  # so that its seeds, episodes and curriculum go on
                stack.callback(
                    getattr(env, "restore", env.unwrapped.restore), env.unwrapped.snapshot()
                )
        clip = None if video is None else VideoClip(env.unwrapped, str(video))
        report = evaluate_env(env, policy, episodes, seed, options, policy_batch, progress, clip)
        if clip is not None:
            clip.write()
    return report


def evaluate_env(
    env: Any,
    policy: Policy,
    episodes: int,
    seed: int,
    options: Mapping[str, Any] | None = None,
    policy_batch: int | None = None,
    progress: bool = True,
    clip: VideoClip | None = None,
    frames: int | None = None,
    cut_at: int | None = None,
) -> Evaluation:
    """Do the work of `evaluate` for an env that exists, and arguments that were checked.

    `clip` gets `frames` steps of the first batch, or by default those of the first episode.
    `cut_at` is the step at which to score the episodes that have no time limit.
    """
    core: TaskVectorEnv = env.unwrapped
    core.runner.check_usable("evaluate")
    spec = core.runner.spec
    if spec.options.get("stagger"):
        raise ValueError("stagger=True cuts episodes short, and evaluate plays each to its end")
    offset = core.runner.episodes.counters.env_offset
    whole_number("episodes", episodes, below=COUNTER_LIMIT - offset + 1)
    notes = list(_doubts(env))
    for note in notes:
        warnings.warn(note, RuntimeWarning, stacklevel=3)

    width = policy_batch or POLICY_BATCH[core.device.type]
    blocks = BlockPolicy(policy, env.single_action_space, width, seed, core.device)
    ids = range(offset, offset + episodes)
    player = Player(env, blocks, ids, seed, EpisodeOptions(options, episodes, core), cut_at)
    with player.playing():
        statistics, faults = player.play(progress)
        if clip is not None:
            player.film(clip, frames or int(statistics["length"][0]))
    if faults.any():
        notes.append(_describe_faults(faults, ids))
        if core.runner.reporter.on_fault == "raise":
            raise RuntimeError(notes[-1])
        if core.runner.reporter.on_fault == "warn":
            warnings.warn(notes[-1], RuntimeWarning, stacklevel=3)
    return Evaluation(spec.id or spec.task_class.__name__, seed, offset, width, statistics, notes)


def _make(
    task: str, num_envs: int, policy: Policy, policy_batch: int | None, options: dict[str, Any]
) -> Any:
    """Make an env for whole episodes, whatever the task was registered with."""
    spec = gym.spec(find_task(task))
    if has_memory(policy):  # which holds one call's rows, so that further envs would be idle
        merged = spec.kwargs | options
        _, device = resolve_engine(merged.get("engine"), merged.get("device"))
        num_envs = min(num_envs, policy_batch or POLICY_BATCH[device.type])
    # With this mode the policy never gets the zeros that an env shows after a fault.
    usual: dict[str, Any] = {"autoreset_mode": AutoresetMode.SAME_STEP, "stagger": False}
    env = gym.make_vec(spec.id, num_envs, **(usual | options))
    return env if "output" in options else env.unwrapped


def _given(
    env: Any, num_envs: int | None, policy_batch: int | None, options: Mapping[str, Any]
) -> Any:
    """Return a user's env, or raise if it is none or other arguments contradict it."""
    if not (isinstance(env, VectorEnv) and isinstance(env.unwrapped, TaskVectorEnv)):
        raise TypeError(
            "evaluate takes the id that a task is registered under, or a simstate vector env as "
            f"from gym.make_vec(id, num_envs); got {env!r}"
        )
    if names := [*options, *([] if num_envs in (None, env.num_envs) else ["num_envs"])]:
        raise TypeError(
            f"evaluate cannot change {', '.join(names)} of an env that is already made; pass that "
            "to gym.make_vec, or give evaluate the task's id"
        )
    offset = env.unwrapped.runner.episodes.counters.env_offset
    if policy_batch == env.num_envs and offset % env.num_envs:
        raise ValueError(
            f"the policy's row i would not be env i, because rows follow the global ids, and "
            f"env_offset={offset} is no multiple of policy_batch={policy_batch}; change either"
        )
    return env


def _doubts(env: Any) -> Iterator[str]:
    """Yield a sentence for each thing in an env that lets its episodes depend on their batch."""
    scene = env.unwrapped.scene
    if scene.guarantee is not Guarantee.BATCH_INVARIANT:
        yield (
            f"The numbers may depend on num_envs, because the scene's guarantee is "
            f"{scene.guarantee.name} ({scene.guarantee_reason})."
        )
    while env is not env.unwrapped:
        if vars(env).get("update_running_mean") or vars(env).get("_update_running_mean"):
            yield (
                f"The numbers depend on num_envs, because {type(env).__name__} learns from the "
                "batch; set its update_running_mean to False."
            )
        env = env.env


def _describe_faults(faults: Tensor, ids: range) -> str:
    """Say which episodes each kind of fault has ended."""
    found = []
    for kind in Fault:
        if rows := torch.nonzero(faults & int(kind))[:, 0].tolist():
            where = list_briefly([str(ids[row]) for row in rows])
            found.append(f"Fault.{kind.name} at env_offset {where}")
    return (
        f"A fault ended {int(faults.count_nonzero())} of {len(ids)} episodes, which count with "
        f"what they had earned until then: {'; '.join(found)}."
    )
