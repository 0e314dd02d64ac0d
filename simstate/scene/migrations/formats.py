"""The formats of stored files, each with a step from every released version to the next."""

from typing import Any

from simstate.scene.storage import Format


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


def _drop_own_on_fault(options: dict[str, Any]) -> None:
    """A task could have an option of this name, which the env would now get."""
    if options.get("on_fault") not in ("warn", "raise", "ignore"):
        options.pop("on_fault", None)


SNAPSHOT = Format("snapshot", (_snapshot_to_2,))
RECORDING = Format("recording", (_recording_to_2,))
CHECKPOINT = Format("checkpoint", (_checkpoint_to_2,))
