"""The options that a task declares for `reset`, such as a goal, and the values given for them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.compute.tensors import as_tensor
from simstate.geometry.pose import Pose
from simstate.vector.task import Task

OWN_OPTIONS = ("reset_mask", "episode")  # which every env takes
_POSE = spaces.Box(-np.inf, np.inf, (7,))


class ResetOptions:
    """A task's `reset_options`. Their values last for one reset, so the state lacks them."""

    def __init__(self, task: Task, context: WriteContext) -> None:
        self._owner = f"{type(task).__name__}.reset_options"
        self._declared = _declarations_of(task.reset_options, self._owner)
        self._context = context
        self._given: Mapping[str, Tensor] = {}
        self._ever_read = set[str]()  # complete once the env has been made, which runs the hook

    def check(
        self, options: Mapping[str, Any], mask: Tensor, each: str = "env"
    ) -> dict[str, Tensor]:
        """Return the task's options as tensors with a row for each env, which waits for the device.

        It raises for an unknown name, and for a bad value in one of the envs in `mask`. The errors
        call what a row stands for `each`.
        """
        for name in options:
            if name not in (known := (*OWN_OPTIONS, *self._declared)):
                raise ValueError(
                    f"reset has no option {name!r}; its options are {known}. A task declares its "
                    "own in reset_options"
                )
        return {
            name: self._check_value(name, value, mask, each)
            for name, value in options.items()
            if name in self._declared and value is not None
        }

    @contextmanager
    def given(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        """Have the reset hook within the block read `values`, which `check` has returned."""
        self._given = values
        try:
            yield
        finally:
            self._given = {}

    def read(self, name: str, default: Any) -> Any:
        """Return a copy of the value that the running reset was given, or else `default`."""
        if self._context.hook != "reset":
            raise RuntimeError(
                "reset_option() works only within reset(); keep the value in a field for later"
            )
        if name not in self._declared:
            raise ValueError(f"{self._owner} has no {name!r}, but only {tuple(self._declared)}")
        self._ever_read.add(name)
        if name not in self._given:
            return default
        value = self._given[name].clone(memory_format=torch.contiguous_format)
        return Pose.from_raw(value) if self._declared[name] is Pose else value

    def _check_value(self, name: str, value: Any, mask: Tensor, each: str) -> Tensor:
        what = f"the reset option {name!r}"
        if name not in self._ever_read:
            raise ValueError(f"{self._owner} has {name!r}, but reset() never reads that option")
        is_pose = self._declared[name] is Pose
        space = _POSE if is_pose else self._declared[name]
        rows = as_tensor(value.raw_pose if isinstance(value, Pose) else value, what=what)
        shapes = (space.shape, (1, *space.shape), (len(mask), *space.shape))
        if rows.shape not in shapes:
            raise ValueError(
                f"{what} must {'be a Pose or ' * is_pose}have shape {shapes[0]}, or {shapes[2]} "
                f"for one in each {each}; got {tuple(rows.shape)}"
            )
        is_float = space.dtype.kind == "f"
        if rows.is_floating_point() and not is_float:
            raise TypeError(f"{what} must be integers, got {rows.dtype}")
        dtype = torch.float32 if is_float else torch.int64
        rows = rows.to(mask.device, dtype).expand(shapes[2])

        low, high = (as_tensor(x, mask.device, dtype) for x in _bounds(space))
        is_good = (rows.isfinite() & (rows >= low) & (rows <= high)).reshape(len(mask), -1).all(1)
        if is_pose:
            is_good &= rows[:, 3:].any(dim=1)
        if bad := (mask & ~is_good).nonzero().flatten().tolist():
            rule = "a quaternion that is not zero" if is_pose else f"within {space}"
            raise ValueError(
                f"{what} must be finite, {'with' if is_pose else 'and'} {rule}; {each} "
                f"{bad[0]} has {rows[bad[0]].cpu().numpy()}"
            )
        # The hook runs on all rows, and may use one as an index. So the other envs get good ones.
        return rows if is_float else rows.clamp(low, high)


def _bounds(space: Any) -> tuple[Any, Any]:
    """Return the least and the greatest value of a space."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    return space.start, space.start + space.n - 1


def _declarations_of(declared: Any, owner: str) -> dict[str, Any]:
    if not isinstance(declared, Mapping):
        raise TypeError(f"{owner} must be a dict of spaces by name, got {declared!r}")
    for name, space in declared.items():
        if not isinstance(name, str) or name in OWN_OPTIONS:
            raise ValueError(
                f"{owner} cannot have the key {name!r}; use a str other than {OWN_OPTIONS}"
            )
        if space is not Pose and not isinstance(space, spaces.Box | spaces.Discrete):
            raise TypeError(
                f"{owner}[{name!r}] must be the Box or Discrete of one env, or the class "
                f"simstate.Pose, got {space!r}"
            )
    return dict(declared)
