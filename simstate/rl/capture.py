"""Captures a function that steps an adapter, whose own state is carried from replay to replay."""

import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from simstate.rl.batch import Batch, Statistics
from simstate.vector.results import map_tensors

T = TypeVar("T")


def capture_batch(batch: Batch, function: Callable[[], T]) -> Callable[[], T]:
    """Make one CUDA graph of `function`, unless a wrapper of the env may keep state in Python."""
    env: Any = batch.env
    while env is not batch.core:
        if not vars(type(env)).get("capturable"):  # a subclass must say so itself
            if batch.core.graph:
                warnings.warn(
                    f"the rollout is no CUDA graph, and so slower, because the wrapper "
                    f"{type(env).__name__} may keep state in Python. If it keeps none, give its "
                    "class the attribute capturable = True",
                    stacklevel=3,
                )
            return function
        env = env.env
    return _BatchRollout(batch, function)


class _BatchRollout(Generic[T]):
    """A rollout of a batch. A graph reads fixed tensors, which get the batch's state at each call.

    So the batch can be stepped, reset or restored between two calls.
    """

    def __init__(self, batch: Batch, function: Callable[[], T]) -> None:
        self._batch = batch
        self._function = function
        self._inputs: tuple[Any, Statistics, Tensor] | None = None
        self._rollout = batch.core.capture(self._work)

    def __call__(self) -> T:
        batch = self._batch
        if self._inputs is not None:
            _overwrite(self._inputs, batch.carried)
        result, carried, endings = self._rollout()
        batch.carried = carried
        if self._inputs is None:  # by now the running sums have all their names
            with torch.inference_mode(False):
                self._inputs = map_tensors(torch.clone, carried)
        if endings is not None and batch.listener is not None:
            batch.listener(*endings)
        return result

    def _work(self) -> tuple[T, Any, Any]:
        """Run the function, and return its result, the batch's state and its steps' statistics."""
        batch = self._batch
        listener = batch.listener
        steps: list[tuple[Tensor, Statistics]] = []
        if self._inputs is not None:
            batch.carried = self._inputs
        batch.listener = lambda done, episode: steps.append((done, episode))
        batch.is_in_rollout = True
        try:
            result = self._function()
        except BaseException:
            if self._inputs is not None and batch.core.runner.is_capturing_rollout:
                batch.carried = self._inputs  # no step has really run
            raise
        finally:
            batch.listener = listener
            batch.is_in_rollout = False
        if not steps:
            return result, batch.carried, None
        dones, episodes = zip(*steps, strict=True)
        stacked = {name: torch.stack([each[name] for each in episodes]) for name in episodes[0]}
        return result, batch.carried, (torch.stack(dones), stacked)


def _overwrite(target: Any, source: Any) -> None:
    """Copy tensors within tuples and dicts. A running sum that has not started yet is zero."""
    if source is None:
        target.zero_()
    elif isinstance(target, Tensor):
        target.copy_(source)
    elif isinstance(target, tuple):
        for pair in zip(target, source, strict=True):
            _overwrite(*pair)
    else:
        for key, item in target.items():
            _overwrite(item, source.get(key))
