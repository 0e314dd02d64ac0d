"""The constants that MuJoCo Warp derives from masses and armatures, kept in step with those.

`set_const` works on every env, and inverts the mass matrix one column at a time. This runs the
same kernels, for the same bits, on all columns at once and on the few envs whose inertia changed.
Only constraints need the weights that take longest, so those are derived beside the physics.
"""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import mujoco
import mujoco_warp as mjw
import numpy as np
import warp as wp
from torch import Tensor

from simstate.buffers.table import Table, load_whole, put
from simstate.compute import lanes
from simstate.compute.launch import MODULE
from simstate.engines.mjwarp import private
from simstate.engines.mjwarp.dispatch import Dispatcher, Stage
from simstate.engines.rotors import ROTORS

wp.set_module_options(MODULE)

_SOURCES = ("body_mass", "body_inertia", "body_ipos", "body_iquat", "dof_armature", "actuator_gear")
_WEIGHTS = ("body_invweight0", "dof_invweight0")
_RESULTS = ("body_subtreemass", *_WEIGHTS)
DERIVED = (*_RESULTS, "tendon_invweight0", "actuator_acc0")
_SUBSET_RATIO = 16  # with more than one env in this many changed, all are derived


@wp.func
def _copy_row(
    source: wp.array2d[wp.int64], row: int, target: wp.array2d[wp.int64], to: int, lane: int
) -> None:
    for word in range(lane, source.shape[0], lanes.count()):
        put(target[word], to, load_whole(source[word], row))


@wp.kernel
def _collect(
    inertia_in: wp.array2d[int],
    batch_words_in: wp.array2d[wp.int64],
    subset_words_in: wp.array2d[wp.int64],
    capacity: int,
    seen_out: wp.array2d[int],
    count_out: wp.array[int],
    slots_out: wp.array[int],
    too_many_out: wp.array[int],
) -> None:
    """Copy each env whose inertia changed into a slot of the subset, or flag that none is free."""
    env, lane = wp.tid()
    changed = wp.int32(0)
    slot = wp.int32(0)
    for i in range(lane, seen_out.shape[1], lanes.count()):
        if seen_out[env, i] != inertia_in[env, i]:
            seen_out[env, i] = inertia_in[env, i]
            changed = 1
    changed = lanes.bitwise_or(changed)
    if changed != 0 and lane == 0:
        slot = wp.atomic_add(count_out, 0, 1)
        if slot == capacity:
            too_many_out[0] = 1
    slot = lanes.bitwise_or(slot)
    if changed != 0 and slot < capacity:
        _copy_row(batch_words_in, env, subset_words_in, slot, lane)
    else:
        slot = -1
    slots_out[env] = slot


@wp.kernel
def _scatter_results(
    slots_in: wp.array[int],
    subset_words_in: wp.array2d[wp.int64],
    batch_words_in: wp.array2d[wp.int64],
    count_out: wp.array[int],
    too_many_out: wp.array[int],
) -> None:
    """Copy the subset's results back to their envs, and empty the subset."""
    env, lane = wp.tid()
    if slots_in[env] >= 0:
        _copy_row(subset_words_in, slots_in[env], batch_words_in, env, lane)
    if env == 0 and lane == 0:
        too_many_out[0] = 0
        count_out[0] = 0


@wp.kernel
def _gather_columns(
    values_in: wp.array2d[float], columns_in: wp.array[int], out: wp.array2d[float]
) -> None:
    env, i = wp.tid()
    out[env, i] = values_in[env, columns_in[i]]


def with_current_masses(stage: Stage, model: mjw.Model) -> Stage:
    """Wrap a stage for reads, so that it first derives the subtree masses that it needs.

    It keeps those apart from a step's, since a mass may be written back before the next one.
    """
    reading = _with(model, {"body_subtreemass": wp.clone(model.body_subtreemass)})

    def run(_: mjw.Model, data: mjw.Data) -> None:
        _sum_masses(reading, data)
        stage(reading, data)

    return run


