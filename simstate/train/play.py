"""Evaluates a trained policy for `--play`, beside a baseline of zero actions."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tqdm import trange

from simstate.console.video import VideoClip
from simstate.storage.files import write_file
from simstate.storage.text import format_table
from simstate.train.checkpoint import weights_hash
from simstate.train.flags import VIDEO_STEPS
from simstate.train.folder import Folder, to_json
from simstate.train.plan import build_learner, play_plan
from simstate.train.ranks import Ranks
from simstate.train.run import Script

_UNLIMITED_STEPS = 1000  # where episodes have no limit, they are judged after this many


def play(script: Script, flags: Namespace, ranks: Ranks) -> None:
    """Score a run's policy on one new episode in each env, and write the scores and a video."""
    folder = Folder(flags.out)
    checkpoint = folder.load()
    plan = play_plan(script, flags, ranks, checkpoint.plan)
    _, env, algorithm, _ = build_learner(script, plan, ranks, flags, checkpoint)
    algorithm.load(checkpoint.learner, {"actor": True}, strict=True)
    algorithm.eval_mode()

    video_steps = VIDEO_STEPS if flags.video_steps is None else flags.video_steps
    video_path = str(folder.video) if video_steps else None
    clip = VideoClip(env.batch.core, video_path, flags.video_envs or 1)
    zeros = torch.zeros(env.num_envs, env.num_actions, device=env.device)
    with torch.inference_mode():
        scores = {
            "policy": _score(env, plan.seed, algorithm.get_policy(), clip, video_steps),
            "zero actions": _score(env, plan.seed, lambda _: zeros, clip, 0),
        }
    digest = weights_hash(checkpoint.learner)
    iterations = len(checkpoint.curve)
    metadata = {
        "seed": plan.seed,
        "episodes": plan.num_envs,
        "options": plan.options,
        "iterations_done": iterations,
        "weights_sha256": digest,
    }
    print(f"task: {plan.task} after {iterations} iterations")
    print(f"means of {plan.num_envs} episodes of seed {plan.seed}:")
    rows = [[name, *(f"{x[name]:.5g}" for x in scores.values())] for name in scores["policy"]]
    print(format_table([["", *scores], *rows]))

    # Playing takes no lock, so that it can go on beside training.
    check_run = partial(folder.check_holds, checkpoint)
    write_file(folder.evaluation, to_json(metadata | scores), check_run)
    clip.write(check_run)
    env.close()
    print(f"weights sha256: {digest}")


def _score(
    env: Any, seed: int, policy: Callable[[Any], torch.Tensor], clip: VideoClip, video_steps: int
) -> dict[str, float]:
    """Return the means of the statistics of each env's first episode under a policy.

    The first `video_steps` steps are added to `clip`.
    """
    batch = env.batch
    statistics: dict[str, torch.Tensor] = {}
    batch.restart(seed)
    running = torch.ones(env.num_envs, dtype=torch.bool, device=env.device)
    limit = batch.core.episode_length or _UNLIMITED_STEPS
    for i in trange(max(limit, video_steps), desc="playing", unit="step", leave=False):
        if i < video_steps:
            clip.add_frame()
        elif not running.any():
            break
        _, _, done, extras = env.step(policy(env.get_observations()))
        for name, values in extras["statistics"].items():
            statistics[name] = torch.where(running, values, statistics.get(name, values))
        running &= ~done & (i + 1 < limit)
        if hasattr(policy, "reset"):
            policy.reset(done)  # clears a recurrent one's hidden state
    return {name: values.double().mean().item() for name, values in statistics.items()}
