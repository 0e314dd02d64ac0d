"""The native vector env."""

import copy
import inspect
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any, TypeVar, cast

import gymnasium as gym
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from simstate.compute.memory import explain_out_of_memory
from simstate.compute.options import DeviceLike, flag, one_of, resolve_backend, whole_number
from simstate.engines.choice import resolve_engine
from simstate.engines.guarantee import Guarantee
from simstate.random.counters import Counters
from simstate.random.generator import TaskRandom
from simstate.rendering.frames import FrameLists, Frames
from simstate.scene.motion import ONLY
from simstate.scene.snapshot import Snapshot
from simstate.scene.state import as_snapshot
from simstate.vector.actions import ActionBuffer, action_space_of
from simstate.vector.agents import Agents, agents_of
from simstate.vector.arguments import (
    Default,
    has_own_option,
    installed_render_modes,
    parse_reset,
    refuse_own_on_fault,
    resolve_length,
    resolve_mode,
    resolve_render_mode,
)
from simstate.vector.attributes import freeze
from simstate.vector.episodes import Episodes
from simstate.vector.fault_reports import FaultReporter
from simstate.vector.planning import Planner, RolloutResult
from simstate.vector.reset_options import ResetOptions
from simstate.vector.results import Info, Transition
from simstate.vector.rollout import Rollout
from simstate.vector.runner import Runner, TaskSpec, hook_settings
from simstate.vector.task import Attachment, attach, run_build_hook
from simstate.vector.termination import TimeLimit
from simstate.vector.wrapping import refuse_numpy_wrappers

T = TypeVar("T")

_DRAWN_AT_ONCE = 64  # the most envs whose pictures `render` draws before they are asked for
_RNG_PARTS = {"snapshot": (), "own": ("env/seed", "env/global_id")}  # that a restore keeps


