"""Calls a script's `build`."""

from argparse import Namespace
from typing import Any

import torch

from simstate.train.plan import Plan
from simstate.train.ranks import Ranks
from simstate.train.run import Run, Script


def build_learner(
    script: Script, plan: Plan, ranks: Ranks, flags: Namespace, iteration: int
) -> tuple[Run, Any, Any]:
    from simstate.rl import RslRlEnv

    torch.set_num_threads(plan.threads)
    run = Run(
        task=plan.task,
        seed=plan.seed,
        num_envs=plan.num_envs,
        device=ranks.device,
        options={**plan.options, "engine": plan.engine, "backend": flags.backend},
        settings=plan.settings,
        out=flags.out,
        iteration=iteration,
        is_play=flags.play,
        rank=ranks.rank,
        world_size=ranks.size,
    )
    env, algorithm = script.build(run)
    if not isinstance(env, RslRlEnv):
        raise TypeError(f"build must return an RslRlEnv and an algorithm, got {env!r} first")
    return run, env, algorithm
