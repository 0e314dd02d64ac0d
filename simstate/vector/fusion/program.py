"""Turns a traced hook into a short list of fused kernels and unfused calls, and replays that.

Fusable ops are gathered for as long as possible. A draw or a refresh moves ahead of them, and a
write waits until after them, unless one needs what the other does.
"""

import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from simstate.compute.tensors import memory_of
from simstate.compute.torch_private import compile_graph, tree_leaves, tree_map_only
from simstate.compute.unfused import Access
from simstate.vector.fusion.calls import Call, Value, bases_in, fill
from simstate.vector.fusion.ops import LONGEST_SUM, spelled_out
from simstate.vector.fusion.trace import Hook, UnfusableError, trace

# How kernels are cut depends on the batch size. These make every cut give the same bits.
_SAME_BITS = {
    "emulate_precision_casts": True,  # which also keeps a product and a sum from rounding as one
    "pattern_matcher": False,
    "cpp.simdlen": 1,  # a vector's sine differs from the scalar one that the last rows would get
}
_SPEED = {
    "unroll_reductions_threshold": LONGEST_SUM + 1,
    "triton.autotune_pointwise": False,
    "combo_kernels": True,
    "cpp.threads": 1,
    "compile_threads": 1,
}


def fuse(hook: Hook) -> Callable[[], Any]:
    """Run a hook, and return a function that does the same in fewer kernels.

    If that cannot be, it warns and returns the hook's own function.
    """
    try:
        calls, result = trace(hook)
    except UnfusableError as error:
        warnings.warn(f"compile=True leaves {hook.name}() as it is: {error}", stacklevel=2)
        return hook.function
    stages = _schedule(calls)
    program = []
    for i, stage in enumerate(stages):
        if isinstance(stage, list):
            later = [x for each in stages[i + 1 :] for x in _inputs_of(each)]
            program += _compile(hook.name, stage, set(bases_in(later + tree_leaves(result))))
        else:
            program.append(stage)

    def replay() -> Any:
        tensors: dict[Value, Tensor] = {}
        for call in program:
            call.run(tensors)
        return fill(result, tensors)

    return replay


def _schedule(calls: list[Call]) -> list[Call | list[Call]]:
    """Reorder the calls into unfused ones, and as few lists of fusable ones as it finds."""
    stages: list[Call | list[Call]] = []
    gathered: list[Call] = []
    writes: list[Call] = []  # which wait for `gathered`
    for call in calls:
        if _must_follow(call, gathered, writes):
            stages += [gathered, *writes]
            gathered = []
            writes = []
        places: dict[Any, Any] = {None: gathered, Access.WRITES_VIEW: writes}
        places.get(call.access, stages).append(call)
    return [*stages, gathered, *writes]


def _must_follow(call: Call, gathered: list[Call], writes: list[Call]) -> bool:
    """Tell whether the ops and the writes that are held back must run before `call` is placed."""
    if call.access is Access.WRITES_VIEW:
        return False
    if call.access is Access.ANYTHING or (call.access is Access.READS and writes):
        return True
    lasting = {memory_of(x) for x in call.inputs if isinstance(x, Tensor)}
    for write in writes:
        if write.written in lasting or not set(call.changed).isdisjoint(bases_in(write.inputs)):
            return True
    unfinished = {value for op in gathered for value in (*op.made, *op.changed)}
    return call.access is not None and not unfinished.isdisjoint(bases_in(call.inputs))


def _inputs_of(stage: Call | list[Call]) -> list[Any]:
    return [x for call in stage for x in call.inputs] if isinstance(stage, list) else stage.inputs


def _compile(name: str, ops: list[Call], needed: set[Value]) -> list[Call]:
    """Return one call that does what `ops` do for the `needed` values, if that is anything."""
    made = [value for op in ops for value in op.made]
    outputs = [value for value in made if value in needed]
    if not outputs and not any(op.changed for op in ops):
        return []
    leaves = _inputs_of(ops)
    values = [value for value in bases_in(leaves) if value not in made]
    lasting = {id(x): x for x in leaves if isinstance(x, Tensor)}

    def compute(*inputs: Tensor) -> list[Tensor]:
        tensors = dict(zip(values, inputs, strict=False))
        stand_ins = dict(zip(lasting, inputs[len(values) :], strict=True))
        for op in ops:
            given = tree_map_only(Tensor, lambda x: stand_ins[id(x)], (op.arguments, op.keywords))
            arguments, keywords = fill(given, tensors)
            result = spelled_out(op.function, arguments, keywords)
            for value, tensor in zip(op.results, tree_leaves(result), strict=True):
                if value is not None:
                    tensors[value] = _laid_out_like(value.example, tensor)
        return [tensors[value] for value in outputs]

    examples = [*(value.example for value in values), *lasting.values()]
    try:
        graph = make_fx(compute, tracing_mode="fake")(*examples)
        kernels = compile_graph(graph, examples, _SAME_BITS | _SPEED)
    except RuntimeError as error:
        raise RuntimeError(
            f"compile=True cannot compile {name}(), for which torch needs Triton on a GPU and a "
            f"C++ compiler on a CPU: {str(error).strip().splitlines()[0]}"
        ) from error
    return [Call(kernels, (*values, *lasting.values()), {}, results=list(outputs))]


def _laid_out_like(example: Tensor, tensor: Tensor) -> Tensor:
    """Return `tensor` with the strides of `example`, on which the views that follow rely."""
    if tensor.stride() == example.stride():
        return tensor
    return tensor.new_empty_strided(example.shape, example.stride()).copy_(tensor)
