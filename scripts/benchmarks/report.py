"""A run's JSON file: the machine, the options, and every reading so far."""

import json
import platform
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks.options import Options
from benchmarks.reach import summarise
from benchmarks.results import Readings, Table
from simstate.compute.compiling import usable_cores
from simstate.compute.tensors import CPU
from simstate.recording.setup import _device_model
from simstate.storage.files import write_file

_PACKAGES = ("torch", "warp-lang", "mujoco-core", "mujoco-warp", "gymnasium", "numpy", "simstate")


class Report:
    def __init__(self, path: Path, options: Options) -> None:
        self.path = path
        self._options = options
        self._measured: dict[str, Readings | str] = {}
        versions = {package: version(package) for package in _PACKAGES}
        self.data: dict[str, Any] = {
            "started": datetime.now(UTC).isoformat(timespec="seconds"),
            "hardware": _hardware(options.device),
            "versions": {"python": platform.python_version(), **versions},
            "options": asdict(options),
            "parts": {},
        }
        self._write()  # so that a bad path fails before the measurements

    def keep(self, part: str, tables: list[Table], seconds: float) -> None:
        self.data["parts"][part] = {"seconds": seconds, "tables": [asdict(x) for x in tables]}
        for table in tables:
            self._measured |= table.measured
        self._write()

    def summary(self) -> Table:
        return summarise(self._measured, self._options)

    def heading(self) -> str:
        hardware = self.data["hardware"]
        cpu = f"{hardware['cores']} cores of {hardware['cpu']}"
        machine = ", ".join(filter(None, [hardware["gpu"], cpu]))
        versions = ", ".join(" ".join(pair) for pair in self.data["versions"].items())
        return f"{self._options.num_envs} envs on {machine}; {versions}"

    def _write(self) -> None:
        self.data["summary"] = asdict(self.summary())["rows"]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_file(self.path, json.dumps(self.data, indent=1, default=str).encode())


def _hardware(device: torch.device) -> dict[str, Any]:
    gpu = _device_model(device) if device.type == "cuda" else None
    cpu = _device_model(CPU).removeprefix("a CPU, ")
    return {"gpu": gpu, "cpu": cpu, "cores": usable_cores(), "os": platform.platform()}
