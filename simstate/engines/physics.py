"""The buffer of per-env quantities, and the launch that carries it into either engine's fields.

Each field is a pure function of the buffer. Where that holds the default, the field gets the
model's own value, in the engine's precision.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import mujoco
import numpy as np
import torch
import warp as wp
from torch import Tensor

from simstate.compute.launch import EXACT_MODULE, Launcher, in_both_precisions
from simstate.engines.quantities import QUANTITIES
from simstate.engines.quantity import Form, Target

wp.set_module_options(EXACT_MODULE)

_INVERSE = Form.INVERSE.value
_EXCESS = Form.EXCESS.value


class PhysicsBuffer:
    """A row for each env, with a block for each enabled quantity. The others take no memory.

    A block has columns for each body, dof or actuator of the model, and `enabled` lists those of
    them that may be written.

    Attributes:
        blocks: Every quantity's `(num_envs, n)` values. One that is not enabled repeats one row.
        starts: The first column in `matrix` of each enabled quantity.
        inertial_width: How many of the first columns the engine derives constants from.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        enabled: Mapping[str, Sequence[int]],
        num_envs: int,
        device: torch.device,
    ) -> None:
        def tensor(values: np.ndarray) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device)

        quantities = sorted(QUANTITIES.values(), key=lambda each: not each.derives_constants)
        defaults = {x.name: x.defaults(model, enabled.get(x.name, ())) for x in quantities}
        self.starts: dict[str, int] = {}
        self.inertial_width = 0
        row = np.zeros(0)
        for quantity in (each for each in quantities if each.name in enabled):
            self.starts[quantity.name] = len(row)
            row = np.append(row, defaults[quantity.name])
            if quantity.derives_constants:
                self.inertial_width = len(row)
        self.default_row = tensor(row)
        self.matrix = self.default_row.repeat(num_envs, 1)
        self.blocks = {
            name: self.matrix[:, self.starts[name] : self.starts[name] + len(values)]
            if name in enabled
            else tensor(values).expand(num_envs, -1)
            for name, values in defaults.items()
        }


@wp.kernel
def _push(
    places_in: wp.array2d[wp.int64],
    numbers_in: wp.array2d[Any],
    default_in: wp.array[float],
    buffer_in: wp.array2d[float],
) -> None:
    """Set one number of the engine in each thread, from its one or two sources in the buffer.

    An item's numbers are its default, factor and least. Its places are its two sources, its
    target's address in env 0, the bytes to the next env's, its `Form`, and the column that
    multiplies it or else -1.
    """
    env, item = wp.tid()
    places = places_in[item]
    numbers = numbers_in[item]
    first = int(places[0])
    second = int(places[1])
    address = wp.uint64(places[2] + wp.int64(env) * places[3])
    target = wp.array(ptr=address, shape=(1,), dtype=numbers_in.dtype)
    a = buffer_in[env, first]
    b = buffer_in[env, second]
    scale = numbers_in.dtype(1.0)
    if places[5] >= wp.int64(0):
        scale = numbers_in.dtype(buffer_in[env, int(places[5])])
    if a == default_in[first] and b == default_in[second]:
        target[0] = numbers[0] * scale
        return
    value = numbers_in.dtype(wp.where(b > a, b, a))
    if int(places[4]) == _INVERSE:
        target[0] = wp.max(numbers[1] / value, numbers[2])
        return
    if int(places[4]) == _EXCESS:
        target[0] = numbers[0] + numbers[1] * (wp.max(value, numbers[2]) - numbers[2])
        return
    if value < numbers[2]:  # not max(), which would hide a NaN
        value = numbers[2]
    target[0] = numbers[1] * value * scale


_PUSH = in_both_precisions(_push)


class PhysicsExchange:
    """The copy of a `PhysicsBuffer` into an engine. After `bind`, `push` makes it in one launch."""

    def __init__(
        self, model: mujoco.MjModel, enabled: Mapping[str, Sequence[int]], buffer: PhysicsBuffer
    ) -> None:
        self._buffer = buffer
        # By array and position. Where two quantities have a target, the later in the table counts.
        self._items: dict[str, dict[int, tuple[Target, list[int]]]] = defaultdict(dict)
        for name in (name for name in QUANTITIES if name in enabled):
            for target in QUANTITIES[name].targets(model, enabled[name]):
                first = target.sources[0]
                columns = [buffer.starts[name] + i for i in (first, target.sources[-1])]
                is_scaled = target.times in enabled
                columns.append(buffer.starts[target.times] + first if is_scaled else -1)
                self._items[target.array][target.position] = target, columns
        self._targets: list[Tensor] = []  # keeps their memory alive
        self.push: Callable[[], None] = lambda: None

    @property
    def fields(self) -> list[str]:
        """The engine's arrays that it writes, which are of the model, its `opt`, or the data."""
        return list(self._items)

    def bind(self, per_env: Callable[[str], Tensor]) -> None:
        """Aim `push` at the live `(num_envs, ...)` fields that `per_env` gives, now at default."""
        places = []
        numbers = []
        matrix = self._buffer.matrix
        for name, items in self._items.items():
            field = per_env(name).view(len(matrix), -1)
            defaults = field[0].tolist()
            stride = field.stride(0) * field.element_size()
            for position, (target, (first, second, scale)) in items.items():
                address = field[0, position].data_ptr()
                places.append((first, second, address, stride, target.form, scale))
                numbers.append((defaults[position], target.factor, target.least))
            self._targets.append(field)
        if places:
            fixed = (
                torch.tensor(places, dtype=torch.int64, device=field.device),
                torch.tensor(numbers, dtype=field.dtype, device=field.device),
                self._buffer.default_row,
                matrix,
            )
            launcher = Launcher(_PUSH[field.element_size()], field.device, fixed)
            self.push = partial(launcher, (len(matrix), len(places)))
