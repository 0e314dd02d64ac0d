"""The native vector env."""

import copy
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol, cast

import gymnasium as gym
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from simstate.compute.memory import making_room
from simstate.compute.options import (
    DeviceLike,
    one_of,
    resolve_backend,
    whole_number,
)
from simstate.engines.choice import resolve_engine
from simstate.engines.guarantee import Guarantee
from simstate.random.generator import Random
from simstate.rendering.renderer import Frames
from simstate.scene.snapshot import Snapshot
from simstate.scene.state import State
from simstate.vector import spaces
from simstate.vector.arguments import (
    RENDER_MODES,
    Default,
    parse_reset,
    refuse_own_on_fault,
    resolve_length,
    resolve_mode,
    resolve_render_mode,
)
from simstate.vector.attributes import freeze
from simstate.vector.episodes import Episodes
from simstate.vector.fault_reports import FaultReporter
from simstate.vector.frames import FrameLists
from simstate.vector.results import Info, Transition
from simstate.vector.runner import Runner, hook_settings
from simstate.vector.task import Task, describe
from simstate.vector.wrapping import refuse_numpy_wrappers

_DRAWN_AT_ONCE = 64  # the most envs whose pictures `render` draws before they are asked for
_RNG_PARTS = {"snapshot": (), "own": ("env/seed", "env/global_id")}  # that a restore keeps


class Observer(Protocol):
    """Sees every step, whichever wrapper it comes through."""

    def before_step(self) -> None: ...

    def after_step(self, transition: Transition) -> None: ...


