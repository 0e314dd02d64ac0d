"""MuJoCo's C engine, in float64, on a pool of CPU threads."""

import copy
import ctypes
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import mujoco
import numpy as np
import torch
from mujoco.batch import Batch
from torch import Tensor

from simstate.compute.compiling import usable_cores
from simstate.engines.exchange import Exchange, start_engine
from simstate.engines.guarantee import Guarantee
from simstate.engines.materials import colliding_geoms
from simstate.engines.overflows import Overflows
from simstate.engines.physics import PhysicsExchange
from simstate.engines.protocol import Buffers, ContactQuery, Settings
from simstate.engines.rotors import ROTORS

# What a step carries over, besides the fields that each push rewrites.
_CARRIED = (
    *("time", "act", "history", "plastic", "qacc_warmstart"),
    *("eq_active", "userdata", "plugin_state"),
)
_OVERFLOW_WARNINGS = [
    mujoco.mjtWarning.mjWARN_CONTACTFULL.value,
    mujoco.mjtWarning.mjWARN_CNSTRFULL.value,
]
_DIVERGENCE_WARNINGS = [
    mujoco.mjtWarning.mjWARN_BADQPOS.value,
    mujoco.mjtWarning.mjWARN_BADQVEL.value,
    mujoco.mjtWarning.mjWARN_BADQACC.value,
]
# What a contact sensor is to give, and two of MuJoCo's ways to reduce its contacts to one.
_FORCE = 1 << mujoco.mjtConDataField.mjCONDATA_FORCE.value
_STRONGEST = 2
_NET = 3
_HIDING = {"geom_contype": 0, "geom_conaffinity": 0, "geom_rgba": 0}  # rays pass what is clear

_batches = weakref.WeakSet[Batch]()


def _keep_batches_forever() -> None:
    """Leak every batch in a forked child, since freeing one waits for threads that it lacks."""
    for batch in _batches:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(batch))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_batches_forever)


