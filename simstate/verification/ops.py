"""Watches every torch op that a task runs, and probes whether it treats the envs alike."""

import inspect
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from simstate.compute.tensors import memory_of, tensors_in
from simstate.compute.torch_private import TorchDispatchMode, tree_map_only
from simstate.vector.task_code import Line, TaskCode

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# These never read the values of their first argument.
_OVERWRITERS = {
    *_ALLOCATORS,
    *("copy_", "fill_", "zero_", "index_put_", "index_copy_", "index_fill_", "masked_fill_"),
    *("scatter_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"),
}
_MOST_TRACKED = 256  # allocations
_MOST_ROWS_ALONE = 41
# The search for task code ends at these packages, since they are the ones that call it.
_HOOK_CALLERS = ("simstate.vector.", "simstate.verification.")


class _Allocation(NamedTuple):
    """Memory that task code has allocated without a value."""

    line: Line
    op_name: str
    tensor: Tensor  # holding it keeps its address from being used again


class OpWatcher(TorchDispatchMode):
    """A watcher of the torch ops that task code runs, which finds those that may not repeat.

    Args:
        code: What counts as task code.
        on_draw: What to call with a line, and the global generator that it drew from.
        on_suspect: What to call with a line, and any other cause for suspecting it.
        num_envs: The size of the batch.
        poison: Whether to fill uninitialised memory with a telltale value, and see who reads it.

    Attributes:
        probing: Whether it now tests ops with a `Probe`.
        positions: The lines that number the envs with `arange`.
    """

    def __init__(
        self,
        code: TaskCode,
        on_draw: Callable[[Line, str], None],
        on_suspect: Callable[[Line, str], None],
        num_envs: int,
        poison: bool,
    ) -> None:
        super().__init__()
        self._code = code
        self._on_draw = on_draw
        self._on_suspect = on_suspect
        self._poison = poison
        self._num_envs = num_envs
        self.probing = False
        self.positions: set[Line] = set()
        self._calls: Counter[tuple[Line, Any]] = Counter()
        self._uninitialised: dict[int, _Allocation] = {}  # by address

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        line, is_direct = self._caller(inspect.currentframe())
        if line is not None and torch.Tag.nondeterministic_seeded in op.tags:
            return self._draw(op, args, kwargs, line)
        if self._uninitialised and not op.is_view:
            positional = args[1:] if name in _OVERWRITERS else args
            keywords = [x for key, x in kwargs.items() if key != "out"]
            self._check_reads(tensors_in((positional, keywords)), name, line)
        if line is None or not is_direct:
            return op(*args, **kwargs)
        if name in _ALLOCATORS:
            return self._allocated(op(*args, **kwargs), name, line)
        if name == "arange" and self._num_envs in args:
            self.positions.add(line)
        if self.probing:
            self._calls[line, op] += 1
            is_due = self._calls[line, op].bit_count() == 1  # at calls 1, 2, 4, 8 and so on
            if is_due and (flaw := Probe(op, args, kwargs, self._num_envs).find_flaw()):
                self._on_suspect(line, f"the op {name} {flaw}")
        return op(*args, **kwargs)

    def _caller(self, frame: FrameType | None) -> tuple[Line | None, bool]:
        """Return the innermost line of task code, and whether it ran the op without simstate."""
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
        """Run an op that can draw, and report it if it does. Some, like attention, rarely do."""
        name = op.overloadpacket.__name__
        before = _generator_states()
        result = op(*args, **kwargs)
        if _generator_states() != before:
            self._on_draw(line, f"torch's global generator, in the op {name}")
        elif any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values())):
            self._on_suspect(line, f"the op {name} draws from a torch.Generator; use self.rng")
        return result

    def _allocated(self, tensor: Tensor, name: str, line: Line) -> Tensor:
        """Poison and track a tensor that an op has just allocated, if that is asked for."""
        if self._poison and tensor.numel() and not tensor.is_complex():
            view = _poisonable(tensor)
            view.fill_(torch.nan if view.is_floating_point() else torch.iinfo(view.dtype).max)
            self._uninitialised[memory_of(view)] = _Allocation(line, name, view)
            if len(self._uninitialised) > _MOST_TRACKED:
                del self._uninitialised[next(iter(self._uninitialised))]
        return tensor

    def _check_reads(self, inputs: list[Tensor], reader: str, at: Line | None) -> None:
        """Report the allocation of each input of the op `reader` that still holds poison."""
        for tensor in (x for x in inputs if x.layout == torch.strided):
            address = memory_of(tensor)
            if address in self._uninitialised and _holds_poison(_poisonable(tensor)):
                line, name, _ = self._uninitialised.pop(address)
                to = f"the op {reader} at line {at.number}" if at else "what a hook returns"
                cause = f"the op {name} gives uninitialised memory, which reaches {to}"
                self._on_suspect(line, cause)


