"""MuJoCo Warp, in float32, on a GPU or a CPU."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import attrgetter

import mujoco
import mujoco_warp as mjw
import torch
import warp as wp
from torch import Tensor

from simstate.compute.memory import explain_out_of_memory
from simstate.compute.streams import Branch, is_capturing, joined_capture, warp_scope
from simstate.engines.exchange import Exchange, start_engine
from simstate.engines.mjwarp import capacities, constants, overflow, private
from simstate.engines.mjwarp.contact_list import list_contacts
from simstate.engines.mjwarp.contacts import ContactSums, net_of_adhesion
from simstate.engines.mjwarp.dispatch import Changes, Dispatcher, Launch, Stage
from simstate.engines.mjwarp.plan import check_ordered_atomics, host_model, make_plan, put_model
from simstate.engines.mjwarp.terrain import TerrainContacts, take_off_broadphase
from simstate.engines.overflows import Overflows
from simstate.engines.physics import PhysicsExchange
from simstate.engines.protocol import Buffers, Settings
from simstate.engines.sensing import needs_constraints

# What a step carries over, besides the fields that each push rewrites.
_CARRIED = ("time", "act", "history", "plastic", "qacc_warmstart")
# A geom's contype is the same in all envs. No broadphase or ray finds one that is nowhere.
_HIDING = {"geom_pos": math.nan}


class MujocoWarpEngine:
    """The `Engine` that steps a batch with MuJoCo Warp."""

    lists_last_step = True

    def __init__(self, model: mujoco.MjModel, buffers: Buffers, settings: Settings) -> None:
        self._device = buffers.bodies.device
        num_envs = len(buffers.bodies)
        declared = settings.declared
        plan = make_plan(model, settings, on_gpu=self._device.type == "cuda")
        self.guarantee = plan.guarantee
        self.guarantee_reason = plan.reason
        self._host = host_model(model, plan)
        if declared.terrain is not None:
            take_off_broadphase(self._host)
        sizes = capacities.capacities(model, settings)
        self._physics = PhysicsExchange(model, declared.physics, buffers.physics)
        self._varies_inertia = buffers.physics.inertial_width > 0
        per_env = [*self._physics.fields, *buffers.shapes.fields(_HIDING)]
        per_env += constants.DERIVED if self._varies_inertia else ()
        contacts = declared.queries.contacts
        self.contact_sums = buffers.qpos.new_zeros(num_envs, 4 * len(contacts))
        with warp_scope(self._device):
            self.model = put_model(self._host, plan, num_envs, per_env)
            self.model.opt.contact_sensor_maxmatch = capacities.sensor_matches(model)
            if declared.terrain is not None:
                collide = TerrainContacts(model, declared.terrain, self._device)
                self.model.callback.contactfilter = collide
            self.data = capacities.make_data(self._host, sizes, num_envs)
            flags = self._tensor("overflow")
            self.overflows = Overflows(flags, overflow.OVERFLOWS, overflow.DIVERGED, sizes)
            changes = capacities.larger_collision_lists(model)
            changes |= overflow.checking(self.overflows.demand, declared.terrain is not None)
            changes = net_of_adhesion(model) | plan.changes | changes
            self._branches = branches = list[Branch]()  # that the next constraints wait for
            self._sensing = list[Branch]()  # that the next collisions wait for
            changes |= Changes(
                {private.COLLIDE: partial(_collide_after, self._sensing)},
                {private.START_OF_CONSTRAINTS: partial(_join, branches)},
            )
            self.dispatcher = Dispatcher(self._device, changes)
            self._sum_contacts = (
                ContactSums(model, contacts, self.contact_sums) if contacts else None
            )
            reads = [_kinematics, _mass_matrix, _make_sensor_stage(model)]
            if self._varies_inertia:
                reads = [constants.with_current_masses(x, self.model) for x in reads]
                inertia = buffers.physics.matrix[:, : buffers.physics.inertial_width]
                self._derive_first, self._derive_beside = constants.make_deriver(
                    model, self.model, self.data, per_env, inertia, self._share, self.dispatcher
                )
        self._link_stage, self._mass_stage, self._sensor_stage = reads
        self._graphs: dict[Stage, wp.Graph] = {}
        self._joined_graphs: list[wp.Graph] = []
        self._is_beside = False  # whether a branch is being recorded, which has joined the capture
        self._outgrown: list[mjw.Data] = []
        self._sensors_collide = needs_constraints(model)
        self._keeps_forces = True  # whether no read, in a graph or not, replaces a step's contacts
        if plan.determinism & mjw.DeterminismType.ATOMICS:
            capture = partial(self._graph, mjw.step)
            check_ordered_atomics(plan, settings.guarantee, num_envs, capture)

        self._exchange = Exchange(model, buffers, start_engine(self._tensor, declared.start))
        self._physics.bind(self._per_env)
        self._push_shapes = buffers.shapes.pusher(self._per_env, _HIDING)
        self.carried = {name: self._tensor(name) for name in _CARRIED} | self._exchange.baseline
        self.renewed = list(self.carried.values())  # `mjw.reset_data` corrupts others' contacts
        self.handed = self._exchange.handed
        self.actuator_forces = self._tensor("actuator_force")
        self.sensor_data = self._tensor("sensordata")
        self._axes = self._tensor("cdof"), self._tensor("subtree_com")
        self._mass_matrix = self._tensor("M")

    def step(
        self,
        substeps: int,
        dead: Tensor | None = None,
        derive: bool = True,
        between: Callable[[], None] | None = None,
    ) -> None:
        with self._taking_over(dead, derive):
            if between is None:
                self._run(mjw.step, substeps)
            else:
                for i in range(substeps):
                    if i:
                        self._beside(between, self._sensing)  # beside the next kinematics
                    self._run(mjw.step)
        self._exchange.pull()

    def take_over(self, dead: Tensor | None = None, derive: bool = True) -> None:
        with self._taking_over(dead, derive):
            pass

    def grow(self) -> None:
        sizes = self.overflows.sufficient_capacities()
        if sizes == self.overflows.capacities:
            return
        if self._joined_graphs:  # a user's own graph may still replay on these arrays
            self._outgrown.append(self.data)
        what = " and ".join(f"{name}={size}" for name, size in sizes.items())
        with explain_out_of_memory(what, self.data.nworld, self._device), warp_scope(self._device):
            self.data = capacities.grown_data(self._host, sizes, self.data)
            self.overflows.capacities = sizes
            self._graphs = {}
            self._graph(mjw.step)  # compiles what the new sizes need, outside any other capture

    def refresh_poses(self, has_every_write: bool) -> None:
        if not has_every_write:
            self._exchange.push(None)
        self._run(private.body_poses)
        self._exchange.pull_poses()

    def refresh_links(self) -> None:
        self._refresh(self._link_stage)
        self._exchange.pull_links()

    def refresh_sensors(self) -> None:
        self._keeps_forces = not self._sensors_collide
        self._refresh(self._sensor_stage)

    def sum_contacts(self) -> None:
        if self._sum_contacts is not None:
            self._run(self._sum_contacts)

    def list_contacts(self, envs: slice) -> Tensor:
        """List the last substep's own, but with no forces once a sensor's read has collided."""
        worlds = range(self.data.nworld)[envs]
        rows = self.contact_sums.new_full((len(worlds), self.data.njmax, 6), math.nan)
        with warp_scope(self._device):
            list_contacts(self.model, self.data, worlds.start, self._keeps_forces, rows)
        return rows

    def motion_axes(self) -> tuple[Tensor, Tensor]:
        return self._axes

    def sparse_mass_matrix(self) -> Tensor:
        self._refresh(self._mass_stage)
        return self._mass_matrix

    @contextmanager
    def _taking_over(self, dead: Tensor | None, derive: bool) -> Iterator[None]:
        """Push the buffers and derive the constants, in a graph partly beside the block's work."""
        self._push(dead)
        try:
            if self._varies_inertia and derive:
                self._run(self._derive_first)
                if self._derive_beside is not None:
                    self._beside(partial(self._run, self._derive_beside), self._branches)
            yield
        finally:
            _wait_for(self._branches)
            _wait_for(self._sensing)

    def _push(self, dead: Tensor | None) -> None:
        self._exchange.push(dead)
        self._physics.push()
        self._push_shapes()

    def _refresh(self, stage: Stage) -> None:
        self._push(None)
        self._run(stage)

    def _run(self, stage: Stage, times: int = 1) -> None:
        """Run a stage inside a running capture, or else as a graph: its Python would take 6 ms."""
        if is_capturing(self._device):
            joining = joined_capture(self._device, self._joined_graphs)
            with nullcontext() if self._is_beside else joining:
                for _ in range(times):
                    self.dispatcher.run(stage, self.model, self.data)
            return
        graph = self._graph(stage)
        with warp_scope(self._device):
            for _ in range(times):
                wp.capture_launch(graph)

    def _beside(self, work: Callable[[], None], branches: list[Branch]) -> None:
        """Do some work as one more of a running capture's `branches`, or else in turn."""
        if not is_capturing(self._device):
            work()
            return
        branches.append(branch := Branch(self._device))
        with joined_capture(self._device, self._joined_graphs), branch.beside():
            self._is_beside = True
            try:
                work()
            finally:
                self._is_beside = False

    def _graph(self, stage: Stage) -> wp.Graph:
        if stage not in self._graphs:
            self._graphs[stage] = self.dispatcher.capture(stage, self.model, self.data)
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


