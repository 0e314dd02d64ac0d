"""MuJoCo Warp, in float32, on a GPU or a CPU."""

from functools import partial
from operator import attrgetter

import mujoco
import mujoco_warp as mjw
import torch
import warp as wp
from mujoco_warp import OverflowType
from torch import Tensor

from simstate.buffers.context import WriteContext
from simstate.compute.streams import capture_warp, is_capturing, joined_capture, warp_scope
from simstate.engines import constants_warp, warp_stages
from simstate.engines.contacts_warp import ContactSums
from simstate.engines.exchange import Exchange, start_engine
from simstate.engines.overflows import Overflows
from simstate.engines.physics_exchange import PhysicsExchange
from simstate.engines.protocol import Buffers, Settings
from simstate.engines.warp_plan import check_ordered_sums, make_data, make_plan, put_model

# What a step carries over, besides the fields that each push rewrites.
_CARRIED = ("time", "act", "history", "plastic", "qacc_warmstart")
_CAPACITIES = {
    "nconmax": int(OverflowType.BROADPHASE | OverflowType.NARROWPHASE | OverflowType.CCD),
    "njmax": int(OverflowType.NEFC | OverflowType.NJMAX_NNZ),
}


class MujocoWarpEngine:
    def __init__(
        self, model: mujoco.MjModel, buffers: Buffers, context: WriteContext, settings: Settings
    ) -> None:
        self._context, self._device = context, context.device
        num_envs, declared = len(buffers.bodies), settings.declared
        plan = make_plan(model, settings, num_envs, on_gpu=self._device.type == "cuda")
        self._physics = PhysicsExchange(model, declared.physics, buffers.physics)
        self._varies_inertia = buffers.physics.inertial_width > 0
        per_env = [*self._physics.fields, *(constants_warp.DERIVED if self._varies_inertia else ())]
        self._readings, self._contact_sums = buffers.readings, None
        with warp_scope(self._device):
            self.model = put_model(model, plan, num_envs, per_env)
            self.data = make_data(model, plan, num_envs)
            if declared.contacts:
                self._contact_sums = ContactSums(model, declared.contacts, self._readings.contacts)
            reads = [warp_stages.kinematics, warp_stages.mass_matrix, warp_stages.sensing(model)]
            if self._varies_inertia:
                reads = [constants_warp.with_current_masses(x, self.model) for x in reads]
                inertia = buffers.physics.matrix[:, : buffers.physics.inertial_width]
                self._derive_constants = constants_warp.make_deriver(
                    model, self.model, self.data, per_env, inertia, self._share
                )
        self._kinematics, self._weigh, self._sense = reads
        self._graphs: dict[warp_stages.Stage, wp.Graph] = {}
        self._joined_graphs: list[wp.Graph] = []
        if plan.determinism & mjw.DeterminismType.ATOMICS:
            capture = partial(self._graph, mjw.step)
            plan = check_ordered_sums(plan, settings.guarantee, num_envs, capture)
            self.model.opt.deterministic = plan.determinism
        self.guarantee, self.guarantee_reason = plan.guarantee, plan.reason

        self._exchange = Exchange(model, buffers, start_engine(self._tensor, declared.start))
        self._physics.bind(self._per_env)
        self.carried = {name: self._tensor(name) for name in _CARRIED} | self._exchange.baseline
        self.renewed = list(self.carried.values())  # `mjw.reset_data` corrupts others' contacts
        self.handed = self._exchange.handed
        self.overflows = Overflows(self._tensor("overflow"), _CAPACITIES)
        self._outputs = self._tensor("actuator_force"), self._tensor("sensordata")
        self._axes = self._tensor("cdof"), self._tensor("subtree_com")
        self._mass_matrix = self._tensor("M")

    def step(self, substeps: int, dead: Tensor | None = None) -> None:
        self.take_over(dead)
        self._run(mjw.step, substeps)
        self._exchange.pull()
        self._readings.keep(*self._outputs)
        if self._contact_sums is not None:
            self._run(self._contact_sums)

    def take_over(self, dead: Tensor | None = None) -> None:
        self._push(dead)
        if self._varies_inertia and not self._context.inertia_is_unchanged:
            self._run(self._derive_constants)

    def refresh_poses(self) -> None:
        if "engine" not in self._context.current:
            self._exchange.push(None)
        self._run(warp_stages.poses)
        self._exchange.pull_poses()

    def refresh_links(self) -> None:
        self._refresh(self._kinematics)
        self._exchange.pull_links()

    def refresh_sensors(self) -> None:
        self._refresh(self._sense)
        self._readings.current_sensors.copy_(self._outputs[1])

    def motion_axes(self) -> tuple[Tensor, Tensor]:
        return self._axes

    def sparse_mass_matrix(self) -> Tensor:
        self._refresh(self._weigh)
        return self._mass_matrix

    def _push(self, dead: Tensor | None) -> None:
        self._exchange.push(dead)
        self._physics.push()

    def _refresh(self, stage: warp_stages.Stage) -> None:
        self._push(None)
        self._run(stage)

    def _run(self, stage: warp_stages.Stage, times: int = 1) -> None:
        """Joins a running capture, or else replays a graph of its own: Python would take 6 ms."""
        if is_capturing(self._device):
            with joined_capture(self._device, self._joined_graphs):
                for _ in range(times):
                    stage(self.model, self.data)
            return
        graph = self._graph(stage)
        with warp_scope(self._device):
            for _ in range(times):
                wp.capture_launch(graph)

    def _graph(self, stage: warp_stages.Stage) -> wp.Graph:
        if stage not in self._graphs:
            self._graphs[stage] = capture_warp(self._device, lambda: stage(self.model, self.data))
        return self._graphs[stage]

    def _tensor(self, name: str) -> Tensor:
        return self._share(getattr(self.data, name))

    def _per_env(self, name: str) -> Tensor:
        return self._share(attrgetter(name)(self.data if name == "xfrc_applied" else self.model))

    def _share(self, array: wp.array) -> Tensor:
        if array.size == 0:
            shape = (*array.shape, *getattr(array.dtype, "_shape_", ()))
            return torch.zeros(shape, dtype=torch.float32, device=self._device)
        with self._device:  # or it would copy a CPU array to torch's default device
            return wp.to_torch(array)