def _generator_states() -> list[bytes]:
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), *on_gpus)]


def _poisonable(tensor: Tensor) -> Tensor:
    """Return a view of a tensor whose dtype has a value to spare, which bool has not."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor


def _holds_poison(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return bool((tensor == torch.iinfo(tensor.dtype).max).any())


class Probe:
    """A test of one call of an op, which runs it again on copies to see if it treats rows alike.

    A tensor's first axis of size `num_envs` is taken to be that of the envs.
    """

    def __init__(self, op: Any, args: Any, kwargs: Any, num_envs: int) -> None:
        self._op = op
        self._arguments = (args, kwargs)
        self._num_envs = num_envs

    def find_flaw(self) -> str | None:
        """Say what the op does that could keep an env from repeating, or return `None`."""
        with suppress(RuntimeError, IndexError, ValueError):  # an op may not take what was changed
            results = self._run(lambda x: x)
            if not all(map(_same, results, self._run(lambda x: x))):
                return "gives other bits when it is run twice"
            inputs = tensors_in(self._arguments)
            if all(self._axis(x) is None for x in inputs):
                return None
            if any(self._mixes(results, row) for row in (1, self._num_envs - 1)):
                return "mixes the rows of different envs"
            rows = range(min(self._num_envs, _MOST_ROWS_ALONE))
            has_no_indices = all(x.is_floating_point() for x in inputs)
            if has_no_indices and any(self._differs_alone(results, row) for row in rows):
                return "gives a row other bits in a batch of another size"
        return None

    def _mixes(self, results: list[Tensor], row: int) -> bool:
        """Return whether making every env a copy of one changes its result, or a result for all."""
        copies = self._run(lambda x: self._row(x, row).expand_as(x))
        return any(
            not _same(self._row(old, row), self._row(new, row))
            for old, new in zip(results, copies, strict=False)
            if old.shape == new.shape and not self._is_folded(old)
        )

    def _differs_alone(self, results: list[Tensor], row: int) -> bool:
        """Return whether an env gets another result in a batch of one."""
        rows = [self._row(result, row) for result in results]
        pairs = zip(rows, self._run(lambda x: self._row(x, row)), strict=False)
        return any(old.shape == new.shape and not _same(old, new) for old, new in pairs)

    def _run(self, change: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Run the op on a changed copy of each tensor, and return its results."""
        args, kwargs = tree_map_only(Tensor, lambda x: change(x).clone(), self._arguments)
        return tensors_in(self._op(*args, **kwargs))

    def _axis(self, tensor: Tensor) -> int | None:
        return tensor.shape.index(self._num_envs) if self._num_envs in tensor.shape else None

    def _row(self, tensor: Tensor, row: int) -> Tensor:
        """Return one env's part of a tensor, or all of one that has no axis of envs."""
        axis = self._axis(tensor)
        return tensor if axis is None else tensor.narrow(axis, row, 1)

    def _is_folded(self, tensor: Tensor) -> bool:
        """Return whether the envs share an axis with something else, as after a reshape."""
        return self._axis(tensor) is None and any(x % self._num_envs == 0 for x in tensor.shape)


def _same(a: Tensor, b: Tensor) -> bool:
    """Return whether two tensors are equal, with NaN equal to NaN."""
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
