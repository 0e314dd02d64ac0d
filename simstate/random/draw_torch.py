"""The draws in torch, which `draw_warp` mirrors operation for operation.

Words are int64 tensors that hold 32 bits.
"""

import torch
from torch import Tensor

from simstate.geometry.rotations import normalize, sqrt
from simstate.random import definitions as d
from simstate.random.counters import Counters


def philox(counter: Tensor, key: Tensor) -> Tensor:
    """Return Philox4x32-10's `(n, 4)` words for `(n, 4)` counters and `(n, 2)` keys."""
    return torch.stack(_philox(*counter.unbind(-1), *key.unbind(-1)), dim=-1)


def uniform(counters: Counters, stream: d.Stream, low: Tensor, high: Tensor) -> Tensor:
    """Draw floats in `[low, high)`. The bounds and the result are `(num_envs, width)`."""
    unit = (_words(counters, stream, low.shape[1]) >> 8).float() * d.PER_24_BITS
    value = low + (high - low) * unit
    return torch.where(value == high, low, value)  # rounding must not reach the open end


def normal(counters: Counters, stream: d.Stream, mean: Tensor, std: Tensor) -> Tensor:
    """Draw `(num_envs, width)` normals by Box and Muller's method, two from each two words."""
    width = mean.shape[1]
    words = _words(counters, stream, width + width % 2)
    unit = ((words[:, 0::2].float() + 0.5) * d.PER_32_BITS).clamp(max=d.BELOW_ONE)
    radius = sqrt(-2.0 * _log(unit))
    cos, sin = _circle(words[:, 1::2] >> 8)
    standard = torch.stack([radius * cos, radius * sin], dim=-1).flatten(1)[:, :width]
    return mean + std * standard


def integers(counters: Counters, stream: d.Stream, low: Tensor, high: Tensor) -> Tensor:
    """Draw `(num_envs, width)` integers in `[low, high)`, each from 63 bits of two words."""
    words = _words(counters, stream, 2 * low.shape[1])
    bits = ((words[:, 0::2] >> 1) << 32) | words[:, 1::2]
    return low + bits % (high - low).clamp(min=1)


def rotations(counters: Counters, stream: d.Stream, count: int, about_z: bool) -> Tensor:
    """Draw quaternions `(num_envs, count, 4)` as the directions of four normals each.

    One that turns `about_z` is the direction of two.
    """
    shape = (len(counters.table), count, 2 if about_z else 4)
    mean = counters.table.new_zeros(shape, dtype=torch.float32).flatten(1)
    directions = normalize(normal(counters, stream, mean, mean + 1).view(shape))
    if not about_z:
        return directions
    w, z = directions.unbind(-1)
    zero = torch.zeros_like(w)
    return torch.stack([w.abs(), zero, zero, z], dim=-1)


def _philox(
    c0: Tensor, c1: Tensor, c2: Tensor, c3: Tensor, k0: Tensor, k1: Tensor
) -> tuple[Tensor, ...]:
    mask = d.WORD_MASK
    for _ in range(d.ROUNDS):
        p0 = c0 * d.MULTIPLIERS[0]  # both products wrap, and so keep all 64 bits
        p1 = c2 * d.MULTIPLIERS[1]
        c0 = ((p1 >> 32) ^ c1 ^ k0) & mask
        c2 = ((p0 >> 32) ^ c3 ^ k1) & mask
        c1 = p1
        c3 = p0
        k0 = k0 + d.KEY_STEPS[0]
        k1 = k1 + d.KEY_STEPS[1]
    return c0, c1 & mask, c2, c3 & mask


def _words(counters: Counters, stream: d.Stream, count: int) -> Tensor:
    """Return the first `count` words of each env's stream."""
    key = (counters.seed ^ stream.salt)[:, None]
    block = torch.arange((count + 3) // 4, device=key.device).expand(len(key), -1)
    step = counters.step[:, None] * int(stream.by_step)
    episode = (counters.episode[:, None] * int(stream.by_episode)) & d.WORD_MASK
    words = _philox(block, step, episode, counters.global_id[:, None], key, key >> 32)
    return torch.stack(words, dim=-1).flatten(1)[:, :count]


def _log(x: Tensor) -> Tensor:
    bits = x.view(torch.int32)
    exponent = (bits - d.SQRT_HALF_BITS) >> 23
    m = (bits - exponent * 2**23).view(torch.float32)
    return d.log_series((m - 1.0) / (m + 1.0), exponent.float())


def _circle(ticks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cosine and sine of an angle in 2**24ths of a turn."""
    quadrant = (ticks + 2**21) >> 22
    x = (ticks - quadrant * 2**22).float() * d.RADIANS_PER_TICK
    cos = d.cos_series(x)
    sin = d.sin_series(x)
    quarter_turn = (quadrant & 1) != 0
    half_turn = (quadrant & 2) != 0
    cos, sin = torch.where(quarter_turn, -sin, cos), torch.where(quarter_turn, cos, sin)
    return torch.where(half_turn, -cos, cos), torch.where(half_turn, -sin, sin)
