"""`--check`: trains twice in fresh processes, and finds the first iteration that differs."""

import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from simstate.storage.text import printable
from simstate.train.curve import HASH, Curve
from simstate.train.folder import Folder


def check(arguments: Sequence[str], out: Path | None) -> int:
    """The first run stays in `out`, if there is one."""
    command = [sys.executable, *_script(), *(word for word in arguments if word != "--check")]
    curves = []
    with tempfile.TemporaryDirectory() as scratch:
        for path in (out or Path(scratch, "first"), Path(scratch, "second")):
            done = subprocess.run([*command, f"--out={path}"], stdout=subprocess.DEVNULL)
            if done.returncode:
                raise RuntimeError(f"a run failed with exit code {done.returncode}")
            curves.append(Folder(path).load().curve)
    if difference := first_difference(*curves):
        print(difference)
        return 1
    print(f"both runs agree in all {len(curves[0])} iterations")
    print(f"weights sha256: {curves[0].rows[-1][HASH]}")
    return 0


def first_difference(first: Curve, second: Curve) -> str | None:
    for one, other in zip(first.rows, second.rows, strict=True):
        if names := [name for name in one if one[name] != other.get(name)]:
            lines = [f"  {printable(name)}: {one[name]} and {other.get(name)}" for name in names]
            return "\n".join([f"the runs first differ at iteration {one['iteration']}:", *lines])
    return None


def _script() -> list[str]:
    """What Python needs in order to run the main module again."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    return ["-m", spec.name] if spec is not None else [sys.argv[0]]
