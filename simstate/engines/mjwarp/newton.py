"""Newton's method for scenes too large for the on-chip solver, with every sum in a fixed order.

MuJoCo Warp's solvers for such scenes add to the gradient and the Hessian with atomics, and pick
their kernels by the batch's size. Here the lanes of one CUDA warp solve one env. The row forces,
the line search and the stopping rule are the engine's own functions.

The Hessian is a packed lower triangle, in which degree of freedom `i` has index `i + 1` and column
0 holds the gradient. It is factored from the last index to the first, as MuJoCo factors a mass
matrix, and zeros are skipped. So the cost follows which bodies touch, not the size of the scene.
"""

from functools import cache
from typing import Any

import mujoco
import mujoco_warp as mjw
import warp as wp

from simstate.compute import lanes
from simstate.compute.launch import MODULE
from simstate.engines.mjwarp import private

wp.set_module_options(MODULE)

_QUADRATIC, _CONE = (private.ConstraintState[name].value for name in ("QUADRATIC", "CONE"))
_mass_product = private.mass_product(False)
_SHARED_DOFS = 64  # a larger Hessian in shared memory would leave room for too few blocks
_BLOCKS_PER_SM = 16  # which limits a thread to 128 registers
# Below, `a, b = x[i], y[i]` is deliberate. It binds references, which are read at each use. Two
# statements would load at once, and the solver has no registers to spare for the values.


@wp.struct
class _Options:
    tolerance: wp.array[float]
    ls_tolerance: wp.array[float]
    impratio_invsqrt: wp.array[float]
    iterations: int


@wp.struct
class _Model:
    nv: int
    M_mulm_rowadr: wp.array[int]
    M_mulm_entry: wp.array[wp.uint64]
    M_hinit_i: wp.array[int]
    M_colind: wp.array[int]


@wp.struct
class _Data:
    njmax: int
    ne: wp.array[int]
    nf: wp.array[int]
    nefc: wp.array[int]
    M: wp.array2d[float]
    qfrc_smooth: wp.array2d[float]
    qacc_smooth: wp.array2d[float]
    qacc: wp.array2d[float]
    qfrc_constraint: wp.array2d[float]
    solver_niter: wp.array[int]
    overflow: wp.array[int]


@wp.struct
class _Contacts:
    friction: wp.array[private.vec5]
    dim: wp.array[int]
    efc_address: wp.array2d[int]


@wp.struct
class _Rows:
    type: wp.array2d[int]
    id: wp.array2d[int]
    J_rownnz: wp.array2d[int]
    J_rowadr: wp.array2d[int]
    J_colind: wp.array3d[int]
    J: wp.array3d[float]
    D: wp.array2d[float]
    aref: wp.array2d[float]
    frictionloss: wp.array2d[float]
    force: wp.array2d[float]
    state: wp.array2d[int]
    Ma: wp.array2d[float]


@wp.struct
class _Scratch:
    """The solver's working arrays. The engine's line search uses those that have its names."""

    inertia_scale: wp.array[float]
    grad_scale: wp.array[float]
    newton_decrement: wp.array[float]
    search_dot: wp.array[float]
    improvement: wp.array[float]
    alpha: wp.array[float]
    search_unchanged: wp.array[wp.bool]
    ls_exhausted: wp.array[wp.bool]
    done: wp.array[wp.bool]
    grad: wp.array2d[float]
    search: wp.array2d[float]
    mv: wp.array2d[float]
    Jaref: wp.array2d[float]
    jv: wp.array2d[float]
    quad: wp.array2d[wp.vec3]
    cone_coef: wp.array2d[private.vec6]
    cone_base: wp.array2d[int]
    # The Hessian is the mass matrix, plus each row's weight times its outer product.
    weight: wp.array2d[float]
    hessian_rows: wp.array3d[float]
    blocks: wp.array2d[int]  # the first row of each run of rows that have the same columns
    hessian: wp.array2d[float]


