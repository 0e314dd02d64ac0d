"""Describes a run's networks for its checkpoint, and makes the policy again from that."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from operator import attrgetter
from typing import Any
from unittest import mock

import torch

from simstate.storage.encoding import encode

MODELS = ("actor", "critic")


@dataclass(frozen=True)
class Networks:
    """What a run's networks see, and how they are made. A checkpoint stores these fields by name.

    Attributes:
        obs_groups: The names of the groups that each network sees, or `None` for every group.
        obs_shapes: The shape of each group in one env.
        num_actions: The number of entries in an action.
        configs: rsl-rl's configuration of the "actor" and the "critic", with each class as its
            name. It lacks one that is not known.
    """

    obs_groups: dict[str, list[str]] | None
    obs_shapes: dict[str, list[int]]
    num_actions: int | None
    configs: dict[str, dict[str, Any]]

    @classmethod
    def of(cls, env: Any, algorithm: Any, config: Mapping[str, Any]) -> "Networks":
        """Describe an algorithm made from rsl-rl's `config`, which is empty if it is unknown."""
        from simstate.train.picture_model import PictureModel  # needs the extra

        groups = config.get("obs_groups") or {
            name: _groups_of(getattr(algorithm, name)) for name in MODELS
        }
        configs = {name: _with_names(config[name]) for name in MODELS if name in config}
        for name, settings in configs.items():
            model = getattr(algorithm, name)
            model = getattr(model, "_orig_mod", model)  # which `torch.compile` wraps
            if isinstance(model, PictureModel):  # the shapes alone would not make it again
                settings["dtypes"] = model.dtypes
        return cls(
            obs_groups={name: list(names) for name, names in groups.items()},
            obs_shapes={name: list(x.shape[1:]) for name, x in env.get_observations().items()},
            num_actions=env.num_actions,
            configs={name: x for name, x in configs.items() if _is_storable(x)},
        )

    def describe(self) -> str:
        """Say which groups each network sees, with their shapes, in a line for each."""

        def line(network: str, names: list[str]) -> str:
            shapes = (" x ".join(map(str, self.obs_shapes[name])) for name in names)
            groups = ", ".join(f"{name!r} ({x})" for name, x in zip(names, shapes, strict=True))
            return f"the {network} sees: {groups or 'groups that its model does not name'}"

        return "\n".join(line(*item) for item in (self.obs_groups or {}).items())

    def make_actor(self) -> torch.nn.Module:
        """Make the actor with new weights. It imports no module but rsl-rl's and simstate's."""
        from tensordict import TensorDict  # needs the extra

        import_module("simstate.train.picture_model")
        config = _with_classes(self.configs["actor"])
        shapes = self.obs_shapes.items()
        example = TensorDict({name: torch.zeros(1, *shape) for name, shape in shapes}, [1])
        make = config.pop("class_name")
        return make(example, self.obs_groups, "actor", self.num_actions, **config)


@contextmanager
def watching_construction() -> Iterator[dict[str, Any]]:
    """Yield a dict that gets the configuration from which the block makes a PPO, if it does.

    rsl-rl keeps it nowhere, and a script's `build` returns only the algorithm.
    """
    from rsl_rl.algorithms import PPO  # needs the extra

    seen: dict[str, Any] = {}
    construct = PPO.construct_algorithm

    def watch(obs: Any, env: Any, cfg: dict[str, Any], device: str) -> Any:
        algorithm = construct(obs, env, cfg, device)
        seen.update(cfg)
        return algorithm

    with mock.patch.object(PPO, "construct_algorithm", staticmethod(watch)):
        yield seen


def _groups_of(model: Any) -> list[str]:
    return [*getattr(model, "obs_groups", ()), *getattr(model, "obs_groups_2d", ())]


def _with_names(config: Any) -> Any:
    """Return a configuration with each class as its name, as rsl-rl also takes it."""
    if isinstance(config, Mapping):
        return {key: _with_names(item) for key, item in config.items()}
    return f"{config.__module__}:{config.__qualname__}" if isinstance(config, type) else config


def _is_storable(value: Any) -> bool:
    try:
        encode(value)
    except TypeError:
        return False
    return True


def _with_classes(config: Any) -> Any:
    """Return a configuration with the class of each "class_name"."""
    if not isinstance(config, dict):
        return config
    return {k: _find_class(x) if k == "class_name" else _with_classes(x) for k, x in config.items()}


def _find_class(name: str) -> type[torch.nn.Module]:
    """Return the torch module of this name, from rsl-rl or from what is already imported."""
    from rsl_rl import models, modules  # needs the extra

    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    for place in [sys.modules.get(module)] if module else [models, modules]:
        try:
            found = attrgetter(attribute)(place)
        except AttributeError:
            continue
        if isinstance(found, type) and issubclass(found, torch.nn.Module):
            return found
    raise ValueError(
        f"the policy is made of {name!r}, which is no torch module that has been imported. A file "
        "never causes an import, so import or define it first"
    )
