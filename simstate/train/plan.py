"""Settles a run's options from its flags, its checkpoint and its task's defaults."""

import os
import shlex
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import torch

from simstate.compute.options import whole_number
from simstate.engines.choice import resolve_engine
from simstate.random.counters import COUNTER_LIMIT, resolve_seed
from simstate.train import overrides
from simstate.train.arguments import CHECKPOINT_EVERY, PLAY_SEED_OFFSET
from simstate.train.ranks import Ranks
from simstate.train.run import Script
from simstate.vector.discovery import find_task, registered_tasks

_FREE = ("iterations", "checkpoint_every")  # no weight depends on these


@dataclass(frozen=True)
class Plan:
    """A run's options. A checkpoint stores these fields."""

    task: str
    module: str  # that registers the task, if one was named. It is only ever shown
    seed: int
    num_envs: int
    world_size: int
    device_type: str
    engine: str
    threads: int
    options: dict[str, Any]
    settings: dict[str, Any]
    iterations: int
    checkpoint_every: int


def new_plan(script: Script, flags: Namespace, ranks: Ranks) -> Plan:
    if flags.task is None:
        raise ValueError("give --task; `simstate list` shows the tasks")
    task = find_task(flags.task)
    options = overrides.options(flags)
    batch, settings = script.defaults_for(task)
    plan = Plan(
        task=task,
        module=flags.task.rpartition(":")[0],
        seed=0,
        world_size=ranks.size,
        device_type=ranks.device.type,
        engine=resolve_engine(flags.engine, ranks.device)[0],
        threads=torch.get_num_threads(),
        options={"stagger": _has_time_limit(task, options), **options},
        settings=settings | overrides.settings(flags, settings, settings),
        checkpoint_every=CHECKPOINT_EVERY,
        **batch,
    )
    _check_settings(plan)
    return _checked(replace(plan, **overrides.numbers(flags)))


def resumed_plan(script: Script, flags: Namespace, ranks: Ranks, saved: Plan) -> Plan:
    """Flags may repeat the run's options. A file may have moved, since the model is checked."""
    saved = _with_script(script, flags, saved)
    fixed = {"engine": flags.engine or saved.engine, **overrides.numbers(flags)}
    free = {name: fixed.pop(name) for name in _FREE if name in fixed}
    options = overrides.options(flags)
    moved = {k: x for k, x in options.items() if k in saved.options and _is_file(x)}
    saved = replace(saved, options=saved.options | moved, **free)

    pairs = [(overrides.flag_of(k), getattr(saved, k), x) for k, x in fixed.items()]
    pairs += [(f"--option {k}", saved.options.get(k), x) for k, x in options.items()]
    pairs += [("--device", saved.device_type, ranks.device.type)]
    pairs += [("the number of processes", saved.world_size, ranks.size)]
    _refuse_changes(flags, pairs)
    _check_settings(saved)
    return saved


def play_plan(script: Script, flags: Namespace, ranks: Ranks, saved: Plan) -> Plan:
    """Whole episodes of another seed. The batch, the device and the task's options may differ."""
    saved = _with_script(script, flags, saved)
    numbers = overrides.numbers(flags)
    if numbers.pop("seed", saved.seed) != saved.seed:
        raise ValueError(f"the run has --seed {saved.seed}; to play another, use --play-seed")
    seed = (saved.seed + PLAY_SEED_OFFSET) % 2**64 if flags.play_seed is None else flags.play_seed
    if resolve_seed(seed) == saved.seed:
        raise ValueError(f"--play-seed {seed} is the seed of the training; give another")
    engine = flags.engine or (saved.engine if ranks.device.type == saved.device_type else None)
    plan = replace(
        saved,
        seed=seed,
        world_size=1,
        engine=resolve_engine(engine, ranks.device)[0],
        options={**saved.options, **overrides.options(flags), "stagger": False},
        **{"threads": torch.get_num_threads(), **numbers},
    )
    return _checked(plan)


def _with_script(script: Script, flags: Namespace, saved: Plan) -> Plan:
    """Finds the task, and adds the settings that the script has gained."""
    if flags.task is None and saved.module and saved.task not in registered_tasks([]):
        raise ValueError(
            f"the run is of a task that no installed package has, and a file never causes an import; give "
            f"--task {shlex.quote(f'{saved.module}:{saved.task}')} again"
        )
    if (task := find_task(flags.task or saved.task)) != saved.task:
        raise ValueError(f"the run in {flags.out} is of {saved.task}, not {task}")
    _, defaults = script.defaults_for(task)
    asked = overrides.settings(flags, defaults | saved.settings, defaults)
    settings = defaults | asked | saved.settings
    _refuse_changes(flags, [(f"--set {name}", settings[name], x) for name, x in asked.items()])
    return replace(saved, settings=settings)


def _refuse_changes(flags: Namespace, pairs: list[tuple[str, Any, Any]]) -> None:
    if changed := [f"{name} was {then}, and is {now}" for name, then, now in pairs if then != now]:
        raise ValueError(f"the run in {flags.out} keeps its options: {'; '.join(changed)}")


def _check_settings(plan: Plan) -> None:
    for name, value in plan.settings.items():
        overrides.check_storable(f"the setting {name}", value)


def _is_file(value: Any) -> bool:
    return isinstance(value, str) and os.path.isfile(value)


def _has_time_limit(task: str, options: Mapping[str, Any]) -> bool:
    spec: Any = gym.spec(task)
    limit = {**spec.kwargs, **options}.get("episode_length", spec.entry_point.task.episode_length)
    return limit is not None


def _checked(plan: Plan) -> Plan:
    from simstate.rl.rsl_rl import check_action_space

    whole_number("--num-envs", plan.num_envs, below=COUNTER_LIMIT // plan.world_size)
    spec: Any = gym.spec(plan.task)
    if isinstance(space := getattr(spec.entry_point.task, "action_space", None), gym.Space):
        check_action_space(space)
    return plan
