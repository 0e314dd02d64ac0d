"""Evaluates a trained policy for `--play`, beside a baseline of zero actions."""

from argparse import Namespace
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from simstate.compute.tensors import tensors_in
from simstate.console.video import VideoClip
from simstate.evaluation.evaluate import evaluate_env
from simstate.evaluation.intervals import CONFIDENCE
from simstate.rl.actions import for_learner
from simstate.storage.files import write_file
from simstate.storage.text import format_table
from simstate.train.checkpoint import weights_hash
from simstate.train.flags import VIDEO_STEPS
from simstate.train.folder import Folder, to_json
from simstate.train.plan import build_learner, play_plan
from simstate.train.policy import warn_of_changes
from simstate.train.ranks import Ranks
from simstate.train.run import Script

_UNLIMITED_STEPS = 1000  # where episodes have no limit, they are judged after this many


def play(script: Script, flags: Namespace, ranks: Ranks) -> None:
    """Score a run's policy on new episodes, and write the scores and a video."""
    folder = Folder(flags.out)
    checkpoint = folder.load()
    plan = play_plan(script, flags, ranks, checkpoint.plan)
    episodes = flags.episodes or plan.num_envs
    plan = replace(plan, num_envs=min(plan.num_envs, episodes))
    _, adapter, algorithm, _ = build_learner(script, plan, ranks, flags, checkpoint)
    algorithm.load(checkpoint.learner, {"actor": True}, strict=True)
    algorithm.eval_mode()
    warn_of_changes(checkpoint, adapter.batch.core)
    env = adapter.env

    def zero_actions(observation: Any) -> Any:
        rows = len(tensors_in(observation)[0])
        space, to_env = for_learner(env.single_action_space, adapter.device)
        return to_env(torch.zeros(rows, *space.shape, device=adapter.device))

    frames = VIDEO_STEPS if flags.video_steps is None else flags.video_steps
    clip = VideoClip(env.unwrapped, str(folder.video), flags.video_envs or 1) if frames else None
    score = partial(evaluate_env, env, episodes=episodes, seed=plan.seed, cut_at=_UNLIMITED_STEPS)
    reports = {
        "policy": score(algorithm.get_policy(), clip=clip, frames=frames),
        "zero actions": score(zero_actions),
    }
    digest = weights_hash(checkpoint.learner)
    iterations = len(checkpoint.curve)
    results = {
        "seed": plan.seed,
        "episodes": episodes,
        "options": plan.options,
        "iterations_done": iterations,
        "weights_sha256": digest,
        **{name: report.means for name, report in reports.items()},
        "intervals": {name: report.intervals for name, report in reports.items()},
    }
    print(f"task: {plan.task} after {iterations} iterations")
    print(f"means of {episodes} episodes of seed {plan.seed}:")
    ours, baseline = (report.cells() for report in reports.values())
    titles = [title for name in reports for title in (name, f"{CONFIDENCE:.0%} interval")]
    print(format_table([["", *titles], *([name, *ours[name], *baseline[name]] for name in ours)]))

    # Playing takes no lock, so that it can go on beside training.
    check_run = partial(folder.check_holds, checkpoint)
    write_file(folder.evaluation, to_json(results), check_run)
    if clip is not None:
        clip.write(check_run)
    adapter.close()
    print(f"weights sha256: {digest}")
