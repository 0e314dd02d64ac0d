"""Finds the envs whose state or action is bad, or whose capacity overflowed.

Hooks see a failed env in the state of a new one, and their writes to it are masked off, so that no
NaN reaches a persistent field. The physics gets it as NaN, which makes no contacts: a new env's
bodies may all overlap, and would flood the pool that its neighbours need.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import IntFlag
from functools import partial

import mujoco
import numpy as np
import torch
import warp as wp
from torch import Tensor

from simstate.buffers.table import Table, any_outside, bits_of, fill, scan
from simstate.compute import lanes
from simstate.compute.launch import MODULE, Launcher
from simstate.random.counters import Counters
from simstate.scene.simulation import Simulation
from simstate.vector.actions import ActionBuffer

wp.set_module_options(MODULE)


class Fault(IntFlag):
    """The bits of `info["fault"]`. Each ends the episode, and stays set until the env is reset."""

    STATE = 1
    """A pose, velocity, joint, control, force or acceleration was not finite, or far too large."""
    ACTION = 2
    """The action was not finite, or was no choice of its discrete space."""
    NCONMAX = 4
    """The batch's pool of contacts overflowed while the env had geoms near each other."""
    NJMAX = 8
    """The env's constraint rows overflowed."""
    MEMORY = 16
    """The env outgrew the C engine's arena."""
    HFIELD = 32
    """A geom touched more cells of a height field than the engine can list."""
    EPA = 64
    """A collision of two convex geoms outgrew its polytope."""
    SENSOR = 128
    """A contact or tactile sensor matched more than it has room for."""
    TASK = 256
    """The task gave a NaN as an observation or a field's value, or a reward that is not finite."""


NOT_FINITE = int(Fault.STATE | Fault.ACTION | Fault.TASK)
GROWING = int(Fault.NCONMAX | Fault.NJMAX)
FAILED, LIVE, VOID = range(3)  # the rows of the masks
# From its lowest bit, a report has an env's new faults, the cause of a TASK, and the episode.
CAUSE_SHIFT = 9
EPISODE_SHIFT = 31
_LAST_CAUSE = 2 ** (EPISODE_SHIFT - CAUSE_SHIFT) - 2
_ACTION = int(Fault.ACTION)
_TASK = int(Fault.TASK)

# By a part's name or folder: the size from which a value is bad, and the fault that it is.
# MuJoCo gives up on positions, velocities and controls from `mjMAXVAL`.
_LIMITS = {
    ("bodies/", "qpos/", "qvel/", "unclamped/"): (bits_of(mujoco.mjMAXVAL), Fault.STATE),
    ("clamped/", "physics/force", "physics/torque"): (bits_of(torch.inf), Fault.STATE),
    ("action", "action/"): (bits_of(torch.inf), Fault.ACTION),
}


@wp.func
def report(
    reports_out: wp.array[wp.int64], env: int, episode: wp.int64, fault: int, cause: int
) -> None:
    """Add a fault to those of the env that Python has yet to read. The first episode stays."""
    word = reports_out[env]
    if word == wp.int64(0):
        word = episode << wp.int64(EPISODE_SHIFT)
    if fault == _TASK and word & wp.int64(_TASK) == wp.int64(0):
        word = word | wp.int64(wp.min(cause, _LAST_CAUSE) << CAUSE_SHIFT)
    reports_out[env] = word | wp.int64(fault)


@wp.kernel
def _check(
    counter_out: wp.array[wp.int64],
    checked_in: wp.array2d[wp.int64],
    limits_in: wp.array2d[int],
    discrete_in: wp.array2d[wp.int64],
    choices_in: wp.array2d[wp.int64],
    new_env_in: wp.array2d[wp.int64],
    capacities_in: wp.array2d[int],
    awaits_reset_in: wp.array[wp.bool],
    step_in: wp.array[wp.int64],
    episode_in: wp.array[wp.int64],
    recent_overflows_out: wp.array[int],
    earlier_overflows_out: wp.array[int],
    flags_out: wp.array[int],
    masks_out: wp.array2d[wp.bool],
    reports_out: wp.array[wp.int64],
) -> None:
    """Check one env. A row of `capacities_in` has the engine's bits for one, and its fault."""
    env, lane = wp.tid()
    overflows = recent_overflows_out[env]
    flags = flags_out[env]
    counts = True  # unless the env is between two episodes
    if awaits_reset_in:
        counts = not awaits_reset_in[env] or step_in[env] == wp.int64(0)
    found = scan(checked_in, limits_in, env, lane)
    if any_outside(discrete_in, choices_in, env, lane):
        found = found | _ACTION
    if overflows != 0:
        for capacity in range(capacities_in.shape[0]):
            if overflows & capacities_in[capacity, 0] != 0:
                found = found | capacities_in[capacity, 1]
    found = lanes.bitwise_or(found)
    if found != 0:
        fill(new_env_in, env, lane)
    if lane != 0:
        return
    if counter_out:
        wp.atomic_add(counter_out, env, wp.int64(1))  # which does not wait for a load
    if overflows != 0:
        earlier_overflows_out[env] = earlier_overflows_out[env] | overflows
        recent_overflows_out[env] = 0

    new = wp.where(flags != 0, 0, found)
    flags_out[env] = flags | new
    if counts and new != 0:
        report(reports_out, env, episode_in[env], new, 0)
    failed = (flags | new) != 0
    masks_out[FAILED, env] = failed
    masks_out[LIVE, env] = counts and not failed
    masks_out[VOID, env] = failed or not counts


