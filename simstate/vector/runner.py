"""Runs an env's episodes, as CUDA graphs where it can, and shows each step to its observers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

import gymnasium as gym
import torch

from simstate.compute.streams import CudaGraph, is_capturing, warp_scope
from simstate.scene.simulation import Simulation
from simstate.scene.snapshot import Snapshot
from simstate.scene.state import State
from simstate.vector.arguments import ResetRequest
from simstate.vector.attributes import AttributeWatcher
from simstate.vector.capture import Replay, capture_step
from simstate.vector.episodes import Episodes
from simstate.vector.fault_reports import FaultReporter
from simstate.vector.results import Transition
from simstate.vector.spaces import infer_space
from simstate.vector.task import Task
from simstate.vector.task_code import TaskCode

T = TypeVar("T")


@dataclass(frozen=True)
class TaskSpec:
    """What an env was made from: a task, with its id and options if the registry made it."""

    task_class: type[Task]
    id: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


class Observer(Protocol):
    """Sees every step of an env, whichever wrapper or graph it comes through.

    `before_step` and `after_step` may be captured in a CUDA graph, whose replays run no Python. So
    they only copy on the device, and keep nothing. All else belongs in `drain`.
    """

    def before_step(self) -> Any:
        """Return copies of what is needed of the state and the actions before a step."""

    def after_step(self, before: Any, transition: Transition) -> Any:
        """Return the step's sample: copies of all that is needed, within tuples and dicts."""

    def drain(self, samples: Sequence[Any]) -> None:
        """Take the samples of the steps just taken, in order. It may keep them."""


class Watcher(Protocol):
    """Shows an env to a person, who may hold it up. No graph holds any of its work.

    So unlike an `Observer` it comes and goes without a capture, and sees a replayed rollout only at
    its end. All but `before_step` run with the scene's lock held.
    """

    @property
    def wants_every_step(self) -> bool:
        """Whether a rollout should now run step by step, and not as its graph."""

    def before_step(self) -> None:
        """Return when the next step may be taken."""

    def select(self, transition: Transition) -> Any:
        """Return what `after_steps` needs of a step's results, without any work on the device."""

    def after_steps(self, results: Sequence[Any], is_replay: bool) -> None:
        """Take what `select` gave for the steps just taken. A replay overwrites the last one's."""

    def show(self, was_written: bool) -> None:
        """Show the present state: at once, unless it `was_written` by a reset or a restore."""

    def close(self) -> None:
        """Stop showing the env."""


@dataclass
class RolloutTrace:
    """What the capture of a rollout learns besides its graph.

    Attributes:
        samples: For each step, every observer's sample, which each replay fills anew.
        results: For each step, what the watcher selected of it, which each replay fills anew.
        assumptions: What each function that was given to `Runner.assume` returned.
    """

    samples: list[list[Any]] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    assumptions: dict[Callable[[], list[Any]], list[Any]] = field(default_factory=dict)

    def still_holds(self) -> bool:
        """Tell whether every assumed object is still the one that the graph was captured with."""
        pairs = self.assumptions.items()
        return all(list(map(id, read())) == list(map(id, objects)) for read, objects in pairs)


_in_rollout: ContextVar["Runner | None"] = ContextVar("the runner of a rollout", default=None)


@contextmanager
def hook_settings(device: torch.device) -> Iterator[None]:
    """Have hooks ignore the caller's grad mode and autocast, as a graph does.

    Their own Warp kernels run in order with the rest.
    """
    with torch.no_grad(), torch.autocast(device.type, enabled=False), warp_scope(device):
        yield


def drain(observers: Sequence[Observer], steps: Sequence[Sequence[Any]]) -> None:
    """Give each observer its sample of every step, even if another observer raises."""
    with ExitStack() as calls:
        for i, observer in reversed(list(enumerate(observers))):
            calls.callback(observer.drain, [samples[i] for samples in steps])


