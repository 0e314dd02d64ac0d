"""Watches every torch op that a task runs."""

import inspect
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from simstate.compute.torch_private import TorchDispatchMode, tree_leaves
from simstate.vector.task_code import Line, TaskCode
from simstate.verification.probes import Probe

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# These never read the values of their first argument.
_OVERWRITERS = {
    *_ALLOCATORS,
    *("copy_", "fill_", "zero_", "index_put_", "index_copy_", "index_fill_", "masked_fill_"),
    *("scatter_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"),
}
_MOST_TRACKED = 256
# The search for task code ends at these packages, since they are the ones that call it.
_HOOK_CALLERS = ("simstate.vector.", "simstate.verification.")


class OpWatcher(TorchDispatchMode):
    """Calls `draws` with a line and the generator that it used, and `suspects` with other causes.

    With `poison` it follows uninitialised memory, and while `probing` it tries ops on other rows.
    `positions` has the lines that number the envs.
    """

    def __init__(
        self,
        code: TaskCode,
        draws: Callable[[Line, str], None],
        suspects: Callable[[Line, str], None],
        num_envs: int,
        poison: bool,
    ) -> None:
        super().__init__()
        self._code = code
        self._draws = draws
        self._suspects = suspects
        self._poison = poison
        self._num_envs = num_envs
        self.probing = False
        self.positions: set[Line] = set()
        self._calls: Counter[tuple[Line, Any]] = Counter()
        # By address. Holding the tensor keeps the address from being used again.
        self._uninitialised: dict[int, tuple[Line, str, Tensor]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        line, is_direct = self._caller(inspect.currentframe())
        if line is not None and torch.Tag.nondeterministic_seeded in op.tags:
            return self._draw(op, args, kwargs, line)
        if self._uninitialised and not op.is_view:
            read = (args[name in _OVERWRITERS :], [x for key, x in kwargs.items() if key != "out"])
            self._check_reads(tree_leaves(read), name, line)
        if line is None or not is_direct:
            return op(*args, **kwargs)
        if name in _ALLOCATORS:
            return self._allocated(op(*args, **kwargs), name, line)
        if name == "arange" and self._num_envs in args:
            self.positions.add(line)
        if self.probing:
            self._calls[line, op] += 1
            is_due = self._calls[line, op].bit_count() == 1  # at calls 1, 2, 4, 8 and so on
            if is_due and (fault := Probe(op, args, kwargs, self._num_envs).fault()):
                self._suspects(line, f"the op {name} {fault}")
        return op(*args, **kwargs)

    def _caller(self, frame: FrameType | None) -> tuple[Line | None, bool]:
        """The innermost line of task code, and whether it ran the op without simstate's help."""
        is_direct = True
        frame = frame and frame.f_back
        while frame is not None:
            if frame in self._code:
                return Line(frame.f_code.co_filename, frame.f_lineno), is_direct
            module = frame.f_globals.get("__name__", "")
            if module.startswith(_HOOK_CALLERS):
                break
            is_direct = is_direct and not module.startswith("simstate.")
            frame = frame.f_back
        return None, False

    def _draw(self, op: Any, args: Any, kwargs: Any, line: Line) -> Any:
        """Some ops that can draw, such as attention, mostly do not."""
        name = op.overloadpacket.__name__
        before = _generator_states()
        result = op(*args, **kwargs)
        if _generator_states() != before:
            self._draws(line, f"torch's global generator, in the op {name}")
        elif any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
            self._suspects(line, f"the op {name} draws from a torch.Generator; use self.rng")
        return result

    def _allocated(self, tensor: Tensor, name: str, line: Line) -> Tensor:
        if self._poison and tensor.numel() and not tensor.is_complex():
            view = _poisonable(tensor)
            view.fill_(torch.nan if view.is_floating_point() else torch.iinfo(view.dtype).max)
            self._uninitialised[view.untyped_storage().data_ptr()] = line, name, view
            if len(self._uninitialised) > _MOST_TRACKED:
                del self._uninitialised[next(iter(self._uninitialised))]
        return tensor

    def _check_reads(self, inputs: list[Any], reader: str, at: Line | None) -> None:
        for tensor in (x for x in inputs if isinstance(x, Tensor) and x.layout == torch.strided):
            address = tensor.untyped_storage().data_ptr()
            if address in self._uninitialised and _holds_poison(_poisonable(tensor)):
                line, name, _ = self._uninitialised.pop(address)
                to = f"the op {reader} at line {at.number}" if at else "what a hook returns"
                cause = f"the op {name} gives uninitialised memory, which reaches {to}"
                self._suspects(line, cause)


def _generator_states() -> list[bytes]:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_gpus)]


def _poisonable(tensor: Tensor) -> Tensor:
    """A view whose dtype has a value to spare."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor


def _holds_poison(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return bool((tensor == torch.iinfo(tensor.dtype).max).any())
