"""Contact forces on MuJoCo Warp, summed in the order of each env's constraint rows.

Those are sorted, so the bits do not depend on the batch. The engine's own sensors use atomics.
"""

from collections.abc import Sequence

import mujoco
import mujoco_warp as mjw
import numpy as np
import warp as wp
from torch import Tensor

from simstate.compute.launch import EXACT_MODULE
from simstate.engines.readings import Watch

wp.set_module_options(EXACT_MODULE)

_OWN, _OTHER = 1, 2
_FIRST_CONTACT_TYPE = mujoco.mjtConstraint.mjCNSTR_CONTACT_FRICTIONLESS.value
_LAST_CONTACT_TYPE = mujoco.mjtConstraint.mjCNSTR_CONTACT_ELLIPTIC.value


@wp.kernel
def _sum_forces(
    roles_in: wp.array2d[int],
    nefc_in: wp.array[int],
    row_type_in: wp.array2d[int],
    row_contact_in: wp.array2d[int],
    first_row_in: wp.array2d[int],
    geoms_in: wp.array[wp.vec2i],
    wrench_in: wp.array[wp.spatial_vector],
    contacts_out: wp.array2d[float],
) -> None:
    """A contact's wrench acts on its second geom."""
    env, watch = wp.tid()
    total, touching = wp.vec3(), wp.float32(0.0)
    for row in range(wp.min(nefc_in[env], row_type_in.shape[1])):
        kind, contact = row_type_in[env, row], row_contact_in[env, row]
        if kind < _FIRST_CONTACT_TYPE or kind > _LAST_CONTACT_TYPE:
            continue
        if contact < 0 or contact >= geoms_in.shape[0] or first_row_in[contact, 0] != row:
            continue
        first, second = roles_in[watch, geoms_in[contact][0]], roles_in[watch, geoms_in[contact][1]]
        force = wp.spatial_top(wrench_in[contact])
        if first + second == _OWN + _OTHER and wp.max(wp.abs(force)) > 0.0:
            total += wp.where(second == _OWN, force, -force)
            touching = 1.0
    for i in range(3):
        contacts_out[env, 4 * watch + i] = total[i]
    contacts_out[env, 4 * watch + 3] = touching


class ContactSums:
    """Make and call it in the scope of the engine's device."""

    def __init__(
        self, model: mujoco.MjModel, watches: Sequence[Watch], pool: int, out: Tensor
    ) -> None:
        bodies = model.geom_bodyid
        roles = [
            _OWN * np.isin(bodies, w.own) + _OTHER * np.isin(bodies, w.others) for w in watches
        ]
        self._roles = wp.array(np.array(roles), dtype=int)
        self._ids = wp.array(np.arange(pool), dtype=int)
        self._wrenches = wp.zeros(pool, dtype=wp.spatial_vector)
        self._out = wp.from_torch(out)

    def __call__(self, model: mjw.Model, data: mjw.Data) -> None:
        mjw.contact_force(model, data, self._ids, True, self._wrenches)
        rows = (data.nefc, data.efc.type, data.efc.id)
        contacts = (data.contact.efc_address, data.contact.geom, self._wrenches)
        dim = (data.nworld, self._roles.shape[0])
        wp.launch(_sum_forces, dim, [self._roles, *rows, *contacts], [self._out])
