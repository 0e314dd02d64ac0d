"""MuJoCo Warp, in float32, on a GPU or a CPU."""

import copy
import dataclasses
import warnings
from collections.abc import Callable

import mujoco
import mujoco_warp as mjw
import torch
import warp as wp
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.buffers.defaults import Defaults
from simstate.compute.streams import capture_warp, is_capturing, joined_capture, warp_scope
from simstate.engines.exchange import EngineArrays, Exchange
from simstate.engines.protocol import Buffers, Settings
from simstate.engines.warp_plan import make_plan

# What a step carries over, besides the fields that each push rewrites.
_CARRIED = ("time", "act", "history", "plastic", "qacc_warmstart")
_CAPACITIES = {
    "nconmax": mjw.OverflowType.BROADPHASE | mjw.OverflowType.NARROWPHASE | mjw.OverflowType.CCD,
    "njmax": mjw.OverflowType.NEFC | mjw.OverflowType.NJMAX_NNZ,
}


class MujocoWarpEngine:
    def __init__(
        self, model: mujoco.MjModel, buffers: Buffers, context: WriteContext, settings: Settings
    ) -> None:
        self._device, num_envs = context.device, len(buffers.bodies)
        plan = make_plan(model, settings, num_envs, on_gpu=self._device.type == "cuda")
        self.guarantee, self.guarantee_reason = plan.guarantee, plan.reason
        model = copy.copy(model)
        if plan.dense:
            model.opt.jacobian = mujoco.mjtJacobian.mjJAC_DENSE
        with warp_scope(self._device):
            self.model = _put_model(model)
            self.model.opt.deterministic = plan.determinism
            self.model.opt.warn_overflow = 0
            self.data = mjw.make_data(
                model, nworld=num_envs, naconmax=plan.contact_pool, njmax=plan.njmax
            )
        if plan.determinism & mjw.DeterminismType.ATOMICS and settings.guarantee is None:
            warnings.warn(
                f"this scene is only repeatable at the same num_envs, and its physics runs 6 to 20 "
                f"times slower to be so, because {plan.reason}. Pass guarantee=Guarantee.NONE for "
                "speed, or Guarantee.REPEATABLE to accept the cost.",
                stacklevel=2,
            )

        names = (field.name for field in dataclasses.fields(EngineArrays))
        self._exchange = Exchange(model, buffers, EngineArrays(*map(self._tensor, names)))
        self._defaults = Defaults(context, [*map(self._tensor, _CARRIED), *self._exchange.baseline])
        self._graphs: dict[Callable[..., None], wp.Graph] = {}
        self._joined_graphs: list[wp.Graph] = []

    def step(self, substeps: int) -> None:
        self._exchange.push()
        self._run(mjw.step, substeps)
        self._exchange.pull()

    def refresh_links(self) -> None:
        self._exchange.push()
        self._run(_kinematics)
        self._exchange.pull_links()

    def reset(self, mask: Tensor) -> None:
        """Not `mjw.reset_data`, which under a mask corrupts the other envs' contacts."""
        self._defaults.restore(mask)

    def time(self) -> Tensor:
        return self._tensor("time").clone()

    def overflows(self) -> dict[str, list[int]]:
        flags = self._tensor("overflow")
        found = {name: (flags & int(bits)).nonzero()[:, 0] for name, bits in _CAPACITIES.items()}
        return {name: envs.tolist() for name, envs in found.items() if len(envs)}

    def forget_overflows(self) -> None:
        self._tensor("overflow").zero_()

    def _run(self, stage: Callable[[mjw.Model, mjw.Data], None], times: int = 1) -> None:
        """Joins a running capture, or else replays a graph of its own: Python would take 6 ms."""
        if is_capturing(self._device):
            with joined_capture(self._device, self._joined_graphs):
                for _ in range(times):
                    stage(self.model, self.data)
            return
        if stage not in self._graphs:
            self._graphs[stage] = capture_warp(self._device, lambda: stage(self.model, self.data))
        with warp_scope(self._device):
            for _ in range(times):
                wp.capture_launch(self._graphs[stage])

    def _tensor(self, name: str) -> Tensor:
        array = getattr(self.data, name)
        if array.size == 0:
            shape = (*array.shape, *getattr(array.dtype, "_shape_", ()))
            return torch.zeros(shape, dtype=torch.float32, device=self._device)
        with self._device:  # or it would copy a CPU array to torch's default device
            return wp.to_torch(array)


def _kinematics(model: mjw.Model, data: mjw.Data) -> None:
    mjw.kinematics(model, data)
    mjw.com_pos(model, data)
    mjw.com_vel(model, data)


def _put_model(model: mujoco.MjModel) -> mjw.Model:
    try:
        if model.ncap:  # its state lies outside what a reset restores
            raise NotImplementedError("capstan friction is not supported.")
        return mjw.put_model(model)
    except NotImplementedError as error:
        raise ValueError(
            f"MuJoCo Warp cannot run this scene: {error} Change the scene, or use engine='mujoco'"
        ) from None
