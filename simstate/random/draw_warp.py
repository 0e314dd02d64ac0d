"""The draws as Warp kernels, one launch each, which mirror `draw_torch` operation by operation."""

from typing import Any

import torch
import warp as wp
from torch import Tensor

from simstate.compute.launch import EXACT_MODULE, shared_launcher
from simstate.random import definitions as d
from simstate.random.counters import Counters

wp.set_module_options(EXACT_MODULE)

_MULTIPLIER_0, _MULTIPLIER_1 = (wp.constant(wp.uint64(m)) for m in d.MULTIPLIERS)
_KEY_STEP_0, _KEY_STEP_1 = (wp.constant(wp.uint32(s)) for s in d.KEY_STEPS)
_log_series, _sin_series, _cos_series = (
    wp.func(series, module=__name__) for series in (d.log_series, d.sin_series, d.cos_series)
)


@wp.func
def _philox(counter: wp.vec4ui, key_low: wp.uint32, key_high: wp.uint32) -> wp.vec4ui:
    c = counter
    k0 = key_low
    k1 = key_high
    for _ in range(d.ROUNDS):
        p0 = wp.uint64(c[0]) * _MULTIPLIER_0
        p1 = wp.uint64(c[2]) * _MULTIPLIER_1
        high0 = wp.uint32(p0 >> wp.uint64(32))
        high1 = wp.uint32(p1 >> wp.uint64(32))
        c = wp.vec4ui(high1 ^ c[1] ^ k0, wp.uint32(p1), high0 ^ c[3] ^ k1, wp.uint32(p0))
        k0 += _KEY_STEP_0
        k1 += _KEY_STEP_1
    return c


@wp.func
def _block(
    counters: wp.array[wp.int64], salt: wp.int64, by_episode: int, by_step: int, block: int
) -> wp.vec4ui:
    """Return four words of an env's stream. `counters` is its seed, global id, episode and step."""
    key = counters[0] ^ salt
    episode = wp.uint32(counters[2]) * wp.uint32(by_episode)
    step = wp.uint32(counters[3]) * wp.uint32(by_step)
    counter = wp.vec4ui(wp.uint32(block), step, episode, wp.uint32(counters[1]))
    return _philox(counter, wp.uint32(key), wp.uint32(key >> wp.int64(32)))


@wp.func
def _log(x: float) -> float:
    bits = wp.cast(x, wp.int32)
    exponent = (bits - d.SQRT_HALF_BITS) >> 23
    m = wp.cast(bits - exponent * 8388608, wp.float32)
    return _log_series((m - 1.0) / (m + 1.0), float(exponent))


@wp.func
def _circle(ticks: int) -> wp.vec2:
    """Return the cosine and sine of an angle in 2**24ths of a turn."""
    quadrant = (ticks + (1 << 21)) >> 22
    x = float(ticks - (quadrant << 22)) * d.RADIANS_PER_TICK
    point = wp.vec2(_cos_series(x), _sin_series(x))
    if (quadrant & 1) != 0:
        point = wp.vec2(-point[1], point[0])
    if (quadrant & 2) != 0:
        point = wp.vec2(-point[0], -point[1])
    return point


@wp.func
def _normal_pair(first: wp.uint32, second: wp.uint32) -> wp.vec2:
    """Turn two words into two standard normals, by Box and Muller's method."""
    unit = wp.min((float(first) + 0.5) * d.PER_32_BITS, d.BELOW_ONE)
    return wp.sqrt(-2.0 * _log(unit)) * _circle(int(second >> wp.uint32(8)))


@wp.kernel
def _philox_kernel(
    counter_in: wp.array2d[wp.int64], key_in: wp.array2d[wp.int64], words_out: wp.array2d[wp.int64]
) -> None:
    row = wp.tid()
    counter = wp.vec4ui()
    for i in range(4):
        counter[i] = wp.uint32(counter_in[row, i])
    words = _philox(counter, wp.uint32(key_in[row, 0]), wp.uint32(key_in[row, 1]))
    for i in range(4):
        words_out[row, i] = wp.int64(words[i])


@wp.kernel
def _uniform_kernel(
    counters_in: wp.array2d[wp.int64],
    salt: wp.int64,
    by_episode: int,
    by_step: int,
    low_in: wp.array2d[float],
    high_in: wp.array2d[float],
    values_out: wp.array2d[float],
) -> None:
    env, i = wp.tid()
    words = _block(counters_in[env], salt, by_episode, by_step, i >> 2)
    unit = float(words[i & 3] >> wp.uint32(8)) * d.PER_24_BITS
    low = low_in[env, i]
    high = high_in[env, i]
    value = low + (high - low) * unit
    values_out[env, i] = wp.where(value == high, low, value)


