"""Says what a recording holds."""

import numpy as np

from simstate.recording.reader import Recording
from simstate.storage.files import Arrays
from simstate.storage.text import format_table, printable
from simstate.vector.faults import Fault

_MOST_ROWS = 200


def print_contents(recording: Recording, takes: Arrays, everything: bool) -> None:
    """Unless `everything`, a long list is cut down to its faults and its first episodes."""
    manifest = recording.manifest
    setup = recording.manifest.setup
    notes = {
        "only episodes with a fault": manifest.faults_only,
        "with states for --playback": manifest.states,
        "not closed, so it ends at its last whole chunk": manifest.chunks is None,
        "damaged, so some steps are lost": bool(recording.losses),
    }
    held = [f"{len(manifest.envs)} of {setup.num_envs} envs", *filter(notes.get, notes)]
    print(printable(f"{recording.path}: {manifest.provenance.owner}; {'; '.join(held)}"))
    print(f"options: {', '.join(f'{k}={v!r}' for k, v in setup.env_options().items())}")
    print(f"made with: {'; '.join(f'{k}: {v}' for k, v in setup.conditions.items())}\n")
    count = len(takes.get("env", ()))
    if not count:
        print("It holds no episode.")
        return
    shown = np.sort(
        np.argsort(takes["fault"] == 0, kind="stable")[: None if everything else _MOST_ROWS]
    )
    header = ("env", "episode", "global id", "steps", "return", "end")
    print(format_table([header, *(_row(takes, i) for i in shown)]))
    if len(shown) < count:
        print(f"and {count - len(shown)} more, which --env K lists")


def describe_end(takes: Arrays, i: int) -> str:
    end = next((name for name in ("terminated", "truncated") if takes[name][i]), "unfinished")
    fault = Fault(int(takes["fault"][i]))
    end += f", fault {fault.name}" if fault else ""
    return f"{end}, partly lost" if takes["cut"][i] else end


def _row(takes: Arrays, i: int) -> list[str]:
    first = takes["step"][i]
    length = takes["length"][i]
    return [
        *(str(takes[name][i]) for name in ("env", "episode", "global_id")),
        f"{first + 1} to {first + length}" if first else str(length),
        f"{takes['reward'][i]:.6g}",
        describe_end(takes, i),
    ]
