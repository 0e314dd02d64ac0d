"""A PPO that runs as CUDA graphs, the command line of a training script, and trained policies."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from simstate.compute.installation import needs_extra
from simstate.train.command import main
from simstate.train.export import export_policy
from simstate.train.policy import load_policy
from simstate.train.run import Run

if TYPE_CHECKING:
    from simstate.train.picture_model import PictureModel
    from simstate.train.ppo import PPO

__all__ = ["PPO", "PictureModel", "Run", "export_policy", "load_policy", "main"]

_MODULES = {"PPO": "ppo", "PictureModel": "picture_model"}  # these import rsl-rl

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'simstate.train' has no attribute {name!r}")
        with needs_extra(name, "rsl-rl"):
            return getattr(import_module(f"simstate.train.{_MODULES[name]}"), name)
