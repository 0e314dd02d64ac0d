"""Histories, which keep the last few values of anything that a task pushes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import warp as wp
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.view import View
from simstate.buffers.write_warp import source_of
from simstate.compute import lanes
from simstate.compute.launch import MODULE, Launcher
from simstate.compute.options import ShapeLike, resolve_shape, whole_number
from simstate.sensors.base import Host, SensorKind
from simstate.structs.base import Bindings, Struct

wp.set_module_options(MODULE)


class History(Struct):
    """The last few values of something, in each env. `SceneBuilder.add_history` returns one.

    A reset empties it, and the first push after that fills all its places.

    Attributes:
        shape: The shape of one value.
        length: The number of values that it keeps.
    """

    def __init__(self, name: str, bindings: Bindings, shape: tuple[int, ...], length: int) -> None:
        super().__init__(name, bindings)
        self.shape = shape
        self.length = length

    @property
    def value(self) -> Tensor:
        """A copy of the values with the newest last, as float32 `(num_envs, length, *shape)`.

        They are zeros until the first push.
        """
        return self._views["value"].read()

    def push(self, value: Any, *, mask: Any = None, env_ids: Any = None) -> None:
        """Add a value and drop the oldest, in the envs of `mask`, those at `env_ids`, or all.

        Args:
            value: Values of shape `shape` or `(num_envs, *shape)`.
        """
        self._views["newest"].write(value, mask, env_ids)


@wp.kernel
def _shift(
    values_in: wp.array2d[float],
    mask_in: wp.array[wp.bool],
    source_in: wp.array[wp.int64],
    scope_in: wp.array[wp.bool],
    kept_out: wp.array3d[float],
    started_out: wp.array[wp.bool],
) -> None:
    env, lane = wp.tid()
    source = source_of(env, mask_in, source_in, scope_in)
    if source < 0:
        return
    has_started = started_out[env]
    newest = kept_out.shape[1] - 1
    for column in range(lane, kept_out.shape[2], lanes.count()):
        value = values_in[source, column]
        for place in range(newest):
            kept_out[env, place, column] = wp.where(
                has_started, kept_out[env, place + 1, column], value
            )
        kept_out[env, newest, column] = value
    lanes.sync()
    started_out[env] = True


class _Newest(View):
    """The view whose write is a push. It takes one value for each env, and moves all the others."""

    def __init__(
        self, context: WriteContext, history: History, kept: Tensor, started: Tensor
    ) -> None:
        super().__init__(context, history.name, kept.flatten(1), row_shape=history.shape)
        self._fixed = (kept, started)

    def _make_writer(self) -> Callable[..., None]:
        device = self.matrix.device
        return partial(Launcher(_shift, device, self._fixed), (self.num_envs, lanes.lanes(device)))


class Histories(SensorKind):
    """A scene's histories."""

    def add(self, name: str, shape: ShapeLike, length: int) -> History:
        """Add a history, with the arguments of `SceneBuilder.add_history`."""
        sizes = resolve_shape(shape), whole_number("length", length)
        self.handles[name] = History(name, self._contents.bindings, *sizes)
        return self.handles[name]

    def bind(self, host: Host) -> None:
        context = host.context
        self._state: dict[str, Tensor] = {}
        for name, history in self.handles.items():
            shape = (host.num_envs, history.length, *history.shape)
            values = torch.zeros(shape, dtype=torch.float32, device=context.device)
            started = values.new_zeros(host.num_envs, dtype=torch.bool)
            self._state |= {f"history/{name}": values, f"history/{name}/started": started}
            kept = values.view(*shape[:2], math.prod(history.shape))
            self._contents.bindings[history].update(
                value=View.over(context, name, values),
                newest=_Newest(context, history, kept, started),
            )

    def state(self) -> dict[str, Tensor]:
        return self._state

    def readings(self) -> list[Tensor]:
        return []
