"""Shows on standard error that kernels are compiling, which can take minutes the first time."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import warp as wp
from tqdm import tqdm


class _KernelCounter:
    """A Warp logger that counts the modules loaded, in place of printing a line for each."""

    def __init__(self, bar: tqdm) -> None:
        self._bar = bar
        self._compiled = 0

    def debug(self, message: str) -> None:
        pass

    def info(self, message: str) -> None:
        if "(compiled)" in message:
            self._compiled += 1
            self._bar.set_postfix_str(f"{self._compiled} compiled and cached for the next run")
        if "load on device" in message:
            self._bar.update()

    def warning(
        self, message: str, category: type[Warning] | None = None, stacklevel: int = 1
    ) -> None:
        warnings.warn(message, category, stacklevel=stacklevel)

    def error(self, message: str) -> None:
        self._bar.write(message, file=sys.stderr)


@contextmanager
def kernel_progress(
    doing: str = "compiling or loading kernels", shown: bool = True
) -> Iterator[None]:
    layout = doing + ": {n_fmt} modules [{elapsed}{postfix}]"
    with tqdm(bar_format=layout, mininterval=0.5, disable=not shown) as bar:
        before = wp.get_logger()
        wp.set_logger(_KernelCounter(bar))
        try:
            yield
        finally:
            wp.set_logger(before)
