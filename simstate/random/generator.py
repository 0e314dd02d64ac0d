"""Named draws that depend on an env's seed and counters, never on what was drawn before."""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.selection import as_mask
from simstate.buffers.view import View
from simstate.compute.options import (
    DeviceLike,
    ShapeLike,
    resolve_backend,
    resolve_device,
    resolve_shape,
    whole_number,
)
from simstate.compute.tensors import as_tensor, device_of, is_integer
from simstate.compute.unfused import Access, unfused
from simstate.geometry import rotations
from simstate.random import draw_torch, draw_warp
from simstate.random.arguments import Arguments, Rule, require
from simstate.random.counters import Counters, as_counter, resolve_seed


def _implementation(backend: str) -> Any:
    return draw_warp if backend == "warp" else draw_torch


def philox4x32(counter: Any, key: Any, *, backend: str | None = None) -> Tensor:
    """Compute Philox4x32-10, the counter-based generator behind every draw.

    A word is the low 32 bits of an integer.

    Args:
        counter: Four words for each block, as integers of shape `(n, 4)`.
        key: Two words for each block, as integers of shape `(n, 2)`.
        backend: "warp", the default, or "torch". Both give the same bits.

    Returns:
        Four random words for each block, as int64 of shape `(n, 4)`, on the GPU if either argument
        is there.
    """
    device = resolve_device(device_of(counter, key))
    counter = as_tensor(counter, device, what="counter")
    key = as_tensor(key, device, what="key")
    if not (is_integer(counter) and is_integer(key)):
        raise TypeError(f"counter and key must be integers, got {counter.dtype} and {key.dtype}")
    if counter.ndim != 2 or counter.shape[1] != 4 or key.shape != (len(counter), 2):
        raise ValueError(
            "counter and key must have shapes (n, 4) and (n, 2), "
            f"got {tuple(counter.shape)} and {tuple(key.shape)}"
        )
    words = (counter.long() & 0xFFFFFFFF, key.long() & 0xFFFFFFFF)
    return _implementation(resolve_backend(backend)).philox(*words)


