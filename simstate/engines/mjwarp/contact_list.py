"""Lists the contacts of a few envs on MuJoCo Warp, for the viewer."""

import mujoco_warp as mjw
import warp as wp
from torch import Tensor

from simstate.compute.launch import MODULE
from simstate.engines.mjwarp import private

wp.set_module_options(MODULE)


@wp.kernel
def _list(
    first_env: int,
    has_forces: bool,
    bodies_in: wp.array[int],
    nefc_in: wp.array[int],
    row_type_in: wp.array2d[int],
    row_contact_in: wp.array2d[int],
    geoms_in: wp.array[wp.vec2i],
    points_in: wp.array[wp.vec3],
    cone: int,
    frame_in: wp.array[wp.mat33],
    friction_in: wp.array[private.vec5],
    dim_in: wp.array[int],
    rows_in: wp.array2d[int],
    adhesion_in: wp.array[float],
    row_force_in: wp.array2d[float],
    nacon_in: wp.array[int],
    contacts_out: wp.array3d[float],
) -> None:
    """Write each contact's point and force at the first of its constraint rows."""
    index, row = wp.tid()
    env = first_env + index
    if row >= nefc_in[env] or not private.is_contact(row_type_in[env, row]):
        return
    id = row_contact_in[env, row]
    if id < 0 or id >= geoms_in.shape[0] or rows_in[id, 0] != row:
        return
    force = wp.vec3()
    is_whole = nefc_in[env] <= contacts_out.shape[1]  # or the env overflowed
    if has_forces and is_whole:
        wrench = private.contact_force(
            cone, frame_in, friction_in, dim_in, rows_in, adhesion_in, row_force_in, nacon_in,
            env, id, True,
        )  # fmt: skip
        force = wp.spatial_top(wrench)
    geoms = geoms_in[id]
    if wp.min(geoms) >= 0 and bodies_in[geoms[0]] > bodies_in[geoms[1]]:
        force = -force
    for i in range(3):
        contacts_out[index, row, i] = points_in[id][i]
        contacts_out[index, row, 3 + i] = force[i]


def list_contacts(
    model: mjw.Model, data: mjw.Data, first_env: int, has_forces: bool, out: Tensor
) -> None:
    """Fill the rows `(envs, njmax, 6)` of `Engine.list_contacts`, in the engine's `warp_scope`."""
    contact = data.contact
    rows = data.efc
    inputs = [first_env, has_forces, model.geom_bodyid, data.nefc, rows.type, rows.id]
    inputs += [contact.geom, contact.pos, model.opt.cone, contact.frame, contact.friction]
    inputs += [contact.dim, contact.efc_address, contact.adhesion, rows.force, data.nacon]
    wp.launch(_list, tuple(out.shape[:2]), inputs, [wp.from_torch(out)])
