"""Runs a hook, and lists its torch ops and its calls of `unfused` functions.

It watches the ops as they run, and does not read the hook's Python. So a hook may use any Python
that a CUDA graph allows, and the tensors' shapes alone decide what is listed.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from simstate.compute.tensors import memory_of, tensors_in
from simstate.compute.torch_private import TorchDispatchMode, schema_of
from simstate.compute.unfused import TRACING, UNFUSED, Access
from simstate.geometry.pose import Pose
from simstate.vector.fusion.calls import Call, Value
from simstate.vector.fusion.ops import arguments_by_name, can_fuse
from simstate.vector.task_code import Line, TaskCode

# What computes where torch does not see it, and the ways for a tensor's numbers to get there.
# Warp's `type_is_...` functions, with which a pose tells Warp's quaternions, compute nothing.
_OTHER_LIBRARIES = ("warp", "mujoco", "mujoco_warp", "triton", "cupy", "jax")
_WAYS_OUT = ("numpy", "tolist", "data_ptr", "untyped_storage", "_to_dlpack")
_UNSEEN = (
    "it uses a tensor that no op of torch's has filled, as from TorchScript or a C++ extension"
)


class UnfusableError(Exception):
    """The error for a hook that does something that a replay of its calls would miss."""


@dataclass(frozen=True)
class Hook:
    """A hook as a function of no arguments, with what it needs to be traced.

    Attributes:
        running: Makes the context in which the env runs it.
        code: The code of its task.
    """

    name: str
    function: Callable[[], Any]
    running: Callable[[], AbstractContextManager[None]]
    device: torch.device
    code: TaskCode


def trace(hook: Hook) -> tuple[list[Call], Any]:
    """Return a hook's calls and its result, or raise an `UnfusableError`.

    It runs the hook twice. A tensor that no op made, and that is not the same both times, comes
    from a kernel that the trace cannot see.
    """
    with _Tracer(hook):
        torch.empty(0)  # a mode's first op imports much, Triton too, which is not the hook's doing
    first, second = _Tracer(hook), _Tracer(hook)
    first.run()
    result = second.run()
    for (before, _), (tensor, where) in zip(first.lasting, second.lasting, strict=False):
        if memory_of(tensor) != memory_of(before):
            raise UnfusableError(where + _UNSEEN)
    return second.calls, result


class _Tracer(TorchDispatchMode):
    """Sees torch's ops as a dispatch mode, and Python's calls as a profiler.

    A tensor is a `Value`, or a constant that was made from Python's numbers, or else it outlives
    the hook, as the scene's buffers and the task's attributes do.
    """

    def __init__(self, hook: Hook) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.lasting: list[tuple[Tensor, str]] = []  # each use of one, and its line
        self._hook = hook
        self._problem: str | None = None
        self._device = hook.device
        self._unwritten = set[int]()  # the memory that is as `torch.empty` left it
        self._values: dict[int, Value] = {}  # by the id of the example, which it keeps alive
        self._computed = set[int]()  # the memory of the values
        self._constants: dict[int, Tensor] = {}  # by their memory
        self._is_busy = False
        self._unfused: tuple[FrameType, Call] | None = None  # the outermost one that is running

    def run(self) -> Any:
        """Run the hook, and return its result in terms of values."""
        profiler: Any = sys.getprofile()
        with self._hook.running(), self:
            token = TRACING.set(True)
            sys.setprofile(self._watch)
            try:
                result = self._hook.function()
            finally:
                sys.setprofile(None)
                TRACING.reset(token)
                # cProfile has a way of its own to go on.
                getattr(profiler, "enable", partial(sys.setprofile, profiler))()
        self._check_written(tensors_in(result))
        result = self._refer(result)
        if self._problem is not None:
            raise UnfusableError(self._problem)
        return result

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._unfused is not None:
            return op(*args, **kwargs)
        self._is_busy = True
        try:
            result = op(*args, **kwargs)
            self._add_op(op, args, kwargs, result)
            return result
        finally:
            self._is_busy = False

    def _watch(self, frame: FrameType, event: str, argument: Any) -> None:
        """Take a profiler's event."""
        if self._is_busy:
            return
        if self._unfused is not None:
            if event == "return" and frame is self._unfused[0]:
                self._add(self._unfused[1], argument)
                self._unfused = None
        elif event == "call" and frame.f_code in UNFUSED:
            self._begin_unfused(frame)
        elif event == "call":
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package in _OTHER_LIBRARIES and not frame.f_code.co_name.startswith("type_is_"):
                self._refuse(f"it calls {package}")
        elif event == "c_call" and getattr(argument, "__name__", None) in _WAYS_OUT:
            owner = argument.__self__
            is_tensor = isinstance(owner, Tensor)
            if (is_tensor and not self._is_constant(owner)) or argument.__name__ == "_to_dlpack":
                self._refuse("it hands a tensor to code outside torch")

    def _refer(self, tree: Any) -> Any:
        """Return `tree` with a `Value` for each computed tensor, and a copy of each constant."""
        if isinstance(tree, list | tuple):
            return (list if isinstance(tree, list) else tuple)(map(self._refer, tree))
        if isinstance(tree, dict):
            return {key: self._refer(item) for key, item in tree.items()}
        tensor = tree.raw_pose if isinstance(tree, Pose) else tree  # as a setter takes it
        if not isinstance(tensor, Tensor):
            return tree
        if id(tensor) in self._values:
            return self._values[id(tensor)]
        if self._is_constant(tensor):
            return tensor.clone()
        if tensor.numel() and memory_of(tensor) in self._computed:
            self._refuse(_UNSEEN)
        self.lasting.append((tensor, self._where()))
        return tensor

    def _check_written(self, tensors: list[Tensor]) -> None:
        if any(x.numel() and memory_of(x) in self._unwritten for x in tensors):
            self._refuse(_UNSEEN)

    def _begin_unfused(self, frame: FrameType) -> None:
        function, access = UNFUSED[frame.f_code]
        call = Call(function, (), {}, access)
        self._unfused = (frame, call)
        code = frame.f_code
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        keywords = {name: frame.f_locals[name] for name in names}
        if access is Access.WRITES_VIEW:
            view = keywords.pop("self")
            call.function = partial(_write_within, function, view)
            call.written = memory_of(view.matrix)
            keywords["scope"] = view.context.scope
        self._check_written(tensors_in(keywords))
        call.keywords = self._refer(keywords)

    def _add_op(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        inputs = tensors_in((args, kwargs))
        outputs = tensors_in(result)
        if self._gives_constants(op, inputs, outputs):
            self._constants |= {memory_of(x): x for x in outputs}
            return
        if problem := _problem_with(op, args):
            self._refuse(problem)
        call = Call(op, *self._refer((args, kwargs)))
        shares = inputs and outputs and memory_of(outputs[0]) == memory_of(inputs[0])
        if op.is_view or (shares and not schema_of(op).is_mutable and outputs[0].numel()):
            if isinstance(call.arguments[0], Value):  # or else the view outlives the hook too
                self._note_results(call, result, view=call)
            return
        changed = _changed_by(op, args, kwargs)
        if any(map(self._is_constant, changed)):
            self._refuse("it changes a tensor made by torch.tensor in place")
        self._unwritten -= set(map(memory_of, changed))
        if "empty" in op.overloadpacket.__name__:
            self._unwritten.add(memory_of(result))
        else:
            self._check_written(inputs)
        call.changed = [x.base for x in self._refer(changed) if isinstance(x, Value)]
        is_on_device = all(x.device == self._device for x in (*inputs, *outputs))
        if len(call.changed) < len(changed):
            call.access = Access.ANYTHING
        elif not (is_on_device and can_fuse(op, args, kwargs, outputs)):
            call.access = Access.ANYTHING if changed else Access.NOTHING
        self._add(call, result, inputs)

    def _gives_constants(self, op: Any, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
        if op is torch.ops.aten.lift_fresh.default:
            return True
        if torch.Tag.nondeterministic_seeded in op.tags or not all(map(self._is_constant, inputs)):
            return False
        return bool(inputs) or all(map(self._is_constant, outputs))

    def _is_constant(self, tensor: Tensor) -> bool:
        """Tell whether a tensor is of Python's numbers. On a GPU, all on the host count as such."""
        if id(tensor) in self._values:
            return False
        is_on_host = tensor.is_cpu and self._device.type != "cpu"
        return is_on_host or (tensor.numel() > 0 and memory_of(tensor) in self._constants)

    def _add(self, call: Call, result: Any, inputs: list[Tensor] | None = None) -> None:
        """List a call. A result that is one of its inputs is nothing new."""
        known = tensors_in(call.inputs) if inputs is None else inputs
        self._note_results(call, result, known={id(x) for x in known})
        self.calls.append(call)

    def _note_results(
        self, call: Call, result: Any, view: Call | None = None, known: Any = ()
    ) -> None:
        for leaf in result if isinstance(result, list | tuple) else [result]:
            is_new = isinstance(leaf, Tensor) and id(leaf) not in self._values
            value = Value(leaf, view) if is_new and id(leaf) not in known else None
            call.results.append(value)
            if value is not None:
                self._values[id(leaf)] = value
                self._computed.add(memory_of(leaf))

    def _refuse(self, problem: str) -> None:
        self._problem = self._problem or self._where() + problem

    def _where(self) -> str:
        """Return the innermost line of the hook that is running and a colon, or else nothing."""
        frame: Any = inspect.currentframe()
        while frame is not None and frame.f_code is not _Tracer.run.__code__:
            if frame in self._hook.code:
                return f"{Line(frame.f_code.co_filename, frame.f_lineno)}: "
            frame = frame.f_back
        return ""


def _problem_with(op: Any, args: Any) -> str | None:
    """Say why an op that is not of constants cannot be replayed, if it cannot."""
    if torch.Tag.data_dependent_output in op.tags:
        return "it reads a tensor's value into Python"
    if torch.Tag.inplace_view in op.tags:
        return "it changes a tensor's shape in place"
    is_by_position = op is torch.ops.aten.index.Tensor and not any(
        x.dtype in (torch.bool, torch.uint8) for x in tensors_in(args[1])
    )
    if torch.Tag.dynamic_output_shape in op.tags and not is_by_position:
        return "the shape of its result depends on a tensor's values"
    return None


def _changed_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    given = arguments_by_name(op, args, kwargs)
    return tensors_in([given.get(x.name) for x in schema_of(op).arguments if x.is_write])


def _write_within(write: Callable[..., None], view: Any, scope: Any, **arguments: Any) -> None:
    """Write a view within the scope that `scene.only` had set when the call was traced."""
    context = view.context
    outer = context.scope
    context.scope = scope
    try:
        write(view, **arguments)
    finally:
        context.scope = outer
