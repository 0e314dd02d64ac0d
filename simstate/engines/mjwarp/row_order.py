"""The sort of each env's constraint rows on MuJoCo Warp, in one launch.

The engine emits rows in the order in which its threads finish, and the solver's sums follow that
order. Its own two sorts take some twenty launches over the whole capacity. This gives the same
order, and so the same bits, but leaves the list of contacts as it is.
"""

from typing import Any, TypeAlias

import mujoco
import mujoco_warp as mjw
import warp as wp

from simstate.compute import lanes
from simstate.compute.launch import MODULE
from simstate.engines.mjwarp import private

wp.set_module_options(MODULE)

_EQUALITY = mujoco.mjtConstraint.mjCNSTR_EQUALITY.value
_DOF_FRICTION = mujoco.mjtConstraint.mjCNSTR_FRICTION_DOF.value
_Fields: TypeAlias = wp.types.vector(length=10, dtype=int)  # type: ignore[valid-type]


@wp.struct
class _Rows:
    """The bits of all that the solver reads of a row, besides its Jacobian's entries."""

    type: wp.array2d[int]
    id: wp.array2d[int]
    pos: wp.array2d[int]
    margin: wp.array2d[int]
    D: wp.array2d[int]
    vel: wp.array2d[int]
    aref: wp.array2d[int]
    frictionloss: wp.array2d[int]
    J_rownnz: wp.array2d[int]  # these two are empty unless the Jacobian is sparse
    J_rowadr: wp.array2d[int]


@wp.func
def _read(rows: _Rows, env: int, row: int) -> _Fields:
    span = wp.vec2i()
    if rows.J_rownnz.shape[1] > 0:
        span = wp.vec2i(rows.J_rownnz[env, row], rows.J_rowadr[env, row])
    return _Fields(
        rows.type[env, row],
        rows.id[env, row],
        rows.pos[env, row],
        rows.margin[env, row],
        rows.D[env, row],
        rows.vel[env, row],
        rows.aref[env, row],
        rows.frictionloss[env, row],
        span[0],
        span[1],
    )


@wp.func
def _write(rows: _Rows, env: int, row: int, fields: _Fields) -> None:
    rows.type[env, row] = fields[0]
    rows.id[env, row] = fields[1]
    rows.pos[env, row] = fields[2]
    rows.margin[env, row] = fields[3]
    rows.D[env, row] = fields[4]
    rows.vel[env, row] = fields[5]
    rows.aref[env, row] = fields[6]
    rows.frictionloss[env, row] = fields[7]
    if rows.J_rownnz.shape[1] > 0:
        rows.J_rownnz[env, row] = fields[8]
        rows.J_rowadr[env, row] = fields[9]


@wp.func
def _key(
    contacts: private.ContactKeys, equality_types: wp.array[int], kind: int, id: int
) -> wp.vec4i:
    """Return the start of the engine's sort key, in which only a few contacts can tie."""
    if private.is_contact(kind):
        geoms = contacts.geom[id]
        x = int(contacts.pos[id, 0])
        return wp.vec4i(kind, geoms[0], geoms[1], wp.where(x < 0, x ^ 0x7FFFFFFF, x))
    if kind == _EQUALITY:
        return wp.vec4i(kind, equality_types[id], id, 0)
    return wp.vec4i(kind, 0, id, 0)


@wp.func
def _compare(a: wp.vec4i, b: wp.vec4i) -> int:
    """Return -1, 0 or 1, as key `a` sorts before, with or after key `b`."""
    order = wp.int32(0)
    for i in range(4):
        order = wp.where(order == 0, int(a[i] > b[i]) - int(a[i] < b[i]), order)
    return order


@wp.func
def _list_constraints(
    contacts: private.ContactKeys,
    equality_types: wp.array[int],
    kinds: wp.array[int],
    ids: wp.array[int],
    count: int,
    lane: int,
    keys_out: wp.array[wp.vec4i],
    starts_out: wp.array[int],
) -> int:
    """List each constraint's key and first row, and count them. Its rows lie together."""
    found = wp.int32(0)
    for start in range(0, count, lanes.count()):
        row = wp.min(start + lane, count - 1)
        kind = kinds[row]
        id = ids[row]
        above = wp.max(row - 1, 0)
        is_first = row == start + lane and (row == 0 or kind != kinds[above] or id != ids[above])
        place = lanes.rank(is_first)
        if is_first:
            keys_out[found + place[0]] = _key(contacts, equality_types, kind, id)
            starts_out[found + place[0]] = row
        found += place[1]
    starts_out[found] = count
    return found


