"""Records a scripted solution of StackCube, exports it to Minari, and trains a network to copy it.

It needs `pip install 'simstate[minari]'`. Run it as `python examples/clone_behaviour.py`.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import minari
import numpy as np
import torch
from torch import Tensor, nn
from tqdm import trange

import simstate as ss
from simstate_envs import scripted_action

TASK = "simstate/StackCube-v0"
NOISE = 0.1  # on the script's actions, so that the data also shows how to get back on course


def make_env(num_envs: int, device: str) -> Any:
    """Make a batch whose actions move the gripper, as the script needs."""
    return gym.make_vec(TASK, num_envs, control_mode="pd_ee_delta_pose", device=device)


def record(folder: Path, num_envs: int, steps: int, device: str) -> None:
    """Record the script. That stores the actions, and no observation."""
    env = ss.Recorder(make_env(num_envs, device), folder)
    env.reset(seed=0)
    for _ in trange(steps, desc="recording", unit="step"):
        actions = scripted_action(env)
        env.step(actions + NOISE * torch.randn_like(actions))
    env.close()


def clone(dataset: minari.MinariDataset, updates: int, device: str) -> Callable[[Tensor], Tensor]:
    """Fit a network to the data set's actions, and return it as a policy."""
    episodes = list(dataset)
    # An episode has one observation more than it has actions: the final one.
    seen = torch.tensor(np.concatenate([x.observations[:-1] for x in episodes]), device=device)
    taken = torch.tensor(np.concatenate([x.actions for x in episodes]), device=device)
    mean, scale = seen.mean(dim=0), seen.std(dim=0) + 1e-3
    network = nn.Sequential(
        *(nn.Linear(seen.shape[1], 256), nn.GELU()),
        *(nn.Linear(256, 256), nn.GELU()),
        *(nn.Linear(256, 256), nn.GELU()),
        nn.Linear(256, taken.shape[1]),
    ).to(device)

    def policy(observation: Tensor) -> Tensor:
        return network((observation - mean) / scale)

    optimizer = torch.optim.AdamW(network.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for _ in trange(updates, desc="cloning", unit="update"):
        batch = torch.randint(len(seen), (256,), device=device)
        loss = nn.functional.smooth_l1_loss(policy(seen[batch]), taken[batch], beta=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return policy


def main() -> None:
    """Record, export, clone and test."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/clone"), help="a new folder")
    parser.add_argument("--num-envs", type=int, default=256, help="to record, and to test on")
    parser.add_argument("--steps", type=int, default=200, help="to record")
    parser.add_argument("--updates", type=int, default=10_000)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    torch.manual_seed(0)

    recording, exported = args.out / "recording", args.out / "stack-cube-v0"
    record(recording, args.num_envs, args.steps, args.device)
    export = ["export", str(recording), str(exported), "--format=minari", "--successful"]
    subprocess.run([sys.executable, "-m", "simstate", *export], check=True)
    policy = clone(minari.MinariDataset(exported / "data"), args.updates, args.device)

    env = make_env(args.num_envs, args.device)
    count = args.num_envs
    # The script reads the env itself, so each call must have a row for each env.
    script = ss.evaluate(env, lambda _: scripted_action(env), count, seed=1, policy_batch=count)
    copy = ss.evaluate(env, policy, count, seed=1)
    env.close()
    rates = f"the script {script.means['success']:.1%}, the clone {copy.means['success']:.1%}"
    print(f"success in {count} new episodes: {rates}")


if __name__ == "__main__":
    main()
