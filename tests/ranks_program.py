"""Runs under torchrun for test_train_ranks.py. It does much, because a launch takes seconds."""

import sys
from pathlib import Path

import numpy as np
import torch

from helpers import random_actions
from learning import SMALL, run_script, script

FLAGS = [*SMALL, "--device=cpu", "--num-envs=8"]


def episodes(flags, out):
    """What the script's own env gives for actions that depend on the global id alone."""
    seen = []

    def iterate(run, env, ppo):
        for actions in random_actions(env.env, 60, env_offset=run.rank * run.num_envs):
            obs, reward, done, extras = env.step(actions)
            columns = [x[:, None] for x in (reward, done, extras["time_outs"])]
            seen.append(torch.cat([obs["policy"], extras["final_obs"]["policy"], *columns], dim=1))
        return {}

    flags = [*flags, "--iterations=1", "--option=episode_length=20", "--out", out]
    assert run_script(*flags, iterate=iterate) == 0
    return torch.stack(seen).numpy()


def main(out):
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    kept = {"episodes": episodes(FLAGS, out / "episodes")}

    def iterate(run, env, ppo):
        numbers = script().iterate(run, env, ppo)
        kept["noise"] = (ppo.storage.actions - ppo.storage.distribution_params[0]).numpy()
        kept["weights"] = torch.cat([x.flatten() for x in ppo.actor.state_dict().values()]).numpy()
        return numbers

    assert run_script(*FLAGS, "--iterations=2", "--out", out / "resumed") == 0
    assert run_script(*FLAGS, "--out", out / "resumed") == 1  # every rank hears of it
    assert run_script(*FLAGS, "--resume", "--iterations=5", "--out", out / "resumed") == 0
    assert (
        run_script(*FLAGS, "--seed=1", "--iterations=5", "--out", out / "other", iterate=iterate)
        == 0
    )
    np.savez(out / f"{rank}.npz", **kept)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
