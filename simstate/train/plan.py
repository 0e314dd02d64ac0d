"""Settles and checks a run's options, from its flags, its checkpoint and its task's defaults."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import torch

from simstate.compute.options import positive_number, whole_number
from simstate.engines.choice import resolve_engine
from simstate.random.cursor import COUNTER_LIMIT, resolve_seed
from simstate.repro.encoding import encode
from simstate.repro.lookup import find_task
from simstate.train.ranks import Ranks
from simstate.train.run import Run, Settings

# What --option cannot set, and the flag that does.
_TAKEN = {name: f"use --{name.replace('_', '-')}" for name in ("num_envs", "device")}
_TAKEN |= {name: f"use --{name}" for name in ("backend", "engine")}
_TAKEN |= dict.fromkeys(("env_offset", "autoreset_mode"), "the script sets it")


@dataclass(frozen=True)
class Plan:
    """All the options that the weights depend on. A checkpoint stores these fields."""

    task: str
    seed: int
    num_envs: int
    world_size: int
    device_type: str
    engine: str
    threads: int
    options: dict[str, Any]
    settings: dict[str, Any]
    iterations: int  # the goal, which decides nothing on the way to it

    def for_rank(self, ranks: Ranks, backend: str | None) -> Run:
        return Run(
            task=self.task,
            seed=self.seed,
            num_envs=self.num_envs,
            device=ranks.device,
            options={**self.options, "engine": self.engine, "backend": backend},
            settings=self.settings,
            rank=ranks.rank,
            world_size=ranks.size,
        )


def new_plan(
    flags: Namespace, ranks: Ranks, defaults: Settings, tuned: Mapping[str, Settings]
) -> Plan:
    if flags.task is None:
        raise ValueError("give --task; `simstate list` shows the tasks")
    task = find_task(flags.task)
    settings = {**defaults, **tuned.get(task, {})}
    options = _options(flags)
    plan = Plan(
        task=task,
        seed=0,
        num_envs=settings.pop("num_envs"),
        iterations=settings.pop("iterations"),
        world_size=ranks.size,
        device_type=ranks.device.type,
        engine=resolve_engine(flags.engine, ranks.device)[0],
        threads=torch.get_num_threads(),
        options={"stagger": _has_time_limit(task, options), **options},
        settings=settings | _settings(flags, settings),
    )
    return _checked(replace(plan, **_numbers(flags)))


def resumed_plan(flags: Namespace, ranks: Ranks, saved: Plan) -> Plan:
    """A flag may repeat the run's options, but change only its goal."""
    _find_saved_task(flags, saved)
    given = {**_numbers(flags), "engine": flags.engine or saved.engine}
    goal = given.pop("iterations", saved.iterations)
    pairs = [(f"--{k.replace('_', '-')}", getattr(saved, k), x) for k, x in given.items()]
    pairs += [(f"--option {k}", saved.options.get(k), x) for k, x in _options(flags).items()]
    settings = _settings(flags, saved.settings)
    pairs += [(f"--set {k}", saved.settings[k], x) for k, x in settings.items()]
    pairs += [("--device", saved.device_type, ranks.device.type)]
    pairs += [("the number of processes", saved.world_size, ranks.size)]
    if changed := [f"{name} was {then}, and is {now}" for name, then, now in pairs if then != now]:
        raise ValueError(f"--resume cannot change the run in {flags.out}: {'; '.join(changed)}")
    return replace(saved, iterations=goal)


def play_plan(flags: Namespace, ranks: Ranks, saved: Plan) -> Plan:
    """Whole episodes of another seed. The batch, the device and the task's options may differ."""
    _find_saved_task(flags, saved)
    if flags.seed not in (None, saved.seed):
        raise ValueError(
            f"the run has --seed {saved.seed}; to evaluate on another, use --play-seed"
        )
    seed = (saved.seed + 1_000_000) % 2**64 if flags.play_seed is None else flags.play_seed
    if resolve_seed(seed) == saved.seed:
        raise ValueError(f"--play-seed {seed} is the seed of the training; give another")
    if any(saved.settings[k] != x for k, x in _settings(flags, saved.settings).items()):
        raise ValueError("--play uses the run's own settings; leave out --set")
    same_device = ranks.device.type == saved.device_type
    engine = flags.engine or (saved.engine if same_device else None)
    plan = replace(
        saved,
        seed=seed,
        num_envs=_numbers(flags).get("num_envs", saved.num_envs),
        threads=_numbers(flags).get("threads", torch.get_num_threads()),
        world_size=1,
        engine=resolve_engine(engine, ranks.device)[0],
        options={**saved.options, **_options(flags), "stagger": False},
    )
    return _checked(plan)


def _find_saved_task(flags: Namespace, saved: Plan) -> None:
    """A file never makes us import a module, so a task of one's own must be named again."""
    if (task := find_task(flags.task or saved.task)) != saved.task:
        raise ValueError(f"the run in {flags.out} is of {saved.task}, not {task}")


def _numbers(flags: Namespace) -> dict[str, Any]:
    """Those that were given."""
    given = {name: getattr(flags, name) for name in ("num_envs", "iterations", "threads")}
    numbers = {
        name: whole_number(f"--{name.replace('_', '-')}", number)
        for name, number in given.items()
        if number is not None
    }
    return numbers if flags.seed is None else numbers | {"seed": resolve_seed(flags.seed)}


def _options(flags: Namespace) -> dict[str, Any]:
    for name, value in flags.options:
        if name in _TAKEN:
            raise ValueError(f"--option cannot set {name}: {_TAKEN[name]}")
        try:
            encode(value)
        except TypeError as error:
            raise TypeError(f"a checkpoint cannot keep --option {name}: {error}") from None
    return dict(flags.options)


def _settings(flags: Namespace, known: Settings) -> dict[str, Any]:
    for name, _ in flags.settings:
        if name not in known:
            raise ValueError(f"there is no setting {name!r}; --set takes {', '.join(known)}")
    return {name: _like(f"--set {name}", value, known[name]) for name, value in flags.settings}


def _like(what: str, value: Any, example: Any) -> Any:
    """`value`, if it is of the kind of `example`. Counts are positive, and none is negative."""
    if isinstance(example, list | tuple) and isinstance(value, list | tuple) and value:
        return type(example)(_like(f"each of {what}", item, example[0]) for item in value)
    if type(example) is int:
        return whole_number(what, value)
    if type(example) is float:
        return positive_number(what, value, or_zero=True)
    if type(value) is not type(example) or isinstance(example, list | tuple):
        raise TypeError(f"{what} must be like {example!r}, got {value!r}")
    return value


def _has_time_limit(task: str, options: Mapping[str, Any]) -> bool:
    spec: Any = gym.spec(task)
    given = {"episode_length": spec.entry_point.task.episode_length, **spec.kwargs, **options}
    return given.get("max_episode_steps", given["episode_length"]) is not None


def _checked(plan: Plan) -> Plan:
    from simstate.rl.rsl_rl import check_action_space

    whole_number("--num-envs", plan.num_envs, below=COUNTER_LIMIT // plan.world_size)
    spec: Any = gym.spec(plan.task)
    if isinstance(space := getattr(spec.entry_point.task, "action_space", None), gym.Space):
        check_action_space(space)
    return plan
