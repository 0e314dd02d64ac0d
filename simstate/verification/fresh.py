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

from simstate.storage.files import Format
from simstate.verification.report import Skipped
from simstate.verification.trial import Trace, Trial

_FORMAT = Format("trace", ())
_IN_CHILD = "SIMSTATE_VERIFY_CHILD"
_PROCESSES = 2
_HASH_SEEDS = 24
_SERVE = f"import sys; from {__name__} import serve; serve(sys.argv[1])"
_ORDER = "import json, sys; print(json.dumps([list(set(x)) for x in json.load(sys.stdin)]))"


class FreshRuns:
    """They run beside this process. `sets` are the task's sets of names, in their order here."""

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
        if self._problem:
            raise Skipped(self._problem)
        for process, folder in self._runs:
            if process.wait():
                last = (folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
                raise Skipped(f"the process failed: {last or f'exit status {process.returncode}'}")
            arrays, names = _FORMAT.load(folder / "trace")
            yield {int(step): {x: arrays[f"{step}/{x}"] for x in names[step]} for step in names}


def refuse_in_child() -> None:
    if _IN_CHILD in os.environ:
        raise RuntimeError(
            "importing the task's module calls verify; put that under if __name__ == '__main__'"
        )


def serve(path: str) -> None:
    """Runs the trial that the parent process wrote to standard input."""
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
    search = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
    env = {**os.environ, "PYTHONHASHSEED": hash_seed, "PYTHONPATH": search, _IN_CHILD: "1"}
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile() as stdin:
        stdin.write(job)
        stdin.seek(0)
        command = [sys.executable, "-P", "-c", _SERVE, str(Path(name, "trace"))]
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
    """Those that reorder the most sets. Two names keep their order under every second seed."""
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
    env = {**os.environ, "PYTHONHASHSEED": hash_seed}
    command = [sys.executable, "-S", "-P", "-c", _ORDER]
    orders = json.loads(
        subprocess.check_output(command, input=json.dumps(sets), env=env, text=True)
    )
    return {i for i, order in enumerate(orders) if order != sets[i]}