class MujocoEngine:
    """The `Engine` that steps a batch with MuJoCo's C library.

    It sizes contacts and constraints as it goes, so it ignores `nconmax` and `njmax`.
    """

    guarantee = Guarantee.BATCH_INVARIANT
    guarantee_reason = "MuJoCo's C engine steps each env on its own"
    lists_last_step = False

    def __init__(self, model: mujoco.MjModel, buffers: Buffers, settings: Settings) -> None:
        num_envs = len(buffers.bodies)
        declared = settings.declared
        model = copy.copy(model)
        # MuJoCo must restart an env that diverges, or it may crash. `step` then makes that env NaN.
        model.opt.disableflags &= ~mujoco.mjtDisableBit.mjDSBL_AUTORESET.value
        log = mujoco.MjLogConfig.get()  # or its warning leaves a file in the working folder
        log.logto_file = False
        log.set()

        self.batch = Batch(model, num_envs, nthread=min(num_envs, usable_cores()))
        _batches.add(self.batch)
        self._bound: dict[str, Tensor] = {}
        self._refreshed_bits: np.ndarray | None = None
        self._exchange = Exchange(model, buffers, start_engine(self._array, declared.start))
        baseline = self._exchange.baseline
        self.carried = {name: self._array(name) for name in _CARRIED} | baseline
        self.renewed = [_share(self.batch.state), *baseline.values()]
        self.handed: dict[str, Tensor] = {}
        self.overflows = Overflows(_share(np.zeros(num_envs, np.int32)), {"memory": 1})
        self._state_bits = self.batch.state.view(np.int64)
        self._motion_columns = _motion_columns(model)
        self._flags_of_a_refresh = model.opt.disableflags
        if (model.sensor_needstage == mujoco.mjtStage.mjSTAGE_ACC.value).all():
            self._flags_of_a_refresh |= mujoco.mjtDisableBit.mjDSBL_CONSTRAINT.value

        self._physics = PhysicsExchange(model, declared.physics, buffers.physics)
        self._physics.bind(self._per_env)
        self._push_shapes = buffers.shapes.pusher(self._per_env, _HIDING)
        self._physics_bits = buffers.physics.matrix.numpy().view(np.int32)
        # Shapes round the model's own numbers, so a new env's constants are derived too.
        self._derived_bits = ~self._physics_bits if buffers.shapes else self._physics_bits.copy()
        self._inertial_width = buffers.physics.inertial_width

        contacts = declared.queries.contacts
        self.actuator_forces = self._array("actuator_force")
        self.sensor_data = self._array("sensordata")
        self.contact_sums = buffers.qpos.new_zeros(num_envs, 4 * len(contacts))
        self._sum_contacts = _ContactSums(model, contacts)

    def step(
        self,
        substeps: int,
        dead: Tensor | None = None,
        derive: bool = True,
        between: Callable[[], None] | None = None,
    ) -> None:
        self.take_over(dead)
        self._refreshed_bits = None
        valid = self._valid_envs()
        time = self.batch.bind("time")
        end_time = time + substeps * self.batch.model.opt.timestep
        all_are_valid = valid.all()
        envs = None if all_are_valid else valid
        if between is None:
            self.batch.step(envs, nstep=substeps)
        else:
            for i in range(substeps):
                if i:
                    between()
                self.batch.step(envs)
        counts = self.batch.warning[:, :, -1]
        if np.count_nonzero(counts) or not all_are_valid:
            self.overflows.recent.numpy()[counts[:, _OVERFLOW_WARNINGS].any(axis=1)] = 1
            diverged = ~valid | counts[:, _DIVERGENCE_WARNINGS].any(axis=1)
            self.batch.warning[:, _OVERFLOW_WARNINGS + _DIVERGENCE_WARNINGS] = 0
            time[diverged] = end_time[diverged]
            self._fill_with_nan(diverged, ("qpos", "qvel", "actuator_force", "sensordata"))
        self._exchange.pull()

    def take_over(self, dead: Tensor | None = None, derive: bool = True) -> None:
        """Push the buffers, and ignore `derive`: a comparison finds whose inertia changed."""
        self._exchange.push(dead)
        self._physics.push()
        self._push_shapes()
        if self._physics_bits.size and (changed := self._physics_bits != self._derived_bits).any():
            self._derive(changed[:, : self._inertial_width].any(axis=1))
            self._derived_bits[:] = self._physics_bits
            if self._refreshed_bits is not None:
                envs = changed.any(axis=1)
                self._refreshed_bits[envs] = ~self._state_bits[envs]

    def grow(self) -> None:
        """Do nothing, since the arena's size is the model's."""

    def refresh_links(self) -> None:
        self._refresh()
        self._exchange.pull_links()

    def refresh_poses(self, has_every_write: bool) -> None:
        self.refresh_links()  # the velocities come with them

    def refresh_sensors(self) -> None:
        self._refresh()

    def sum_contacts(self) -> None:
        self._sum_contacts(self.sensor_data.numpy(), self.contact_sums.numpy())

    def list_contacts(self, envs: slice) -> Tensor:
        """Solve each env's present state on a copy, since a batch keeps no step's contacts."""
        valid = self._valid_envs()
        model, data = self._scratch
        lists = []
        for env in range(self.batch.nsim)[envs]:
            self.batch.get_model(env, model)
            self.batch.get_data(env, data)
            lists.append(_contacts_of(model, data) if valid[env] else np.zeros((0, 6)))
        rows = np.full((len(lists), max(map(len, lists)), 6), np.nan, np.float32)
        for own, contacts in zip(rows, lists, strict=True):
            own[: len(contacts)] = contacts
        return torch.from_numpy(rows)

    def motion_axes(self) -> tuple[Tensor, Tensor]:
        return self._current("cdof"), self._array("subtree_com")

    def sparse_mass_matrix(self) -> Tensor:
        return self._current("M")

    @cached_property
    def _scratch(self) -> tuple[mujoco.MjModel, mujoco.MjData]:
        return self.batch.get_model(0), self.batch.get_data(0)

    def _derive(self, envs: np.ndarray) -> None:
        """Derive the constants of some envs, with the rotors that the model was built with.

        A gain may change a rotor at any time, and must not change them through a later derivation.
        """
        has_rotors = ROTORS in self._physics.fields
        if has_rotors:
            self.batch.expand(ROTORS)[envs] = self.batch.model.actuator_armature
        self.batch.set_const(envs)
        if has_rotors:
            self._physics.push()
            self._push_shapes()

    def _refresh(self) -> None:
        """Run all but the solver, for the envs whose state changed since that last ran."""
        self.take_over()
        stale = np.ones(self.batch.nsim, bool)
        if self._refreshed_bits is not None:
            stale = (self._state_bits != self._refreshed_bits).any(axis=1)
        if stale.any():
            valid = self._valid_envs()
            with self._without_needless_collisions():
                self.batch.forward(stale & valid, stage=mujoco.mjtStage.mjSTAGE_VEL)
            if not valid.all():
                self._fill_with_nan(~valid, ("xpos", "xquat", "cvel", "cdof", "M", "sensordata"))
            self._refreshed_bits = self._state_bits.copy()

    @contextmanager
    def _without_needless_collisions(self) -> Iterator[None]:
        """Turn contacts and constraints off for a refresh, unless it fills a sensor."""
        flags = self.batch.expand("opt.disableflags")
        try:
            flags[:] = self._flags_of_a_refresh
            yield
        finally:
            flags[:] = self.batch.model.opt.disableflags

    def _valid_envs(self) -> np.ndarray:
        """Return a mask of the envs that MuJoCo can take. Its collisions can crash on the rest."""
        return (abs(self.batch.state[:, self._motion_columns]) < mujoco.mjMAXVAL).all(axis=1)

    def _fill_with_nan(self, envs: np.ndarray, names: tuple[str, ...]) -> None:
        for name in self._bound.keys() & names:
            self._bound[name].numpy()[envs] = np.nan

    def _current(self, name: str) -> Tensor:
        array = self._array(name)
        self._refresh()
        return array

    def _array(self, name: str) -> Tensor:
        """Return a live view of a field of the data.

        A field is bound on first use, since every later call of the batch copies it.
        """
        if name not in self._bound:
            self._bound[name] = _share(self.batch.bind(name))
            self._refreshed_bits = None
        return self._bound[name]

    def _per_env(self, name: str) -> Tensor:
        return self._array(name) if name == "xfrc_applied" else _share(self.batch.expand(name))


