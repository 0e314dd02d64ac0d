"""Trains a policy with rsl-rl's PPO. One seed gives the same weights, to the bit.

    python scripts/train.py --task simstate/Ant-v0 --seed 0 --out runs/ant

Copy this file and change it: it uses only public names. `--help` lists the options.
"""

import sys
from typing import Any

from simstate.rl import RslRlEnv  # first, because without rsl-rl it says what to install

# isort: split
import gymnasium as gym
import torch
from rsl_rl.algorithms import PPO

import simstate as ss
from simstate.train import Run, main

DEFAULTS = {
    "num_envs": 4096,
    "iterations": 300,
    "steps": 24,  # of each env in an iteration
    "hidden": [256, 128, 64],
    "init_std": 0.5,
    "reward_scale": 0.1,  # keeps the values within a few units
    "gamma": 0.99,
    "lam": 0.95,
    "entropy": 0.002,
    "epochs": 4,
    "mini_batches": 4,
    "learning_rate": 0.001,  # at first: it then follows `kl`, and never the iteration
    "kl": 0.015,
    "deterministic": True,
}
TUNED: dict[str, dict[str, Any]] = {
    "simstate/Cartpole-v0": {"num_envs": 256, "iterations": 40, "hidden": [64, 64]},
}


def build(run: Run) -> tuple[RslRlEnv, PPO]:
    """The envs take their draws from `run.seed`, and the learner from torch's generator."""
    ss.seed_everything(run.learner_seed, deterministic=run.settings["deterministic"])
    envs = gym.make_vec(
        run.task,
        run.num_envs,
        device=run.device,
        env_offset=run.rank * run.num_envs,
        autoreset_mode="SameStep",
        **run.options,
    )
    env = RslRlEnv(envs, seed=run.seed)
    obs = env.get_observations()
    ppo = PPO.construct_algorithm(obs, env, configure(run, sorted(obs.keys())), str(run.device))
    if torch.distributed.is_initialized():
        ppo.broadcast_parameters()
    return env, ppo


def configure(run: Run, groups: list[str]) -> dict[str, Any]:
    s = run.settings
    network = {"class_name": "MLPModel", "hidden_dims": s["hidden"], "obs_normalization": True}
    noise = {"class_name": "GaussianDistribution", "init_std": s["init_std"], "std_type": "log"}
    ranks = {"global_rank": run.rank, "world_size": run.world_size}
    return {
        "num_steps_per_env": s["steps"],
        "obs_groups": {"actor": groups, "critic": groups},
        "actor": {**network, "distribution_cfg": noise},
        "critic": network,
        "multi_gpu": ranks if torch.distributed.is_initialized() else None,  # gloo works too
        "algorithm": {
            "class_name": "PPO",
            "gamma": s["gamma"],
            "lam": s["lam"],
            "entropy_coef": s["entropy"],
            "num_learning_epochs": s["epochs"],
            "num_mini_batches": s["mini_batches"],
            "learning_rate": s["learning_rate"],
            "desired_kl": s["kl"],
            "use_clipped_value_loss": False,
        },
    }


def iterate(run: Run, env: RslRlEnv, ppo: PPO) -> dict[str, float]:
    obs = env.get_observations()
    with torch.inference_mode():
        for _ in range(run.settings["steps"]):
            obs, reward, done, extras = env.step(ppo.act(obs))
            ppo.process_env_step(obs, run.settings["reward_scale"] * reward, done, extras)
        ppo.compute_returns(obs)
    losses, stats = ppo.update()
    return {
        "value_loss": losses["value"],
        "surrogate_loss": losses["surrogate"],
        "action_std": stats["Model/mean_policy_std"],
        "learning_rate": stats["Optimizer/learning_rate"],
    }


if __name__ == "__main__":
    sys.exit(main(build, iterate, DEFAULTS, TUNED))