def make_deriver(
    host: mujoco.MjModel,
    model: mjw.Model,
    data: mjw.Data,
    per_env: Collection[str],
    inertia: Tensor,
    share: Callable[[wp.array], Tensor],
    dispatcher: Dispatcher,
) -> tuple[Stage, Stage | None]:
    """Make the stages that derive the constants again.

    The first must end before the physics begins. The second, if any, touches none of the engine's
    data, and must end before the physics makes its constraints.

    `data` must be new, and `inertia` has all that the masses in `per_env` follow from.
    """
    dispatcher.run(_prepare, model, data)
    # A gain may change a rotor at any time, and must not change these through a later derivation.
    model = _with(model, {ROTORS: wp.clone(model.actuator_armature[:1])}) if host.nu else model
    has_muscles = (host.actuator_gaintype == mujoco.mjtGain.mjGAIN_MUSCLE).any() or (
        host.actuator_biastype == mujoco.mjtBias.mjBIAS_MUSCLE
    ).any()
    is_sparse = data.qLD.shape[1] > model.qLD_block_total
    if host.ntendon or has_muscles or is_sparse or not host.nv or not _can_branch(data):
        return (lambda _, data: _derive_all(model, data)), None
    deriver = _Deriver(host, model, data, [x for x in _SOURCES if x in per_env], inertia, share)
    return deriver.begin, deriver.finish


def _prepare(model: mjw.Model, data: mjw.Data) -> None:
    """Round the geoms' bounds and fluid terms as any later `set_const` would, and find frames."""
    mjw.set_const(model, data, mjw.SetConstGroup.FIXED, restore=False)
    private.body_poses(model, data)


def _derive_all(model: mjw.Model, data: mjw.Data) -> None:
    mjw.set_const(model, data, mjw.SetConstGroup.FIXED | mjw.SetConstGroup.INERT0, restore=False)


def _sum_masses(model: mjw.Model, data: mjw.Data) -> None:
    _launch(private.subtree_masses, model.nbody, model, data)


def _can_branch(data: mjw.Data) -> bool:
    return bool(data.qpos.device.is_cpu or wp.is_conditional_graph_supported())


