"""Chooses a recording's episodes, replays them, and hands them to the writer of a format."""

from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from simstate.compute.installation import needs_extra
from simstate.compute.options import one_of
from simstate.datasets.source import Source
from simstate.recording.batches import Rerun
from simstate.recording.contents import Contents
from simstate.recording.replayer import Replayer
from simstate.recording.step_buffer import NO_SUCCESS
from simstate.storage.files import PathLike
from simstate.storage.folders import check_new_folder, new_folder

# Each names an extra, and a module of this package with `write(folder, source, episodes)`.
FORMATS = ("lerobot", "minari")
_FAULTY = "with a fault"
_FAILED = "without success"


@dataclass
class Summary:
    """What an export has written, and how many episodes it has left out for each reason."""

    left_out: Counter[str]
    episodes: int = 0
    steps: int = 0

    def describe_left_out(self) -> str:
        """Say how many episodes were left out for each reason, or nothing if none was."""
        return " and ".join(f"{count} {why}" for why, count in self.left_out.items() if count)


def export_recording(
    path: PathLike,
    out: PathLike,
    format: str,
    *,
    successful: bool,
    options: Mapping[str, Any],
    task: str | None,
    instruction: str | None,
) -> Summary:
    """Write the episodes that had no fault as a data set, whole or not at all.

    Args:
        path: The recording.
        out: A new or empty folder.
        format: One of `FORMATS`.
        successful: Whether to keep only the episodes whose last step was a success.
        options: Options of the env or the task, in place of the recorded ones.
        task: The task as `module:Id`, if it is not installed.
        instruction: The task in words, in place of the first line of its docstring.
    """
    with needs_extra(f"an export to {one_of('format', format, FORMATS)}", format):
        writer = import_module(f"simstate.datasets.{format}")
    check_new_folder(out)
    contents = Contents(path, task)
    summary = Summary(Counter())
    rows = _choose(contents, successful, summary)
    with closing(contents.replayer(options, rows)) as replayer:
        source = Source(replayer.env, Path(out).resolve(), instruction)
        episodes = _replay(contents, replayer, rows, successful, summary)
        with new_folder(out, "exporting") as draft, closing(episodes):
            writer.write(draft, source, episodes)
    return summary


def _choose(contents: Contents, successful: bool, summary: Summary) -> list[int]:
    """Return the rows of the episodes that are wanted, as far as the recording tells."""
    table = contents.table
    rows = np.arange(len(contents.lengths))
    if len(rows):
        rows = rows[table["fault"] == 0]
        summary.left_out[_FAULTY] = len(contents.lengths) - len(rows)
        if successful and contents.reader.manifest.holds_success:
            success = table["success"][rows]
            if (success == NO_SUCCESS).any():
                raise _no_success(contents)
            summary.left_out[_FAILED] = int((success == 0).sum())
            rows = rows[success == 1]
    if not len(rows):
        raise _nothing_left(contents, summary)
    return rows.tolist()


def _replay(
    contents: Contents, replayer: Replayer, rows: Sequence[int], successful: bool, summary: Summary
) -> Generator[Rerun, None, None]:
    """Yield the episodes that are to be written, under a progress bar, and count them."""
    with tqdm(total=len(rows), desc="exporting", unit="episode") as progress:
        for episode in replayer.rerun(contents.keys(rows)):
            if successful and episode.success is None:
                raise _no_success(contents)
            if successful and not episode.success:
                summary.left_out[_FAILED] += 1
            else:
                summary.episodes += 1
                summary.steps += episode.length
                yield episode
            progress.update()
    if not summary.episodes:
        raise _nothing_left(contents, summary)


def _no_success(contents: Contents) -> ValueError:
    owner = contents.reader.manifest.provenance.owner
    return ValueError(f"--successful needs the info 'success' for each env, which {owner} lacks")


def _nothing_left(contents: Contents, summary: Summary) -> ValueError:
    only = f", only {summary.describe_left_out()}" if summary.left_out.total() else ""
    return ValueError(f"{contents.reader.path} holds no episode to export{only}")
