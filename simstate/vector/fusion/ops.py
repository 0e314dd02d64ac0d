"""Says which torch ops may be fused, and spells out those whose bits would depend on the batch.

A compiler picks the order of a sum by the sizes of its tensors. So a short sum of floats becomes a
chain of additions, and a long one stays torch's own kernel, as do matrix products and all ops that
are not named here.
"""

import math
import operator
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from simstate.compute.torch_private import schema_of

LONGEST_SUM = 64

# The ops that round nothing, or each element alone, besides those that torch tags as pointwise.
_EXACT = {
    *("cat", "stack", "index", "index_select", "gather", "roll", "flip", "repeat", "tril", "triu"),
    *("clone", "_to_copy", "copy_", "fill_", "zero_", "masked_fill", "masked_fill_", "where"),
    *("zeros", "ones", "full", "scalar_tensor", "new_zeros", "new_ones", "new_full"),
    *("zeros_like", "ones_like", "full_like", "constant_pad_nd", "linalg_cross"),
    *("amax", "amin", "any", "all"),
}
_SUMS = ("sum", "mean", "linalg_vector_norm")


def can_fuse(op: Any, args: Any, kwargs: dict[str, Any], outputs: list[Tensor]) -> bool:
    """Tell whether an op, once `spelled_out`, gives an env the same bits in any kernel."""
    name = op.overloadpacket.__name__
    if "out" in kwargs or op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
        return False
    if any(x.is_complex() or x.dtype in (torch.float16, torch.bfloat16) for x in outputs):
        return False
    if name.startswith("floor_divide") or kwargs.get("rounding_mode"):
        return not outputs[0].is_floating_point()  # the compiler floors a rounded quotient
    if name not in _SUMS:
        return name in _EXACT or torch.Tag.pointwise in op.tags
    given = arguments_by_name(op, args, kwargs)
    terms = math.prod(args[0].shape[axis] for axis in _axes(given, args[0].ndim))
    is_plain = given.get("ord", 2) == 2 and args[0].dtype == outputs[0].dtype
    is_exact = not (args[0].is_floating_point() or outputs[0].is_floating_point())
    return is_exact or (is_plain and 0 < terms <= LONGEST_SUM)


def spelled_out(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Apply an op that can be fused, with a sum of floats as a chain of additions."""
    name = op.overloadpacket.__name__
    if name not in _SUMS or not args[0].is_floating_point():
        return op(*args, **kwargs)
    given = arguments_by_name(op, args, kwargs)
    axes = _axes(given, args[0].ndim)
    terms = [args[0] * args[0] if name == "linalg_vector_norm" else args[0]]
    for axis in axes:
        terms = [x.narrow(axis, i, 1) for x in terms for i in range(x.shape[axis])]
    total = reduce(operator.add, terms)
    total = total if given.get("keepdim") else total.squeeze(axes)
    if name == "sum":
        return total.clone()
    return total / len(terms) if name == "mean" else total.sqrt()


def arguments_by_name(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call of an op, under the names of its parameters."""
    return dict(zip((x.name for x in schema_of(op).arguments), args, strict=False)) | kwargs


def _axes(given: dict[str, Any], ndim: int) -> list[int]:
    """Return the axes over which a reduction runs."""
    return sorted(axis % ndim for axis in given.get("dim") or range(ndim)) if ndim else []