class Faults:
    """Finds the envs that have failed, and puts them into the state of new ones.

    Make it while the scene is new. `awaits_reset` is `None` except in next-step mode.
    `flags` is state, and a reset must clear it and `failed`. After a `check`, `void` marks the envs
    that have failed or await their reset, and `live` the others. A function in `before_check` sees
    each state before a bad one is replaced, unless the step is a graph.
    """

    def __init__(
        self,
        simulation: Simulation,
        actions: ActionBuffer,
        counters: Counters,
        awaits_reset: Tensor | None,
        reports: Tensor,
    ) -> None:
        device = simulation.device
        num_envs = simulation.num_envs
        overflows = simulation.engine.overflows
        parts = {k: part for k, part in simulation.parts().items() if not k.startswith("fields/")}
        parts |= {f"handed/{name}": part for name, part in simulation.engine.handed.items()}
        ctrl = simulation.buffers.ctrl
        for i, is_unclamped in enumerate(simulation.huge_controls):
            parts[f"{'unclamped' if is_unclamped else 'clamped'}/{i}"] = ctrl[:, i]
        parts |= actions.parts
        table = Table(parts, num_envs, device)
        self.flags = torch.zeros_like(overflows.recent)
        self.masks = masks = torch.zeros((3, num_envs), dtype=torch.bool, device=device)
        self.failed, self.live, self.void = masks
        self.episode = counters.episode
        self.reports = reports
        self.before_check: Callable[[], None] | None = None
        self.checked = _checked_words(table)

        capacities = [(bits, Fault[name.upper()]) for name, bits in overflows.bits.items()]
        capacities.append((overflows.diverged, Fault.STATE))
        inputs = (*self.checked, *_discrete_words(table, actions.choices))
        inputs += (table.filling(), _pairs(capacities, device))
        inputs += (awaits_reset, counters.step, counters.episode)
        outputs = (overflows.recent, overflows.earlier, self.flags, masks, reports)
        self._launch = Launcher(_check, device, (*inputs, *outputs))
        self.dim = (num_envs, lanes.lanes(device))

    def check(self, counter: Tensor | None = None) -> None:
        """Look for faults in one launch, and add 1 to every entry of the int64 `counter`."""
        if self.before_check is not None:
            self.before_check()
        self._launch(self.dim, counter)

    def follow_flags(self) -> None:
        """Bring `failed` up to date after `flags` was written from outside."""
        torch.ne(self.flags, 0, out=self.failed)


def _checked_words(table: Table) -> tuple[Tensor | None, ...]:
    """Return the words that can be bad, with each one's limit and fault, for `scan`."""
    checked = [table.words(partial(_is_among, table, starts)) for starts in _LIMITS]
    limits = [limit for words, limit in zip(checked, _LIMITS.values(), strict=True) for _ in words]
    return torch.cat(checked), _pairs(limits, table.device)


def _discrete_words(table: Table, choices: Mapping[str, np.ndarray]) -> tuple[Tensor | None, ...]:
    """Return the words of the discrete actions, with each one's range, for `any_outside`."""
    ends = [row for name in sorted(choices) for row in choices[name].reshape(-1, 2).tolist()]
    words = table.words(choices.__contains__)[::2].contiguous()
    return words, torch.tensor(ends, dtype=torch.int64, device=table.device).view(-1, 2)


def _pairs(rows: Sequence[tuple[int, int]], device: torch.device) -> Tensor:
    return torch.tensor(rows, dtype=torch.int32, device=device).view(-1, 2)


def _is_among(table: Table, starts: tuple[str, ...], name: str) -> bool:
    is_named = name in starts or name[: name.find("/") + 1] in starts
    return is_named and table.tensors[name].is_floating_point()
