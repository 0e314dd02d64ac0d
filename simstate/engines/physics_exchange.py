"""Carries per-env physics and forces from their buffer into either engine's fields.

Each field is a pure function of the buffer. Where that holds the default, the field gets the
model's own value, in the engine's precision.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import mujoco
import numpy as np
import torch
import warp as wp
from torch import Tensor

from simstate.compute.launch import EXACT_MODULE, Launcher, in_both_precisions
from simstate.engines.physics import LEAST_FRICTION, PhysicsBuffer, servo_kind

wp.set_module_options(EXACT_MODULE)


class _Item(NamedTuple):
    """`field.flat[target] = factor * max(least, *block[sources])`, for one or two sources."""

    field: str
    target: int
    sources: Sequence[int]
    factor: float = 1.0
    least: float = -np.inf


@wp.kernel
def _push(
    places_in: wp.array2d[wp.int64],
    numbers_in: wp.array2d[Any],
    default_in: wp.array[float],
    buffer_in: wp.array2d[float],
) -> None:
    """An item's numbers are its default, factor and least.

    Its places are its two sources, its target's address in env 0, and the bytes to the next env's.
    """
    env, item = wp.tid()
    places, numbers = places_in[item], numbers_in[item]
    first, second = int(places[0]), int(places[1])
    address = wp.uint64(places[2] + wp.int64(env) * places[3])
    target = wp.array(ptr=address, shape=(1,), dtype=numbers_in.dtype)
    a, b = buffer_in[env, first], buffer_in[env, second]
    if a == default_in[first] and b == default_in[second]:
        target[0] = numbers[0]
        return
    value = numbers_in.dtype(wp.where(b > a, b, a))
    if value < numbers[2]:  # not max(), which would hide a NaN
        value = numbers[2]
    target[0] = numbers[1] * value


_PUSH = in_both_precisions(_push)


class PhysicsExchange:
    def __init__(
        self, model: mujoco.MjModel, enabled: Mapping[str, Sequence[int]], buffer: PhysicsBuffer
    ) -> None:
        self._buffer = buffer
        self._items: dict[str, list[_Item]] = defaultdict(list)
        for quantity, ids in enabled.items():
            start = buffer.starts[quantity]
            for item in _items(model, quantity, ids):
                sources = [start + item.sources[0], start + item.sources[-1]]
                self._items[item.field].append(item._replace(sources=sources))
        self._targets: list[Tensor] = []  # keeps their memory alive
        self.push: Callable[[], None] = lambda: None

    @property
    def fields(self) -> list[str]:
        """Of the model, of its `opt`, or `xfrc_applied`."""
        return list(self._items)

    def bind(self, per_env: Callable[[str], Tensor]) -> None:
        """`per_env` gives a live `(num_envs, ...)` view of a field, which holds its default."""
        places = []
        numbers = []
        matrix = self._buffer.matrix
        for name, items in self._items.items():
            field = per_env(name).view(len(matrix), -1)
            defaults = field[0].tolist()
            stride = field.stride(0) * field.element_size()
            places += [(*x.sources, field[0, x.target].data_ptr(), stride) for x in items]
            numbers += [(defaults[x.target], x.factor, x.least) for x in items]
            self._targets.append(field)
        if places:
            fixed = (
                torch.tensor(places, dtype=torch.int64, device=field.device),
                torch.tensor(numbers, dtype=field.dtype, device=field.device),
                *(self._buffer.default_row, matrix),
            )
            launcher = Launcher(_PUSH[field.element_size()], field.device, fixed)
            self.push = partial(launcher, (len(matrix), len(places)))


def _items(model: mujoco.MjModel, quantity: str, ids: Sequence[int]) -> Iterator[_Item]:
    if quantity == "friction":
        yield from _friction_items(model, ids)
        return
    for i in ids:
        if quantity in ("armature", "damping"):
            yield _Item(f"dof_{quantity}", i, [i])
        elif quantity in ("kp", "kd"):
            yield from _gain_items(model, quantity, i)
        elif quantity == "mass":
            yield _Item("body_mass", i, [i])
            per_kg = model.body_inertia[i] / (model.body_mass[i] or 1)
            yield from (_Item("body_inertia", 3 * i + k, [i], per_kg[k]) for k in range(3))
        else:
            field, start = {
                "center_of_mass": ("body_ipos", 3 * i),
                "gravity": ("opt.gravity", 0),
                "force": ("xfrc_applied", 6 * i),
                "torque": ("xfrc_applied", 6 * i + 3),
            }[quantity]
            yield from (_Item(field, start + k, [3 * i + k]) for k in range(3))


def _friction_items(model: mujoco.MjModel, bodies: Sequence[int]) -> Iterator[_Item]:
    """An explicit pair has a friction of its own, for each of two directions."""
    for geom, body in enumerate(model.geom_bodyid.tolist()):
        if body in bodies:
            yield _Item("geom_friction", 3 * geom, [body], least=LEAST_FRICTION)
    for pair, geoms in enumerate(zip(model.pair_geom1, model.pair_geom2, strict=True)):
        if sources := [body for body in model.geom_bodyid[list(geoms)].tolist() if body in bodies]:
            for direction in range(2):
                yield _Item("pair_friction", 5 * pair + direction, sources, least=LEAST_FRICTION)


def _gain_items(model: mujoco.MjModel, gain: str, actuator: int) -> Iterator[_Item]:
    """A servo's force is `gainprm[0] * ctrl + biasprm[1] * position + biasprm[2] * velocity`."""
    bias = mujoco.mjNBIAS * actuator + (1 if gain == "kp" else 2)
    yield _Item("actuator_biasprm", bias, [actuator], -1)
    scales_the_input = (gain == "kp") == (servo_kind(model, actuator) == "position")
    if scales_the_input and model.actuator_gaintype[actuator] == mujoco.mjtGain.mjGAIN_FIXED:
        ratio = model.actuator_gainprm[actuator, 0] / -model.actuator_biasprm.flat[bias]
        yield _Item("actuator_gainprm", mujoco.mjNGAIN * actuator, [actuator], ratio)
