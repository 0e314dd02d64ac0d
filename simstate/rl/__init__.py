"""Adapters for RL libraries. Each loads its library when it is first named."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from simstate.compute.installation import needs_extra

if TYPE_CHECKING:
    from simstate.rl.rsl_rl import RslRlEnv
    from simstate.rl.sb3 import Sb3Env
    from simstate.rl.skrl import SkrlEnv
    from simstate.rl.torchrl import TorchRlEnv

__all__ = ["RslRlEnv", "Sb3Env", "SkrlEnv", "TorchRlEnv"]

_EXTRAS = {"RslRlEnv": "rsl-rl", "Sb3Env": "sb3", "SkrlEnv": "skrl", "TorchRlEnv": "torchrl"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _EXTRAS:
            raise AttributeError(f"module 'simstate.rl' has no attribute {name!r}")
        with needs_extra(name, _EXTRAS[name]):
            return getattr(import_module(f"simstate.rl.{_EXTRAS[name].replace('-', '_')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