class _Deriver:
    """The stages that derive constants for the envs that changed, or for all if many did.

    The subset of changed envs gets a model and data of its own.
    """

    def __init__(
        self,
        host: mujoco.MjModel,
        model: mjw.Model,
        data: mjw.Data,
        sources: list[str],
        inertia: Tensor,
        share: Callable[[wp.array], Tensor],
    ) -> None:
        self._capacity = capacity = -(-data.nworld // _SUBSET_RATIO)
        fields = {name: wp.clone(getattr(model, name)[:capacity]) for name in (*sources, *_RESULTS)}
        self._model = model
        self._subset = _with(model, fields)
        arrays = {name: x for name, x in vars(data).items() if isinstance(x, wp.array) and x.size}
        rows = {name: x[:capacity] for name, x in arrays.items() if len(x) == data.nworld}
        self._subset_data = _with(data, {name: wp.clone(x) for name, x in rows.items()})
        self._inverse = _Inverse(host, model, data)
        frames = ("xpos", "xquat", "xanchor", "xaxis")  # at `qpos0`, so the same in every env
        self._rest = {x: _repeat(wp.clone(getattr(data, x)[:1]), data.nworld) for x in frames}

        def words(owner: mjw.Model, names: Collection[str]) -> wp.array:
            tensors = {name: share(getattr(owner, name)) for name in names}
            return wp.from_torch(
                Table(tensors, len(owner.body_subtreemass), inertia.device).words()
            )

        self._sources = words(model, sources), words(self._subset, sources)
        self._results = words(self._subset, _WEIGHTS), words(model, _WEIGHTS)
        self._inertia = wp.from_torch(inertia).view(int)
        self._seen = wp.full(inertia.shape, -1, dtype=int)  # a NaN, so that all start as changed
        self._slots = wp.zeros(data.nworld, int)
        self._count = wp.zeros(1, int)
        self._too_many = wp.zeros(1, int)
        self._dim = (data.nworld, lanes.lanes(self._slots.device))

    def begin(self, _: mjw.Model, data: mjw.Data) -> None:
        """Find the envs that changed, and derive every env's subtree masses."""
        model = self._model
        outputs = [self._seen, self._count, self._slots, self._too_many]
        wp.launch(_collect, self._dim, [self._inertia, *self._sources, self._capacity], outputs)
        wp.capture_if(self._too_many, lambda: self._derive(model, data, data.nworld))
        _sum_masses(model, data)

    def finish(self, *_: Any) -> None:
        """Derive the weights of the subset."""
        self._derive(self._subset, self._subset_data, self._capacity)
        arguments = [self._slots, *self._results, self._count, self._too_many]
        wp.launch(_scatter_results, self._dim, arguments)

    def _derive(self, model: mjw.Model, data: mjw.Data, count: int) -> None:
        """Derive the constants of the first `count` envs of `model`."""
        data = _with(data, {**self._rest, "nworld": count})
        _sum_masses(model, data)
        _launch(private.inertial_frames(False), model.nbody, model, data)
        mjw.com_pos(model, data)
        mjw.crb(model, data)
        mjw.factor_m(model, data)
        inverse = self._inverse(data)
        _launch(private.dof_weights, model.nv, model, data, Minv=inverse)
        _launch(private.body_weights, model.nbody, model, data, Minv=inverse)


class _Inverse:
    """The inverse of the mass matrix, from one solve of a model with its dofs once per column."""

    def __init__(self, host: mujoco.MjModel, model: mjw.Model, data: mjw.Data) -> None:
        nv = host.nv
        columns = np.arange(host.tree_dofnum.max())

        def indices(values: Any) -> wp.array:
            return wp.array(np.ravel(values), dtype=int)

        dofs = np.tile(np.arange(nv), len(columns))
        tiles = [
            replace(x, adr=indices(nv * columns[:, None] + x.adr.numpy())) for x in model.M_tiles
        ]
        factors = indices(model.qLD_block_adr.numpy()[dofs])
        self._model = _with(model, {"nv": len(dofs), "M_tiles": tiles, "qLD_block_adr": factors})
        self._dofs = indices(dofs)
        # Only a block that is a mere diagonal is solved with the diagonal's inverse.
        self._needs_diagonal = not tiles or any(tile.elemid.size == 0 for tile in tiles)
        place_in_tree = np.arange(nv) - host.tree_dofadr[host.dof_treeid]
        units = (columns[:, None] == place_in_tree).reshape(1, -1)
        self._units = _repeat(wp.array(units.astype(np.float32)), data.nworld)
        sizes = host.tree_dofnum[host.dof_treeid]
        self._entries = indices([nv * c + dof for dof in range(nv) for c in range(sizes[dof])])
        self._solved = wp.zeros((data.nworld, len(dofs)))
        self._inverse = wp.zeros((data.nworld, len(dofs)))

    def __call__(self, data: mjw.Data) -> wp.array:
        """Return each tree's block of the inverse, row by row."""
        diagonal = self._inverse  # whose memory is free until the end
        if self._needs_diagonal:
            wp.launch(
                _gather_columns,
                (data.nworld, len(self._dofs)),
                [data.qLDiagInv, self._dofs, diagonal],
            )
        mjw.solve_m(self._model, _with(data, {"qLDiagInv": diagonal}), self._solved, self._units)
        dim = (data.nworld, len(self._entries))
        wp.launch(_gather_columns, dim, [self._solved, self._entries, self._inverse])
        return self._inverse


def _launch(kernel: wp.Kernel, width: int, model: mjw.Model, data: mjw.Data, **more: Any) -> None:
    """Launch one of the engine's kernels, whose arguments are named after the fields they take."""
    fields = vars(model) | vars(data) | more
    names = (x.label.removesuffix("_in").removesuffix("_out") for x in kernel.adj.args)
    wp.launch(kernel, (data.nworld, width), [fields[name] for name in names])


def _with(owner: Any, fields: Mapping[str, Any]) -> Any:
    """Return a shallow copy of a model or data, with some fields replaced."""
    changed = copy.copy(owner)
    vars(changed).update(fields)
    return changed


def _repeat(row: wp.array, count: int) -> wp.array:
    """Return a view of a `(1, n)` array as `(count, n)`."""
    shape = (count, row.shape[1])
    strides = (0, row.strides[1])
    view = wp.array(ptr=row.ptr, dtype=row.dtype, shape=shape, strides=strides, device=row.device)
    view._ref = row  # noqa: SLF001  (how a Warp view keeps its memory alive)
    return view
