"""The command `export`, which writes a recording as a data set."""

from typing import Any

from simstate.datasets.export import export_recording
from simstate.storage.text import printable


def export(
    source: str,
    out: str,
    format: str,
    device: str | None,
    options: list[tuple[str, Any]],
    **flags: Any,
) -> None:
    """Export a recording, and print what was written and what was left out."""
    changes = ({} if device is None else {"device": device}) | dict(options)
    summary = export_recording(source, out, format, options=changes, **flags)
    line = f"{out}: {summary.episodes:,} episodes, {summary.steps:,} steps"
    left_out = summary.describe_left_out()
    print(printable(f"{line}; left out {left_out}" if left_out else line))