@wp.func
def _at(i: int, j: int) -> int:
    """Return the place of an entry in the packed triangle, for `i >= j`."""
    return i * (i + 1) // 2 + j


@wp.func
def _pair(place: int) -> wp.vec2i:
    """Return the row and column at a place of the packed triangle, which undoes `_at`."""
    i = int((wp.sqrt(float(8 * place + 1)) - 1.0) * 0.5)
    i -= int(_at(i, 0) > place)  # for the rounding of a large root
    return wp.vec2i(i, place - _at(i, 0))


@wp.func
def _find_blocks(rows: _Rows, scratch: _Scratch, env: int, lane: int, count: int) -> int:
    """Fill `scratch.blocks`, end it with `count`, and return the number of blocks."""
    found = wp.int32(0)
    columns = rows.J_colind[env, 0]
    for start in range(0, count, lanes.count()):
        row = start + lane
        is_first = wp.bool(start + lane == 0)
        if row > 0 and row < count:
            width = rows.J_rownnz[env, row]
            here, above = rows.J_rowadr[env, row], rows.J_rowadr[env, row - 1]
            is_first = width != rows.J_rownnz[env, row - 1]
            for i in range(wp.where(is_first, 0, width)):
                is_first = is_first or columns[here + i] != columns[above + i]
        place = lanes.rank(is_first)
        if is_first:
            scratch.blocks[env, found + place[0]] = row
        found += place[1]
    scratch.blocks[env, found] = count
    return found


@wp.func
def _linearise_cones(rows: _Rows, scratch: _Scratch, env: int, lane: int, count: int) -> None:
    """Fill `hessian_rows`, where a sliding contact's curvature needs mixtures of its rows."""
    jacobian = rows.J[env, 0]
    for row in range(lane, count, lanes.count()):
        address, width = rows.J_rowadr[env, row], rows.J_rownnz[env, row]
        base = row
        mixture = private.vec6(1.0, 0.0, 0.0, 0.0, 0.0, 0.0)
        if rows.state[env, row] == _CONE:
            base = scratch.cone_base[env, row]
            mixture = scratch.cone_coef[env, row]
        first = rows.J_rowadr[env, base]
        for i in range(wp.where(scratch.weight[env, row] != 0.0, width, 0)):
            value = wp.float32(0.0)
            for k in range(6):
                if mixture[k] != 0.0:
                    value += mixture[k] * jacobian[first + k * width + i]
            scratch.hessian_rows[env, 0, address + i] = value


@wp.func
def _assemble(
    model: _Model,
    data: _Data,
    rows: _Rows,
    scratch: _Scratch,
    hessian: wp.array[float],
    env: int,
    lane: int,
    blocks: int,
) -> None:
    """Add up the Hessian and the gradient. Within a block, no two lanes share an entry."""
    for place in range(lane, _at(model.nv + 1, 0), lanes.count()):
        hessian[place] = 0.0
    lanes.sync()
    for i in range(lane, model.M_colind.shape[0], lanes.count()):
        hessian[_at(model.M_hinit_i[i] + 1, model.M_colind[i] + 1)] = data.M[env, i]
    for dof in range(lane, model.nv, lanes.count()):
        hessian[_at(dof + 1, 0)] = rows.Ma[env, dof] - data.qfrc_smooth[env, dof]
    lanes.sync()
    columns = rows.J_colind[env, 0]
    jacobian = rows.J[env, 0]
    vectors = scratch.hessian_rows[env, 0]
    addresses = rows.J_rowadr[env]
    weights = scratch.weight[env]
    forces = rows.force[env]
    for block in range(blocks):
        first, end = scratch.blocks[env, block], scratch.blocks[env, block + 1]
        address, width = addresses[first], rows.J_rownnz[env, first]
        for place in range(lane, _at(width, 0), lanes.count()):
            pair = _pair(place)
            entry = wp.float32(0.0)
            force = wp.float32(0.0)
            for row in range(first, end):
                a = addresses[row] + pair[0]
                b = addresses[row] + pair[1]
                product = vectors[a] * vectors[b]  # which is not set where the weight is 0
                entry += wp.where(weights[row] != 0.0, weights[row] * product, 0.0)
                force += forces[row] * jacobian[a]
            i = columns[address + pair[0]] + 1
            j = columns[address + pair[1]] + 1
            target = _at(wp.max(i, j), wp.min(i, j))
            hessian[target] = hessian[target] + entry
            if i == j:
                hessian[_at(i, 0)] = hessian[_at(i, 0)] - force
        lanes.sync()


