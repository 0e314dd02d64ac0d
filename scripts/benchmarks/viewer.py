"""Measures what `train.py --view` costs, with no tab and with one in a headless Chromium."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.options import ANT, Options, short_name
from benchmarks.processes import run_isolated, wait_for_turn
from benchmarks.results import Row, Table, rates
from benchmarks.timing import seconds_over, take_turns
from benchmarks.walking import ROUGH
from simstate.train import Run

VIEWED = (ANT, ROUGH, "simstate/PickCube-v0")
_NO_TAB, _TAB = "no tab", "a tab"
_HOST = "127.0.0.1"
_PATIENCE = 120  # s for a tab to connect or to go
_SETTLING = 2  # s in which a new tab gets its meshes
_FLAGS = [
    "--headless",
    "--no-sandbox",  # which a container lacks the rights for
    "--use-angle=swiftshader",
    "--enable-unsafe-swiftshader",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {_HOST}",
]


def measure(options: Options) -> Iterator[Table]:
    """Time the training of each task in a process of its own."""
    jobs = [partial(training, task, options) for task in VIEWED if task in options.tasks]
    yield from run_isolated(jobs, share_device=False)


def training(task: str, options: Options) -> Table:
    """Time the iterations of one run with no tab and with a tab, each between turns with no viewer.

    Iterations get slower as the run goes on, so a baseline that always came first would be
    too fast. The mean of the turns before and after cancels that drift.
    """
    import train  # needs rsl-rl
    from simstate.viewer.live import LiveViewer  # needs viser
    from simstate.viewer.server import Server

    settings: dict[str, Any] = train.DEFAULTS | train.TUNED[task]
    batch: dict[str, Any] = {"num_envs": options.num_envs, "device": options.device}
    run = Run(task=task, seed=0, out=Path(), options={"stagger": True}, settings=settings, **batch)
    env, ppo = train.build(run)
    with redirect_stdout(None):
        server = Server(_HOST, 0)
    viewer = LiveViewer(env.batch.core, server, speed="full speed")
    iterate = partial(train.iterate, run, env, ppo)
    for _ in range(3):
        iterate()
    iterations = range(max(3 * options.steps // settings["steps"], 1))

    def clock(watcher: LiveViewer | None) -> float:
        env.batch.core.runner.watcher = watcher
        return seconds_over(lambda _: iterate(), iterations, options.device)

    def with_a_tab(program: str) -> float:
        env.batch.core.runner.watcher = viewer
        with _tab(program, server.url):
            _until(lambda: server.has_tabs, "connect", lambda: time.sleep(0.1))
            before = viewer.stage.frame
            _until(lambda: viewer.stage.frame is not before, "get a frame", iterate)
            settled = time.monotonic() + _SETTLING
            _until(lambda: time.monotonic() > settled, "settle", iterate)
            seconds = clock(viewer)
            if not server.has_tabs:
                raise RuntimeError("Chromium's tab closed while it was timed")
        _until(lambda: not server.has_tabs, "close", lambda: time.sleep(0.1))
        for _ in range(3):  # the device has been idle
            iterate()
        return seconds

    watched = {_NO_TAB: partial(clock, viewer)}
    if program := shutil.which("chromium") or shutil.which("chromium-browser"):
        watched[_TAB] = partial(with_a_tab, program)
    clocks: dict[int | str, Callable[[], float]] = {0: partial(clock, None)}
    for turn, (name, timed) in enumerate(watched.items()):
        clocks |= {name: timed, turn + 1: clocks[0]}
    wait_for_turn()
    with server:
        seconds = take_turns(clocks, options.repeats)

    steps = len(iterations) * settings["steps"] * options.num_envs
    row: Row = {"task": short_name(task), "env steps a second": rates(steps, seconds[0])}
    for turn, name in enumerate(watched):
        around = list(map(fmean, zip(seconds[turn], seconds[turn + 1], strict=True)))
        row[name] = rates(steps, seconds[name]).over(rates(steps, around), ".1%")
    row.setdefault(_TAB, "Chromium is not on the PATH")
    measured = {f"viewer {name} {task}": row[name] for name in (_NO_TAB, _TAB)}
    return Table("Training with a viewer, as shares of the speed without", [row], measured)


@contextmanager
def _tab(program: str, url: str) -> Iterator[None]:
    """Keep a page open in a browser of its own, which draws few pixels since it has no GPU."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [program, *_FLAGS, f"--user-data-dir={profile}", f"{url}?fixedDpr=0.25"]
        quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, start_new_session=True, **quiet) as browser:
            try:
                yield
            finally:
                os.killpg(browser.pid, signal.SIGKILL)


def _until(is_done: Callable[[], bool], what: str, meanwhile: Callable[[], object]) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not is_done():
        if time.monotonic() > deadline:
            raise RuntimeError(f"Chromium's tab did not {what} within {_PATIENCE} s")
        meanwhile()
