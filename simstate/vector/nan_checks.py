"""Makes a NaN that a task puts into a field, a reward or an observation a fault of that env.

The checks share other launches. A field's is part of its write, the reward's and observation's are
part of the launch that concludes the step, and a first observation's is part of its copy.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import warp as wp
from torch import Tensor

from simstate.buffers.table import scan
from simstate.buffers.view import View
from simstate.buffers.write_warp import source_of
from simstate.compute import lanes
from simstate.compute.launch import MODULE, Launcher, in_both_precisions
from simstate.structs.contents import Contents
from simstate.vector.fault_reports import REWARD, Causes, of_column
from simstate.vector.faults import FAILED, Fault, Faults, report
from simstate.vector.results import WIDE, copy_rows

wp.set_module_options(MODULE)

_STATE = int(Fault.STATE)
_TASK = int(Fault.TASK)


@wp.kernel
def _write_field(
    values_in: wp.array2d[Any],
    mask_in: wp.array[wp.bool],
    source_in: wp.array[wp.int64],
    scope_in: wp.array[wp.bool],
    cause: int,
    matrix_out: wp.array2d[Any],
    is_persistent: int,
    episode_in: wp.array[wp.int64],
    flags_out: wp.array[int],
    reports_out: wp.array[wp.int64],
) -> None:
    """Write a field and report a NaN. With a null `matrix_out` it only looks."""
    env, element = wp.tid()
    source = source_of(env, mask_in, source_in, scope_in)
    if source < 0:
        return
    value = values_in[source, element]
    if wp.isnan(value):
        if wp.atomic_cas(flags_out, env, 0, _TASK) == 0:
            report(reports_out, env, episode_in[env], _TASK, cause)
        if is_persistent != 0:
            return
    if matrix_out:
        matrix_out[env, element] = value


_WRITE_FIELD = in_both_precisions(_write_field)


@wp.func
def check_results(
    env: int,
    lane: int,
    reward: float,
    observation_in: wp.array2d[float],
    state_in: wp.array2d[wp.int64],
    limits_in: wp.array2d[int],
    episode_in: wp.array[wp.int64],
    flags_out: wp.array[int],
    masks_out: wp.array2d[wp.bool],
    reports_out: wp.array[wp.int64],
) -> int:
    """Check an env's reward and observation, and give lane 0 the env's flags.

    If a hook has spoiled the state, then that is the fault, and not the NaN that follows from it.
    """
    flags = flags_out[env]
    width = wp.int32(0)
    if observation_in:
        width = observation_in.shape[1]
    is_bad = int(not wp.isfinite(reward))
    for column in range(lane, width, lanes.count()):
        is_bad = is_bad | int(wp.isnan(observation_in[env, column]))
    if lanes.bitwise_or(is_bad) != 0 and flags == 0:
        of_state = lanes.bitwise_or(scan(state_in, limits_in, env, lane)) & _STATE
        if lane == 0:
            flags = wp.where(of_state != 0, _STATE, _TASK)
            cause = wp.int32(REWARD)
            for column in range(width - 1, -1, -1):
                if wp.isnan(observation_in[env, column]):
                    cause = of_column(column)
            flags_out[env] = flags
            report(reports_out, env, episode_in[env], flags, cause)
    if lane == 0:
        masks_out[FAILED, env] = flags != 0
    return flags


@wp.kernel
def _check_first_observation(
    mask_in: wp.array[wp.bool],
    observation_in: wp.array2d[float],
    copy_out: wp.array2d[float],
    state_in: wp.array2d[wp.int64],
    limits_in: wp.array2d[int],
    episode_in: wp.array[wp.int64],
    flags_out: wp.array[int],
    masks_out: wp.array2d[wp.bool],
    reports_out: wp.array[wp.int64],
) -> None:
    """Check the envs in the mask, and fill any `copy_out`, with zeros for the failed envs."""
    env, lane = wp.tid()
    flags = int(masks_out[FAILED, env])
    if mask_in[env]:
        flags = check_results(
            env, lane, 0.0, observation_in, state_in, limits_in, episode_in, flags_out, masks_out,
            reports_out,
        )  # fmt: skip
    has_failed = lanes.bitwise_or(flags) != 0
    if copy_out:
        for column in range(lane, copy_out.shape[1], lanes.count()):
            copy_out[env, column] = wp.where(has_failed, 0.0, observation_in[env, column])


class _CheckedField(View):
    """The view of a float field. A persistent one keeps the value that a NaN would replace."""

    def __init__(self, plain: View, persistent: bool, faults: Faults, causes: Causes) -> None:
        super().__init__(plain.context, plain.name, plain.matrix, row_shape=plain.row_shape)
        self._persistent = persistent
        self._faults = faults
        self._causes = causes

    def _make_writer(self) -> Callable[..., None]:
        matrix = self.matrix
        faults = self._faults
        in_torch = super()._make_writer() if self.context.backend == "torch" else None
        target = (None if in_torch else matrix, int(self._persistent))
        fixed = (*target, faults.episode, faults.flags, faults.reports)
        launch = Launcher(_WRITE_FIELD[matrix.element_size()], matrix.device, fixed)
        dim = tuple(matrix.shape)

        def write(*arguments: Tensor | None) -> None:
            launch(dim, *arguments, self._causes.of_write(self.context.hook, self.name))
            if in_torch:
                before = matrix.clone() if self._persistent else None
                in_torch(*arguments)
                if before is not None:
                    torch.where(matrix.isnan(), before, matrix, out=matrix)

        return write


class NanChecks:
    """Watches a task's observations, and every write to its fields from now on.

    A field whose default holds a NaN means it, and is left alone.
    """

    def __init__(self, contents: Contents, faults: Faults, causes: Causes) -> None:
        for name, field in contents.fields.items():
            if field.dtype.is_floating_point and not contents.defaults[name].isnan().any():
                views = contents.bindings[field]
                views["value"] = _CheckedField(views["value"], field.persistent, faults, causes)
        self._causes = causes
        self._dim = faults.dim
        self.failed = faults.failed
        # The last arguments of `check_results`.
        self.arguments = (*faults.checked, faults.episode, faults.flags, faults.masks)
        self.arguments += (faults.reports,)
        self._launch = Launcher(_check_first_observation, faults.flags.device, self.arguments)

    def columns(self, observation: Any) -> Tensor | None:
        """Lay the float tensors of an observation side by side, as `(num_envs, width)`.

        A wide one, such as a depth picture, counts as its largest entry, which is NaN if any is.
        """
        tensors = {
            path: x.flatten(1).amax(dim=1) if x[0].numel() > WIDE else x
            for path, x in _float_tensors(observation, "observation")
        }
        self._causes.shapes = {path: x.shape[1:] for path, x in tensors.items()}
        blocks = [x.reshape(len(x), math.prod(x.shape[1:])) for x in tensors.values()]
        return torch.cat(blocks, dim=1) if blocks[1:] else next(iter(blocks), None)

    def first_observation(self, observation: Any, mask: Tensor) -> Any:
        """Check the envs in `mask`, which have just been reset, and then do as `copy_rows`."""
        columns = self.columns(observation)
        is_whole = isinstance(observation, Tensor) and observation[0].numel() <= WIDE
        if is_whole and columns is not None:  # one launch does both
            copy = observation.new_empty(observation.shape)
            self._launch(self._dim, mask, columns, copy.view(columns.shape))
            return copy
        self._launch(self._dim, mask, columns, None)
        return copy_rows(observation, self.failed)


def _float_tensors(tree: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(tree, dict):
        for key, item in tree.items():
            yield from _float_tensors(item, f"{path}[{key!r}]")
    elif tree.is_floating_point():
        yield path, tree