@wp.kernel
def _normal_kernel(
    counters_in: wp.array2d[wp.int64],
    salt: wp.int64,
    by_episode: int,
    by_step: int,
    mean_in: wp.array2d[float],
    std_in: wp.array2d[float],
    values_out: wp.array2d[float],
) -> None:
    env, i = wp.tid()
    words = _block(counters_in[env], salt, by_episode, by_step, i >> 2)
    standard = _normal_pair(words[i & 2], words[(i & 2) + 1])[i & 1]
    values_out[env, i] = mean_in[env, i] + std_in[env, i] * standard


@wp.kernel
def _rotation_kernel(
    counters_in: wp.array2d[wp.int64],
    salt: wp.int64,
    by_episode: int,
    by_step: int,
    about_z: int,
    values_out: wp.array3d[float],
) -> None:
    """Draw one quaternion in each thread, as the direction of two or four normals.

    Adding zero to those, as a normal draw's mean does, turns a negative zero positive.
    """
    env, i = wp.tid()
    words = _block(counters_in[env], salt, by_episode, by_step, i >> about_z)
    half = 2 * (i & about_z)
    a = wp.vec2() + _normal_pair(words[half], words[half + 1])
    q = wp.vec4(wp.abs(a[0]), 0.0, 0.0, a[1])
    if about_z == 0:
        b = wp.vec2() + _normal_pair(words[2], words[3])
        q = wp.vec4(a[0], a[1], b[0], b[1])
    length = wp.sqrt(q[0] * q[0] + q[1] * q[1] + q[2] * q[2] + q[3] * q[3])
    for k in range(4):
        values_out[env, i, k] = q[k] / length


@wp.kernel
def _integers_kernel(
    counters_in: wp.array2d[wp.int64],
    salt: wp.int64,
    by_episode: int,
    by_step: int,
    low_in: wp.array2d[wp.int64],
    high_in: wp.array2d[wp.int64],
    values_out: wp.array2d[wp.int64],
) -> None:
    env, i = wp.tid()
    words = _block(counters_in[env], salt, by_episode, by_step, i >> 1)
    upper = words[2 * (i & 1)] >> wp.uint32(1)
    lower = words[2 * (i & 1) + 1]
    bits = (wp.int64(upper) << wp.int64(32)) | wp.int64(lower)
    span = wp.int64(wp.uint64(high_in[env, i]) - wp.uint64(low_in[env, i]))
    values_out[env, i] = low_in[env, i] + bits % wp.max(span, wp.int64(1))


def philox(counter: Tensor, key: Tensor) -> Tensor:
    """Return Philox4x32-10's `(n, 4)` words for `(n, 4)` counters and `(n, 2)` keys."""
    words = counter.new_empty(counter.shape)
    shared_launcher(_philox_kernel, words.device)((len(words),), counter, key, words)
    return words


def uniform(counters: Counters, stream: d.Stream, low: Tensor, high: Tensor) -> Tensor:
    """Draw floats in `[low, high)`. The bounds and the result are `(num_envs, width)`."""
    return _fill(low.new_empty(low.shape), _uniform_kernel, counters, stream, low, high)


def normal(counters: Counters, stream: d.Stream, mean: Tensor, std: Tensor) -> Tensor:
    """Draw normals. The mean, the deviation and the result are `(num_envs, width)`."""
    return _fill(mean.new_empty(mean.shape), _normal_kernel, counters, stream, mean, std)


def integers(counters: Counters, stream: d.Stream, low: Tensor, high: Tensor) -> Tensor:
    """Draw integers in `[low, high)`. The bounds and the result are `(num_envs, width)`."""
    return _fill(low.new_empty(low.shape), _integers_kernel, counters, stream, low, high)


def rotations(counters: Counters, stream: d.Stream, count: int, about_z: bool) -> Tensor:
    """Draw quaternions `(num_envs, count, 4)`, about z or over all rotations."""
    values = counters.table.new_empty((len(counters.table), count, 4), dtype=torch.float32)
    return _fill(values, _rotation_kernel, counters, stream, int(about_z))


def _fill(
    values: Tensor, kernel: Any, counters: Counters, stream: d.Stream, *inputs: Any
) -> Tensor:
    launch = shared_launcher(kernel, values.device)
    launch(values.shape[:2], counters.table, *stream, *inputs, values)
    return values
