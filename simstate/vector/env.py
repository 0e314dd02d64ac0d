"""The native vector env."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import Any, cast

import gymnasium as gym
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from simstate.compute.options import DeviceLike, positive_number, resolve_backend, whole_number
from simstate.compute.streams import CudaGraph, warp_scope
from simstate.engines.choice import resolve_engine
from simstate.engines.guarantee import Guarantee
from simstate.random.generator import Random
from simstate.scene.builder import SceneBuilder
from simstate.vector import spaces
from simstate.vector.capture import capture_step
from simstate.vector.episodes import Episodes
from simstate.vector.reset_request import parse_reset
from simstate.vector.results import Info, Transition, map_tensors
from simstate.vector.task import Task


class _Default(Enum):
    OF_THE_TASK = "the task's"


class TaskVectorEnv(VectorEnv[Any, Any, Tensor], gym.Env[Any, Any]):  # type: ignore[misc]
    """A batch of one task's envs, with torch tensors on `device`.

    It is also an `Env`, because `gym.make` returns nothing else. Keywords that are not named here
    go to the task's constructor.
    """

    def __init__(
        self,
        task_class: type[Task],
        /,
        num_envs: int,
        *,
        device: DeviceLike = None,
        backend: str | None = None,
        engine: str | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        episode_length: int | _Default | None = _Default.OF_THE_TASK,
        stagger: bool = False,
        env_offset: int = 0,
        guarantee: Guarantee | str | None = None,
        graph: bool | None = None,
        nconmax: int | None = None,
        njmax: int | None = None,
        **task_options: Any,
    ) -> None:
        self.num_envs = whole_number("num_envs", num_envs)
        engine, self.device = resolve_engine(engine, device)
        backend = resolve_backend(backend)
        self._autoreset_mode = _resolve_mode(autoreset_mode)
        self.metadata = {"autoreset_mode": self.autoreset_mode, "render_modes": []}
        self._graph: CudaGraph[Transition] | None = None
        if graph and self.device.type != "cuda":
            raise ValueError("graph=True needs a CUDA device; leave graph out to run on a CPU")

        with torch.inference_mode(False), self._running():
            rng = Random(
                0, self.num_envs, device=self.device, backend=backend, env_offset=env_offset
            )
            self.task = task = task_class(**task_options)
            task.device, task.num_envs = self.device, self.num_envs
            builder = _describe(task)
            self._episode_length = _resolve_length(episode_length, task, stagger)
            self.single_action_space = copy.deepcopy(spaces.action_space_of(task))
            self.scene = builder.build(
                self.num_envs,
                device=self.device,
                backend=backend,
                engine=engine,
                guarantee=guarantee,
                nconmax=task.nconmax if nconmax is None else nconmax,
                njmax=task.njmax if njmax is None else njmax,
            )
            task._rng, task._scene = rng, self.scene  # the second freezes the task
            self._episodes = Episodes(task, self.autoreset_mode, self.episode_length, stagger)
            self._rehearse(graph)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self._started = False
        super().reset(seed=cast(int, rng.seed))  # so `np_random_seed` reads it back too

    @property
    def autoreset_mode(self) -> AutoresetMode:
        return self._autoreset_mode

    @property
    def episode_length(self) -> int | None:
        return self._episode_length

    @property
    def episode(self) -> Tensor:
        """A copy of each env's episode number: -1 before its first reset."""
        return self.task.episode

    @property
    def episode_step(self) -> Tensor:
        return self.task.episode_step

    @property
    def graph(self) -> bool:
        """Whether a step replays as one CUDA graph."""
        return self._graph is not None

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        """With a seed, starts episode 0; without one, the next episode.

        With a list, env `i` is global id 0 of `seed[i]`, as a single env would be. The option
        `reset_mask` confines the reset to some envs, and `episode` names the episode to start.
        """
        self._check_usable("reset")
        offset = self.task.rng._cursor.env_offset
        request = parse_reset(seed, options, self.num_envs, offset, self.device)
        if not self._started and not request.mask.all():
            raise gym.error.ResetNeeded("the first reset must cover every env; omit reset_mask")
        with self._running():
            observation = self._episodes.reset(request)
            self.scene._context.update_shared_buffers()
        if isinstance(seed, int):
            super().reset(seed=seed)
        self._started = True
        return observation, {}

    def step(self, actions: Any) -> Transition:  # type: ignore[override]
        self._check_usable("step")
        if not self._started:
            raise gym.error.ResetNeeded("call reset() before the first step()")
        actions = spaces.check_actions(actions, self._actions.shape, self._actions.dtype)
        self._actions.copy_(actions)
        if self._graph is not None:
            transition = map_tensors(torch.clone, self._graph.replay())
        else:
            with self._running():
                transition = self._episodes.step(self._actions)
        self.scene._context.update_shared_buffers()
        return transition

    def close_extras(self, **kwargs: Any) -> None:
        self.scene.close()
        self._graph = None

    def _rehearse(self, graph: bool | None) -> None:
        """Learns the observation space and captures the step, in a throwaway episode."""
        self._actions = spaces.make_action_buffer(
            self.single_action_space, self.num_envs, self.device
        )
        with self._episodes.rehearsal() as observation:
            self.single_observation_space = spaces.infer_space(observation)
            if self.device.type == "cuda" and (graph is None or graph):
                self._graph = capture_step(
                    lambda: self._episodes.step(self._actions), self.device, required=bool(graph)
                )

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Hooks ignore the caller's grad mode and autocast, as a graph does.

        Their own Warp kernels run in order with the rest.
        """
        full_precision = torch.autocast(self.device.type, enabled=False)
        with torch.no_grad(), full_precision, warp_scope(self.device):
            yield

    def _check_usable(self, method: str) -> None:
        if self.closed or self.scene._open_engine is None:
            raise gym.error.ClosedEnvironmentError(f"{method}() was called on a closed env")
        if self.scene._context.scope is not None:
            raise RuntimeError(
                f"{method}() acts on every env, so it cannot run inside scene.only(); "
                "to reset some envs, pass options={'reset_mask': mask}"
            )


def _describe(task: Task) -> SceneBuilder:
    """Runs the build hook, which may set the timestep on the task or on the builder."""
    timestep = task.timestep
    builder = SceneBuilder(timestep=timestep)
    builder._device = task.device
    task.build(builder)
    if task.timestep != timestep:
        builder.option.timestep = positive_number("timestep", task.timestep)
    task.timestep = builder.option.timestep
    whole_number("substeps", task.substeps)
    return builder


def _resolve_mode(mode: AutoresetMode | str) -> AutoresetMode:
    try:
        return AutoresetMode(mode)
    except ValueError:
        choices = ", ".join(repr(choice.value) for choice in AutoresetMode)
        raise ValueError(
            f"autoreset_mode must be a gymnasium.vector.AutoresetMode or one of {choices}, "
            f"got {mode!r}"
        ) from None


def _resolve_length(length: int | _Default | None, task: Task, stagger: bool) -> int | None:
    length = task.episode_length if length is _Default.OF_THE_TASK else length
    if length is None and stagger:
        raise ValueError("stagger shortens the first episodes, so it needs an episode_length")
    return None if length is None else whole_number("episode_length", length)
