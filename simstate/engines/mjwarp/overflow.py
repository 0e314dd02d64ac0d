"""What each of MuJoCo Warp's flags means for a result, and which envs a full pool touched."""

from functools import cache, partial

import mujoco_warp as mjw
import warp as wp
from mujoco_warp import OverflowType
from torch import Tensor

from simstate.compute.launch import MODULE
from simstate.engines.mjwarp import private
from simstate.engines.mjwarp.capacities import pool_envs
from simstate.engines.mjwarp.dispatch import Changes, Launch

# The flags that mean a wrong result, by the name of what overflowed.
OVERFLOWS = {
    "nconmax": OverflowType.BROADPHASE | OverflowType.NARROWPHASE | OverflowType.CCD,
    "njmax": OverflowType.NEFC | OverflowType.NJMAX_NNZ,
    "hfield": OverflowType.HFIELD,
    "epa": OverflowType.EPA_HORIZON,
    "sensor": OverflowType.CONTACT_MATCH | OverflowType.TACTILE,
}
DIVERGED = OverflowType.BADQACC
# A solver that runs out of iterations gives the result that its options ask for. The engine never
# sets NVMAX.
ROUTINE = OverflowType.ITERATIONS | OverflowType.LS_ITERATIONS | OverflowType.NVMAX

_POOL, _ROWS, _ENTRIES = (int(OverflowType[x]) for x in ("NARROWPHASE", "NEFC", "NJMAX_NNZ"))


def checking(demand: Tensor, has_terrain: bool) -> Changes:
    """Replace the engine's check, which flags every env when the pool of contacts is full.

    At an overflow it raises the two int32 of `demand` to the `nconmax` and `njmax` in use.
    """
    rewrite = partial(_rewrite, wp.from_torch(demand), has_terrain)
    return Changes(launches={private.CHECK_OVERFLOW: rewrite})


def _rewrite(
    demand: wp.array, has_terrain: bool, _: Launch, model: mjw.Model, data: mjw.Data
) -> list[Launch]:
    bounds = [model.geom_aabb, model.geom_rbound, model.geom_margin, model.geom_gap]
    bounds += [model.pair_margin, model.pair_gap]
    kernel = _check(int(model.opt.broadphase_filter), *(len(array) for array in bounds))
    counts = [data.nefc, data.njmax, data.ncollision, data.nacon, data.naconmax]
    pairs = [model.nxn_geom_pair_filtered, model.nxn_pairid_filtered, model.geom_type]
    arguments = [*counts, pool_envs(data.nworld), int(has_terrain), *pairs, *bounds]
    arguments += [data.geom_xpos, data.geom_xquat, data.overflow, demand]
    return [Launch(kernel, data.nworld, arguments)]


@cache
def _check(*filter_options: int) -> wp.Kernel:
    """Make the kernel that checks for overflows, for these options of the broadphase filter."""
    may_touch = private.broadphase_filter(*filter_options)

    @wp.kernel(module="unique", module_options=MODULE)
    def check_overflow(
        nefc_in: wp.array[int],
        njmax: int,
        ncollision_in: wp.array[int],
        nacon_in: wp.array[int],
        pool: int,
        shares: int,
        has_terrain: int,
        geoms_in: wp.array[wp.vec2i],
        ids_in: wp.array[wp.vec2i],
        types_in: wp.array[int],
        aabb_in: wp.array3d[wp.vec3],
        rbound_in: wp.array2d[float],
        margin_in: wp.array2d[float],
        gap_in: wp.array2d[float],
        pair_margin_in: wp.array2d[float],
        pair_gap_in: wp.array2d[float],
        xpos_in: wp.array2d[wp.vec3],
        xquat_in: wp.array2d[wp.quat],
        flags_out: wp.array[int],
        demand_out: wp.array[int],
    ) -> None:
        """Flag the envs whose rows overflowed, and those that a full pool may have affected.

        Which contacts a full pool drops is a race, so any env that may have had one is flagged.
        On a terrain that is every env.
        """
        env = wp.tid()
        if nefc_in[env] > njmax or flags_out[env] & _ENTRIES != 0:
            flags_out[env] = flags_out[env] | _ROWS
            wp.atomic_max(demand_out, 1, wp.max(nefc_in[env], njmax + 1))
        used = wp.max(ncollision_in[0], nacon_in[0])
        if used <= pool:
            return
        wp.atomic_max(demand_out, 0, (used + shares - 1) // shares)
        is_hit = wp.bool(has_terrain != 0)
        for pair in range(geoms_in.shape[0]):
            a = geoms_in[pair][0]
            b = geoms_in[pair][1]
            ids = ids_in[pair]
            is_sensed = ids[1] >= 0
            is_hit = is_hit or is_sensed or may_touch(
                aabb_in, rbound_in, margin_in, gap_in, pair_margin_in, pair_gap_in, xpos_in,
                xquat_in, xpos_in, rbound_in, a, b, types_in[a], types_in[b], ids[0], env,
            )  # fmt: skip
        if is_hit:
            flags_out[env] = flags_out[env] | _POOL

    return check_overflow
