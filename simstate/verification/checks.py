"""The function `verify`, which runs every check of a task or a model and makes the report."""

import copy
import os
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from simstate.assets.model import Source
from simstate.compute.options import whole_number
from simstate.engines.choice import resolve_engine
from simstate.random.counters import resolve_seed
from simstate.vector.discovery import find_task
from simstate.vector.registration import EntryPoint
from simstate.vector.task_code import TaskCode
from simstate.verification import model
from simstate.verification.audit import Audit
from simstate.verification.comparisons import Comparison, Comparisons, torch_flags
from simstate.verification.fresh import FreshRuns, refuse_in_child
from simstate.verification.report import Check, Report, Skipped
from simstate.verification.trial import Trial

# A CPU takes 8 or 16 rows at a time and the rest one by one, sometimes with other bits.
NUM_ENVS = 19
STEPS = 60


def verify(
    id: Source,
    num_envs: int | None = None,
    steps: int | None = None,
    seed: int | None = 0,
    **env_options: Any,
) -> Report:
    """Run a task or a model against itself, in ways that must change no bit.

    A task gets seeded random actions. So that its resets are tested, episodes are staggered and
    cut to half of `steps`, unless `env_options` sets `episode_length`. A model gets seeded random
    controls.

    Args:
        id: A task's registered id or `module:Id`, or else an MJCF file, a URDF file or an `MjSpec`.
        num_envs: The size of the batch. By default it is 19, or 4,096 for a model on a GPU.
        steps: The length of each run. By default it is 60 env steps for a task, and 300 physics
            steps for a model.
        seed: The seed of the resets and the random inputs. `None` takes one from the operating
            system.
        **env_options: For a task, the options of its env and its own, such as `device`. For a
            model, fields of `builder.option`, options of `build`, and `keyframe`, `fixed_base`,
            `package_dirs`, `actuators` and `self_collision`.

    Returns:
        A `Report`, which prints as a table, and whose `ok` says whether no check failed.
    """
    if model.is_model(id):
        _, device = resolve_engine(env_options.get("engine"), env_options.get("device"))
        usual_envs = model.GPU_ENVS if device.type == "cuda" else NUM_ENVS
        num_envs, steps = _sizes(num_envs, steps, usual_envs, model.STEPS)
        model_trial = model.ModelTrial(id, num_envs, steps, resolve_seed(seed), env_options)
        return model.verify_model(getattr(id, "modelname", str(id)), model_trial)
    if os.path.exists(str(id)):
        raise ValueError(f"{id} is not a model: give a file that ends in .xml or .urdf")
    refuse_in_child()
    spec = gym.spec(find_task(cast(str, id)))
    num_envs, steps = _sizes(num_envs, steps, NUM_ENVS, STEPS)
    options = _copied_defaults(spec) | env_options
    trial = Trial(cast(EntryPoint, spec.entry_point), num_envs, steps, resolve_seed(seed), options)
    notes = []
    with torch_flags(on=False):
        if "episode_length" not in env_options:
            with closing(trial.make(graph=False)) as env:
                length = min(env.episode_length or steps, max(steps // 2, 1))
            trial = replace(trial, options={"stagger": True} | options | {"episode_length": length})
            if length != env.episode_length:
                notes.append(f"Episodes were cut to {length} steps; more steps reach further.")
        return _verify_task(trial, notes)


def _copied_defaults(spec: EnvSpec) -> dict[str, Any]:
    """Copy the registered options, as `gym.make` does, so that no run changes the registry's."""
    copies = {}
    for name, value in spec.kwargs.items():
        try:
            copies[name] = copy.deepcopy(value)
        except TypeError as error:
            raise TypeError(
                f"{spec.id} is registered with the option {name}, which cannot be copied: {error}. "
                "Make it in the task's constructor instead"
            ) from error
    return copies


def _sizes(
    num_envs: int | None, steps: int | None, usual_envs: int, usual_steps: int
) -> tuple[int, int]:
    """Check the numbers of envs and of steps, and put the usual ones in place of `None`."""
    return (
        whole_number("num_envs", usual_envs if num_envs is None else num_envs),
        whole_number("steps", usual_steps if steps is None else steps),
    )


def _verify_task(trial: Trial, notes: list[str]) -> Report:
    """Run every check of a task, and after a failure look for the lines that may have caused it."""
    env = trial.make()
    code = TaskCode(trial.entry_point.task)
    scene = env.scene
    title = (
        f"{trial.entry_point.id}: {trial.num_envs} envs, {trial.steps} steps, seed {trial.seed}; "
        f"{scene.device}, engine {scene.engine}, backend {scene.backend}; {scene.guarantee.name}"
    )
    comparisons = Comparisons(trial, env)
    audit = Audit(trial, deep=False)
    draws = _check("no global generator in a hook", partial(_first_draw, audit), code)
    with ExitStack() as stack:
        runs = FreshRuns(trial, audit.sets_of_names, stack)
        checks = [_check(name, each, code) for name, each in comparisons.in_this_process().items()]
        fresh = _check("in a fresh process", partial(comparisons.in_fresh_processes, runs), code)
    report = Report(title, [*checks, fresh, draws], [], notes + comparisons.notes + runs.notes)
    if report.ok:
        return report
    if comparisons.overflows:
        return replace(report, suspects=None)
    deep = Audit(trial, deep=True)
    with suppress(Exception):  # poison can stop a task; what was found by then stands
        deep.run()
    processes_differ = fresh.result != "passed"
    suspects = deep.suspects(processes_differ) or audit.suspects(processes_differ)
    return replace(report, suspects=suspects)


def _check(name: str, comparison: Comparison, code: TaskCode) -> Check:
    """Run one comparison, and turn what it returns or raises into a row of the report."""
    try:
        difference = comparison()
    except Skipped as reason:
        return Check(name, "skipped", str(reason))
    except Exception as error:  # the plain run did not raise, so this too is a difference
        return Check(name, "failed", f"{type(error).__name__}: {code.locate(error)}")
    return Check(name, "passed") if difference is None else Check(name, "failed", difference)


def _first_draw(audit: Audit) -> str | None:
    """Run an audit, and name the first line of a hook that draws from a global generator."""
    try:
        audit.run()
    except Exception as error:
        if not audit.draws_in_hooks:
            raise Skipped(f"the task cannot run under watch: {error}") from error
    return str(audit.draws_in_hooks[0]) if audit.draws_in_hooks else None
