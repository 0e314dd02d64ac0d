"""Memory per env, and its growth over a long run. Needs Linux, and a GPU that is otherwise idle."""

import gc
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch

from benchmarks.steps import random_actions
from benchmarks.timing import wait

HEADER = (
    "\n| task | KiB an env, on its device | host growth, MiB | device growth, MiB | overflow |"
    "\n|---|---|---|---|---|"
)
# Memory pools grow in large blocks, which would hide the cost of a small batch.
LARGER = 16


def measure_memory(task: str, num_envs: int, device: torch.device, steps: int) -> None:
    """Run this in a new process: pools left by earlier work would hide what an env needs."""
    env: Any = gym.make_vec(task, num_envs, device=device)
    _play(env, 100)
    start = _used_bytes(device)
    _play(env, steps)
    end = _used_bytes(device)

    large: Any = gym.make_vec(task, LARGER * num_envs, device=device)
    _play(large, 10)
    per_env = (_used_bytes(device)[device.type] - end[device.type]) / large.num_envs / 2**10
    growth = [f"{(end[kind] - start[kind]) / 2**20:.1f}" for kind in ("cpu", "cuda")]
    overflow = ", ".join(env.scene.overflows()) or "none"
    print(f"| {task} | {per_env:.1f} | {' | '.join(growth)} | {overflow} |")


def _play(env: Any, steps: int) -> None:
    actions = random_actions(env, 16)
    env.reset(seed=0)
    for step in range(steps):
        env.step(actions[step % len(actions)])


def _used_bytes(device: torch.device) -> dict[str, int]:
    """The process's resident memory, and all that the driver counts as in use."""
    gc.collect()
    wait(device)
    free, total = torch.cuda.mem_get_info(device) if device.type == "cuda" else (0, 0)
    status = Path("/proc/self/status").read_text()
    return {"cpu": int(status.split("VmRSS:")[1].split()[0]) * 2**10, "cuda": total - free}