def add_contact_sensors(
    spec: mujoco.MjSpec, model: mujoco.MjModel, queries: Sequence[ContactQuery]
) -> None:
    """Add the sensors that answer `queries`, since a batch cannot list its contacts.

    There are two for each pair of bodies, after the model's own. `model` is `spec` compiled.
    """
    for query in queries:
        for own, other in _pairs(model, query):
            for reduction in (_NET, _STRONGEST):
                sensor = spec.add_sensor(
                    type=mujoco.mjtSensor.mjSENS_CONTACT, intprm=[_FORCE, reduction, 1]
                )
                is_tree = own == other  # which MuJoCo matches in one sensor
                sensor.objtype = mujoco.mjtObj.mjOBJ_XBODY if is_tree else mujoco.mjtObj.mjOBJ_BODY
                sensor.objname = model.body(own).name
                if other is not None:
                    sensor.reftype = sensor.objtype
                    sensor.refname = model.body(other).name


class _ContactSums:
    """A callable that sums the sensors of `add_contact_sensors` into four columns per query."""

    def __init__(self, model: mujoco.MjModel, queries: Sequence[ContactQuery]) -> None:
        self._counts = [len(_pairs(model, query)) for query in queries]
        self._cancel = [query.is_within for query in queries]

    def __call__(self, sensordata: np.ndarray, out: np.ndarray) -> None:
        start = sensordata.shape[1] - 6 * sum(self._counts)
        for query, count in enumerate(self._counts):
            pairs = sensordata[:, start : start + 6 * count].reshape(len(out), count, 2, 3)
            total = np.zeros((len(out), 3))
            for pair in range(0 if self._cancel[query] else count):
                total -= pairs[:, pair, 0]  # a sensor gives the force that its first body exerts
            out[:, 4 * query : 4 * query + 3] = total
            out[:, 4 * query + 3] = pairs[:, :, 1].any(axis=(1, 2))
            start += 6 * count


def _contacts_of(model: mujoco.MjModel, data: mujoco.MjData) -> np.ndarray:
    """Solve the state in `data`, and return the rows of `Engine.list_contacts`."""
    mujoco.mj_forward(model, data)
    contact = data.contact
    wrenches = np.zeros((data.ncon, 6))
    for index, wrench in enumerate(wrenches):
        mujoco.mj_contactForce(model, data, index, wrench)
    forces = np.einsum("ci,cij->cj", wrenches[:, :3], contact.frame.reshape(-1, 3, 3))
    first, second = model.geom_bodyid[contact.geom].T
    forces[first > second] *= -1
    return np.hstack([contact.pos, forces])[contact.efc_address >= 0]


def _pairs(model: mujoco.MjModel, query: ContactQuery) -> list[tuple[int, int | None]]:
    """List the pairs of bodies that a query covers. `None` stands for every other body.

    A body that is paired with itself stands for all the pairs in its tree.
    """
    root = model.body_rootid[query.own[0]]
    if set(query.own) == set(query.others) == set(np.flatnonzero(model.body_rootid == root)):
        return [(root, root)]
    if len(query.own) == 1 and len(query.others) == model.nbody - 1:
        return [(query.own[0], None)]
    solid = set(model.geom_bodyid[colliding_geoms(model)].tolist())
    pairs = [(a, b) for a in query.own if a in solid for b in query.others if b in solid]
    return [(a, b) for a, b in pairs if a < b or a not in query.others]


def _motion_columns(model: mujoco.MjModel) -> np.ndarray:
    """Return the columns of a batch's state that hold positions and velocities."""
    probe = Batch(model, 1, nthread=1)
    probe.state[:] = 0
    for name in ("qpos", "qvel", "mocap_pos", "mocap_quat"):
        probe.bind(name)[:] = 1
    return np.flatnonzero(probe.state[0])


def _share(array: np.ndarray) -> Tensor:
    view = array.view()
    view.flags.writeable = True  # torch has no read-only tensors; outputs are only ever read
    return torch.from_numpy(view)
