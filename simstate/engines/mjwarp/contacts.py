"""The contact forces that sensors read on MuJoCo Warp.

A query's forces are summed in the order of each env's constraint rows. Those are sorted, so the
bits do not depend on the batch.
"""

from collections.abc import Sequence
from dataclasses import replace

import mujoco
import mujoco_warp as mjw
import numpy as np
import warp as wp
from torch import Tensor

from simstate.compute import lanes
from simstate.compute.launch import MODULE
from simstate.engines.mjwarp import private
from simstate.engines.mjwarp.dispatch import Changes, Launch
from simstate.engines.protocol import ContactQuery
from simstate.engines.sensing import has_adhesive_contacts, has_sensor

wp.set_module_options(MODULE)

_OWN = 1
_OTHER = 2


@wp.func
def _is_between(roles: wp.array[int], geoms: wp.vec2i) -> bool:
    """Tell whether a contact joins a query's two sides."""
    if wp.min(geoms) < 0:
        return False
    first = roles[geoms[0]]
    second = roles[geoms[1]]
    return first != 0 and second != 0 and first | second == _OWN | _OTHER


@wp.func
def _force_on_own(roles: wp.array[int], geoms: wp.vec2i, force: wp.vec3) -> wp.vec3:
    """Return a contact's force on a query's own side, or zero. `force` acts on its second geom."""
    if not _is_between(roles, geoms):
        return wp.vec3()
    return wp.where(roles[geoms[1]] == _OWN, force, -force)


@wp.func
def _add_in_order(total: wp.vec4, force: wp.vec3, lane: int) -> wp.vec4:
    """Add each lane's force that is not zero to `total`, and set its last entry if there is one."""
    pressing = lanes.bitwise_or(int(wp.max(wp.abs(force)) > 0.0) << lane)
    result = total
    if pressing != 0:
        result[3] = 1.0
        for other in range(lanes.count()):
            if (pressing >> other) & 1 != 0:
                for i in range(3):
                    bits = wp.where(other == lane, wp.cast(force[i], wp.int32), 0)
                    result[i] = result[i] + wp.cast(lanes.bitwise_or(bits), wp.float32)
    return result


@wp.kernel
def _sum_forces(
    roles_in: wp.array2d[int],
    within_in: wp.array[wp.bool],
    nefc_in: wp.array[int],
    row_type_in: wp.array2d[int],
    row_contact_in: wp.array2d[int],
    geoms_in: wp.array[wp.vec2i],
    cone: int,
    frame_in: wp.array[wp.mat33],
    friction_in: wp.array[private.vec5],
    dim_in: wp.array[int],
    rows_in: wp.array2d[int],
    adhesion_in: wp.array[float],
    row_force_in: wp.array2d[float],
    nacon_in: wp.array[int],
    contacts_out: wp.array2d[float],
) -> None:
    """Sum each query's contact forces. Each lane takes a row, and a contact counts at its first."""
    env, lane = wp.tid()
    count = wp.min(nefc_in[env], row_type_in.shape[1])
    for start in range(0, wp.max(count, 1), lanes.count()):
        row = start + lane
        id = wp.int32(-1)
        if row < count and private.is_contact(row_type_in[env, row]):
            id = row_contact_in[env, row]
        force = wp.vec3()
        geoms = wp.vec2i(-1)
        if id >= 0 and id < geoms_in.shape[0] and rows_in[id, 0] == row:
            geoms = geoms_in[id]
        is_queried = wp.int32(0)
        for query in range(roles_in.shape[0]):
            is_queried = is_queried | int(_is_between(roles_in[query], geoms))
        if is_queried != 0:
            wrench = private.contact_force(
                cone, frame_in, friction_in, dim_in, rows_in, adhesion_in, row_force_in, nacon_in,
                env, id, True,
            )  # fmt: skip
            force = wp.spatial_top(wrench)
        for query in range(roles_in.shape[0]):
            total = wp.vec4()
            if start > 0:
                for i in range(4):
                    total[i] = contacts_out[env, 4 * query + i]
            total = _add_in_order(total, _force_on_own(roles_in[query], geoms, force), lane)
            if within_in[query]:
                total = wp.vec4(0.0, 0.0, 0.0, total[3])
            if lane == 0:
                for i in range(4):
                    contacts_out[env, 4 * query + i] = total[i]
        lanes.sync()


class ContactSums:
    """The stage that answers contact queries. Make and call it in the engine's `warp_scope`."""

    def __init__(self, model: mujoco.MjModel, queries: Sequence[ContactQuery], out: Tensor) -> None:
        bodies = model.geom_bodyid
        roles = [
            _OWN * np.isin(bodies, w.own) + _OTHER * np.isin(bodies, w.others) for w in queries
        ]
        self._roles = wp.array(np.array(roles), dtype=int)
        self._within = wp.array([query.is_within for query in queries], dtype=wp.bool)
        self._out = wp.from_torch(out)

    def __call__(self, model: mjw.Model, data: mjw.Data) -> None:
        contact = data.contact
        rows = data.efc
        inputs = [self._roles, self._within, data.nefc, rows.type, rows.id, contact.geom]
        inputs += [model.opt.cone, contact.frame, contact.friction, contact.dim]
        inputs += [contact.efc_address, contact.adhesion, rows.force, data.nacon]
        wp.launch(_sum_forces, (data.nworld, lanes.lanes(self._out.device)), inputs, [self._out])


@wp.kernel
def _subtract_adhesion(
    used_in: wp.array[int],
    envs_in: wp.array[int],
    rows_in: wp.array2d[int],
    adhesion_in: wp.array[float],
    forces_out: wp.array2d[float],
) -> None:
    """Subtract each contact's adhesion from its first row, which either kind of cone counts."""
    contact = wp.tid()
    if contact < used_in[0]:
        env = envs_in[contact]
        row = rows_in[contact, 0]
        if row >= 0 and row < forces_out.shape[1]:
            forces_out[env, row] = forces_out[env, row] - adhesion_in[contact]


def net_of_adhesion(model: mujoco.MjModel) -> Changes:
    """Make a touch sensor read a contact's force less its adhesion, as MuJoCo's does.

    MuJoCo Warp's sensor adds up the solver's forces alone, which also resist the adhesive pull.
    This changes nothing for a model without both touch sensors and adhesive contacts.
    """
    if not (has_sensor(model, "TOUCH") and has_adhesive_contacts(model)):
        return Changes()
    # Sensors with a history run in a conditional node of the graph, where nothing may be allocated.
    # Each kernel also checks for itself whether its sensor is due.
    always = {private.RUN_SENSORS_IF_DUE: lambda _model, _due, run, **_: run()}
    return Changes(always, {private.TOUCH_SENSOR: _touch_launches})


def _touch_launches(launch: Launch, model: mjw.Model, data: mjw.Data) -> list[Launch]:
    """Run the touch sensor's kernel on a copy of the forces with the adhesion taken off."""
    contact = data.contact
    net = wp.clone(data.efc.force)
    inputs = [data.nacon, contact.worldid, contact.efc_address, contact.adhesion, net]
    arguments = [net if each is data.efc.force else each for each in launch.arguments]
    return [Launch(_subtract_adhesion, data.naconmax, inputs), replace(launch, arguments=arguments)]