@wp.func
def _eliminate(hessian: wp.array[float], nv: int, lane: int) -> None:
    """Factor the Hessian in place. The entries after it list the pivot row's nonzero columns."""
    listed = _at(nv + 1, 0)
    for k in range(nv, 0, -1):
        pivots = _at(k, 0)
        count = wp.int32(0)
        for start in range(0, k, lanes.count()):
            is_nonzero = start + lane < k and hessian[pivots + wp.min(start + lane, k)] != 0.0
            place = lanes.rank(is_nonzero)
            if is_nonzero:
                hessian[listed + count + place[0]] = float(start + lane)
            count += place[1]
        lanes.sync()
        inverse = 1.0 / hessian[pivots + k]
        for entry in range(lane, _at(count, 0), lanes.count()):
            pair = _pair(entry)
            i = int(hessian[listed + pair[0]])
            j = int(hessian[listed + pair[1]])
            update = hessian[pivots + i] * inverse * hessian[pivots + j]
            hessian[_at(i, j)] = hessian[_at(i, j)] - update
        lanes.sync()


@wp.func
def _find_direction(
    scratch: _Scratch, hessian: wp.array[float], nv: int, env: int, lane: int
) -> wp.vec3:
    """Set Newton's direction, and return its square, the gradient's, and Newton's decrement."""
    for dof in range(lane, nv, lanes.count()):
        scratch.grad[env, dof] = hessian[_at(dof + 1, 0)]
    _eliminate(hessian, nv, lane)
    for k in range(1, nv):
        solved = hessian[_at(k, 0)] / hessian[_at(k, k)]
        for i in range(k + 1 + lane, nv + 1, lanes.count()):
            hessian[_at(i, 0)] = hessian[_at(i, 0)] - hessian[_at(i, k)] * solved
        lanes.sync()
    sums = wp.vec3()
    for dof in range(lane, nv, lanes.count()):
        step = hessian[_at(dof + 1, 0)] / hessian[_at(dof + 1, dof + 1)]
        grad = scratch.grad[env, dof]
        scratch.search[env, dof] = -step
        sums += wp.vec3(step * step, grad * grad, grad * step)
    return wp.vec3(lanes.total(sums[0]), lanes.total(sums[1]), lanes.total(sums[2]))


@wp.func
def _multiply_by_mass(
    model: _Model, data: _Data, x: wp.array2d[float], out: wp.array2d[float], env: int, lane: int
) -> None:
    never = wp.array(ptr=wp.uint64(0), shape=(0,), dtype=wp.bool)
    for dof in range(lane, model.nv, lanes.count()):
        _mass_product(model.M_mulm_rowadr, model.M_mulm_entry, data.M, env, dof, x, never, out)
    lanes.sync()


@wp.func
def _inverse_trace(model: _Model, data: _Data, env: int, lane: int) -> float:
    """Return one over the trace of the mass matrix, which scales the solver's tolerances."""
    trace = wp.float32(0.0)
    for i in range(lane, model.M_colind.shape[0], lanes.count()):
        trace += wp.where(model.M_hinit_i[i] == model.M_colind[i], data.M[env, i], 0.0)
    return 1.0 / wp.max(lanes.total(trace), mujoco.mjMINVAL)