def _join(branches: list[Branch], launch: Launch, *_: object) -> list[Launch]:
    """Have a launch wait for the branches."""
    _wait_for(branches)
    return [launch]


def _collide_after(branches: list[Branch], *arguments: object, **keywords: object) -> None:
    """Run the engine's collisions, which overwrite the contacts, once the branches are done."""
    _wait_for(branches)
    private.collide(*arguments, **keywords)


def _wait_for(branches: list[Branch]) -> None:
    while branches:
        branches.pop().join()


# The stages that run outside a step. None of them changes the state.


def _kinematics(model: mjw.Model, data: mjw.Data) -> None:
    """Compute the bodies' poses and velocities."""
    mjw.kinematics(model, data)
    mjw.com_pos(model, data)
    mjw.com_vel(model, data)


def _mass_matrix(model: mjw.Model, data: mjw.Data) -> None:
    """Compute the mass matrix, with the tendons' armature."""
    mjw.fwd_kinematics(model, data)
    mjw.crb(model, data)
    private.tendon_armature(model, data)


def _make_sensor_stage(model: mujoco.MjModel) -> Stage:
    """Make the stage of position and velocity sensors, which collides only if one needs that."""
    with_constraints = needs_constraints(model)

    def sense(model: mjw.Model, data: mjw.Data) -> None:
        if with_constraints:
            mjw.fwd_position(model, data, factorize=False)
        else:
            mjw.fwd_kinematics(model, data)
            mjw.transmission(model, data)
        mjw.sensor_pos(model, data)
        mjw.fwd_velocity(model, data)
        mjw.sensor_vel(model, data)

    return sense
