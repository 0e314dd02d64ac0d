"""Sorts each env's constraint rows on MuJoCo Warp, in one launch.

The engine emits rows in the order in which its threads finish, and the solver's sums follow that
order. Its own two sorts take some twenty launches over the whole capacity. This gives the same
order, and so the same bits, but leaves the list of contacts as it is.
"""

from typing import TypeAlias

import mujoco
import mujoco_warp as mjw
import warp as wp
from mujoco_warp._src import sort

from simstate.compute import lanes
from simstate.compute.launch import MODULE

wp.set_module_options(MODULE)

_EQUALITY = mujoco.mjtConstraint.mjCNSTR_EQUALITY.value
_DOF_FRICTION = mujoco.mjtConstraint.mjCNSTR_FRICTION_DOF.value
_Fields: TypeAlias = wp.types.vector(length=8, dtype=int)  # type: ignore[valid-type]


@wp.struct
class _Rows:
    """What the solver reads of a row besides its Jacobian, as bits."""

    type: wp.array2d[int]
    id: wp.array2d[int]
    pos: wp.array2d[int]
    margin: wp.array2d[int]
    D: wp.array2d[int]
    vel: wp.array2d[int]
    aref: wp.array2d[int]
    frictionloss: wp.array2d[int]


@wp.func
def _read(rows: _Rows, env: int, row: int) -> _Fields:
    return _Fields(
        rows.type[env, row],
        rows.id[env, row],
        rows.pos[env, row],
        rows.margin[env, row],
        rows.D[env, row],
        rows.vel[env, row],
        rows.aref[env, row],
        rows.frictionloss[env, row],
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


@wp.func
def _key(
    contacts: sort._ContactKeys, equality_types: wp.array[int], kind: int, id: int
) -> wp.vec4i:
    """The start of the engine's key. It tells all constraints apart but for a few contacts."""
    if sort._is_contact(kind):
        geoms, x = contacts.geom[id], int(contacts.pos[id, 0])
        return wp.vec4i(kind, geoms[0], geoms[1], wp.where(x < 0, x ^ 0x7FFFFFFF, x))
    if kind == _EQUALITY:
        return wp.vec4i(kind, equality_types[id], id, 0)
    return wp.vec4i(kind, 0, id, 0)


@wp.func
def _compare(a: wp.vec4i, b: wp.vec4i) -> int:
    order = wp.int32(0)
    for i in range(4):
        order = wp.where(order == 0, int(a[i] > b[i]) - int(a[i] < b[i]), order)
    return order


@wp.func
def _place(
    contacts: sort._ContactKeys, keys: wp.array[wp.vec4i], ids: wp.array[int], count: int, row: int
) -> wp.vec2i:
    """A row's index once sorted, and its index within its own constraint."""
    key, id = keys[row], ids[row]
    earlier, within, rival, rival_is_first = wp.int32(0), wp.int32(0), wp.int32(-1), wp.int32(0)
    for other in range(count):
        order = _compare(keys[other], key)
        if order != 0:
            earlier += int(order < 0)
        elif ids[other] == id:
            within += int(other < row)
        else:
            if ids[other] != rival:  # of two contacts that are alike in all, the lower id is first
                rival = ids[other]
                swapped = sort._contact_less(contacts, 0, wp.max(rival, id), wp.min(rival, id))
                rival_is_first = int(swapped != (rival < id))
            earlier += rival_is_first
    return wp.vec2i(earlier + within, within)


@wp.kernel
def _sort(
    nefc_in: wp.array[int],
    equality_types_in: wp.array[int],
    contacts_in: sort._ContactKeys,
    rows_out: _Rows,
    jacobian_out: wp.array3d[wp.vec4i],
    contact_rows_out: wp.array2d[int],
    friction_rows_out: wp.array2d[int],
    keys_out: wp.array2d[wp.vec4i],
    places_out: wp.array2d[int],
    spare_rows_out: wp.array2d[_Fields],
    spare_jacobian_out: wp.array3d[wp.vec4i],
) -> None:
    """Rows that move go through the spare arrays. The rows of an env that overflowed stay."""
    env, lane = wp.tid()
    count, quads = nefc_in[env], jacobian_out.shape[2]
    if count < 2 or count > keys_out.shape[1]:
        return
    keys, places, ids = keys_out[env], places_out[env], rows_out.id[env]
    for row in range(lane, count, lanes.count()):
        keys[row] = _key(contacts_in, equality_types_in, rows_out.type[env, row], ids[row])
    lanes.sync()
    for row in range(lane, count, lanes.count()):
        place, kind = _place(contacts_in, keys, ids, count, row), keys[row][0]
        places[row] = place[0]
        if place[0] != row:
            spare_rows_out[env, place[0]] = _read(rows_out, env, row)
            if sort._is_contact(kind):
                contact_rows_out[ids[row], place[1]] = place[0]
            elif kind == _DOF_FRICTION:
                friction_rows_out[env, ids[row]] = place[0]
    lanes.sync()
    for i in range(lane, count * quads, lanes.count()):
        row, quad = i // quads, i % quads
        if places[row] != row:
            spare_jacobian_out[env, places[row], quad] = jacobian_out[env, row, quad]
    lanes.sync()
    for row in range(lane, count, lanes.count()):
        if places[row] != row:
            _write(rows_out, env, row, spare_rows_out[env, row])
    for i in range(lane, count * quads, lanes.count()):
        row, quad = i // quads, i % quads
        if places[row] != row:
            jacobian_out[env, row, quad] = spare_jacobian_out[env, row, quad]


def sort_rows(model: mjw.Model, data: mjw.Data) -> None:
    """For a dense Jacobian without flexes. Call it between making the rows and solving them."""
    rows, shape = _Rows(), (data.nworld, data.njmax)
    for name in _Rows.vars:  # type: ignore[attr-defined]
        setattr(rows, name, getattr(data.efc, name).view(int))
    jacobian = data.efc.J.view(int).reshape((*data.efc.J.shape[:2], -1, 4)).view(wp.vec4i)
    inputs = [data.nefc, model.eq_type, sort._contact_keys(data.contact)]
    outputs = [rows, jacobian, data.contact.efc_address, data.dof_frictionadr]
    outputs += [wp.empty(shape, dtype) for dtype in (wp.vec4i, int, _Fields)]
    outputs += [wp.empty_like(jacobian)]
    wp.launch(_sort, (data.nworld, lanes.lanes(jacobian.device)), inputs, outputs)