class TaskVectorEnv(VectorEnv[Any, Any, Tensor], gym.Env[Any, Any]):  # type: ignore[misc]
    """A batch of one task's envs, with torch tensors on `device`.

    It is also an `Env`, because `gym.make` returns nothing else. Other keywords than those
    named here go to the task's constructor.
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
        episode_length: int | Default | None = Default.OF_THE_TASK,
        stagger: bool = False,
        env_offset: int = 0,
        guarantee: Guarantee | str | None = None,
        graph: bool | None = None,
        nconmax: int | None = None,
        njmax: int | None = None,
        on_fault: str = "warn",
        render_mode: str | None = None,
        **task_options: Any,
    ) -> None:
        self.num_envs = whole_number("num_envs", num_envs)
        engine, self.device = resolve_engine(engine, device)
        backend = resolve_backend(backend)
        self._autoreset_mode = resolve_mode(autoreset_mode)
        self.render_mode = resolve_render_mode(render_mode)
        is_listing = self.render_mode == "rgb_array_list"
        self._frame_lists = FrameLists(self.num_envs) if is_listing else None
        refuse_own_on_fault(task_class)
        self._observers: list[Observer] = []
        self._task_id: str | None = None  # a registry's entry point sets these two
        self._options: dict[str, Any] = {}
        if graph and self.device.type != "cuda":
            raise ValueError("graph=True needs a CUDA device; leave graph out to run on a CPU")

        room = making_room("the task's tensors and a step's scratch", self.num_envs, self.device)
        with torch.inference_mode(False), hook_settings(self.device), room:
            self.task = task = task_class(**task_options)
            task.device = self.device
            task.num_envs = self.num_envs
            builder = describe(task)
            self._episode_length = resolve_length(episode_length, task, stagger)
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
            self._alarm = FaultReporter(
                on_fault, self.scene._engine.overflows, self.num_envs, self.device
            )
            rng = Random(
                0, self.num_envs, device=self.device, backend=backend, env_offset=env_offset
            )
            task._rng = rng
            task._scene = self.scene  # the second freezes the task
            freeze(task)
            self._actions = spaces.make_action_buffer(
                self.single_action_space, self.num_envs, self.device
            )
            timing = self.autoreset_mode, self.episode_length, stagger
            self._episodes = Episodes(task, *timing, self._actions, self._alarm)
            self._runner = Runner(task, self._episodes, graph)
        self._alarm.forget()
        self._runner.serve_observe(task)
        if self.render_mode is not None:
            self.scene._renderer.prepare()
        self.single_observation_space = self._runner.observation_space
        self.metadata = {
            "autoreset_mode": self.autoreset_mode,
            "render_modes": list(RENDER_MODES),
            "render_fps": max(round(1 / task.dt), 1),
        }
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
        return self._runner.has_graph

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        """With a seed, starts episode 0; without one, the next episode.

        With a list, env `i` is global id 0 of `seed[i]`, as a single env would be. The option
        `reset_mask` confines the reset to some envs, and `episode` names the episode to start.
        """
        refuse_numpy_wrappers(sys._getframe(1))
        with self.scene._context.lock:
            self._check_usable("reset")
            offset = self.task.rng._cursor.env_offset
            request = parse_reset(seed, options, self.num_envs, offset, self.device)
            if not self._started and not request.mask.all():
                raise gym.error.ResetNeeded("the first reset must cover every env; omit reset_mask")
            observation = self._runner.reset(request)
            if isinstance(seed, int):
                super().reset(seed=seed)
            self._started = True
            if self._frame_lists is not None:
                self._frame_lists.add(self._frames(), request.mask, request.mask)
            return observation, {}

    def step(self, actions: Any) -> Transition:  # type: ignore[override]
        with self.scene._context.lock:
            self._check_started("step")
            actions = spaces.check_actions(actions, self._actions.shape, self._actions.dtype)
            self._actions.copy_(actions)
            for observer in self._observers:
                observer.before_step()
            transition = self._runner.step()
            for observer in self._observers:
                observer.after_step(transition)
            if self._frame_lists is not None:
                self._frame_lists.add(self._frames(), self.episode_step == 0)
            self._alarm.poll(self.scene._engine.grow)
            self.scene._context.refusals.poll()
            return transition

    def snapshot(self) -> Snapshot:
        """A copy of all that each env's future depends on, on the device."""
        with self.scene._context.lock:
            self._check_started("snapshot")
            return self._state.snapshot()

    def restore(
        self, snapshot: Snapshot, *, mask: Any = None, env_ids: Any = None, rng: str = "snapshot"
    ) -> Any:
        """Writes a snapshot's rows as a setter would, and returns every env's observation.

        `rng="snapshot"` adopts its seeds and global ids, so the future repeats. `"own"` keeps the
        envs', so clones branch. Parameters follow if there is no selector.
        """
        with self.scene._context.lock:
            self._check_usable("restore")
            keep = _RNG_PARTS[one_of("rng", rng, list(_RNG_PARTS))]
            if not self._started and not self.scene._select("restore", mask, env_ids).all():
                raise gym.error.ResetNeeded("call reset() before restoring only some of the envs")
            self._state.restore(snapshot, mask, env_ids, keep)
            self._started = True
            return self._runner.resume()

    def render(self) -> Sequence[Any] | None:  # type: ignore[override]
        """A picture of each env. Those of a large batch are drawn as they are asked for.

        With "rgb_array_list", each env has a list of its pictures since the last call or its reset.
        `scene.render` gives one picture, or a grid, and needs no `render_mode`.
        """
        if self.render_mode is None:
            gym.logger.warn("render() gives None unless the env has render_mode='rgb_array'")
            return None
        frames: Sequence[Any]
        if self._frame_lists is None:
            frames = self._frames()
        else:
            frames = self._frame_lists
            self._frame_lists = FrameLists(self.num_envs)
        return tuple(frames) if len(frames) <= _DRAWN_AT_ONCE else frames

    def close(self, **kwargs: Any) -> None:
        """Also reports the faults of the last steps."""
        if self.scene._context.lock.is_inherited:
            return  # it is the parent's to close
        with self.scene._context.lock:
            super().close(**kwargs)
            self._alarm.poll()

    def close_extras(self, **kwargs: Any) -> None:
        try:
            self.scene.close()
        finally:
            self._runner.close()
            vars(self).pop("_state", None)  # it holds the engine's arrays

    @cached_property
    def _state(self) -> State:
        name = type(self.task).__name__
        provenance = replace(self.scene._provenance, task_class=name, task_id=self._task_id)
        return self.scene._make_state(self._episodes.parts(), provenance)

    def _frames(self) -> Frames:
        return Frames(self.scene._renderer, self.scene._capture(slice(None)))

    def _check_started(self, method: str) -> None:
        self._check_usable(method)
        if not self._started:
            raise gym.error.ResetNeeded(f"call reset() before the first {method}()")

    def _check_usable(self, method: str) -> None:
        if self.closed or self.scene._open_engine is None:
            raise gym.error.ClosedEnvironmentError(f"{method}() was called on a closed env")
        if self.scene._context.scope is not None:
            raise RuntimeError(
                f"{method}() cannot run inside scene.only(); to reset some envs, pass "
                "options={'reset_mask': mask}, and to restore some, mask="
            )
