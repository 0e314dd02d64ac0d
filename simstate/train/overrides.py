"""Reads and checks the numbers, env options and settings that the flags give."""

from argparse import Namespace
from typing import Any

from simstate.compute.options import positive_number, whole_number
from simstate.random.counters import resolve_seed
from simstate.storage.encoding import encode
from simstate.train.run import Settings

# What --option cannot set, and why.
_TAKEN = dict.fromkeys(("num_envs", "device", "backend", "engine"), "it has a flag of its own")
_TAKEN |= dict.fromkeys(("env_offset", "autoreset_mode"), "the script sets it")


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def numbers(flags: Namespace) -> dict[str, Any]:
    names = ("num_envs", "iterations", "threads", "checkpoint_every")
    given = {name: getattr(flags, name) for name in names}
    found = {name: whole_number(flag_of(name), x) for name, x in given.items() if x is not None}
    return found if flags.seed is None else found | {"seed": resolve_seed(flags.seed)}


def options(flags: Namespace) -> dict[str, Any]:
    for name, value in flags.options:
        if name in _TAKEN:
            raise ValueError(f"--option cannot set {name}: {_TAKEN[name]}")
        check_storable(f"--option {name}", value)
    return {"episode_length" if k == "max_episode_steps" else k: x for k, x in flags.options}


def check_storable(what: str, value: Any) -> None:
    try:
        encode(value)
    except TypeError as error:
        raise TypeError(
            f"a checkpoint cannot keep {what}: {error}. Give numbers, strings, paths or arrays, "
            "or lists, tuples and dicts of them"
        ) from None


def settings(flags: Namespace, known: Settings, defaults: Settings) -> dict[str, Any]:
    for name, _ in flags.settings:
        if name not in known:
            raise ValueError(f"there is no setting {name!r}; --set takes {', '.join(known)}")
    examples = {**known, **defaults}
    return {name: _like(f"--set {name}", value, examples[name]) for name, value in flags.settings}


def _like(what: str, value: Any, example: Any) -> Any:
    """`value`, if it is of the kind of `example`. A positive example allows no negative value."""
    if example is None:
        return value
    if isinstance(example, list | tuple):
        if isinstance(value, list | tuple) and (value or not example):
            first = example[0] if example else None
            return type(example)(_like(f"each of {what}", item, first) for item in value)
    elif type(example) is int and example > 0:
        return whole_number(what, value)
    elif type(example) is float and example > 0:
        return positive_number(what, value, or_zero=True)
    elif type(value) is type(example) or (type(value), type(example)) == (int, float):
        return type(example)(value)
    raise TypeError(f"{what} must be like {example!r}, got {value!r}")
