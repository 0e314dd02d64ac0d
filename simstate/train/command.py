"""The entry point of a training script, which trains, resumes, checks or plays a run."""

import subprocess
import sys
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

from simstate.compute.installation import needs_extra
from simstate.compute.options import whole_number
from simstate.console.errors import exit_code_of
from simstate.storage.text import printable
from simstate.train.checkpoint import Checkpoint
from simstate.train.curve import HASH, Curve
from simstate.train.flags import flag_of, make_parser
from simstate.train.folder import Folder
from simstate.train.logs import require_logger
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
    visual: Settings | None = None,
    argv: Sequence[str] | None = None,
) -> int:
    """Run a training script's command line.

    It trains, or does what `--resume`, `--check` or `--play` asks for. Bad input is reported in one
    line on stderr.

    Args:
        build: A function `build(run)` that seeds the learner, and returns an `RslRlEnv` and a
            `PPO`, which may be rsl-rl's own. `run` is a `Run`.
        iterate: A function `iterate(run, env, ppo)` that does one rollout and update, and returns a
            dict of numbers for the learning curve.
        defaults: The values of "num_envs", "iterations" and the script's own settings, which
            `--set` can change. They must be numbers, strings, paths, arrays, or lists, tuples and
            dicts of them.
        tuned: By task id, the values that differ from `defaults`.
        visual: The values that differ from both, in a run whose option `obs_mode` is not "state".
        argv: The arguments of the command line. By default they are `sys.argv[1:]`.

    Returns:
        The exit code, which is 0, or 1 after an error or a failed check, or 130 after Ctrl-C.
    """
    script = Script(build, iterate, defaults, tuned or {}, visual or {})
    parser = make_parser(defaults)
    arguments = sys.argv[1:] if argv is None else list(argv)
    flags = parser.parse_args(arguments)

    def work() -> int:
        with needs_extra("training", "rsl-rl"):
            for library in ("rsl_rl.algorithms", "matplotlib"):
                import_module(library)
        ranks = Ranks.find(flags.device or ("cpu" if flags.engine == "mujoco" else None))
        _validate_modes(flags, ranks)
        if flags.check:
            new_plan(script, flags, ranks)  # reports bad flags before any process starts
            return _check_repeats(arguments, flags.out)
        with ranks.connected():
            if flags.play:
                play(script, flags, ranks)
            else:
                _train(script, flags, ranks)
        return 0

    return exit_code_of(work, parser.prog, flags.traceback)


def _validate_modes(flags: Namespace, ranks: Ranks) -> None:
    """Raise if a flag is missing, or does not fit the mode that the flags choose."""
    if flags.out is None and not flags.check:
        raise ValueError("give --out, the run's folder")
    if flags.overwrite and (flags.resume or flags.play):
        raise ValueError("--overwrite starts a new run; leave it out of --resume and --play")
    if ranks.is_launched and (flags.check or flags.play):
        raise ValueError("--check and --play run without torchrun; compare two runs' curve.csv")
    if flags.view and (flags.check or flags.play):
        raise ValueError("--view shows training; for a policy, use simstate view TASK --policy DIR")
    if not flags.view and (flags.host is not None or flags.port is not None):
        raise ValueError("--host and --port need --view")
    for name, least in (("episodes", 1), ("play_seed", 0), ("video_steps", 0), ("video_envs", 1)):
        if (value := getattr(flags, name)) is not None:
            if not flags.play:
                raise ValueError(f"{flag_of(name)} needs --play")
            whole_number(flag_of(name), value, least=least)


def _train(script: Script, flags: Namespace, ranks: Ranks) -> None:
    """Train a new run or resume a saved one, while holding the lock of its folder."""
    require_logger(flags.logger)
    folder = Folder(flags.out)
    plan = None if flags.resume else new_plan(script, flags, ranks)  # before the folder is made
    with ExitStack() as stack:
        if flags.view:
            script = _with_viewer(script, flags, ranks, stack)
        start = ranks.on_first(partial(_open_folder, folder, flags, stack))
        if start is not None:
            if flags.device is None and not ranks.is_launched:
                ranks = Ranks.find(start.plan.device_type)
            plan = resumed_plan(script, flags, ranks, start.plan)
            if plan.iterations < (done := len(start.curve)):
                raise ValueError(f"--iterations counts them all, and the run has done {done}")
        plan = plan or new_plan(script, flags, ranks)
        Training(script, plan, ranks, flags, folder, start).run()


def _with_viewer(script: Script, flags: Namespace, ranks: Ranks, stack: ExitStack) -> Script:
    """Serve a page from rank 0 until `stack` closes, and return a script that shows its envs."""
    from simstate.viewer.live import LiveViewer  # needs the extra
    from simstate.viewer.server import Server

    servers: list[Server] = []
    ranks.on_first(lambda: servers.append(stack.enter_context(Server(flags.host, flags.port))))
    if not servers:
        return script
    return replace(script, show=partial(LiveViewer, server=servers[0], speed="full speed"))


def _open_folder(folder: Folder, flags: Namespace, stack: ExitStack) -> Checkpoint | None:
    """Lock the folder until `stack` closes, and return the checkpoint to resume, if any.

    A run that stopped before its first checkpoint resumes from the start, if `--task` names it.
    """
    if flags.resume and not folder.path.is_dir():
        raise FileNotFoundError(f"there is no run to resume: {folder.path} does not exist")
    stack.enter_context(folder.locked())
    if flags.resume and (folder.has_run or flags.task is None):
        return folder.resume()
    if flags.resume:
        warnings.warn(
            f"{folder.path} has no checkpoint, so a new run starts with this command's options",
            stacklevel=1,
        )
    elif not flags.overwrite:
        folder.check_free()
    return None


def _check_repeats(arguments: Sequence[str], out: Path | None) -> int:
    """Train twice in fresh processes, print whether the runs agree, and return the exit code.

    The first run stays in `out`, if there is one.
    """
    command = [sys.executable, *_script(), *(word for word in arguments if word != "--check")]
    curves = []
    with tempfile.TemporaryDirectory() as scratch:
        for path in (out or Path(scratch, "first"), Path(scratch, "second")):
            own = [f"--out={path}"] if path == out else [f"--out={path}", "--logger=none"]
            done = subprocess.run([*command, *own], stdout=subprocess.DEVNULL)
            if done.returncode:
                raise RuntimeError(f"a run failed with exit code {done.returncode}")
            curves.append(Folder(path).load().curve)
    if difference := _first_difference(*curves):
        print(difference)
        return 1
    print(f"both runs agree in all {len(curves[0])} iterations")
    print(f"weights sha256: {curves[0].rows[-1][HASH]}")
    return 0


def _first_difference(first: Curve, second: Curve) -> str | None:
    """Describe the first iteration in which two curves differ, or return `None`."""
    for one, other in zip(first.rows, second.rows, strict=True):
        if names := [name for name in one if one[name] != other.get(name)]:
            lines = [f"  {printable(name)}: {one[name]} and {other.get(name)}" for name in names]
            return "\n".join([f"the runs first differ at iteration {one['iteration']}:", *lines])
    return None


def _script() -> list[str]:
    """Return the arguments with which Python runs the main module again."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return ["-m", spec.name] if spec is not None else [sys.argv[0]]