@wp.func
def _place(
    contacts: private.ContactKeys,
    keys: wp.array[wp.vec4i],
    starts: wp.array[int],
    ids: wp.array[int],
    constraints: int,
    own: int,
) -> int:
    """Count the rows of all the constraints that sort before the constraint `own`."""
    key = keys[own]
    earlier = wp.int32(0)
    for other in range(constraints):
        order = _compare(keys[other], key)
        if order == 0 and other != own:  # of two contacts that are alike in all, the lower id wins
            id = ids[starts[own]]
            rival = ids[starts[other]]
            swapped = private.contact_less(contacts, 0, wp.max(rival, id), wp.min(rival, id))
            order = wp.where(swapped != (rival < id), -1, 1)
        earlier += wp.where(order < 0, starts[other + 1] - starts[other], 0)
    return earlier


@wp.kernel
def _sort(
    nefc_in: wp.array[int],
    equality_types_in: wp.array[int],
    contacts_in: private.ContactKeys,
    rows_out: _Rows,
    jacobian_out: wp.array3d[wp.vec4i],
    contact_rows_out: wp.array2d[int],
    friction_rows_out: wp.array2d[int],
    keys_out: wp.array2d[wp.vec4i],
    starts_out: wp.array2d[int],
    places_out: wp.array2d[int],
    spare_rows_out: wp.array2d[_Fields],
    spare_jacobian_out: wp.array3d[wp.vec4i],
) -> None:
    """Sort an env's rows, unless they overflowed. Those that move go through the spare arrays."""
    env, lane = wp.tid()
    count = nefc_in[env]
    quads = jacobian_out.shape[2]
    if count < 2 or count > keys_out.shape[1]:
        return
    keys = keys_out[env]
    starts = starts_out[env]
    places = places_out[env]
    ids = rows_out.id[env]
    constraints = _list_constraints(
        contacts_in, equality_types_in, rows_out.type[env], ids, count, lane, keys, starts
    )
    lanes.sync()
    for own in range(lane, constraints, lanes.count()):
        first = starts[own]
        kind = keys[own][0]
        place = _place(contacts_in, keys, starts, ids, constraints, own)
        id = ids[first]
        for within in range(starts[own + 1] - first):
            places[first + within] = place + within
            if private.is_contact(kind):
                contact_rows_out[id, within] = place + within
        if kind == _DOF_FRICTION:
            friction_rows_out[env, id] = place
    lanes.sync()
    for row in range(lane, count, lanes.count()):
        if places[row] != row:
            spare_rows_out[env, places[row]] = _read(rows_out, env, row)
    for i in range(lane, count * quads, lanes.count()):
        row = i // quads
        quad = i % quads
        if places[row] != row:
            spare_jacobian_out[env, places[row], quad] = jacobian_out[env, row, quad]
    lanes.sync()
    for row in range(lane, count, lanes.count()):
        if places[row] != row:
            _write(rows_out, env, row, spare_rows_out[env, row])
    for i in range(lane, count * quads, lanes.count()):
        row = i // quads
        quad = i % quads
        if places[row] != row:
            jacobian_out[env, row, quad] = spare_jacobian_out[env, row, quad]


def sort_rows(model: mjw.Model, data: mjw.Data, *_: Any) -> None:
    """Sort each env's constraint rows, in place of the engine's own sort.

    A sparse Jacobian's entries stay where they are. The engine's list of its blocks of rows is left
    stale, since only the engine's own sparse solver reads that.
    """
    if not model.nv:
        return
    rows = _Rows()
    envs = data.nworld
    njmax = data.njmax
    for name in _Rows.vars:  # type: ignore[attr-defined]
        setattr(rows, name, getattr(data.efc, name).view(int))
    if model.is_sparse:
        jacobian = wp.empty((envs, 0, 0), wp.vec4i)
    else:
        jacobian = data.efc.J.view(int).reshape((*data.efc.J.shape[:2], -1, 4)).view(wp.vec4i)
    inputs = [data.nefc, model.eq_type, private.contact_keys(data.contact)]
    outputs = [rows, jacobian, data.contact.efc_address, data.dof_frictionadr]
    outputs += [wp.empty((envs, njmax), wp.vec4i), wp.empty((envs, njmax + 1), int)]
    outputs += [wp.empty((envs, njmax), dtype) for dtype in (int, _Fields)]
    outputs += [wp.empty_like(jacobian)]
    wp.launch(_sort, (envs, lanes.lanes(jacobian.device)), inputs, outputs)
