"""Adapters for RL libraries. Each loads its library when it is first named."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from simstate.compute.installation import needs_extra

if TYPE_CHECKING:
    from simstate.rl.pettingzoo import PettingZooEnv
    from simstate.rl.rsl_rl import RslRlEnv
    from simstate.rl.sb3 import Sb3Env
    from simstate.rl.skrl import SkrlEnv
    from simstate.rl.skrl_agents import SkrlMultiAgentEnv
    from simstate.rl.torchrl import TorchRlEnv

__all__ = ["PettingZooEnv", "RslRlEnv", "Sb3Env", "SkrlEnv", "SkrlMultiAgentEnv", "TorchRlEnv"]

_MODULES_AND_EXTRAS = {
    "PettingZooEnv": ("pettingzoo", "pettingzoo"),
    "RslRlEnv": ("rsl_rl", "rsl-rl"),
    "Sb3Env": ("sb3", "sb3"),
    "SkrlEnv": ("skrl", "skrl"),
    "SkrlMultiAgentEnv": ("skrl_agents", "skrl"),
    "TorchRlEnv": ("torchrl", "torchrl"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES_AND_EXTRAS:
            raise AttributeError(f"module 'simstate.rl' has no attribute {name!r}")
        module, extra = _MODULES_AND_EXTRAS[name]
        with needs_extra(name, extra):
            return getattr(import_module(f"simstate.rl.{module}"), name)


def __dir__() -> list[str]:
    return list(__all__)
