"""Settles a run's options from its flags, checkpoint and defaults, and builds its learner."""

import os
import shlex
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import torch

from simstate.compute.options import whole_number
from simstate.engines.choice import resolve_engine
from simstate.random.counters import COUNTER_LIMIT, resolve_seed
from simstate.train.flags import (
    CHECKPOINT_EVERY,
    PLAY_SEED_OFFSET,
    check_storable,
    flag_of,
    read_numbers,
    read_options,
    read_settings,
)
from simstate.train.networks import Networks, watching_construction
from simstate.train.ranks import Ranks
from simstate.train.run import Run, Script
from simstate.vector.discovery import find_task, registered_tasks

if TYPE_CHECKING:
    from simstate.train.checkpoint import Checkpoint

_CHANGEABLE = ("iterations", "checkpoint_every")  # no weight depends on these


@dataclass(frozen=True)
class Plan:
    """The options of a whole run. A checkpoint stores these fields by name."""

    task: str
    module: str  # the one named in --task, or empty. Errors show it, and nothing imports it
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
    """Return the plan of a new run, from the flags and the script's defaults for the task."""
    if flags.task is None:
        raise ValueError("give --task; `simstate list` shows the tasks")
    task = find_task(flags.task)
    options = read_options(flags)
    sizes, settings = script.defaults_for(task, options)
    plan = Plan(
        task=task,
        module=flags.task.rpartition(":")[0],
        seed=0,
        world_size=ranks.size,
        device_type=ranks.device.type,
        engine=resolve_engine(flags.engine, ranks.device)[0],
        threads=torch.get_num_threads(),
        options={"stagger": _has_time_limit(task, options), **options},
        settings=settings | read_settings(flags, settings, settings),
        checkpoint_every=CHECKPOINT_EVERY,
        **sizes,
    )
    _check_settings(plan)
    return _checked(replace(plan, **read_numbers(flags)))


def resumed_plan(script: Script, flags: Namespace, ranks: Ranks, saved: Plan) -> Plan:
    """Return the plan that continues a saved one, or raise if the flags contradict it.

    Flags may repeat the run's options, and change those in `_CHANGEABLE`. An option that names a
    file may name another path, because restoring the snapshot checks the model.
    """
    saved = _match_script(script, flags, saved)
    fixed = {"engine": flags.engine or saved.engine, **read_numbers(flags)}
    changeable = {name: fixed.pop(name) for name in _CHANGEABLE if name in fixed}
    options = read_options(flags)
    moved = {k: x for k, x in options.items() if k in saved.options and _is_file(x)}
    saved = replace(saved, options=saved.options | moved, **changeable)

    values = [(flag_of(k), getattr(saved, k), x) for k, x in fixed.items()]
    values += [(f"--option {k}", saved.options.get(k), x) for k, x in options.items()]
    values += [("--device", saved.device_type, ranks.device.type)]
    values += [("the number of processes", saved.world_size, ranks.size)]
    _refuse_changes(flags, values)
    _check_settings(saved)
    return saved


def play_plan(script: Script, flags: Namespace, ranks: Ranks, saved: Plan) -> Plan:
    """Return the plan that evaluates a saved run on whole episodes of another seed.

    The number of envs, the device and the task's options may differ from the run's.
    """
    saved = _match_script(script, flags, saved)
    numbers = read_numbers(flags)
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
        options={**saved.options, **read_options(flags), "stagger": False},
        **{"threads": torch.get_num_threads(), **numbers},
    )
    return _checked(plan)


def build_learner(
    script: Script, plan: Plan, ranks: Ranks, flags: Namespace, start: "Checkpoint | None"
) -> tuple[Run, Any, Any, Networks]:
    """Call the script's `build`, and return its `Run`, its env, its algorithm and its networks.

    It first sets torch's threads as planned. `start` is the checkpoint to resume or play, if any.
    """
    from simstate.rl import RslRlEnv  # needs the extra

    torch.set_num_threads(plan.threads)
    run = Run(
        task=plan.task,
        seed=plan.seed,
        num_envs=plan.num_envs,
        device=ranks.device,
        options={**plan.options, "engine": plan.engine, "backend": flags.backend},
        settings=plan.settings,
        out=flags.out,
        iteration=len(start.curve) if start else 0,
        is_play=flags.play,
        rank=ranks.rank,
        world_size=ranks.size,
        saved=start.networks if start else None,
    )
    with watching_construction() as config:
        env, algorithm = script.build(run)
    if not isinstance(env, RslRlEnv):
        raise TypeError(f"build must return an RslRlEnv and an algorithm, got {env!r} first")
    script.show(env.batch.core)
    return run, env, algorithm, Networks.of(env, algorithm, config)


def _match_script(script: Script, flags: Namespace, saved: Plan) -> Plan:
    """Return a saved plan with the settings that the script has gained since.

    It raises if the task cannot be found, or if the flags name another or change a setting.
    """
    if flags.task is None and saved.module and saved.task not in registered_tasks([]):
        raise ValueError(
            "the run is of a task that no installed package has, and a file never causes an "
            f"import; give --task {shlex.quote(f'{saved.module}:{saved.task}')} again"
        )
    if (task := find_task(flags.task or saved.task)) != saved.task:
        raise ValueError(f"the run in {flags.out} is of {saved.task}, not {task}")
    _, defaults = script.defaults_for(task, saved.options)
    requested = read_settings(flags, defaults | saved.settings, defaults)
    settings = defaults | requested | saved.settings
    _refuse_changes(flags, [(f"--set {name}", settings[name], x) for name, x in requested.items()])
    return replace(saved, settings=settings)


def _refuse_changes(flags: Namespace, values: list[tuple[str, Any, Any]]) -> None:
    """Raise if any of `values`, each a name, its saved value and its new one, has changed."""
    changed = [f"{name} was {then}, and is {now}" for name, then, now in values if then != now]
    if changed:
        raise ValueError(f"the run in {flags.out} keeps its options: {'; '.join(changed)}")


def _check_settings(plan: Plan) -> None:
    for name, value in plan.settings.items():
        check_storable(f"the setting {name}", value)


def _is_file(value: Any) -> bool:
    return isinstance(value, str) and os.path.isfile(value)


def _has_time_limit(task: str, options: Mapping[str, Any]) -> bool:
    spec: Any = gym.spec(task)
    limit = {**spec.kwargs, **options}.get("episode_length", spec.entry_point.task.episode_length)
    return limit is not None


def _checked(plan: Plan) -> Plan:
    """Return `plan`, or raise if it has too many envs or actions that rsl-rl cannot take."""
    from simstate.rl.rsl_rl import check_action_space  # needs the extra

    whole_number("--num-envs", plan.num_envs, below=COUNTER_LIMIT // plan.world_size)
    spec: Any = gym.spec(plan.task)
    if isinstance(space := getattr(spec.entry_point.task, "action_space", None), gym.Space):
        check_action_space(space)
    return plan
