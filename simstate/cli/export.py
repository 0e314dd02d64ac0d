"""The command `export`, which writes a run's policy as ONNX, or a recording as a data set."""

from pathlib import Path
from typing import Any

from simstate.datasets.export import FORMATS, export_recording
from simstate.recording.folder import MANIFEST
from simstate.storage.text import printable
from simstate.train.export import export_policy
from simstate.train.folder import CHECKPOINT_FILE


def export(source: str, out: str, **flags: Any) -> None:
    """Export a run or a recording, whichever `source` holds, and print what was written."""
    path = Path(source)
    is_run = path.is_file() or (path / CHECKPOINT_FILE).exists()
    is_recording = (path / MANIFEST).exists()
    if flags["format"] and (is_recording or not is_run):
        line = _export_recording(source, out, **flags)
    elif is_run:
        line = _export_run(source, out, flags)
    elif is_recording:
        raise ValueError(f"{source} is a recording, so give --format {' or '.join(FORMATS)}")
    else:
        why = f"it has no {CHECKPOINT_FILE} or {MANIFEST}" if path.exists() else "it does not exist"
        raise FileNotFoundError(f"{source} is neither a run nor a recording: {why}")
    print(printable(line))


def _export_run(source: str, out: str, flags: dict[str, Any]) -> str:
    for name in ("format", "successful", "instruction", "device"):
        if flags[name] not in (None, False):
            raise ValueError(f"--{name} is for a recording, and {source} is a run; leave it out")
    metadata = export_policy(source, out, task=flags["task"], options=dict(flags["options"]))
    groups = metadata["observation_groups"]
    seen = ", ".join(f"{x['name']!r} ({' x '.join(map(str, x['shape']))})" for x in groups)
    period = metadata.get("control_period")
    return (
        f"{out}: {metadata['task']} after {metadata['iterations']} iterations, from {seen} to "
        f"actions ({metadata['action_size']}){f', every {period} s' if period else ''}"
    )


def _export_recording(
    source: str,
    out: str,
    format: str,
    device: str | None,
    options: list[tuple[str, Any]],
    **flags: Any,
) -> str:
    changes = ({} if device is None else {"device": device}) | dict(options)
    summary = export_recording(source, out, format, options=changes, **flags)
    line = f"{out}: {summary.episodes:,} episodes, {summary.steps:,} steps"
    left_out = summary.describe_left_out()
    return f"{line}; left out {left_out}" if left_out else line