class TaskVectorEnv(VectorEnv[Any, Any, Tensor], gym.Env[Any, Any]):  # type: ignore[misc]
    """A batch of one task's envs, which takes and gives torch tensors on `device`.

    `gym.make_vec(id, num_envs, ...)` returns one, with these keywords. It is also an `Env`, because
    `gym.make` returns nothing else.

    Args:
        num_envs: The number of envs.
        device: A torch device. By default it is a GPU, if there is one.
        backend: "warp" or "torch", for the setters and draws. Both give the same bits.
        engine: "mujoco", the default on a CPU, or "mujoco_warp", the default on a GPU.
        autoreset_mode: When an env whose episode has ended resets itself.
        episode_length: The steps until truncation, or `None`, in place of the task's.
        stagger: Whether each env's first episode has a random shorter limit.
        env_offset: The global id of the first env.
        guarantee: The `Guarantee` to insist on.
        graph: Whether a step must be one CUDA graph, or must not. By default it is if it can be.
        compile: Whether to fuse the torch ops of `act`, `evaluate` and `observe` into few kernels.
        nconmax: Each env's room for contacts at first, in place of the task's.
        njmax: Each env's room for constraint rows at first, in place of the task's.
        on_fault: "warn", "raise" or "ignore".
        render_mode: "human" for the viewer in a browser, "rgb_array", "rgb_array_list" or `None`.
        **task_options: The keywords of the task's constructor.

    Attributes:
        task: The `Task`.
        scene: Its `Scene`.
    """

    def __init__(
        self,
        task_spec: TaskSpec,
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
        compile: bool | None = None,
        nconmax: int | None = None,
        njmax: int | None = None,
        on_fault: str = "warn",
        render_mode: str | None = None,
        **task_options: Any,
    ) -> None:
        self.num_envs = num_envs = whole_number("num_envs", num_envs)
        engine, self.device = resolve_engine(engine, device)
        backend = resolve_backend(backend)
        self._mode = mode = resolve_mode(autoreset_mode)
        self.render_mode = resolve_render_mode(render_mode)
        if self.render_mode == "human":  # a missing extra is reported before the build
            import_module("simstate.viewer")
        self._frame_lists = FrameLists(num_envs) if self.render_mode == "rgb_array_list" else None
        refuse_own_on_fault(task_spec.task_class)
        if compile is not None and has_own_option(task_spec.task_class, "compile"):
            task_options["compile"] = compile  # the task's own option of that name
            compile = None
        compiles = compile is not None and flag("compile", compile)
        if graph and self.device.type != "cuda":
            raise ValueError("graph=True needs a CUDA device; leave graph out to run on a CPU")

        room = explain_out_of_memory(
            "the task's tensors and a step's scratch", num_envs, self.device
        )
        with torch.inference_mode(False), hook_settings(self.device), room:
            self.task = task = task_spec.task_class(**task_options)
            if episode_length is not Default.OF_THE_TASK:  # so that `build` sees it too
                vars(task)["episode_length"] = resolve_length(episode_length, task, stagger)
            builder = run_build_hook(task, num_envs, self.device)
            length = resolve_length(episode_length, task, stagger)
            self._length = vars(task)["episode_length"] = length
            self.single_action_space = space = copy.deepcopy(action_space_of(task))
            names = agents_of(task, space)
            agents = Agents(names, task, space, builder) if names else None
            self.scene = builder.build(
                num_envs,
                device=self.device,
                backend=backend,
                engine=engine,
                guarantee=guarantee,
                nconmax=task.nconmax if nconmax is None else nconmax,
                njmax=task.njmax if njmax is None else njmax,
            )
            self._simulation = simulation = self.scene.simulation
            self._context = simulation.context
            actions = ActionBuffer(space, (num_envs,), self.device)
            reporter = FaultReporter(on_fault, simulation, bool(actions.choices))
            self._counters = counters = Counters(0, num_envs, env_offset, self.device)
            rng = TaskRandom(counters, backend)
            limit = TimeLimit(rng, counters, length, stagger)
            is_active = None if agents is None else agents.is_active
            chosen = ResetOptions(task, self._context)
            asks = (limit.is_reached, chosen.read, is_active)
            attach(task, Attachment(self.scene, rng, counters, *asks))
            freeze(task)
            episodes = Episodes(
                task, simulation, counters, mode, limit, actions, agents, chosen, reporter
            )
            # It is for the rest of simstate, and not for users.
            self.runner = Runner(task_spec, task, simulation, episodes, reporter, graph, compiles)
        if self.render_mode is not None:
            simulation.renderer.prepare()
        self.single_observation_space = self.runner.observation_space
        self.metadata = {
            "autoreset_mode": mode,
            "render_modes": installed_render_modes(),
            "render_fps": max(round(1 / task.dt), 1),
        }
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self._started = False
        self._planner: Planner | None = None
        self._rollouts = weakref.WeakSet[Rollout[Any]]()
        super().reset(seed=cast(int, task.rng.seed))  # so `np_random_seed` reads it back too

    @property
    def autoreset_mode(self) -> AutoresetMode:
        """When an env whose episode has ended resets itself."""
        return self._mode

    @property
    def episode_length(self) -> int | None:
        """The number of steps after which an episode is truncated, if any."""
        return self._length

    @property
    def episode(self) -> Tensor:
        """A copy of each env's episode number, `(num_envs,)`. It is -1 before the first reset."""
        return self._counters.episode.clone()

    @property
    def episode_step(self) -> Tensor:
        """A copy of the number of steps that each env has finished, of shape `(num_envs,)`."""
        return self._counters.step.clone()

    @property
    def graph(self) -> bool:
        """Whether a step replays as one CUDA graph."""
        return self.runner.has_graph

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        """Start episode 0 of a seed, or without one the next episode.

        Args:
            seed: One seed, or a list of `num_envs`. With a list, env `i` is global id 0 of
                `seed[i]`, as a single env would be.
            options: "reset_mask", a bool mask of shape `(num_envs,)`, confines the reset to some
                envs. "episode", one number or one per env, names the episode to start. Each of the
                task's `reset_options` takes one value, or one per env, for this reset alone.

        Returns:
            Every env's observation, `(num_envs, ...)` or a dict of such, and an empty info.
        """
        refuse_numpy_wrappers(inspect.currentframe())
        with self._context.lock:
            self.runner.check_usable("reset")
            offset = self._counters.env_offset
            request = parse_reset(seed, options, self.num_envs, offset, self.device)
            chosen = self.runner.episodes.reset_options.check(options or {}, request.mask)
            if not self._started and not request.mask.all():
                raise gym.error.ResetNeeded("the first reset must cover every env; omit reset_mask")
            self._open_viewer()
            with self.runner.episodes.reset_options.given(chosen):
                observation = self.runner.reset(request)
            if isinstance(seed, int):
                super().reset(seed=seed)
            self._started = True
            if self._frame_lists is not None:
                self._frame_lists.add(self._frames(), request.mask, request.mask)
            self.runner.show_state(was_written=True)
            return observation, {}

    def step(self, actions: Any) -> Transition:  # type: ignore[override]
        """Advance every env by one step, without waiting for the device.

        Args:
            actions: A tensor or an array, of shape `(num_envs, *single_action_space.shape)`. For
                a `Dict` space, a dict of such.

        Returns:
            The observation, `(num_envs, ...)` or a dict of such; the float32 reward and the bools
                `terminated` and `truncated`, each `(num_envs,)`; and the info. All are new tensors.
                If the task has several agents, `info["agents"]` has the results of each.
        """
        runner = self.runner
        if runner.watcher is not None and not runner.is_capturing_rollout:
            runner.watcher.before_step()  # outside the lock, so that a pause stops no other env
        with self._context.lock:
            self._check_started("step")
            transition = runner.step(runner.episodes.actions.check(actions))
            if self._frame_lists is not None:
                self._frame_lists.add(self._frames(), self.episode_step == 0)
            runner.show_step(transition)
            if not runner.is_in_rollout:
                runner.reporter.poll()
                self._context.refusals.poll()
            return transition

    def capture(self, function: Callable[[], T]) -> Callable[[], T]:
        """Make one CUDA graph of a function that steps this env, such as a learner's whole rollout.

        Faults are reported, capacities grow, and a `Recorder` gets its steps after each call. Where
        a step is no graph, as on a CPU, the function just runs.

        Args:
            function: It takes no arguments, and may call `step`, setters and any torch code that
                does not wait for the device. A replay runs none of its Python, so what it carries
                from call to call must be in tensors on the device that it changes in place.
                It may return tensors and poses, within tuples, lists and dicts.

        Returns:
            A function that does the work of `function` once at each call, and returns its result
                with copies of the tensors.
        """
        self.runner.check_usable("capture")
        if not callable(function):
            raise TypeError(f"capture takes a function of no arguments, got {function!r}")
        is_eager = not self.graph or self._frame_lists is not None
        check = partial(self._check_started, "rollout")
        rollout = Rollout(self.runner, function, check, is_eager, is_watched=True)
        self._rollouts.add(rollout)
        return rollout

    def snapshot(self) -> Snapshot:
        """Copy all that each env's future depends on, and keep it on the device."""
        with self._context.lock:
            self._check_started("snapshot")
            return self.runner.state.snapshot()

    def restore(
        self,
        snapshot: Snapshot,
        *,
        mask: Any = None,
        env_ids: Any = None,
        rng: str = "snapshot",
        only: str | None = None,
    ) -> Any:
        """Write a snapshot's rows into the selected envs, or all, as a setter would.

        The parameters are restored too if there is no selection.

        Args:
            snapshot: One row for all the selected envs, or a row for each.
            mask: A bool for each env, of shape `(num_envs,)`.
            env_ids: The positions of some envs, in place of `mask`.
            rng: "snapshot" adopts its seeds and global ids, so that the future repeats. "own" keeps
                the envs', so that clones branch.
            only: "motion" takes poses, velocities, joints and controls alone, by name, from a
                snapshot of any model. The envs keep their physics, fields and seeds, and their
                step count starts again. "episode" also takes the fields of the same names, the
                sensors' memory, the counters and the seeds, and still leaves the physics.

        Returns:
            Every env's observation, of shape `(num_envs, ...)` or a dict of such.
        """
        with self._context.lock:
            self.runner.check_usable("restore")
            keep = self._parts_to_keep("restore", rng, only)
            if not self._started and not self._simulation.select("restore", mask, env_ids).all():
                raise gym.error.ResetNeeded("call reset() before restoring only some of the envs")
            self._open_viewer()
            self.runner.state.restore(snapshot, mask, env_ids, keep, only)
            self._started = True
            observation = self.runner.resume()
            self.runner.show_state(was_written=True)
            return observation

    def rollout(
        self,
        snapshot: Snapshot,
        actions: Any,
        *,
        observe: bool = False,
        rng: str = "snapshot",
        only: str | None = None,
    ) -> RolloutResult:
        """Play a sequence of actions in each env, from a snapshot, and score it.

        No env resets: the steps after an episode's end do not count. Afterwards the env is as it
        was, and a `Recorder` or a wrapper has seen nothing. On a GPU the steps are one CUDA graph
        from a horizon's second use on, and the call does not wait for the device.

        Args:
            snapshot: The start: one row for all the envs, or a row for each.
            actions: A tensor or an array of shape `(horizon, num_envs, *action_space.shape)`, or a
                dict of them for a `Dict` space.
            observe: Whether to compute the observations, which a planner seldom needs.
            rng: As for `restore`. With "snapshot", every sequence meets the draws that the
                snapshot's own env would.
            only: As for `restore`. With it, the snapshot may be of another model or task.

        Returns:
            The rewards of every step, which steps count, and more, all as new tensors.
        """
        with self._context.lock:
            runner = self.runner
            runner.check_usable("rollout")
            keep = self._parts_to_keep("rollout", rng, only)
            self._planner = self._planner or Planner(runner, self.single_action_space)
            start = as_snapshot(snapshot, "rollout")
            restore = partial(runner.state.restore, start, None, None, keep, only)
            result = self._planner.rollout(restore, actions, flag("observe", observe))
            runner.show_state(was_written=True)  # the engine now has the rollout's contacts
            return result

    def render(self) -> Sequence[Any] | None:  # type: ignore[override]
        """Draw each env. The pictures of a large batch are drawn as they are asked for.

        `scene.render` gives one picture, or a grid, and needs no `render_mode`.

        Returns:
            For each env, an RGB picture as uint8 of shape `(height, width, 3)`. With
                "rgb_array_list" each has a list of its pictures since the last call or its reset.
                With "human" it brings the viewer up to date, as every step does, and gives `None`.
        """
        if self.render_mode is None:
            gym.logger.warn("render() gives None unless the env has render_mode='rgb_array'")
            return None
        self.runner.refuse_in_rollout("render()")
        if self.render_mode == "human":
            with self._context.lock:
                self.runner.show_state(was_written=False)
            return None
        frames: Sequence[Any]
        if self._frame_lists is None:
            frames = self._frames()
        else:
            frames = self._frame_lists
            self._frame_lists = FrameLists(self.num_envs)
        return tuple(frames) if len(frames) <= _DRAWN_AT_ONCE else frames

    def close(self, **kwargs: Any) -> None:
        """Free the engine, and report the faults of the last steps."""
        if self._context.lock.is_inherited:
            return  # it is the parent's to close
        with self._context.lock:
            self.runner.refuse_in_rollout("close()")
            super().close(**kwargs)
            self.runner.reporter.poll()

    def close_extras(self, **kwargs: Any) -> None:
        if self.runner.watcher is not None:
            self.runner.watcher.close()
        try:
            self.scene.close()
        finally:
            self.runner.close()
            for rollout in self._rollouts:
                rollout.release()
            if self._planner is not None:
                self._planner.close()
                self._planner = None

    def _frames(self) -> Frames:
        return Frames(self._simulation.renderer, self._simulation.poses_to_draw(slice(None)))

    def _parts_to_keep(self, method: str, rng: str, only: str | None) -> tuple[str, ...]:
        """Check the options of a restore, and return the parts of the state that it leaves."""
        if only is not None and one_of("only", only, ONLY) and not self._started:
            raise gym.error.ResetNeeded(
                f"call reset() before {method}(only={only!r}), which takes only part of the state"
            )
        return _RNG_PARTS[one_of("rng", rng, list(_RNG_PARTS))]

    def _open_viewer(self) -> None:
        """Start a "human" env's viewer with its first state. Libraries make envs just to ask."""
        if self.render_mode == "human" and not self._started and self.runner.watcher is None:
            from simstate.viewer.live import LiveViewer

            LiveViewer(self)

    def _check_started(self, method: str) -> None:
        self.runner.check_usable(method)
        if not self._started:
            raise gym.error.ResetNeeded(f"call reset() before the first {method}()")
