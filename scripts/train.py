"""Trains a policy with PPO, in CUDA graphs. One seed gives the same weights, to the bit.

    python scripts/train.py --task simstate/Ant-v0 --seed 0 --out runs/ant

Copy this file and change it: it uses only public names. `--help` lists the options.
"""

import sys
from contextlib import redirect_stdout
from typing import Any

from simstate.rl import RslRlEnv  # first, because without rsl-rl it says what to install

# isort: split
import gymnasium as gym
import torch

import simstate as ss
from simstate.train import PPO, Run, main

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
    "tf32": True,  # of the networks on a GPU
    "deterministic": True,
    "channels": 32,  # of each layer of a picture's CNN
    "bfloat16": True,  # of those layers on a GPU
    "estimate": 10.0,  # weighs the error of an actor with pictures in estimating the critic's state
}
ARM = {"init_std": 0.7, "reward_scale": 0.3, "gamma": 0.97}
TABLETOP = {**ARM, "gamma": 0.8, "lam": 0.9, "steps": 16, "epochs": 6, "mini_batches": 8}
LEGS = {"hidden": [512, 256, 128], "init_std": 0.8, "reward_scale": 0.05, "entropy": 0.005}
TUNED: dict[str, dict[str, Any]] = {
    "simstate/Cartpole-v0": {"num_envs": 256, "iterations": 30, "hidden": [64, 64]},
    "simstate/Ant-v0": {"iterations": 250},
    "simstate/Quadruped-v0": {"iterations": 200, "entropy": 0.005},
    "simstate/QuadrupedRough-v0": {"iterations": 750, **LEGS},
    "simstate/Humanoid-v0": {"iterations": 700, **LEGS},
    "simstate/PushCube-v0": {"iterations": 250, **ARM},
    "simstate/PickCube-v0": {"iterations": 200, **ARM},
    "simstate/StackCube-v0": {"iterations": 400, **TABLETOP},
    "simstate/PegInsertion-v0": {"iterations": 1000, **TABLETOP},
    "simstate/PickClutter-v0": {"iterations": 300, **TABLETOP},
    "simstate/Handover-v0": {"iterations": 400, **TABLETOP, "gamma": 0.9, "entropy": 0.01},
}
VISUAL = {"num_envs": 1024, "iterations": 1000, "mini_batches": 8}  # unless obs_mode is "state"


def build(run: Run) -> tuple[RslRlEnv, PPO]:
    """Seed the learner, and make the envs and the PPO that trains on them.

    The envs take their draws from `run.seed`, and the learner from torch's generator.
    """
    config = configure(run)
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
    config["obs_groups"] = run.obs_groups(env)
    obs = env.get_observations()
    for network in ("actor", "critic"):
        if any(obs[group].ndim > 2 for group in config["obs_groups"][network]):
            config[network] = with_pictures(config[network], run)
    with redirect_stdout(None):  # it prints the networks
        ppo = PPO.construct_algorithm(obs, env, config, str(run.device))
    if torch.distributed.is_initialized():
        ppo.broadcast_parameters()
    return env, ppo


def configure(run: Run) -> dict[str, Any]:
    """Check the run's settings, and return them as rsl-rl's configuration."""
    s = run.settings
    if max(s["gamma"], s["lam"]) > 1 or s["init_std"] == 0:
        raise ValueError("gamma and lam must be at most 1, and init_std above 0")
    if s["mini_batches"] > s["steps"] * run.num_envs:
        raise ValueError("mini_batches must be at most steps times --num-envs")
    network = {"class_name": "MLPModel", "hidden_dims": s["hidden"], "obs_normalization": True}
    noise = {"class_name": "GaussianDistribution", "init_std": s["init_std"], "std_type": "log"}
    ranks = {"global_rank": run.rank, "world_size": run.world_size}
    return {
        "num_steps_per_env": s["steps"],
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
            "use_tf32": s["tf32"],  # the one setting that rsl-rl's own PPO lacks
        },
    }


def with_pictures(network: dict[str, Any], run: Run) -> dict[str, Any]:
    """Return the configuration of a network that sees pictures, unless it is no plain MLP."""
    if network["class_name"] != "MLPModel":
        return network
    s = run.settings
    cnn = {"channels": s["channels"], "bfloat16": s["bfloat16"], "estimate_coef": s["estimate"]}
    return {**network, "class_name": "simstate.train:PictureModel", **cnn}


def iterate(run: Run, env: RslRlEnv, ppo: PPO) -> dict[str, float]:
    """Collect one rollout and update the networks, and return numbers for the learning curve."""
    ppo.collect(env, reward_scale=run.settings["reward_scale"])
    losses, stats = ppo.update()
    return {
        "value_loss": losses["value"],
        "surrogate_loss": losses["surrogate"],
        "action_std": stats["Model/mean_policy_std"],
        "learning_rate": stats["Optimizer/learning_rate"],
        **({"estimate_loss": losses["estimate"]} if "estimate" in losses else {}),
    }


if __name__ == "__main__":
    sys.exit(main(build, iterate, DEFAULTS, TUNED, visual=VISUAL))
