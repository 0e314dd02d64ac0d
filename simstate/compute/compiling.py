"""Compilation of Warp's modules in parallel on all cores, with a progress bar."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import warp as wp
from tqdm import tqdm

_BAR = "compiling kernels, once for this model: {bar:20} {n_fmt} of {total_fmt} [{elapsed}]"


class Variant(NamedTuple):
    """The unit that Warp compiles: one module, for blocks of one size."""

    module: Any
    block_dim: int

    @classmethod
    def of(cls, kernel: wp.Kernel, device: wp.Device, block_dim: int) -> "Variant":
        """Return the variant that a launch of `kernel` needs. A CPU's blocks have one thread."""
        return cls(kernel.module, block_dim if device.is_cuda else 1)

    def is_compiled(self, device: wp.Device) -> bool:
        """Tell whether the variant is loaded already, or lies in Warp's cache on disk."""
        if (device.context, self.block_dim) in self.module.execs:
            return True
        folder = self.module.get_module_identifier(self.block_dim)
        return Path(wp.config.kernel_cache_dir, folder).is_dir()


def compile_missing(variants: Iterable[Variant], device: wp.Device) -> None:
    """Compile and load those of `variants` that are not compiled yet."""
    missing = [variant for variant in dict.fromkeys(variants) if not variant.is_compiled(device)]
    if not missing:
        return
    missing.sort(key=_source_length, reverse=True)  # so that the slowest does not start last
    with quiet_warp(), ThreadPoolExecutor(usable_cores()) as pool:
        jobs = [pool.submit(each.module.load, device, each.block_dim) for each in missing]
        try:
            for job in tqdm(as_completed(jobs), total=len(jobs), bar_format=_BAR, leave=False):
                job.result()
        finally:
            pool.shutdown(cancel_futures=True)


@contextmanager
def quiet_warp() -> Iterator[None]:
    """Keep Warp from printing a line for each module, unless its debug log is on."""
    level = wp.config.log_level
    wp.config.log_level = wp.LOG_WARNING if level == wp.LOG_INFO else level
    try:
        yield
    finally:
        wp.config.log_level = level


def usable_cores() -> int:
    """Return the number of CPU cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _source_length(variant: Variant) -> int:
    return sum(len(kernel.adj.source) for kernel in variant.module.kernels.values())
