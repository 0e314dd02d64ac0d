"""Finds the envs whose state or action is not finite, or whose capacity overflowed.

Hooks see a failed env in the state of a new one, and their writes to it are masked off, so that no
NaN reaches a persistent field. The physics gets it as NaN, which makes no contacts: a new env's
bodies may all overlap, and would flood the pool that its neighbours need.
"""

from collections.abc import Callable, Container, Sequence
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
_FAILED, _ENDS, _LIVE, _VOID = range(4)  # the rows of the masks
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


@wp.func
def _store_all(words: wp.array2d[wp.int64], env: int, row: wp.array[int]) -> None:
    for word in range(words.shape[0]):
        store(words[word], env, row)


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
    shown_out: wp.array[int],
    masks_out: wp.array2d[wp.bool],
    reports_out: wp.array[wp.int64],
) -> None:
    """A capacity is the engine's bits for it, and its fault."""
    env = wp.tid()
    found = found_out[env]
    if found != 0:
        _store_all(words_in, env, new_row_in)
    for capacity in range(capacities_in.shape[0]):
        if recent_overflows_out[env] & capacities_in[capacity, 0] != 0:
            found = found | capacities_in[capacity, 1]
    earlier_overflows_out[env] = earlier_overflows_out[env] | recent_overflows_out[env]
    found_out[env] = 0
    recent_overflows_out[env] = 0

    new = wp.where(flags_out[env] & ENDING != 0, 0, found & ~flags_out[env])
    flags_out[env] = flags_out[env] | new
    counts = not (awaits_reset_in and awaits_reset_in[env])  # or the step is of no episode
    if counts and new != 0:
        if reports_out[env] == wp.int64(0):
            reports_out[env] = episode_in[env] << wp.int64(EPISODE_SHIFT) | wp.int64(new)
        else:
            reports_out[env] = reports_out[env] | wp.int64(new)
    failed = flags_out[env] & ENDING != 0
    shown_out[env] = wp.where(counts, flags_out[env], 0)
    masks_out[_FAILED, env] = failed
    masks_out[_ENDS, env] = counts and failed
    masks_out[_LIVE, env] = counts and not failed
    masks_out[_VOID, env] = failed or not counts


@wp.kernel
def _poison(
    words_in: wp.array2d[wp.int64], nan_row_in: wp.array[int], failed_in: wp.array[wp.bool]
) -> None:
    env = wp.tid()
    if failed_in[env]:
        _store_all(words_in, env, nan_row_in)


class Faults:
    """Make it while the scene is new. `awaits_reset` is `None` except in next-step mode.

    `flags` is state. After a `check`, `void` marks the envs that have failed or await their reset,
    and `live` the others.
    """

    def __init__(
        self,
        scene: Scene,
        actions: Tensor,
        episode: Tensor,
        awaits_reset: Tensor | None,
        reports: Tensor,
    ) -> None:
        device, overflows = scene.device, scene._engine.overflows
        parts = {k: part for k, part in scene._parts().items() if not k.startswith("fields/")}
        if actions.is_floating_point():
            parts["action"] = actions
        table = Table(parts, scene.num_envs, device)
        found, self.flags, self._shown = (torch.zeros_like(overflows.recent) for _ in range(3))
        masks = torch.zeros((4, scene.num_envs), dtype=torch.bool, device=device)
        self._failed, self._ends, self.live, self.void = masks

        capacities = [(bits, Fault[name.upper()]) for name, bits in overflows.bits.items()]
        inputs = (table.words(), table.read()[0].clone(), _pairs(capacities, device), awaits_reset)
        outputs = (found, overflows.recent, overflows.earlier, self.flags, self._shown, masks)
        settle = Launcher(_settle, device, (*inputs, episode, *outputs, reports))
        self._scan, self._settle = _scanner(table, found), partial(settle, (scene.num_envs,))
        self.keep_from_physics = _poisoner(table, scene, self._failed)

    def check(self) -> None:
        self._scan()
        self._settle()

    def report(self, terminated: Tensor, info: dict[str, object]) -> None:
        """Adds to a step's outcome. A task that has an entry "fault" of its own keeps it."""
        terminated |= self._ends
        info[_SPARE_KEY if "fault" in info else "fault"] = self._shown.clone()

    def hide_failed(self, rows: Tensor) -> None:
        blank(rows, self._failed)

    def clear(self, mask: Tensor) -> None:
        self.flags.masked_fill_(mask, 0)
        self._failed.masked_fill_(mask, False)

    def follow_flags(self) -> None:
        """Called when `flags` was written from outside."""
        torch.ne(self.flags & ENDING, 0, out=self._failed)


def _scanner(table: Table, found: Tensor) -> Callable[[], None]:
    checked = [table.words(partial(_starts_with, starts)) for starts in _LIMITS]
    limits = [limit for words, limit in zip(checked, _LIMITS.values(), strict=True) for _ in words]
    fixed = (torch.cat(checked), _pairs(limits, table.device), found)
    return partial(Launcher(_scan, table.device, fixed), (table.num_envs, len(limits)))


def _poisoner(table: Table, scene: Scene, failed: Tensor) -> Callable[[], None]:
    """It writes NaN into all that the physics moves."""
    roots = {**scene.actors, **scene.articulations}
    free = {f"bodies/{name}" for name, root in roots.items() if not root._kinematic}
    words = table.words(lambda name: name in free or name.startswith("qpos/"))
    nan_row = torch.full((table.layout.width,), torch.nan, dtype=torch.float32, device=table.device)
    return partial(Launcher(_poison, table.device, (words, nan_row, failed)), (table.num_envs,))


def _pairs(rows: Sequence[tuple[int, int]], device: torch.device) -> Tensor:
    return torch.tensor(rows, dtype=torch.int32, device=device).view(-1, 2)


def fault_key(info: Container[str]) -> str:
    """Where `Faults.report` put the flags."""
    return _SPARE_KEY if _SPARE_KEY in info else "fault"


def blank(rows: Tensor, mask: Tensor) -> None:
    rows.masked_fill_(mask.view(-1, *[1] * (rows.ndim - 1)), 0)


def _starts_with(starts: tuple[str, ...], name: str) -> bool:
    return name.startswith(starts)
