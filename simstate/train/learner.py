"""Calls a script's `build`."""

from typing import Any

import torch

from simstate.cli.progress import kernel_progress
from simstate.train.plan import Plan
from simstate.train.ranks import Ranks
from simstate.train.run import Build, Run


def build_learner(
    build: Build, plan: Plan, ranks: Ranks, backend: str | None
) -> tuple[Run, Any, Any]:
    from simstate.rl import RslRlEnv

    torch.set_num_threads(plan.threads)
    run = plan.for_rank(ranks, backend)
    with kernel_progress(shown=ranks.is_first):
        env, algorithm = build(run)
    if not isinstance(env, RslRlEnv):
        raise TypeError(f"build must return an RslRlEnv and an algorithm, got {env!r} first")
    return run, env, algorithm
