"""Runs a trial in new Python processes, each with another order for sets of strings."""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import cloudpickle

from simstate.storage.formats import Format
from simstate.verification.report import Skipped
from simstate.verification.trial import Trace, Trial

_FORMAT = Format("trace", ())
_IN_CHILD = "SIMSTATE_VERIFY_CHILD"
_PROCESSES = 2
_HASH_SEEDS = 24
_RUN_TRIAL = f"import sys; from {__name__} import run_in_child; run_in_child(sys.argv[1])"
_PRINT_ORDERS = "import json, sys; print(json.dumps([list(set(x)) for x in json.load(sys.stdin)]))"


class FreshRuns:
    """Runs of a trial in new processes, which start at once and work beside this one.

    Args:
        trial: What to run.
        sets: The task's sets of strings, each in its order in this process.
        stack: What ends the processes and deletes their files when it closes.

    Attributes:
        notes: What the report should say of these runs.
    """

    def __init__(self, trial: Trial, sets: list[list[str]], stack: ExitStack) -> None:
        self._runs: list[tuple[subprocess.Popen[bytes], Path]] = []
        self._problem = ""
        self.notes = []
        if trial.entry_point.task.__module__ == "__main__":
            self.notes.append(
                "The fresh processes got a copy of the task, and did not rerun the script."
            )
        try:
            job = cloudpickle.dumps(trial)
        except Exception as error:  # pickling runs code of the task's
            names = [name for name, value in trial.options.items() if not _can_pickle(value)]
            what = f"the option {', '.join(names)}" if names else "the task"
            self._problem = f"{what} cannot be sent to another process: {error}"
            return
        try:
            self._runs = [stack.enter_context(_started(job, seed)) for seed in _hash_seeds(sets)]
        except OSError as error:
            self._problem = f"cannot write temporary files, or start a process: {error}"

    def traces(self) -> Iterator[Trace]:
        """Wait for each process and yield its trace, or raise `Skipped` if it could not run."""
        if self._problem:
            raise Skipped(self._problem)
        for process, folder in self._runs:
            if process.wait():
                last = (folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
                raise Skipped(f"the process failed: {last or f'exit status {process.returncode}'}")
            arrays, names = _FORMAT.load(folder / "trace")
            yield {int(step): {x: arrays[f"{step}/{x}"] for x in names[step]} for step in names}


def refuse_in_child() -> None:
    """Raise in a process that `verify` started, where another call would start more without end."""
    if _IN_CHILD in os.environ:
        raise RuntimeError(
            "importing the task's module calls verify; put that under if __name__ == '__main__'"
        )


def run_in_child(path: str) -> None:
    """Run the trial that the parent process wrote to standard input, and save its trace."""
    trial = pickle.load(sys.stdin.buffer)
    trace = trial.run(trial.make())
    arrays = {f"{step}/{name}": x for step, now in trace.items() for name, x in now.items()}
    _FORMAT.save(path, arrays, {step: list(now) for step, now in trace.items()})


def _can_pickle(value: object) -> bool:
    with suppress(Exception):
        cloudpickle.dumps(value)
        return True
    return False


@contextmanager
def _started(job: bytes, hash_seed: str) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    """Start a process on a pickled trial, and yield it with the folder of its log and trace."""
    search = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    env = {**os.environ, "PYTHONHASHSEED": hash_seed, "PYTHONPATH": search, _IN_CHILD: "1"}
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile() as stdin:
        stdin.write(job)
        stdin.seek(0)
        command = [sys.executable, "-P", "-c", _RUN_TRIAL, str(Path(name, "trace"))]
        with (
            Path(name, "log").open("wb") as log,
            subprocess.Popen(
                command, stdin=stdin, stdout=subprocess.DEVNULL, stderr=log, env=env
            ) as process,
        ):
            try:
                yield process, Path(name)
            finally:
                process.kill()


def _hash_seeds(sets: list[list[str]]) -> list[str]:
    """Choose a `PYTHONHASHSEED` for each process, so that together they reorder the most sets.

    Just any seed will not do, because two names keep their order under every second one.
    """
    own = os.environ.get("PYTHONHASHSEED")
    seeds = [seed for seed in map(str, range(1, _HASH_SEEDS)) if seed != own]
    chosen = []
    reordered = {seed: _reordered(sets, seed) if sets else set() for seed in seeds}
    for _ in range(_PROCESSES):
        chosen.append(max(reordered, key=lambda seed: len(reordered[seed])))
        covered = reordered.pop(chosen[-1])
        reordered = {seed: found - covered for seed, found in reordered.items()}
    return chosen


def _reordered(sets: list[list[str]], hash_seed: str) -> set[int]:
    """Return the indices of the sets that have another order in a process with this hash seed."""
    env = {**os.environ, "PYTHONHASHSEED": hash_seed}
    command = [sys.executable, "-S", "-P", "-c", _PRINT_ORDERS]
    orders = json.loads(
        subprocess.check_output(command, input=json.dumps(sets), env=env, text=True)
    )
    return {i for i, order in enumerate(orders) if order != sets[i]}
