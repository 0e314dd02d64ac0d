"""Times a masked write into SAPIEN's layout of joints, beside ManiSkill's indexed write."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch

import simstate as ss
from benchmarks.options import Options
from benchmarks.processes import run_isolated
from benchmarks.results import Table
from benchmarks.setters import INPUT_SETS, SELECTED, Writer, compare_eagerly

DOF = 9  # a Panda's
MAX_DOF = 12  # of each env's other articulation, to which SAPIEN pads them all
INDEXED = "`qpos[index[mask[scene_idxs]], :dof] = value`"
WARP = "`set_qpos(value, mask=mask)`, warp"
INSTALLED = "ManiSkill's `set_qpos` after `install`"


class _Batch:
    """Masks and values for some envs, and each way to write them into a buffer of its own."""

    def __init__(self, num_envs: int, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(0)
        draw = partial(torch.rand, device=device, generator=generator)
        self.per_env = [(draw(num_envs, DOF), draw(num_envs) < SELECTED) for _ in range(INPUT_SETS)]
        self.compact = [(values[mask], mask) for values, mask in self.per_env]
        self.scene_idxs = torch.arange(num_envs, dtype=torch.int32, device=device)
        self.index = 2 * self.scene_idxs

    def indexed(self) -> Writer:
        """Write as ManiSkill's `Articulation` does."""
        qpos = self._buffer()
        index = self.index
        scene_idxs = self.scene_idxs

        def write(each: Any) -> None:
            qpos[index[each[1][scene_idxs]], :DOF] = each[0]

        return Writer(write, self.compact, lambda: qpos)

    def masked(self, backend: str) -> Writer:
        """Write a row for each env, under a mask."""
        qpos = self._buffer()
        arm = ss.JointBuffer(qpos=qpos, backend=backend).articulation(self.index, DOF)
        return Writer(lambda x: arm.set_qpos(x[0], mask=x[1]), self.per_env, lambda: qpos)

    def in_open_scopes(self, scopes: ExitStack) -> Writer:
        """Write compact values in scopes that are already open, as all but one write of a reset."""
        qpos = self._buffer()
        inputs = []
        for values, mask in self.compact:
            joints = ss.JointBuffer(qpos=qpos)
            inputs.append((values, joints.articulation(self.index, DOF)))
            scopes.enter_context(joints.only(mask, compact=True))
        return Writer(lambda x: x[1].set_qpos(x[0]), inputs, lambda: qpos)

    def in_new_scopes(self) -> Writer:
        """Open a compact scope for each write."""
        qpos = self._buffer()
        joints = ss.JointBuffer(qpos=qpos)
        arm = joints.articulation(self.index, DOF)

        def write(each: Any) -> None:
            with joints.only(each[1], compact=True):
                arm.set_qpos(each[0])

        return Writer(write, self.compact, lambda: qpos)

    def installed(self) -> Writer:
        """Write through ManiSkill's own class, over a scene that has only a buffer and a mask."""
        qpos = self._buffer()
        px = SimpleNamespace(cuda_articulation_qpos=SimpleNamespace(torch=lambda: qpos))
        scene = SimpleNamespace(px=px, gpu_sim_enabled=True, device=qpos.device, _reset_mask=None)
        import_module("simstate.integrations.maniskill").install(SimpleNamespace(scene=scene))
        structs = import_module("mani_skill.utils.structs")
        arm = structs.Articulation([], self.scene_idxs, scene, *[None] * 7)
        vars(arm).update(_data_index=self.index, max_dof=DOF)

        def write(each: Any) -> None:
            vars(scene)["_reset_mask"] = each[1]
            arm.set_qpos(each[0])

        return Writer(write, self.compact, lambda: qpos)

    def _buffer(self) -> torch.Tensor:
        return torch.zeros(2 * len(self.index), MAX_DOF, device=self.index.device)


def measure(options: Options) -> Iterator[Table]:
    """Time the writes on the run's batch, and on a GPU also on the large one."""
    sizes = {"usual": options.num_envs} | ({"large": options.state_envs} if options.on_gpu else {})
    return run_isolated([partial(joint_writes, *size, options) for size in sizes.items()])


def joint_writes(size: str, num_envs: int, options: Options) -> Table:
    """Time each way to write, in calls that each get other tensors than the last."""
    batch = _Batch(num_envs, options.device)
    table = Table(
        f"An eager write of {DOF} joints to 5% of the {size} batch, {num_envs:,} envs, µs"
    )
    with ExitStack() as scopes:
        writers = {
            INDEXED: batch.indexed(),
            WARP: batch.masked("warp"),
            "the same, torch": batch.masked("torch"),
            "`set_qpos(value)` in a compact scope": batch.in_open_scopes(scopes),
            "the same, with opening the scope": batch.in_new_scopes(),
        }
        if find_spec("mani_skill"):
            writers[INSTALLED] = batch.installed()
            table.details["mani-skill"] = version("mani-skill")
        table.rows, plain, flagged = compare_eagerly(writers, options)
    if INSTALLED not in writers:
        table.rows.append({"write": INSTALLED, "plain": "not run"})
    table.measured = {
        f"set_qpos {size}": plain[INDEXED].over(plain[WARP]),
        f"set_qpos {size} deterministic": flagged[INDEXED].over(flagged[WARP]),
    }
    return table
