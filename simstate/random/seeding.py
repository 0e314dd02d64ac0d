"""Seeding of the learner. Envs take their seed from `reset`, and use none of these generators."""

import os
import random

import numpy as np
import torch

from simstate.random.counters import resolve_seed

_DETERMINISTIC_CUBLAS = (":4096:8", ":16:8")


def seed_everything(seed: int | None, deterministic: bool = True) -> int:
    """Seed Python, NumPy and torch on every device.

    cuBLAS reads its setting once, so call this before the first matrix product on a GPU. It does
    not seed envs, which take their seed from `reset`.

    Args:
        seed: A seed from 0 to 2⁶⁴ - 1, or `None` to take one from the operating system.
        deterministic: Whether torch, cuBLAS and cuDNN use their repeatable algorithms. `False`
            switches torch and cuDNN back.

    Returns:
        The seed that was used.
    """
    seed = resolve_seed(seed)
    random.seed(seed)
    np.random.seed(seed if seed < 2**32 else divmod(seed, 2**32))
    torch.manual_seed(seed)
    torch.use_deterministic_algorithms(deterministic)
    torch.backends.cudnn.deterministic = deterministic
    if deterministic:
        torch.backends.cudnn.benchmark = False
        if os.environ.get("CUBLAS_WORKSPACE_CONFIG") not in _DETERMINISTIC_CUBLAS:
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = _DETERMINISTIC_CUBLAS[0]
    return seed
