"""Joints that follow others, and the write that keeps them together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from simstate.buffers.view import View
from simstate.compute.tensors import as_tensor


@dataclass(frozen=True)
class Mimic:
    """A joint that stays at `offset + multiplier * leader`."""

    leader: str
    offset: float
    multiplier: float


def with_coupled_joints(
    qpos: dict[str, np.ndarray], mimics: Mapping[str, Mimic]
) -> dict[str, np.ndarray]:
    """Return `qpos` together with every other joint whose position follows from those in it."""
    qpos = dict(qpos)
    for _ in mimics:  # a leader may itself follow
        for joint, mimic in mimics.items():
            if mimic.leader in qpos:
                qpos.setdefault(joint, mimic.offset + mimic.multiplier * qpos[mimic.leader])
            elif joint in qpos and mimic.multiplier:
                qpos[mimic.leader] = (qpos[joint] - mimic.offset) / mimic.multiplier
    return qpos


def coupled_to(joints: Sequence[str], mimics: Mapping[str, Mimic]) -> dict[str, Mimic]:
    """Find the other joints that move with `joints`, each as a mimic of one of those."""
    # Each of them is tried at 1 with the rest at 0. The first column has them all at 0.
    trials = dict(zip(joints, np.eye(len(joints) + 1)[1:], strict=True))
    coupled = {}
    for name, values in with_coupled_joints(trials, mimics).items():
        for i in np.flatnonzero(values[1:] != values[0]).tolist() if name not in trials else ():
            coupled[name] = Mimic(joints[i], float(values[0]), float(values[i + 1] - values[0]))
    return coupled


class CoupledWrite:
    """Writes some joints' positions or velocities, and moves the joints that are coupled to them.

    `leaders` has a column for each of `followers`, and `offsets` are zeros for velocities. A
    follower moves only where its leader's bits change. So the write's selection also holds for the
    followers, without a wait for the device, and writing back what was read changes nothing.
    """

    def __init__(
        self,
        written: View,
        leaders: View,
        followers: View,
        offsets: Sequence[float],
        multipliers: Sequence[float],
    ) -> None:
        self._written = written
        self._leaders = leaders
        self._followers = followers
        self._offsets, self._multipliers = (
            as_tensor(each, written.context.device, torch.float32)
            for each in (offsets, multipliers)
        )

    def write(self, value: Any, mask: Any, env_ids: Any) -> None:
        """Write as `View.write` does, and then move the followers."""
        before = self._leaders.read()
        self._written.write(value, mask, env_ids)
        after = self._leaders.read()
        moved = after.view(torch.int32) != before.view(torch.int32)
        wanted = self._offsets + self._multipliers * after
        self._followers.write(torch.where(moved, wanted, self._followers.read()))