@cache
def _solver(cone: int, ls_iterations: int, shared: int) -> wp.Kernel:
    """Make the solver's kernel. `shared` is the Hessian's floats in shared memory, or else 0."""
    is_elliptic = cone == mjw.ConeType.ELLIPTIC
    row_force = private.row_force(is_elliptic, False)
    place_hessian = lanes.scratch(shared)
    line_search = private.line_search(ls_iterations, cone, True, True, True, 0, False, False, True)

    @wp.kernel(module="unique", module_options=MODULE, launch_bounds=(32, _BLOCKS_PER_SM))
    def newton(
        options: _Options,
        model: _Model,
        data: _Data,
        contacts: _Contacts,
        rows: _Rows,
        s: _Scratch,
        start: wp.array2d[float],
        no_islands: private.IslandProblems,
    ) -> None:
        env, lane = wp.tid()
        nv, ne, nf = model.nv, data.ne[env], data.nf[env]
        count = wp.where(data.nefc[env] > data.njmax, 0, data.nefc[env])  # an overflow is a fault
        for dof in range(lane, nv, lanes.count()):
            data.qacc[env, dof] = wp.where(count > 0, start[env, dof], data.qacc_smooth[env, dof])
            data.qfrc_constraint[env, dof] = 0.0
        data.solver_niter[env] = 0
        lanes.sync()
        _multiply_by_mass(model, data, data.qacc, rows.Ma, env, lane)
        if count == 0:
            return
        for row in range(lane, count, lanes.count()):
            product = private.row_product(
                rows.J_rownnz, rows.J_rowadr, rows.J_colind, rows.J, env, row, data.qacc
            )
            s.Jaref[env, row] = product - rows.aref[env, row]
        blocks = _find_blocks(rows, s, env, lane, count)
        address = place_hessian(s.hessian[env].ptr)
        hessian = wp.array(ptr=address, shape=(s.hessian.shape[1],), dtype=float)
        scale = _inverse_trace(model, data, env, lane)
        tolerance = options.tolerance[env % options.tolerance.shape[0]]
        grad_scale = wp.float32(1.0)
        grad_dot = wp.float32(0.0)
        decrement = wp.float32(0.0)
        s.inertia_scale[env] = scale
        s.done[env] = False
        s.ls_exhausted[env] = True  # which asks for a new direction
        lanes.sync()

        for iteration in range(options.iterations + 1):
            changed = int(s.ls_exhausted[env])
            for row in range(lane, count, lanes.count()):
                before = rows.state[env, row]
                state = row_force(
                    options.impratio_invsqrt, contacts.friction, contacts.dim, contacts.efc_address,
                    rows.type, rows.id, rows.D, rows.frictionloss, env, row, row < ne,
                    row >= ne and row < ne + nf, s.Jaref, rows.force, rows.state, s.cone_coef,
                    s.weight, s.cone_base,
                )  # fmt: skip
                if state != _CONE:
                    s.weight[env, row] = wp.where(state == _QUADRATIC, rows.D[env, row], 0.0)
                changed |= int(state != before or state == _CONE)
            is_unchanged = lanes.bitwise_or(changed) == 0
            if is_unchanged:  # the cost is the same quadratic, so the direction stands
                grad_scale, grad_dot, decrement = private.rescale_search(
                    grad_scale, s.alpha[env], grad_dot, decrement
                )
            else:
                if wp.static(is_elliptic):
                    _linearise_cones(rows, s, env, lane, count)
                _assemble(model, data, rows, s, hessian, env, lane, blocks)
                sums = _find_direction(s, hessian, nv, env, lane)
                s.search_dot[env] = sums[0]
                grad_scale = 1.0
                grad_dot = sums[1]
                decrement = sums[2]
            data.solver_niter[env] = iteration
            if iteration > 0 and private.newton_converged(
                tolerance, scale, s.alpha[env], s.improvement[env], grad_dot, decrement
            ):
                break
            if iteration == options.iterations or not wp.isfinite(grad_dot):
                break
            s.grad_scale[env] = grad_scale
            s.newton_decrement[env] = decrement
            s.search_unchanged[env] = is_unchanged
            lanes.sync()
            if not is_unchanged:
                _multiply_by_mass(model, data, s.search, s.mv, env, lane)
            line_search(
                nv, options.tolerance, options.ls_tolerance, options.impratio_invsqrt, data.ne,
                data.nf, data.nefc, data.qfrc_smooth, contacts.friction, contacts.dim,
                contacts.efc_address, rows.type, rows.id, rows.J_rownnz, rows.J_rowadr,
                rows.J_colind, rows.J, rows.D, rows.frictionloss, data.njmax, env, lane,
                s.inertia_scale, s.grad_scale, s.newton_decrement, s.search_unchanged, s.Jaref,
                s.search, s.search_dot, s.mv, s.jv, s.quad, s.done, no_islands, data.qacc,
                rows.force, rows.state, rows.Ma, data.overflow, s.Jaref, s.jv, s.quad,
                s.improvement, s.alpha, s.ls_exhausted,
            )  # fmt: skip
            lanes.sync()

        for dof in range(lane, nv, lanes.count()):
            unbalanced = rows.Ma[env, dof] - data.qfrc_smooth[env, dof]
            data.qfrc_constraint[env, dof] = unbalanced - grad_scale * s.grad[env, dof]
            if not wp.isfinite(grad_dot):
                data.qacc[env, dof] = wp.nan

    return newton


