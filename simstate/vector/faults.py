"""Finds the envs whose state or action is not finite, or whose capacity overflowed.

A failed env is at once put into the state of a new one, fields apart. So no hook ever sees a NaN
from the physics, and none can reach a persistent field.
"""

from collections.abc import Sequence
from enum import IntFlag
from functools import partial

import mujoco
import torch
import warp as wp
from torch import Tensor

from simstate.buffers.table import Table, load, store
from simstate.compute.launch import Launcher
from simstate.scene.scene import Scene

wp.set_module_options({"enable_backward": False})


class Fault(IntFlag):
    """The bits of `info["fault"]`. Each stays set until the env is reset."""

    STATE = 1
    """A pose, velocity, joint, control or force was not finite. The episode ends."""
    ACTION = 2
    """The action was not finite. The episode ends."""
    NCONMAX = 4
    """The batch's pool of contacts overflowed, which voids the guarantee."""
    NJMAX = 8
    """The env's constraint rows overflowed, which voids the guarantee."""
    MEMORY = 16
    """The env outgrew the C engine's arena, which voids the guarantee."""


ENDING = int(Fault.STATE | Fault.ACTION)
_SPARE_KEY = "simstate_fault"
EPISODE_SHIFT = 8  # a report is an episode's number, above the bits of its new faults


def _bits_of(number: float) -> int:
    return int(torch.tensor(number, dtype=torch.float32, device="cpu").view(torch.int32))


# By the start of a part's name: the size from which a value is bad, and the fault that it is.
# MuJoCo gives up on positions and velocities from `mjMAXVAL`.
_LIMITS = {
    ("bodies/", "qpos/", "qvel/"): (_bits_of(mujoco.mjMAXVAL), Fault.STATE),
    ("ctrl/", "physics/force", "physics/torque"): (_bits_of(torch.inf), Fault.STATE),
    ("action",): (_bits_of(torch.inf), Fault.ACTION),
}


@wp.kernel
def _scan(
    words_in: wp.array2d[wp.int64], limits_in: wp.array2d[int], found_out: wp.array[int]
) -> None:
    """Without its sign, a float orders as its bits do, and NaN lies above infinity."""
    env, word = wp.tid()
    if load(words_in[word], env) & 0x7FFFFFFF >= limits_in[word, 0]:
        wp.atomic_or(found_out, env, limits_in[word, 1])


@wp.kernel
def _settle(
    words_in: wp.array2d[wp.int64],
    new_row_in: wp.array[int],
    capacities_in: wp.array2d[int],
    awaits_reset_in: wp.array[wp.bool],
    episode_in: wp.array[wp.int64],
    found_out: wp.array[int],
    recent_overflows_out: wp.array[int],
    earlier_overflows_out: wp.array[int],
    flags_out: wp.array[int],
    failed_out: wp.array[wp.bool],
    void_out: wp.array[wp.bool],
    reports_out: wp.array[wp.int64],
) -> None:
    """A capacity is the engine's bits for it, and its fault."""
    env = wp.tid()
    found = found_out[env]
    overflows = recent_overflows_out[env]
    found_out[env] = 0
    recent_overflows_out[env] = 0
    if found != 0:
        for word in range(words_in.shape[0]):
            store(words_in[word], env, new_row_in)
    earlier_overflows_out[env] = earlier_overflows_out[env] | overflows
    for capacity in range(capacities_in.shape[0]):
        if overflows & capacities_in[capacity, 0] != 0:
            found = found | capacities_in[capacity, 1]

    flags = flags_out[env] | found
    awaits_reset = False
    if awaits_reset_in and awaits_reset_in[env]:  # this step is none of its episode's
        flags = 0
        awaits_reset = True
    if flags & ~flags_out[env] != 0:
        unread = reports_out[env] % wp.int64(1 << EPISODE_SHIFT)
        new = unread | wp.int64(flags & ~flags_out[env])
        reports_out[env] = episode_in[env] << wp.int64(EPISODE_SHIFT) | new
    flags_out[env] = flags
    failed_out[env] = flags & ENDING != 0
    void_out[env] = failed_out[env] or awaits_reset


class Faults:
    """Make it while the scene is new. `awaits_reset` is `None` except in next-step mode.

    `flags` is state. `void` marks the envs whose last step has no outcome: they have failed, or
    they await their reset.
    """

    def __init__(
        self,
        scene: Scene,
        actions: Tensor,
        episode: Tensor,
        awaits_reset: Tensor | None,
        reports: Tensor,
    ) -> None:
        num_envs, device = scene.num_envs, scene.device
        parts = {k: part for k, part in scene._parts().items() if not k.startswith("fields/")}
        if actions.is_floating_point():
            parts["action"] = actions
        table, overflows = Table(parts, num_envs, device), scene._engine.overflows

        def tensor(rows: Sequence[tuple[int, int]]) -> Tensor:
            return torch.tensor(rows, dtype=torch.int32, device=device).view(-1, 2)

        found, self.flags = (torch.zeros_like(overflows.recent) for _ in range(2))
        self._failed, self.void = self.flags.bool(), self.flags.bool()
        checked = [table.words(partial(_starts_with, starts)) for starts in _LIMITS]
        limits = [x for words, x in zip(checked, _LIMITS.values(), strict=True) for _ in words]
        scan = Launcher(_scan, device, (torch.cat(checked), tensor(limits), found))
        capacities = [(bits, int(Fault[name.upper()])) for name, bits in overflows.bits.items()]
        inputs = (table.words(), table.read()[0].clone(), tensor(capacities), awaits_reset, episode)
        outputs = (found, overflows.recent, overflows.earlier, self.flags, self._failed, self.void)
        settle = Launcher(_settle, device, (*inputs, *outputs, reports))
        self._launches = (partial(scan, (num_envs, len(limits))), partial(settle, (num_envs,)))

    def check(self) -> None:
        for launch in self._launches:
            launch()

    def report(self, terminated: Tensor, info: dict[str, object]) -> None:
        """Adds to a step's outcome. A task that has an entry "fault" of its own keeps it."""
        terminated |= self._failed
        info[_SPARE_KEY if "fault" in info else "fault"] = self.flags.clone()

    def hide_failed(self, rows: Tensor) -> None:
        blank(rows, self._failed)

    def clear(self, mask: Tensor) -> None:
        self.flags.masked_fill_(mask, 0)
        self._failed.masked_fill_(mask, False)

    def follow_flags(self) -> None:
        """Called when `flags` was written from outside."""
        torch.ne(self.flags & ENDING, 0, out=self._failed)


def fault_key(info: dict[str, object]) -> str:
    """Where `Faults.report` put the flags."""
    return _SPARE_KEY if _SPARE_KEY in info else "fault"


def blank(rows: Tensor, mask: Tensor) -> None:
    rows.masked_fill_(mask.view(-1, *[1] * (rows.ndim - 1)), 0)


def _starts_with(starts: tuple[str, ...], name: str) -> bool:
    return name.startswith(starts)
