"""Finds what a checkpoint does not say of its networks or env, by making its task on the CPU."""

import math
import os
import shlex
import warnings
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import gymnasium as gym

from simstate.recording.setup import TASK_HASH, conditions_of
from simstate.rl.groups import groups_for_rsl_rl
from simstate.scene.snapshot import Snapshot, SnapshotData
from simstate.storage.files import PathLike
from simstate.train.checkpoint import SCRIPT_HASH, Checkpoint
from simstate.train.interface import Interface, describe_env, with_formulas
from simstate.train.networks import MODELS, Networks
from simstate.train.plan import Plan
from simstate.vector.discovery import registered_tasks

_MOST_ENVS = 64
_OF_THE_DEVICE = ("graph", "compile", "guarantee")  # options that no description depends on
_DESCRIBED = ("actuator_", "jnt_", "default_", "body_gravcomp", "opt.timestep")  # of the digests
# The hashes of the versions of scripts/train.py that wrote formats 1 and 2.
_OWN_SCRIPTS = ("1d1fdc86bf85", "e946c30d6407", "2b555214cc56")
_RESUME = "run its training script with --resume once, which describes them and changes no weight"


def with_moved_files(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Checkpoint:
    """Return a checkpoint whose options name their files by other paths."""
    plan = checkpoint.plan
    for name, value in options.items():
        if name not in plan.options:
            raise ValueError(f"the run has no option {name}, but {', '.join(plan.options)}")
        paths = value if isinstance(value, list | tuple) else [value]
        if not all(isinstance(x, str | os.PathLike) and os.path.exists(x) for x in paths):
            raise ValueError(
                f"only the path of a file in a run's option can change, and there is none at "
                f"{name}={value}"
            )
    return replace(checkpoint, plan=replace(plan, options={**plan.options, **options}))


def describe_again(checkpoint: Checkpoint) -> Interface:
    """Return a checkpoint's interface with its formulas, or raise if the task has changed.

    One that has no interface gets that of today's code with a warning, as it would from a resume.
    """
    from simstate.rl import RslRlEnv  # needs the extra

    plan = checkpoint.plan
    state = checkpoint.ranks[0]
    saved = SnapshotData.from_stored(state["snapshot"], state["about"])
    with closing(_make_env(plan, min(plan.num_envs, _MOST_ENVS))) as core:
        changes = core.scene.simulation.provenance.changes_since(saved.provenance)
        if any(name.startswith(_DESCRIBED) for name in changes):
            raise ValueError("its model has changed since")
        if conditions_of(core)[TASK_HASH] != checkpoint.conditions.get(TASK_HASH):
            if checkpoint.interface:
                raise ValueError("its code has changed since")
            warnings.warn(
                "the task's code has changed since the run, so the control period and from_action "
                "are those of today's code",
                stacklevel=1,
            )
        env = RslRlEnv(core, seed=plan.seed)
        interface = checkpoint.interface or describe_env(env)
        for name, value in saved.parameters.items():
            core.scene.parameters[name].set(value)
        core.restore(Snapshot(saved)[: core.num_envs], only="episode")
        return with_formulas(interface, core)


def infer_networks(checkpoint: Checkpoint, path: PathLike) -> Networks:
    """Describe the actor in a checkpoint of format 1 or 2, if it is an MLP like our script's.

    Its weights tell all but its activation, and the groups that were joined for its input. Errors
    and warnings name `path`.
    """
    lacks = f"{path} is of a format that does not describe its networks"
    shapes = {name: x.shape for name, x in checkpoint.learner["actor_state_dict"].items()}
    layers = [shapes[key] for i in range(len(shapes)) if (key := f"mlp.{2 * i}.weight") in shapes]
    others = {name for name in shapes if not name.startswith(("mlp.", "obs_normalizer."))}
    if not layers or others != {"distribution.log_std_param"}:
        raise ValueError(
            f"{lacks}, and its actor is not of the kind of scripts/train.py; {_RESUME}"
        )
    if checkpoint.conditions.get(SCRIPT_HASH) not in _OWN_SCRIPTS:
        warnings.warn(
            f"{lacks}, and its script was edited. Its activation is taken to be ELU, as in "
            f"scripts/train.py; if it is not, {_RESUME}",
            stacklevel=1,
        )
    size = layers[0][1]
    try:
        groups = _groups_of(checkpoint.plan, size)
    except Exception as error:  # the task may be any code of the user's
        groups = {"policy": [size]}
        warnings.warn(
            f"{lacks}, and its task cannot name their groups: {error}. So the actor's one input is "
            "'policy', which is all the groups joined in the order of their names",
            stacklevel=1,
        )
    actor = {
        "class_name": "MLPModel",
        "hidden_dims": [rows for rows, _ in layers[:-1]],
        "obs_normalization": "obs_normalizer._mean" in shapes,
        "distribution_cfg": {"class_name": "GaussianDistribution", "std_type": "log"},
    }
    return Networks(dict.fromkeys(MODELS, sorted(groups)), groups, layers[-1][0], {"actor": actor})


def _groups_of(plan: Plan, size: int) -> dict[str, list[int]]:
    """Return the shapes of a task's groups, or raise unless they have `size` numbers in all."""
    with closing(_make_env(plan, 1)) as core:
        groups = groups_for_rsl_rl(core.reset(seed=plan.seed)[0])
    shapes = {name: list(x.shape[1:]) for name, x in groups.items()}
    if (found := sum(map(math.prod, shapes.values()))) != size:
        raise ValueError(f"it observes {found} numbers, and the actor takes {size}")
    return shapes


def _make_env(plan: Plan, count: int) -> Any:
    """Make some envs of a run's task on the CPU. It imports no module of the user's."""
    if plan.task not in registered_tasks([]):
        task = shlex.quote(f"{plan.module or 'MODULE'}:{plan.task}")
        raise ValueError(f"no installed package has {plan.task}; import it, or give --task {task}")
    options = {name: x for name, x in plan.options.items() if name not in _OF_THE_DEVICE}
    return gym.make_vec(plan.task, count, device="cpu", autoreset_mode="SameStep", **options)
