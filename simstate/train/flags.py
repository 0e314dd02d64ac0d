"""Defines a training script's flags, and reads and checks their values."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from simstate.compute.options import positive_number, whole_number
from simstate.console.flags import (
    add_address,
    add_assignments,
    add_compute,
    add_options,
    add_traceback,
)
from simstate.random.counters import resolve_seed
from simstate.storage.encoding import encode
from simstate.train.run import RUN_SIZES, Settings

CHECKPOINT_EVERY = 50
LOGGERS = ("tensorboard", "wandb", "none")
VIDEO_STEPS = 300
PLAY_SEED_OFFSET = 1_000_000

# What --option cannot set, and why.
_RESERVED_OPTIONS = {
    **dict.fromkeys(("num_envs", "device", "backend", "engine"), "it has a flag of its own"),
    **dict.fromkeys(("env_offset", "autoreset_mode"), "the script sets it"),
}


def make_parser(defaults: Settings) -> ArgumentParser:
    """Make the parser of a training script that has these default settings.

    A flag that is left out is `None`, so that a checkpoint or a task's defaults can fill it.
    """
    parser = ArgumentParser(
        description="Trains a policy. One seed gives the same weights, to the bit.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--task", metavar="ID", help="a task of `simstate list`, or module:Id for your own")
    add("--seed", type=int, metavar="S", help="default: 0")
    add("--num-envs", type=int, metavar="N", help="in each process; default: tuned for the task")
    add("--iterations", type=int, metavar="K", help="in all; default: tuned for the task")
    add("--out", type=Path, metavar="DIR", help="the run's folder")
    add_compute(parser)
    add_options(parser)
    names = ", ".join(name for name in defaults if name not in RUN_SIZES)
    add_assignments(parser, "--set", "settings", f"one of {names}")
    add("--threads", type=int, metavar="T", help="torch's, on which a CPU's bits depend")
    add("--checkpoint-every", type=int, metavar="C", help=f"default: {CHECKPOINT_EVERY} iterations")
    add("--logger", choices=LOGGERS, default=LOGGERS[0], help="default: %(default)s")
    add("--overwrite", action="store_true", help="replace the run that is in DIR")
    add_traceback(parser)

    mode = parser.add_argument_group("modes").add_mutually_exclusive_group().add_argument
    mode("--resume", action="store_true", help="go on from DIR's checkpoint, with its options")
    mode("--check", action="store_true", help="train twice and compare; exit 1 if they differ")
    mode("--play", action="store_true", help="evaluate and film DIR's policy on new episodes")

    viewer = parser.add_argument_group("the viewer")
    viewer.add_argument("--view", action="store_true", help="show the training in a browser")
    add_address(viewer)

    add = parser.add_argument_group("options of --play").add_argument
    add("--episodes", type=int, metavar="E", help="to score; default: --num-envs")
    add("--play-seed", type=int, metavar="S", help=f"default: the run's + {PLAY_SEED_OFFSET:,}")
    add("--video-steps", type=int, metavar="K", help=f"0 for no video; default: {VIDEO_STEPS}")
    add("--video-envs", type=int, metavar="N", help="film the first N envs; default: 1")
    return parser


def flag_of(name: str) -> str:
    """Return the flag that sets an attribute, such as `--num-envs` for `num_envs`."""
    return f"--{name.replace('_', '-')}"


def read_numbers(flags: Namespace) -> dict[str, Any]:
    """Return the seed and the counts that the flags state, by their names in a `Plan`."""
    numbers = {}
    for name in ("num_envs", "iterations", "threads", "checkpoint_every"):
        if (value := getattr(flags, name)) is not None:
            numbers[name] = whole_number(flag_of(name), value)
    if flags.seed is not None:
        numbers["seed"] = resolve_seed(flags.seed)
    return numbers


def read_options(flags: Namespace) -> dict[str, Any]:
    """Return the env options of `--option`, with `max_episode_steps` as `episode_length`."""
    for name, value in flags.options:
        if name in _RESERVED_OPTIONS:
            raise ValueError(f"--option cannot set {name}: {_RESERVED_OPTIONS[name]}")
        check_storable(f"--option {name}", value)
    return {"episode_length" if k == "max_episode_steps" else k: x for k, x in flags.options}


def check_storable(what: str, value: Any) -> None:
    """Raise if a checkpoint cannot store `value`, which the message calls `what`."""
    try:
        encode(value)
    except TypeError as error:
        raise TypeError(
            f"a checkpoint cannot keep {what}: {error}. Give numbers, strings, paths or arrays, "
            "or lists, tuples and dicts of them"
        ) from None


def read_settings(flags: Namespace, known: Settings, defaults: Settings) -> dict[str, Any]:
    """Return the settings of `--set`, whose names must be in `known`.

    Each is converted to the type of its value in `defaults`, or else in `known`.
    """
    for name, _ in flags.settings:
        if name not in known:
            raise ValueError(f"there is no setting {name!r}; --set takes {', '.join(known)}")
    examples = {**known, **defaults}
    return {
        name: _convert_like(f"--set {name}", value, examples[name])
        for name, value in flags.settings
    }


def _convert_like(what: str, value: Any, example: Any) -> Any:
    """Convert `value` to the type of `example`, or raise if it is of another kind.

    A positive int as the example allows only positive values, and a positive float also zero.
    """
    if example is None:
        return value
    if isinstance(example, list | tuple):
        if isinstance(value, list | tuple) and (value or not example):
            first = example[0] if example else None
            return type(example)(_convert_like(f"each of {what}", item, first) for item in value)
    elif type(example) is int and example > 0:
        return whole_number(what, value)
    elif type(example) is float and example > 0:
        return positive_number(what, value, or_zero=True)
    elif type(value) is type(example) or (type(value), type(example)) == (int, float):
        return type(example)(value)
    raise TypeError(f"{what} must be like {example!r}, got {value!r}")