def solve(model: mjw.Model, data: mjw.Data, *_: Any, **__: Any) -> None:
    """Solve the constraints, in place of the engine. The Jacobian must be sparse and sorted."""
    shared = _hessian_size(_SHARED_DOFS) if model.nv <= _SHARED_DOFS else 0
    owners = (model.opt, model, data, data.contact, data.efc)
    kinds = (_Options, _Model, _Data, _Contacts, _Rows)
    structs = [_filled(kind, owner) for kind, owner in zip(kinds, owners, strict=True)]
    is_cold = model.opt.disableflags & mjw.DisableBit.WARMSTART
    start = data.qacc_smooth if is_cold else data.qacc_warmstart
    wp.launch_tiled(
        _solver(int(model.opt.cone), model.opt.ls_iterations, shared),
        dim=data.nworld,
        inputs=[*structs, _scratch(model, data), start, private.IslandProblems()],
        block_dim=lanes.lanes(data.qacc.device),
    )


def _hessian_size(nv: int) -> int:
    """Return the number of floats in the packed triangle and the list that follows it."""
    return (nv + 1) * (nv + 2) // 2 + nv


def _filled(kind: Any, owner: Any) -> Any:
    """Make a struct whose fields are those of the same names in `owner`."""
    struct = kind()
    for name in kind.vars:
        setattr(struct, name, getattr(owner, name))
    return struct


def _scratch(model: mjw.Model, data: mjw.Data) -> Any:
    is_elliptic = model.opt.cone == mjw.ConeType.ELLIPTIC
    widths = dict.fromkeys(("grad", "search", "mv"), model.nv)
    widths |= dict.fromkeys(("Jaref", "jv", "weight"), data.njmax)
    widths |= dict.fromkeys(("quad", "cone_coef", "cone_base"), data.njmax if is_elliptic else 0)
    widths |= {"blocks": data.njmax + 1, "hessian": _hessian_size(model.nv)}
    scratch = _Scratch()
    for name, field in _Scratch.vars.items():  # type: ignore[attr-defined]
        if field.type.ndim < 3:
            shape = (data.nworld, widths[name]) if name in widths else data.nworld
            setattr(scratch, name, wp.empty(shape, field.type.dtype))
    scratch.hessian_rows = wp.empty_like(data.efc.J) if is_elliptic else data.efc.J
    return scratch
