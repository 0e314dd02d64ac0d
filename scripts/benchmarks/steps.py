"""A task's env step, beside its physics alone on the same settings, states and inputs."""

from collections.abc import Callable
from statistics import median
from typing import Any

import gymnasium as gym
import torch
import warp as wp

import simstate as ss
from benchmarks.timing import summary, wall_seconds
from simstate.compute.streams import capture_warp, warp_scope

HEADER = (
    "\n| task | env steps a second | physics alone | share of its rate | resets a step |"
    "\n|---|---|---|---|---|"
)


def random_actions(env: Any, steps: int) -> torch.Tensor:
    rng = ss.Random(0, env.num_envs, device=env.device)
    actions = rng.uniform("action", -1, 1, shape=(steps, *env.single_action_space.shape))
    return actions.transpose(0, 1).contiguous()


def measure_steps(task: str, num_envs: int, device: torch.device, steps: int, repeats: int) -> None:
    """Every repeat plays the same steps. Staggered episodes keep resets coming throughout."""
    options: dict[str, Any] = {"device": device, "stagger": True}
    env: Any = gym.make_vec(task, num_envs, **options)
    actions = random_actions(env, 2 * steps)
    settle, timed = actions[:steps], actions[steps:]
    physics = _Physics(gym.make_vec(task, num_envs, graph=False, **options), settle, timed)

    env_rates, physics_rates = [], []
    for _ in range(repeats):
        env.reset(seed=0)
        _play(env, settle)
        episodes = env.episode
        env_rates.append(num_envs * steps / wall_seconds(lambda: _play(env, timed), device))
        physics_rates.append(num_envs * steps / physics.seconds())
    if not torch.equal(env.scene.rigid_body_state, physics.last_bodies):
        raise AssertionError("the baseline was recorded from other states than the env's")

    share = median(env_rates) / median(physics_rates)
    resets = float((env.episode - episodes).sum()) / steps
    cells = [task, summary(env_rates), summary(physics_rates), f"{share:.1%}", f"{resets:.1f}"]
    print(f"| {' | '.join(cells)} |")
    env.close()
    physics.env.close()


def _play(env: Any, actions: torch.Tensor) -> None:
    for action in actions:
        env.step(action)


class _Physics:
    """Records what the engine gets at each step of a run, and then times the engine alone."""

    def __init__(self, env: Any, settle: torch.Tensor, timed: torch.Tensor) -> None:
        self.env = env
        engine, step = env.scene._engine, env.scene._engine.step
        self._state, self._step = _bare_engine(env)
        self._starts: list[list[torch.Tensor]] = []
        self._physics = env.scene._buffers.physics.matrix

        def record_and_step(substeps: int) -> None:
            engine.take_over()
            self._starts.append([tensor.clone() for tensor in (self._physics, *self._state)])
            step(substeps)
            self._end = self._state[0].clone()

        env.reset(seed=0)
        _play(env, settle)
        engine.step = record_and_step
        _play(env, timed)
        self.last_bodies = env.scene.rigid_body_state.clone()

    def seconds(self) -> float:
        """Loading states, forces and per-env physics is not counted. On a GPU, nor is Python."""
        clocks = []
        for physics, *start in self._starts:
            self._physics.copy_(physics)
            self.env.scene._engine.take_over()
            for tensor, saved in zip(self._state, start, strict=True):
                tensor.copy_(saved)
            clocks.append(self._timed_step())
        if not torch.equal(self._state[0], self._end):
            raise AssertionError("the physics alone did not repeat the env's last step")
        return sum(clock() for clock in clocks)

    def _timed_step(self) -> Callable[[], float]:
        if self.env.device.type == "cpu":
            seconds = wall_seconds(self._step, self.env.device)
            return lambda: seconds
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self._step()
        end.record()
        return lambda: start.elapsed_time(end) / 1000


def _bare_engine(env: Any) -> tuple[list[torch.Tensor], Callable[[], None]]:
    """The engine's own state arrays, and one env step of nothing but its physics."""
    engine, substeps = env.scene._engine, env.task.substeps
    if env.scene.engine == "mujoco":
        return [torch.from_numpy(engine._batch.state)], lambda: engine._batch.step(nstep=substeps)
    import mujoco_warp

    def physics() -> None:
        for _ in range(substeps):
            mujoco_warp.step(engine.model, engine.data)

    def replay() -> None:
        with warp_scope(env.device):
            wp.capture_launch(graph)

    graph = capture_warp(env.device, physics)
    names = ("qpos", "qvel", "ctrl", "qacc_warmstart")
    return [wp.to_torch(getattr(engine.data, name)) for name in names], replay
