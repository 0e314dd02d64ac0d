"""The constants and series that define the draws, for both backends.

A seed keeps its draws in every release, so nothing here may change. The platform's `log`, `sin`
and `cos` differ between devices. These series use only `+`, `-` and `*`, which do not, and run
unchanged on float32 tensors and inside Warp kernels.
"""

import math
from typing import Any, NamedTuple

# Philox4x32-10: Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3".
ROUNDS = 10
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)

WORD_MASK = 0xFFFFFFFF
PER_24_BITS = 2.0**-24
PER_32_BITS = 2.0**-32
BELOW_ONE = 1.0 - 2.0**-24
RADIANS_PER_TICK = math.tau * 2.0**-24
SQRT_HALF_BITS = 0x3F3504F3  # the float32 nearest to the root of one half


class Stream(NamedTuple):
    """The part of a draw's key and counter that comes from its name, its hook and its `per`."""

    salt: int  # 64 bits, signed, XORed into the seed
    by_episode: bool
    by_step: bool


def log_series(s: Any, exponent: Any) -> Any:
    """Return log(m * 2**exponent), from s = (m - 1) / (m + 1) for m within a factor √2 of 1."""
    z = s * s
    series = 2.0 + z * (0.66666667 + z * (0.4 + z * (0.28571429 + z * 0.22222222)))
    return exponent * 0.69314718 + s * series


def sin_series(x: Any) -> Any:
    """Return the sine of `x`, for |x| up to π/4."""
    z = x * x
    return x + x * z * (z * (8.3333333e-3 + z * (z * 2.7557319e-6 - 1.9841270e-4)) - 0.16666667)


def cos_series(x: Any) -> Any:
    """Return the cosine of `x`, for |x| up to π/4."""
    z = x * x
    return 1.0 + z * (z * (4.1666667e-2 + z * (z * 2.4801587e-5 - 1.3888889e-3)) - 0.5)