class Runner:
    """The insides of an env. It learns the observation space and captures the step when it is made.

    Attributes:
        observers: Those who see each step. Add and remove them between steps.
        watcher: The viewer, if there is one.
    """

    def __init__(
        self,
        spec: TaskSpec,
        task: Task,
        simulation: Simulation,
        episodes: Episodes,
        reporter: FaultReporter,
        graph: bool | None,
        compiles: bool,
    ) -> None:
        self.spec = spec
        self.simulation = simulation
        self.episodes = episodes
        self.reporter = reporter
        self.observers: list[Observer] = []
        self.watcher: Watcher | None = None
        self._device = device = simulation.device
        self._trace: RolloutTrace | None = None  # while a rollout is being captured
        self._step_for_graph = partial(episodes.step, will_be_copied=True)
        self._step: Replay[Transition] | None = None
        self._resume: Replay[Any] | None = None
        self._has_resumed = False
        self._overflows = simulation.engine.overflows
        self._room = self._overflows.capacities
        with AttributeWatcher(task).over_hooks(), episodes.rehearsal() as observation:
            self.observation_space = infer_space(observation)
            episodes.run_hooks()
            # A helper of the task's has by now made what it makes on first use.
            self.attributes = AttributeWatcher(task)
            with self.attributes.over_hooks():
                episodes.run_hooks()
            self.attributes.check_values()
            if compiles:
                episodes.fuse_hooks()
            if device.type == "cuda" and (graph is None or graph):
                code = TaskCode(type(task))
                self._step = capture_step(self._step_for_graph, device, code, required=bool(graph))
        reporter.forget()
        self._serve_observe(task)

    @property
    def has_graph(self) -> bool:
        """Whether a step replays as one CUDA graph."""
        return self._step is not None

    @property
    def is_capturing_rollout(self) -> bool:
        """Whether steps now go into a rollout's graph, and do not run."""
        return self._trace is not None

    @property
    def is_in_rollout(self) -> bool:
        """Whether a rollout's function is running, whose faults are polled once it has returned."""
        return _in_rollout.get() is self

    @cached_property
    def state(self) -> State:
        """The state of the scene and of its episodes."""
        name = self.spec.task_class.__name__
        provenance = replace(self.simulation.provenance, task_class=name, task_id=self.spec.id)
        return self.simulation.make_state(self.episodes.parts(), provenance)

    def check_usable(self, method: str) -> None:
        """Raise if the env's `method` cannot run now."""
        if self.simulation.stepper.is_closed:
            raise gym.error.ClosedEnvironmentError(f"{method}() was called on a closed env")
        if self.simulation.context.scope is not None:
            raise RuntimeError(
                f"{method}() cannot run inside scene.only(); to reset some envs, pass "
                "options={'reset_mask': mask}, and to restore some, mask="
            )
        if method != "step":
            self.refuse_in_rollout(f"{method}()")
        elif _in_rollout.get() is not self:
            self.refuse_in_rollout("a step of another env")

    def refuse_in_rollout(self, what: str, advice: str = "call it outside") -> None:
        """Raise inside a rollout's function, on any device, for work that a replay would skip."""
        if _in_rollout.get() is not None:
            raise RuntimeError(
                f"{what} cannot be part of a function given to env.capture; {advice}"
            )

    def assume(self, read: Callable[[], list[Any]]) -> None:
        """Have a rollout that is being captured start anew once `read` gives other objects."""
        if self._trace is not None:
            self._trace.assumptions.setdefault(read, read())

    def reset(self, request: ResetRequest) -> Any:
        """Start episodes as asked, and return every env's observation."""
        return self.run(lambda: self.episodes.reset(request))

    def step(self, actions: Any) -> Transition:
        """Take a step that the observers see. The caller checks `actions`, and polls for faults."""
        if self._trace is None and is_capturing(self._device):
            raise RuntimeError(
                "step() was called inside a CUDA graph of your own, whose replays would report no "
                "fault and reach no Recorder; capture that code with env.capture(function)"
            )
        self.episodes.actions.write(actions)
        if not self.observers:
            return self.step_unobserved()
        before = [(observer, observer.before_step()) for observer in self.observers]
        transition = self.step_unobserved()
        samples = [observer.after_step(copies, transition) for observer, copies in before]
        if self._trace is None:
            drain([observer for observer, _ in before], [samples])
        else:
            self._trace.samples.append(samples)
        return transition

    def show_step(self, transition: Transition) -> None:
        """Give the watcher a step's results, or keep them for it in the rollout being captured."""
        if self.watcher is not None:
            results = self.watcher.select(transition)
            if self._trace is None:
                self.watcher.after_steps([results], is_replay=False)
            else:
                self._trace.results.append(results)

    def show_state(self, was_written: bool) -> None:
        """Have the watcher show the present state, which is new if it `was_written`."""
        if self.watcher is not None:
            self.watcher.show(was_written)

    def step_unobserved(self) -> Transition:
        """Take a step with the actions of the last one, which no observer sees."""
        if self._trace is not None:  # one graph cannot launch another, so its work is repeated
            return self.run(self.episodes.step)
        self._follow_growth()
        return self.run(self.episodes.step, self._step)

    def resume(self) -> Any:
        """Return the observation after a restore.

        It gets a graph only once it recurs, because each capture launches two kernels on another
        stream, and the tenth of those slows the process's physics down.
        """
        self._follow_growth()
        observation = self.run(self.episodes.resume, self._resume)
        if self.has_graph and self._has_resumed and self._resume is None:
            self._resume = self._capture(self.episodes.resume)
        self._has_resumed = True
        return observation

    def run(self, work: Callable[[], T], replay: Replay[T] | None = None) -> T:
        """Do `work`, which runs hooks, or else `replay` its graph."""
        self.attributes.check_values()
        if replay is not None:
            result = replay()
        else:
            with hook_settings(self._device), self.attributes.over_hooks():
                result = work()
        self.simulation.stepper.update_shared_buffers()
        return result

    @contextmanager
    def undone(self) -> Iterator[Snapshot]:
        """Yield a snapshot of the envs, and put them back to it when the block ends or raises."""
        before = self.state.snapshot()
        try:
            yield before
        finally:
            self.state.restore(before, None, None)
            self.episodes.follow_state()
            self.simulation.stepper.update_shared_buffers()

    @contextmanager
    def rollout(self, trace: RolloutTrace | None = None) -> Iterator[None]:
        """Run a rollout's function inside the block, with a `trace` if it is being captured."""
        token = _in_rollout.set(self)
        self._trace = trace
        try:
            yield
        finally:
            self._trace = None
            _in_rollout.reset(token)

    def close(self) -> None:
        """Let go of the graphs, and of all else that holds the engine's arrays."""
        self._step = self._resume = None
        self.episodes.close()
        vars(self).pop("state", None)

    def _serve_observe(self, task: Task) -> None:
        """Make `task.observe()`, called from outside a hook, give the env's observation."""
        own = task.observe
        context = self.simulation.context

        def observe() -> Any:
            with context.lock:
                if context.hook is not None:
                    return own()
                with hook_settings(self._device):
                    return self.episodes.observe()

        vars(task)["observe"] = observe

    def _follow_growth(self) -> None:
        """Capture the step again if the engine has grown, which replaces its arrays."""
        if self._room is not self._overflows.capacities:
            if self.has_graph:
                self._resume = None
                self._step = self._capture(self._step_for_graph)
            self._room = self._overflows.capacities

    def _capture(self, work: Callable[[], T]) -> Replay[T]:
        with torch.inference_mode(False), hook_settings(self._device):
            return Replay(CudaGraph(self._device, work))
