"""A view whose rows hold quaternions, which it scales to unit length as they are written."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import warp as wp
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.refusals import refuse
from simstate.buffers.view import View
from simstate.buffers.write_warp import look_up, source_of
from simstate.compute.launch import EXACT_MODULE, Launcher
from simstate.compute.tensors import as_tensor
from simstate.geometry.fused import length_to_remove, quaternion_at
from simstate.geometry.pose import Pose

wp.set_module_options(EXACT_MODULE)


@wp.kernel
def _screen(
    values_in: wp.array2d[float],
    mask_in: wp.array[wp.bool],
    source_in: wp.array[wp.int64],
    scope_in: wp.array[wp.bool],
    needed_out: wp.array[int],
    plain_out: wp.array[wp.bool],
    starts_in: wp.array[int],
    columns_in: wp.array[wp.int64],
    matrix_out: wp.array2d[float],
    code: int,
    mailbox_out: wp.array[wp.int64],
) -> None:
    """Finds the selected envs whose row can be copied as it is, and refuses a zero quaternion.

    It writes the other rows itself. Given `needed_out`, it only notes there that there are some.
    """
    env = wp.tid()
    source = source_of(env, mask_in, source_in, scope_in)
    plain_out[env] = False
    if source < 0:
        return
    row, scaled = values_in[source], wp.int32(0)
    for i in range(starts_in.shape[0]):
        q = quaternion_at(row, starts_in[i])
        if wp.dot(q, q) == 0.0:
            refuse(mailbox_out, code, wp.int64(env))
            return
        scaled += int(length_to_remove(q) != 1.0)
    if scaled == 0:
        plain_out[env] = True
    elif needed_out:
        needed_out[0] = 1
    else:
        for column in range(row.shape[0]):
            value = row[column]
            for i in range(starts_in.shape[0]):
                if column >= starts_in[i] and column < starts_in[i] + 4:
                    value = value / length_to_remove(quaternion_at(row, starts_in[i]))
            matrix_out[env, look_up(columns_in, column)] = value


class QuaternionView(View):
    """`starts` has the first column of each quaternion in a value. A unit one keeps its bits."""

    def __init__(
        self,
        context: WriteContext,
        name: str,
        matrix: Tensor,
        starts: Sequence[int],
        columns: Sequence[int] | None = None,
    ) -> None:
        super().__init__(context, name, matrix, columns=columns)
        self._starts = starts
        self._problem = f"{name} needs a quaternion that is not zero, and got zeros for env "

    def subset(self, columns: Sequence[int]) -> View:
        if not (starts := [i for i, column in enumerate(columns) if column in self._starts]):
            return super().subset(columns)
        return QuaternionView(self.context, self.name, self.matrix, starts, columns)

    def write(self, value: Any, mask: Any = None, env_ids: Any = None) -> None:
        value = value._raw if isinstance(value, Pose) else value
        if self.matrix.is_cuda and not (isinstance(value, Tensor) and value.is_cuda):
            value = as_tensor(value, None, torch.float32, what=self.name)
            if value.is_cpu and value.shape[-1:] == self.row_shape and self._zeros(value).any():
                self._refuse_if_selected(value, mask, env_ids)
        super().write(value, mask, env_ids)

    def _zeros(self, rows: Tensor) -> Tensor:
        zeros = [~rows[..., start : start + 4].any(dim=-1) for start in self._starts]
        return torch.stack(zeros).any(dim=0)

    def _refuse_if_selected(self, value: Tensor, mask: Any, env_ids: Any) -> None:
        """It writes into a copy, so that only the values of the selected envs count."""
        rows = torch.ones_like(self.read())
        View(self.context, self.name, rows).write(value, mask, env_ids)
        if envs := self._zeros(rows).nonzero()[:, 0].tolist():
            raise ValueError(f"{self._problem}{envs[0]}")

    def _make_writer(self) -> Callable[..., None]:
        write, device, refusals = super()._make_writer(), self.matrix.device, self.context.refusals
        with torch.inference_mode(False):
            plain = torch.empty(self.num_envs, dtype=torch.bool, device=device)
            starts = as_tensor(self._starts, device, torch.int32)
        place = (self._columns, self.matrix)
        code, dim = refusals.code(ValueError, self._problem), (self.num_envs,)
        screen = Launcher(_screen, device, (plain, starts, *place, code, refusals.mailbox))

        def screen_and_write(values: Tensor, *selection: Any) -> None:
            screen(dim, values, *selection, None)
            write(values, None, selection[1], plain)

        if device.type == "cuda":
            return screen_and_write
        needed = torch.zeros(1, dtype=torch.int32, device=device)
        is_needed = needed.numpy().data

        def check_and_write(values: Tensor, *selection: Any) -> None:
            """All is checked before anything is written."""
            is_needed[0] = 0
            screen(dim, values, *selection, needed)
            refusals.poll()
            (screen_and_write if is_needed[0] else write)(values, *selection)

        return check_and_write
