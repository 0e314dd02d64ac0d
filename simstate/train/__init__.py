"""A PPO that runs as CUDA graphs, the command line of a training script, and trained policies."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from simstate.compute.installation import needs_extra
from simstate.train.command import main
from simstate.train.policy import load_policy
from simstate.train.run import Run

if TYPE_CHECKING:
    from simstate.train.ppo import PPO

__all__ = ["PPO", "Run", "load_policy", "main"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name != "PPO":
            raise AttributeError(f"module 'simstate.train' has no attribute {name!r}")
        with needs_extra(name, "rsl-rl"):
            return import_module("simstate.train.ppo").PPO
