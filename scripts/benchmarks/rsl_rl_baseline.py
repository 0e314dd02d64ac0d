"""The training script with rsl-rl's own PPO in place of simstate's, as the baseline of its speed.

It has the same command line, networks and settings, and runs as `python -m` from `scripts/`.
"""

import sys
from typing import Any
from unittest import mock

import torch

import train
from simstate.rl import RslRlEnv
from simstate.train import Run, main


def build(run: Run) -> tuple[RslRlEnv, Any]:
    """Make the envs and rsl-rl's PPO."""
    config = train.configure(run)
    config["algorithm"]["class_name"] = "rsl_rl.algorithms:PPO"
    del config["algorithm"]["use_tf32"]
    with mock.patch.object(train, "configure", return_value=config):
        return train.build(run)


def iterate(run: Run, env: RslRlEnv, ppo: Any) -> dict[str, float]:
    """Collect one rollout step by step and update the networks, as rsl-rl's runner does."""
    obs = env.get_observations()
    with torch.inference_mode():
        for _ in range(run.settings["steps"]):
            obs, reward, done, extras = env.step(ppo.act(obs))
            ppo.process_env_step(obs, run.settings["reward_scale"] * reward, done, extras)
        ppo.compute_returns(obs)
    losses, _ = ppo.update()
    return {"value_loss": losses["value"], "surrogate_loss": losses["surrogate"]}


if __name__ == "__main__":
    sys.exit(main(build, iterate, train.DEFAULTS, train.TUNED))
