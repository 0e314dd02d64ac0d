"""A run's JSON file: the machine, the options, and every reading so far."""

import json
import os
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

_PACKAGES = ("torch", "warp-lang", "mujoco-core", "mujoco-warp", "gymnasium", "numpy", "simstate")


class Report:
    def __init__(self, path: Path, options: Options) -> None:
        self.path, self._options = path, options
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
        draft = self.path.with_name(f"{self.path.name}.part")
        draft.write_text(json.dumps(self.data, indent=1, default=str), encoding="utf-8")
        draft.replace(self.path)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _hardware(device: torch.device) -> dict[str, Any]:
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    return {"gpu": gpu, "cpu": _cpu_model(), "cores": usable_cores(), "os": platform.platform()}


def _cpu_model() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
