"""The formats of stored files, each with a step from every released version to the next."""

import csv
import io
from typing import Any

from simstate.storage.files import Format


def _snapshot_to_2(about: dict[str, Any]) -> None:
    about["origin"]["corrections"] = []


def _recording_to_2(about: dict[str, Any]) -> None:
    if "origin" in about:  # or else it is a chunk's
        _snapshot_to_2(about)
        _drop_own_on_fault(about["setup"]["options"])


def _checkpoint_to_2(about: dict[str, Any]) -> None:
    for rank in about["ranks"]:
        _snapshot_to_2(rank["about"])
    _drop_own_on_fault(about["plan"]["options"])
    about["curve"] = _quote_carriage_returns(about["curve"])


def _quote_carriage_returns(table: str) -> str:
    """Rows of this CSV end in a line feed, and a carriage return in a name could lack quotes."""
    escaped = table.replace("\\", "\\\\").replace("\r", "\\\r")
    text = io.StringIO()
    csv.writer(text).writerows(csv.reader(io.StringIO(escaped), escapechar="\\"))
    return text.getvalue()


def _drop_own_on_fault(options: dict[str, Any]) -> None:
    """A task could have an option of this name, which the env would now get."""
    if options.get("on_fault") not in ("warn", "raise", "ignore"):
        options.pop("on_fault", None)


SNAPSHOT = Format("snapshot", (_snapshot_to_2,))
RECORDING = Format("recording", (_recording_to_2,))
CHECKPOINT = Format("checkpoint", (_checkpoint_to_2,))
