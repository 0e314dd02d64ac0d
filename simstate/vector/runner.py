"""Runs an env's episodes: as CUDA graphs where it can, and otherwise eagerly."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch

from simstate.compute.copies import Copier
from simstate.compute.streams import CudaGraph, warp_scope
from simstate.vector.arguments import ResetRequest
from simstate.vector.attributes import Watch
from simstate.vector.capture import capture_step
from simstate.vector.episodes import Episodes
from simstate.vector.results import Transition, map_tensors
from simstate.vector.spaces import infer_space
from simstate.vector.task import Task
from simstate.vector.task_code import TaskCode

T = TypeVar("T")


@contextmanager
def hook_settings(device: torch.device) -> Iterator[None]:
    """Hooks ignore the caller's grad mode and autocast, as a graph does.

    Their own Warp kernels run in order with the rest.
    """
    with torch.no_grad(), torch.autocast(device.type, enabled=False), warp_scope(device):
        yield


class _Replay(Generic[T]):
    """Replays a graph, and gives copies of its results, which the next replay overwrites."""

    def __init__(self, graph: CudaGraph[T]) -> None:
        self._graph = graph
        tensors = list[torch.Tensor]()
        map_tensors(tensors.append, graph.result)
        self._copy = Copier(tensors)

    def __call__(self) -> T:
        result = self._graph.replay()
        copies = iter(self._copy())
        return map_tensors(lambda _: next(copies), result)


class Runner:
    """Learns the observation space and captures the step in a throwaway episode."""

    def __init__(self, task: Task, episodes: Episodes, graph: bool | None) -> None:
        self._episodes = episodes
        self._context = task.scene._context
        device = task.device
        self._step: _Replay[Transition] | None = None
        self._resume: _Replay[Any] | None = None
        self._has_resumed = False
        self._overflows = task.scene._engine.overflows
        self._room = self._overflows.room
        with Watch(task).over_hooks(), episodes.rehearsal() as observation:
            self.observation_space = infer_space(observation)
            episodes.run_hooks()
            self._watch = Watch(task)  # now that a helper has made what it makes on first use
            with self._watch.over_hooks():
                episodes.run_hooks()
            self._watch.check_values()
            if device.type == "cuda" and (graph is None or graph):
                code = TaskCode(type(task))
                captured = capture_step(episodes.step, device, code, required=bool(graph))
                self._step = None if captured is None else _Replay(captured)

    @property
    def has_graph(self) -> bool:
        return self._step is not None

    def reset(self, request: ResetRequest) -> Any:
        return self._run(lambda: self._episodes.reset(request), None)

    def step(self) -> Transition:
        self._follow_growth()
        return self._run(self._episodes.step, self._step)

    def resume(self) -> Any:
        """Gets a graph only once it recurs, because a few captures slow a whole process down."""
        self._follow_growth()
        observation = self._run(self._episodes.resume, self._resume)
        if self.has_graph and self._has_resumed and self._resume is None:
            self._resume = self._capture(self._episodes.resume)
        self._has_resumed = True
        return observation

    def serve_observe(self, task: Task) -> None:
        """Makes `task.observe()`, called from outside a hook, give the env's observation."""
        own = task.observe

        def observe() -> Any:
            with self._context.lock:
                if self._context.hook is not None:
                    return own()
                with hook_settings(task.device):
                    return self._episodes.observe()

        vars(task)["observe"] = observe

    def close(self) -> None:
        self._step = self._resume = None
        self._episodes.close()

    def _follow_growth(self) -> None:
        """A graph holds the addresses of the engine's arrays, which growing replaces."""
        if self._room is not self._overflows.room:
            if self.has_graph:
                self._step = self._capture(self._episodes.step)
                self._resume = None
            self._room = self._overflows.room

    def _capture(self, work: Callable[[], T]) -> _Replay[T]:
        with torch.inference_mode(False), hook_settings(self._context.device):
            return _Replay(CudaGraph(self._context.device, work))

    def _run(self, work: Callable[[], T], replay: _Replay[T] | None) -> T:
        self._watch.check_values()
        if replay is not None:
            result = replay()
        else:
            with hook_settings(self._context.device), self._watch.over_hooks():
                result = work()
        self._context.update_shared_buffers()
        return result
