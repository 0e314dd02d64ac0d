"""Ordered forms of two sparse products that MuJoCo Warp makes with atomics, outside its solver."""

from typing import Any

import mujoco_warp as mjw
import warp as wp

from simstate.compute import lanes
from simstate.compute.launch import MODULE
from simstate.engines.mjwarp import private
from simstate.engines.mjwarp.dispatch import Launch

wp.set_module_options(MODULE)


@wp.kernel
def _contact_velocities(
    ne_in: wp.array[int],
    nf_in: wp.array[int],
    nl_in: wp.array[int],
    nefc_in: wp.array[int],
    widths_in: wp.array2d[int],
    addresses_in: wp.array2d[int],
    columns_in: wp.array3d[int],
    jacobian_in: wp.array3d[float],
    qvel_in: wp.array2d[float],
    velocities_out: wp.array2d[float],
) -> None:
    env, lane = wp.tid()
    first = ne_in[env] + nf_in[env] + nl_in[env]
    end = wp.min(nefc_in[env], widths_in.shape[1])
    for row in range(first + lane, end, lanes.count()):
        velocities_out[env, row] = private.row_product(
            widths_in, addresses_in, columns_in, jacobian_in, env, row, qvel_in
        )


def with_contact_velocities(launch: Launch, model: mjw.Model, data: mjw.Data) -> list[Launch]:
    """Follow the kernel that writes the contacts' sparse rows, and sum their velocities again."""
    rows = data.efc
    dim = (data.nworld, lanes.lanes(data.qvel.device))
    jacobian = (rows.J_rownnz, rows.J_rowadr, rows.J_colind, rows.J)
    arguments = [data.ne, data.nf, data.nl, data.nefc, *jacobian, data.qvel, rows.Jqvel]
    return [launch, Launch(_contact_velocities, dim, arguments)]


@wp.kernel
def _substitute(
    blocks_in: wp.array[int],
    widths_in: wp.array[int],
    addresses_in: wp.array[int],
    columns_in: wp.array[int],
    factor_in: wp.array2d[float],
    inverse_diagonal_in: wp.array2d[float],
    y_in: wp.array2d[float],
    x_out: wp.array2d[float],
) -> None:
    """Solve with the sparse factor of the mass matrix, by back and forward substitution.

    A row of the factor holds a degree of freedom's ancestors, and then its diagonal.
    """
    env, lane = wp.tid()
    nv = blocks_in.shape[0]
    factor = factor_in[env]
    x = x_out[env]
    for dof in range(lane, nv, lanes.count()):
        if blocks_in[dof] == private.SPARSE_MASS_BLOCK:
            x[dof] = y_in[env, dof]
    lanes.sync()
    for dof in range(nv - 1, -1, -1):
        if blocks_in[dof] == private.SPARSE_MASS_BLOCK:
            start = addresses_in[dof]
            for i in range(start + lane, start + widths_in[dof] - 1, lanes.count()):
                x[columns_in[i]] = x[columns_in[i]] - factor[i] * x[dof]
            lanes.sync()
    for dof in range(nv):
        if blocks_in[dof] == private.SPARSE_MASS_BLOCK:
            start = addresses_in[dof]
            above = wp.float32(0.0)
            for i in range(start + lane, start + widths_in[dof] - 1, lanes.count()):
                above += factor[i] * x[columns_in[i]]
            above = lanes.total(above)
            if lane == 0:
                x[dof] = x[dof] * inverse_diagonal_in[env, dof] - above
            lanes.sync()


def solve_sparse_mass(
    model: mjw.Model,
    data: mjw.Data,
    factor: wp.array,
    inverse_diagonal: wp.array,
    x: wp.array,
    y: wp.array,
    **_: Any,
) -> None:
    """Solve for `x` in the trees whose mass matrix is stored sparse: those of over 64 dofs."""
    layout = [model.qLD_block_adr, model.M_rownnz, model.M_rowadr, model.M_colind]
    dim = (data.nworld, lanes.lanes(x.device))
    wp.launch(_substitute, dim, [*layout, factor, inverse_diagonal, y, x])