class Random:
    """A generator of named draws for a batch of envs, with the same bits on every device.

    A draw is a function of the seed, its name, the hook, and the env's global id, episode and step.
    So adding or reordering draws changes no other. A task has a generator as `self.rng`.

    Every draw takes a `name`, and a `per` that says how long its values hold. "step" is the
    default, "episode" leaves out the hook and the step, and "env" the episode too.

    `shape` is that of one env's values. Without it, the arguments' own shapes give it. An argument
    that differs between envs needs `shape`, and has shape `(num_envs, *shape)`. Arguments in
    tensors are not checked for range, since that would wait for a GPU.

    Args:
        seed: A seed from 0 to 2⁶⁴ - 1, or `None` to take one from the operating system.
        num_envs: The number of envs in the batch.
        device: Where the draws are made. The default is CUDA where there is one.
        backend: "warp", the default, or "torch". Both give the same bits.
        env_offset: The global id of the batch's first env.

    Attributes:
        num_envs: The length of every draw's first axis.
        device: The device of every draw.
        backend: "warp" or "torch".
    """

    def __init__(
        self,
        seed: int | None,
        num_envs: int,
        *,
        device: DeviceLike = None,
        backend: str | None = None,
        env_offset: int = 0,
    ) -> None:
        num_envs = whole_number("num_envs", num_envs)
        device = resolve_device(device)
        backend = resolve_backend(backend)
        counters = Counters(resolve_seed(seed), num_envs, env_offset, device)
        self._use_counters(counters, backend)
        context = WriteContext(device, backend)
        self._episode = View.over(context, "episode", counters.episode)
        self._step = View.over(context, "step", counters.step)

    @property
    def seed(self) -> int | tuple[int, ...]:
        """The seed, or one per env after a reset that gave them their own.

        Reading it waits for the device.
        """
        counters = self._counters
        seeds = tuple(seed % 2**64 for seed in counters.seed.tolist())
        in_order = list(range(counters.env_offset, counters.env_offset + self.num_envs))
        return (
            seeds[0] if len(set(seeds)) == 1 and counters.global_id.tolist() == in_order else seeds
        )

    @unfused(Access.ANYTHING)
    def seek(self, *, episode: Any = None, step: Any = None, mask: Any = None) -> None:
        """Move the selected envs to an episode or a step, or both.

        Args:
            episode: One int, or ints of shape `(num_envs,)`, from 0 to 2³² - 1. `None` leaves it.
            step: The step, in the same form.
            mask: The envs to move, as bools of shape `(num_envs,)`. The default is all.
        """
        if mask is not None:
            mask = as_mask(mask, (self.num_envs,), self.device)
        moves = [
            (view, as_counter(view.name, value, self.num_envs, self.device))
            for view, value in ((self._episode, episode), (self._step, step))
            if value is not None
        ]
        for view, counter in moves:
            view.write(counter, mask)

    @unfused(Access.NOTHING)
    def uniform(
        self,
        name: str,
        low: Any = 0.0,
        high: Any = 1.0,
        shape: ShapeLike | None = None,
        *,
        per: str = "step",
    ) -> Tensor:
        """Draw floats that are uniform in `[low, high)`.

        Args:
            low: Lower bounds that broadcast to `shape`, or of shape `(num_envs, *shape)`.
            high: Upper bounds in the same form, none of them below `low`.

        Returns:
            float32 values of shape `(num_envs, *shape)`, in the unit of the bounds.
        """
        rule = ("low <= high", lambda low, high: low <= high)
        arguments = self._arguments(name, shape, torch.float32, rule, low=low, high=high)
        stream = self._counters.claim(name, per)
        return arguments.shaped(self._draw.uniform(self._counters, stream, *arguments.rows()))

    @unfused(Access.NOTHING)
    def normal(
        self,
        name: str,
        mean: Any = 0.0,
        std: Any = 1.0,
        shape: ShapeLike | None = None,
        *,
        per: str = "step",
    ) -> Tensor:
        """Draw normally distributed floats, within 6.8 standard deviations of the mean.

        Args:
            mean: Means that broadcast to `shape`, or of shape `(num_envs, *shape)`.
            std: Standard deviations in the same form, none of them negative.

        Returns:
            float32 values of shape `(num_envs, *shape)`, in the unit of `mean` and `std`.
        """
        rule = ("std >= 0", lambda mean, std: std >= 0)
        arguments = self._arguments(name, shape, torch.float32, rule, mean=mean, std=std)
        stream = self._counters.claim(name, per)
        return arguments.shaped(self._draw.normal(self._counters, stream, *arguments.rows()))

    @unfused(Access.NOTHING)
    def integers(
        self,
        name: str,
        low: Any,
        high: Any = None,
        shape: ShapeLike | None = None,
        *,
        per: str = "step",
    ) -> Tensor:
        """Draw integers that are uniform in `[low, high)`, or in `[0, low)` without `high`.

        Args:
            low: Integers that broadcast to `shape`, or of shape `(num_envs, *shape)`.
            high: Integers in the same form, above `low` by less than 2⁶³.

        Returns:
            int64 values of shape `(num_envs, *shape)`.
        """
        low, high = (0, low) if high is None else (low, high)
        rule = ("0 < high - low < 2**63", lambda low, high: (low < high) & (high - low > 0))
        arguments = self._arguments(name, shape, torch.int64, rule, low=low, high=high)
        stream = self._counters.claim(name, per)
        return arguments.shaped(self._draw.integers(self._counters, stream, *arguments.rows()))

    @unfused(Access.NOTHING)
    def bernoulli(
        self, name: str, p: Any = 0.5, shape: ShapeLike | None = None, *, per: str = "step"
    ) -> Tensor:
        """Draw bools that are true with probability `p`.

        Args:
            p: Probabilities that broadcast to `shape`, or of shape `(num_envs, *shape)`.

        Returns:
            Bools of shape `(num_envs, *shape)`.
        """
        rule = ("0 <= p <= 1", lambda p: (p >= 0) & (p <= 1))
        arguments = self._arguments(name, shape, torch.float32, rule, p=p)
        (p,) = arguments.rows()
        return self.uniform(name, shape=arguments.shape, per=per) < p.reshape(arguments.full_shape)

    @unfused(Access.NOTHING)
    def choice(
        self,
        name: str,
        options: Any,
        p: Any = None,
        shape: ShapeLike | None = None,
        *,
        per: str = "step",
    ) -> Tensor:
        """Draw among some options, with replacement.

        Args:
            options: A table of shape `(k, ...)` with an option in each row, or the int `k`.
            p: A weight for each option, of shape `(k,)` or `(num_envs, k)`. They need not sum to
                one, and are equal by default.
            shape: The shape of one env's choices. The default is a single one.

        Returns:
            Rows of the table, of shape `(num_envs, *shape, ...)`, where floats that were not in a
            tensor become float32. For an int, int64 indices below it, of shape `(num_envs,
            *shape)`.
        """
        table = as_tensor(options, what="options")
        if table.ndim == 0:
            count = whole_number("options", table.item())
            return self._indices(name, count, p, shape, per)
        if table.is_floating_point() and not isinstance(options, Tensor):
            table = table.float()
        count = whole_number("the number of options", len(table))
        indices = self._indices(name, count, p, shape, per)
        rows = as_tensor(table, self.device).index_select(0, indices.flatten())
        return rows.view(*indices.shape, *table.shape[1:])

    def yaw(self, name: str, shape: ShapeLike | None = None, *, per: str = "step") -> Tensor:
        """Draw rotations about the z axis by a uniform angle.

        Returns:
            Unit wxyz quaternions, as float32 of shape `(num_envs, *shape, 4)`.
        """
        return self._rotations(name, shape, per, about_z=True)

    def quaternion(self, name: str, shape: ShapeLike | None = None, *, per: str = "step") -> Tensor:
        """Draw rotations that are uniform over all rotations.

        Returns:
            Unit wxyz quaternions, as float32 of shape `(num_envs, *shape, 4)`.
        """
        return self._rotations(name, shape, per, about_z=False)

    def multivariate_normal(
        self, name: str, mean: Any, scale_tril: Any, *, per: str = "step"
    ) -> Tensor:
        """Draw normally distributed vectors with the covariance `L @ L.T`.

        Args:
            mean: The mean, of shape `(d,)` or `(num_envs, d)`.
            scale_tril: The matrix whose lower triangle is `L`, of shape `(d, d)` or `(num_envs, d,
                d)`.

        Returns:
            float32 vectors of shape `(num_envs, d)`, in the unit of `mean`.
        """
        mean = as_tensor(mean, self.device, torch.float32, what="mean")
        scale = as_tensor(scale_tril, self.device, torch.float32, what="scale_tril")
        n = self.num_envs
        d = mean.shape[-1] if mean.ndim else 0
        if not d or mean.shape not in ((d,), (n, d)) or scale.shape not in ((d, d), (n, d, d)):
            raise ValueError(
                f"draw {name!r}: mean must have shape (d,) or ({n}, d), and scale_tril (d, d) or "
                f"({n}, d, d); got {tuple(mean.shape)} and {tuple(scale.shape)}"
            )
        standard = self.normal(name, shape=(1, d), per=per)
        return mean + rotations.dot(scale.tril(), standard)[..., 0]

    def _use_counters(self, counters: Counters, backend: str) -> None:
        self.num_envs = len(counters.table)
        self.device = counters.table.device
        self.backend = backend
        self._draw = _implementation(backend)
        self._counters = counters

    def _arguments(
        self, name: str, shape: ShapeLike | None, dtype: torch.dtype, rule: Rule, **values: Any
    ) -> Arguments:
        return Arguments.checked(name, values, shape, dtype, rule, self.num_envs, self.device)

    @unfused(Access.NOTHING)
    def _rotations(self, name: str, shape: ShapeLike | None, per: str, *, about_z: bool) -> Tensor:
        shape = () if shape is None else resolve_shape(shape)
        stream = self._counters.claim(name, per)
        drawn = self._draw.rotations(self._counters, stream, math.prod(shape), about_z)
        return drawn.view(self.num_envs, *shape, 4)

    def _indices(self, name: str, count: int, p: Any, shape: ShapeLike | None, per: str) -> Tensor:
        """Draw indices below `count`, with the weights `p` if there are any."""
        shape = () if shape is None else resolve_shape(shape)
        if p is None:
            return self.integers(name, 0, count, shape, per=per)
        weights = as_tensor(p, dtype=torch.float64, what="p")
        if weights.shape not in ((count,), (self.num_envs, count)):
            raise ValueError(
                f"draw {name!r}: p must have shape ({count},) or ({self.num_envs}, {count}), "
                f"got {tuple(weights.shape)}"
            )
        require(name, "p >= 0, not all zero", {"p": p}, lambda p: (p >= 0).all() & p.any(-1))
        # Whole-number weights, because a running sum of floats rounds differently on each device.
        weights = as_tensor(weights, self.device).expand(self.num_envs, count)
        edges = (weights / weights.amax(1, keepdim=True) * 2**31).long().cumsum(1)
        total = edges[:, -1:].expand(-1, math.prod(shape))
        points = self.integers(name, 0, total, total.shape[1], per=per)
        indices = torch.searchsorted(edges, points, right=True)
        return indices.clamp(max=count - 1).view(self.num_envs, *shape)


class TaskRandom(Random):
    """The `rng` of a task, which draws at the counters that its env owns and moves."""

    def __init__(self, counters: Counters, backend: str) -> None:
        self._use_counters(counters, backend)

    def seek(self, *, episode: Any = None, step: Any = None, mask: Any = None) -> NoReturn:
        """Raise, since only the env may move the counters."""
        raise RuntimeError(
            "a task's rng is moved by its env; use env.reset(options={'episode': k}), "
            "or a Random of your own"
        )
