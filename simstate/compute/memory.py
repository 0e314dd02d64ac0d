"""Errors that say what did not fit when a batch is too large for its device."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch

# How torch, Warp and CUDA word a failed allocation, and how Warp words an array that is too long.
_NO_MEMORY = re.compile(
    r"DefaultCPUAllocator|Failed to allocate \d+ bytes|(CUDA|Graph).*out of memory"
)
_TOO_LONG = "signed 32-bit integer"


class BatchTooLargeError(torch.OutOfMemoryError, MemoryError):
    """The error for a batch that does not fit in memory.

    It has the types that torch and NumPy raise, for callers that retry with fewer envs.
    """


def check_fit(bytes_per_env: Mapping[str, int], num_envs: int, device: torch.device) -> None:
    """Raise if a batch cannot fit even on an idle device.

    On a CPU, Linux would grant the memory and then kill the process.
    """
    needed = num_envs * sum(bytes_per_env.values())
    total = _total_bytes(device)
    if total is not None and needed > total:
        parts = sorted(bytes_per_env.items(), key=lambda part: -part[1])
        listed = ", ".join(f"{_size(num_envs * size)} for {name}" for name, size in parts if size)
        raise BatchTooLargeError(
            f"{num_envs:,} envs do not fit on {device}, which has {_size(total)}: they need at "
            f"least {listed}. Use fewer envs"
        )


@contextmanager
def explain_out_of_memory(what: str, num_envs: int, device: torch.device) -> Iterator[None]:
    """Turn a failed allocation inside the block into an error that names `what`."""
    try:
        yield
    except BatchTooLargeError:
        raise
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, MemoryError) or _NO_MEMORY.search(str(error))):
            raise
        cause = str(error).partition("\n")[0].partition(". GPU")[0] or "out of memory"
        raise BatchTooLargeError(
            f"{num_envs:,} envs do not fit on {device}: there was no room for {what} ({cause}). "
            "Use fewer envs, or free the memory that other scenes and programs hold"
        ) from error
    except ValueError as error:
        if _TOO_LONG not in str(error):
            raise
        raise ValueError(
            f"{num_envs:,} envs do not fit in Warp's arrays: {what} would have over 2**31 entries. "
            "Use fewer envs"
        ) from error


def _total_bytes(device: torch.device) -> int | None:
    """Return the device's memory, with a CPU's swap, or `None` if that is not known."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    found = re.findall(r"(?:Mem|Swap)Total:\s*(\d+) kB", _read("/proc/meminfo"))
    if len(found) != 2:
        return None
    memory, swap = (1024 * int(size) for size in found)
    limit = _read("/sys/fs/cgroup/memory.max").strip()  # a container's
    return min(memory, int(limit) if limit.isdecimal() else memory) + swap


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB"
