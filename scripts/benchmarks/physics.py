"""The baseline of an env step: its physics alone, on the same settings, states and inputs."""

from collections.abc import Callable
from typing import Any

import torch
import warp as wp

from benchmarks.options import play
from benchmarks.timing import check_equal, wait, wall_seconds
from simstate.compute.streams import warp_scope


class Physics:
    """Records what an eager env's engine gets at each step, and then times the engine alone."""

    def __init__(self, env: Any, settle: torch.Tensor, timed: torch.Tensor) -> None:
        self._env = env
        engine = env.scene.simulation.engine
        step = env.scene.simulation.engine.step
        self._state, self._step = _bare_engine(env)
        self._starts: list[list[torch.Tensor]] = []
        self._physics = env.scene.simulation.buffers.physics.matrix

        def record_and_step(*arguments: Any, **keywords: Any) -> None:
            engine.take_over()
            self._starts.append([tensor.clone() for tensor in (self._physics, *self._state)])
            step(*arguments, **keywords)
            self._end = self._state[0].clone()

        env.reset(seed=0)
        play(env, settle)
        engine.step = record_and_step
        play(env, timed)
        if len(self._starts) != len(timed):
            raise ValueError("the baseline needs a task that steps its engine once in an env step")
        self._last_bodies = env.scene.rigid_body_state.clone()

    def seconds(self, steps: slice) -> float:
        """Loading states, forces and per-env physics is not counted. On a GPU, nor is Python."""
        clocks = []
        for physics, *start in self._starts[steps]:
            _load(self._physics, physics)
            self._env.scene.simulation.engine.take_over()
            for tensor, saved in zip(self._state, start, strict=True):
                _load(tensor, saved)
            clocks.append(self._timed_step())
        wait(self._env.device)
        return sum(clock() for clock in clocks)

    def check(self, env: Any) -> None:
        """Call it once both this and `env` have played the last step."""
        check_equal(env.scene.rigid_body_state, self._last_bodies, "the timed env")
        check_equal(self._end, self._state[0], "the recorded env's last step")

    def _timed_step(self) -> Callable[[], float]:
        if self._env.device.type == "cpu":
            seconds = wall_seconds(self._step, self._env.device)
            return lambda: seconds
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self._step()
        end.record()
        return lambda: start.elapsed_time(end) / 1000


def _load(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    """After a large copy on a CPU, torch's threads spin for a while, and slow MuJoCo's down."""
    if tensor.is_cuda:
        tensor.copy_(saved)
    else:
        tensor.numpy()[...] = saved.numpy()


def _bare_engine(env: Any) -> tuple[list[torch.Tensor], Callable[[], None]]:
    """The engine's own state arrays, and one env step of nothing but its physics."""
    engine = env.scene.simulation.engine
    substeps = env.task.substeps
    if env.scene.engine == "mujoco":
        return [torch.from_numpy(engine.batch.state)], lambda: engine.batch.step(nstep=substeps)
    import mujoco_warp

    def physics(model: Any, data: Any) -> None:
        for _ in range(substeps):
            mujoco_warp.step(model, data)

    def replay() -> None:
        with warp_scope(env.device):
            wp.capture_launch(graph)

    graph = engine.dispatcher.capture(physics, engine.model, engine.data)
    names = ("qpos", "qvel", "ctrl", "qacc_warmstart")
    return [wp.to_torch(getattr(engine.data, name)) for name in names], replay
