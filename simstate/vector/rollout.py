"""Captures a user's function that steps an env, such as a learner's rollout, as one CUDA graph."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from simstate.compute.streams import CudaGraph
from simstate.compute.torch_private import tree_map_only
from simstate.vector.capture import no_waiting
from simstate.vector.runner import Runner, drain
from simstate.vector.task_code import TaskCode

T = TypeVar("T")


class Rollout(Generic[T]):
    """A function that steps an env, as `env.capture` returns it. Each call does its work once.

    The first call runs the function itself, which loads its kernels, and the second captures it.
    That is done again once the engine has grown or the observers have changed.
    """

    def __init__(
        self, runner: Runner, function: Callable[[], T], check: Callable[[], None], is_eager: bool
    ) -> None:
        self._runner = runner
        self._function = function
        self._check_env = check
        self._is_eager = is_eager
        self._warm_for: tuple[Any, ...] | None = None
        self._graph: CudaGraph[T] | None = None
        self._samples: list[list[Any]] = []  # for each step, what each observer copies

    def __call__(self) -> T:
        """Run or replay the function, and return what it returns, with copies of its tensors."""
        runner = self._runner
        simulation = runner.simulation
        with simulation.context.lock:
            self._check_env()
            observers = list(runner.observers)
            conditions = (simulation.engine.overflows.capacities, observers)
            if self._is_eager or conditions != self._warm_for:
                self._graph = None
                with runner.rollout():
                    result = self._function()
                self._warm_for = conditions
                return _copy(result)
            runner.attributes.check_values()
            self._graph = self._graph or self._capture()
            result = _copy(self._graph.replay())
            simulation.stepper.update_shared_buffers()
            drain(observers, _copy(self._samples))
            runner.reporter.poll()
            simulation.context.refusals.poll()
            return result

    def _capture(self) -> CudaGraph[T]:
        is_inference = torch.is_inference_mode_enabled()
        has_grad = torch.is_grad_enabled()
        self._samples = []

        def work() -> T:
            with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad), no_waiting():
                return self._function()

        try:
            # Torch's own state of a capture must not be made of inference tensors.
            with torch.inference_mode(False), self._runner.rollout(self._samples):
                return CudaGraph(self._runner.simulation.device, work)
        except RuntimeError as error:
            problem = TaskCode().locate(error)
            raise RuntimeError(
                f"the function cannot be captured as a CUDA graph: {problem}"
            ) from error


def _copy(tree: T) -> T:
    return tree_map_only(Tensor, torch.clone, tree)
