"""Captures a user's function that steps an env, such as a learner's rollout, as one CUDA graph."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from simstate.compute.streams import CudaGraph
from simstate.compute.torch_private import tree_map_only
from simstate.geometry.pose import Pose
from simstate.vector.capture import no_waiting
from simstate.vector.runner import RolloutTrace, Runner, drain
from simstate.vector.task_code import TaskCode

T = TypeVar("T")


class Rollout(Generic[T]):
    """A function that steps an env, as `env.capture` returns it. Each call does its work once.

    The first call runs the function itself, which loads its kernels, and the second captures it.
    That is done again once the engine has grown, or the observers, the grad mode or a wrapper's
    settings have changed. While a viewer slows the env down or pauses it, a function that
    `is_watched` runs itself too, and its graph waits.
    """

    def __init__(
        self,
        runner: Runner,
        function: Callable[[], T],
        check: Callable[[], None],
        is_eager: bool,
        is_watched: bool = False,
    ) -> None:
        self._runner = runner
        self._function = function
        self._check_env = check
        self._is_eager = is_eager
        self._is_watched = is_watched
        self._warm_for: tuple[Any, ...] | None = None
        self._graph: CudaGraph[T] | None = None
        self._trace = RolloutTrace()

    def __call__(self) -> T:
        """Run or replay the function, and return what it returns, with copies of its tensors."""
        runner = self._runner
        simulation = runner.simulation
        with simulation.context.lock:
            self._check_env()
            observers = list(runner.observers)
            modes = (torch.is_inference_mode_enabled(), torch.is_grad_enabled())
            conditions = (simulation.engine.overflows.capacities, observers, modes)
            watcher = runner.watcher if self._is_watched else None
            is_new = self._is_eager or conditions != self._warm_for or not self._trace.still_holds()
            if is_new:
                self.release()
            if is_new or (watcher is not None and watcher.wants_every_step):
                with runner.rollout():
                    result = _copy(self._function())
                self._warm_for = conditions
            else:
                runner.attributes.check_values()
                self._graph = self._graph or self._capture(*modes)
                result = _copy(self._graph.replay())
                drain(observers, _copy(self._trace.samples))
                simulation.stepper.update_shared_buffers()
                if watcher is not None:
                    watcher.after_steps(self._trace.results, is_replay=True)
            runner.reporter.poll()
            simulation.context.refusals.poll()
            return result

    def release(self) -> None:
        """Free the graph and its memory."""
        self._warm_for = None
        self._graph = None
        self._trace = RolloutTrace()

    def _capture(self, is_inference: bool, has_grad: bool) -> CudaGraph[T]:
        self._trace = RolloutTrace()

        def work() -> T:
            with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad), no_waiting():
                return self._function()

        try:
            # Torch's own state of a capture must not be made of inference tensors.
            with torch.inference_mode(False), self._runner.rollout(self._trace):
                return CudaGraph(self._runner.simulation.device, work)
        except RuntimeError as error:
            problem = TaskCode().locate(error)
            raise RuntimeError(
                f"the function cannot be captured as a CUDA graph: {problem}"
            ) from error


def _copy(tree: T) -> T:
    """Copy the tensors within tuples, lists and dicts, which the next replay overwrites."""
    return tree_map_only(object, _copy_leaf, tree)


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Pose):
        return Pose.from_raw(leaf.raw_pose.clone())
    if isinstance(leaf, Tensor):
        return leaf.clone()
    if leaf is None or isinstance(leaf, int | float | str):
        return leaf
    raise TypeError(
        f"a function given to env.capture returned a {type(leaf).__name__}, which cannot be "
        "copied before the next call overwrites it; return tensors within tuples, lists and dicts"
    )
