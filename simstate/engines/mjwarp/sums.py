"""A fixed order for the sums that MuJoCo Warp's kernels make with atomic additions.

The body of such a kernel becomes a function, and one thread calls it for each of the items that
would have raced: an env's tendons, say, or its sorted contacts. So no kernel is written twice.
"""

import ast
import inspect
import linecache
import textwrap
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import mujoco
import mujoco_warp as mjw
import numpy as np
import warp as wp

from simstate.compute.launch import SMALL_BLOCK
from simstate.engines.dynamics import chain
from simstate.engines.mjwarp import private
from simstate.engines.mjwarp.dispatch import Changes, Launch, recompiled
from simstate.engines.protocol import Declared
from simstate.engines.sensing import has_adhesive_contacts, has_sensor

Axes = tuple[str, ...]
Sums = dict[private.Part, Axes]

_SOURCE = """
@wp.func(module="unique")
def one_item({parameters}, {index_parameters}):
{body}

def in_order({parameters}, _count: int, _envs: wp.array[int], _used: wp.array[int]):
    {threads} = wp.tid()
    _contacts = {contacts}
{loops}
"""
_BOUNDS = {"item": "_count", "contact": "_contacts[0], _contacts[1]"}


def racing_sums(model: mujoco.MjModel, declared: Declared) -> Sums:
    """Return the kernels whose order of additions would show in this model's state.

    The others keep their threads.
    """
    option = model.opt
    transmissions = mujoco.mjtTrn
    joint_drives = (transmissions.mjTRN_JOINT.value, transmissions.mjTRN_JOINTINPARENT.value)
    on_joint = np.isin(model.actuator_trntype, joint_drives)
    driven = model.actuator_trnid[on_joint, 0]
    pushed = [dof for body in declared.physics.get("force", ()) for dof in chain(model, body)]
    features = [
        (private.TENDON_SUMS, model.ntendon > 0),
        (private.ACTUATOR_SUMS, len(set(driven)) < model.nactuator),
        (private.APPLIED_FORCE_SUMS, len(set(pushed)) < len(pushed)),
        (private.FLUID_SUMS, option.density > 0 or option.viscosity > 0 or option.wind.any()),
        (private.IMPLICIT_SUMS, option.integrator == mujoco.mjtIntegrator.mjINT_IMPLICIT),
        (private.ADHESIVE_GEOM_SUMS, has_adhesive_contacts(model)),
        (private.ADHESION_ACTUATOR_SUMS, transmissions.mjTRN_BODY.value in model.actuator_trntype),
        (private.FORCE_SENSOR_SUMS, has_sensor(model, "FORCE", "TORQUE")),
        (private.TOUCH_SENSOR_SUMS, has_sensor(model, "TOUCH")),
        (private.CONTACT_SENSOR_SUMS, has_sensor(model, "CONTACT")),
        (private.TENDON_SENSOR_SUMS, has_sensor(model, "TENDONACTFRC")),
        (private.ENERGY_SENSOR_SUMS, has_sensor(model, "E_POTENTIAL")),
    ]
    return {part: axes for sums, present in features if present for part, axes in sums.items()}


def ordered(sums: Sums) -> Changes:
    """Replace these kernels with ordered ones. Sums over contacts also need a sorted pool."""
    return Changes(launches={part: partial(_rewrite, axes) for part, axes in sums.items()})


def _rewrite(axes: Axes, launch: Launch, model: mjw.Model, data: mjw.Data) -> list[Launch]:
    sizes = list(zip(axes, np.atleast_1d(launch.dim).tolist(), strict=True))
    dim = (data.nworld, *(size for axis, size in sizes if axis == "apart"))
    more = (dict(sizes).get("item", 0), data.contact.worldid, data.nacon)
    kernel = _in_order(launch.kernel, axes)
    return [Launch(kernel, dim, [*launch.arguments, *more], {"block_dim": SMALL_BLOCK})]


@wp.func
def _contacts_of(envs: wp.array[int], used: wp.array[int], env: int) -> wp.vec2i:
    """Find where an env's contacts start and end in the sorted pool."""
    count = wp.min(used[0], envs.shape[0])
    start = wp.int32(0)
    end = wp.int32(count)
    while start < end:
        middle = (start + end) // 2
        if envs[middle] < env:
            start = middle + 1
        else:
            end = middle
    while end < count and envs[wp.min(end, count - 1)] == env:
        end += 1
    return wp.vec2i(start, end)


@cache
def _in_order(kernel: wp.Kernel, axes: Axes) -> wp.Kernel:
    """Derive a kernel that has a thread per env and "apart" index, and loops over the rest.

    It takes three more arguments: the number of items, each contact's env, and their count.
    """
    indices = ["_env" if axis == "env" else f"_{axis}{i}" for i, axis in enumerate(axes)]
    names = [argument.label for argument in kernel.adj.args]
    loops = [
        f"for {x} in range({_BOUNDS[a]}):"
        for x, a in zip(indices, axes, strict=True)
        if a in _BOUNDS
    ]
    loops.append(f"one_item({', '.join([*names, *indices])})")
    source = _SOURCE.format(
        parameters=", ".join(f"{name}: _types[{i}]" for i, name in enumerate(names)),
        index_parameters=", ".join(f"{index}: int" for index in indices),
        body=textwrap.indent("\n".join(_body(kernel, indices)), "    "),
        threads=", ".join(["_env", *(x for x in indices if x.startswith("_apart"))]),
        contacts="_contacts_of(_envs, _used, _env)" if "contact" in axes else 0,
        loops="\n".join("    " * depth + line for depth, line in enumerate(loops, 1)),
    )
    scope = kernel.func.__globals__ | inspect.getclosurevars(kernel.func).nonlocals
    scope |= {"_types": [argument.type for argument in kernel.adj.args]}
    scope |= {"__name__": __name__, "_contacts_of": _contacts_of}
    file = f"<{kernel.module.name} in order>"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)  # Warp reads it
    exec(compile(source, file, "exec"), scope)
    function = scope["in_order"]
    function.__name__ = function.__qualname__ = f"{kernel.key}_in_order"
    return recompiled(kernel, function)


def _body(kernel: wp.Kernel, indices: list[str]) -> Iterator[str]:
    """Yield the kernel's statements, with `indices` in place of the thread's own."""
    function: Any = ast.parse(kernel.adj.source).body[0]
    for statement in function.body:
        yield ast.unparse(statement).replace("wp.tid()", ", ".join(indices))
