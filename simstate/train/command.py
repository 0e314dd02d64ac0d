"""Checks a training script's flags, and runs the mode that they ask for."""

import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module

from simstate.compute.options import whole_number
from simstate.console.errors import exit_code_of
from simstate.rl.extras import needs_extra
from simstate.train.arguments import make_parser
from simstate.train.check import check
from simstate.train.checkpoint import Checkpoint
from simstate.train.folder import Folder
from simstate.train.overrides import flag_of
from simstate.train.plan import new_plan, resumed_plan
from simstate.train.play import play
from simstate.train.ranks import Ranks
from simstate.train.run import Build, Iterate, Script, Settings
from simstate.train.training import Training


def main(
    build: Build,
    iterate: Iterate,
    defaults: Settings,
    tuned: Mapping[str, Settings] | None = None,
    *,
    argv: Sequence[str] | None = None,
) -> int:
    """Runs a training script's command line, and returns its exit code.

    `build(run)` seeds the learner, and returns an `RslRlEnv` and rsl-rl's PPO. `iterate(run, env,
    ppo)` runs one iteration, and returns numbers for the curve. `defaults` has "num_envs",
    "iterations" and the script's own settings. `tuned` overrides them by task id.
    """
    script = Script(build, iterate, defaults, tuned or {})
    parser = make_parser(defaults)
    arguments = sys.argv[1:] if argv is None else list(argv)
    flags = parser.parse_args(arguments)

    def work() -> int:
        with needs_extra("training", "rsl-rl"):
            for library in ("rsl_rl.algorithms", "matplotlib"):
                import_module(library)
        ranks = Ranks.find(flags.device or ("cpu" if flags.engine == "mujoco" else None))
        _check_modes(flags, ranks)
        if flags.check:
            new_plan(script, flags, ranks)
            return check(arguments, flags.out)
        with ranks.connected():
            (play if flags.play else _train)(script, flags, ranks)
        return 0

    return exit_code_of(work, parser.prog, flags.traceback)


def _check_modes(flags: Namespace, ranks: Ranks) -> None:
    if flags.out is None and not flags.check:
        raise ValueError("give --out, the run's folder")
    if flags.overwrite and (flags.resume or flags.play):
        raise ValueError("--overwrite starts a new run; leave it out of --resume and --play")
    if ranks.is_launched and (flags.check or flags.play):
        raise ValueError("--check and --play run without torchrun; compare two runs' curve.csv")
    for name, least in (("play_seed", 0), ("video_steps", 0), ("video_envs", 1)):
        if (value := getattr(flags, name)) is not None:
            if not flags.play:
                raise ValueError(f"{flag_of(name)} needs --play")
            whole_number(flag_of(name), value, least=least)


def _train(script: Script, flags: Namespace, ranks: Ranks) -> None:
    folder = Folder(flags.out)
    plan = None if flags.resume else new_plan(script, flags, ranks)  # before the folder is made
    with ExitStack() as stack:
        start = ranks.on_first(partial(_open, folder, flags, stack))
        if start is not None:
            if flags.device is None and not ranks.is_launched:
                ranks = Ranks.find(start.plan.device_type)
            plan = resumed_plan(script, flags, ranks, start.plan)
            if plan.iterations < (done := len(start.curve)):
                raise ValueError(f"--iterations counts them all, and the run has done {done}")
        plan = plan or new_plan(script, flags, ranks)
        Training(script, plan, ranks, flags, folder, start).finish()


def _open(folder: Folder, flags: Namespace, stack: ExitStack) -> Checkpoint | None:
    """Takes the folder. One that a run left before its first checkpoint resumes from the start."""
    if flags.resume and not folder.path.is_dir():
        raise FileNotFoundError(f"there is no run to resume: {folder.path} does not exist")
    stack.enter_context(folder.locked())
    if flags.resume:
        return folder.resume() if folder.has_run or flags.task is None else None
    if not flags.overwrite:
        folder.check_free()
    return None
