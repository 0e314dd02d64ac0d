"""Finds how a task turns an action into its actuators' controls, by trying its hooks.

A task's `act` is code, so nothing but running it can tell. The hooks are given random actions in
random states, without physics, and the envs are then put back. A control gets a formula only if one
that is linear between limits gives the result of every trial.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch

from simstate.rl.actions import for_learner
from simstate.vector.env import TaskVectorEnv

_TRIALS = 256
_LEAST_ROUNDS = 4  # so that a filter or a delay of the task's own shows
_REACHES = (0.01, 0.1, 1, 1, 2, 20)  # of a trial's numbers, as shares of their ranges
_LEAST_UNCLIPPED = 16  # trials, from which a line is taken
_TOLERANCE = 1e-5  # as a share of the terms of a formula
_NO_LIMITS = (-np.inf, np.inf)


@dataclass(frozen=True)
class Control:
    """The input of one actuator.

    Attributes:
        column: Its column in the scene's `ctrl`.
        limits: The range to which the engine clips it.
        joint_column: The column in the scene's `qpos` of the joint that it drives, if one.
        joint_limits: That joint's limits.
    """

    column: int
    limits: np.ndarray
    joint_column: int | None
    joint_limits: Sequence[float]


@dataclass(frozen=True)
class _Trials:
    """A row for each trial: its action, its `qpos`, and its `ctrl` before and after the hooks."""

    actions: np.ndarray
    qpos: np.ndarray
    before: np.ndarray
    after: np.ndarray


def measure_action_map(env: TaskVectorEnv, controls: Sequence[Control]) -> list[Any]:
    """Return each control's formula, or `None` where it has none. The envs end as they began."""
    space, _ = for_learner(env.single_action_space, env.device)
    bounds = np.stack([space.low.ravel(), space.high.ravel()], axis=1).astype(float)
    with _undone(env):
        try:
            trials = _try_hooks(env, bounds, controls)
        except Exception:  # a hook may refuse states that no episode reaches
            return [None] * len(controls)
    return [_fit(trials, bounds, control) for control in controls]


@contextmanager
def _undone(env: TaskVectorEnv) -> Iterator[None]:
    """Put the envs and the global generators back after the block, and forget its faults."""
    runner = env.runner
    simulation = runner.simulation
    generators = random.getstate(), np.random.get_state()
    gpus = [env.device] if env.device.type == "cuda" else []
    with simulation.context.lock, torch.random.fork_rng(gpus):
        runner.reporter.poll()
        simulation.context.refusals.poll(wait=True)
        before = runner.state.snapshot()
        try:
            yield
        finally:
            random.setstate(generators[0])
            np.random.set_state(generators[1])
            runner.state.restore(before, None, None)
            runner.episodes.follow_state()
            simulation.stepper.update_shared_buffers()
            runner.reporter.forget()
            simulation.context.refusals.forget()


def _try_hooks(env: TaskVectorEnv, bounds: np.ndarray, controls: Sequence[Control]) -> _Trials:
    """Run the trials in rounds, with one in each of the first envs. The other envs repeat those."""
    episodes = env.runner.episodes
    buffers = env.runner.simulation.buffers
    parts = env.runner.simulation.parts().items()
    fields = {x: x.clone() for k, x in parts if k.startswith("fields/") and x.is_floating_point()}
    space, to_env = for_learner(env.single_action_space, env.device)
    count = min(env.num_envs, _TRIALS // _LEAST_ROUNDS)
    rng = np.random.default_rng(0)

    def for_every_env(rows: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(rows[np.arange(env.num_envs) % count]).to(env.device)

    def draw(ranges: Any) -> np.ndarray:
        low, high = np.reshape(ranges, (-1, 2)).T
        low, high = np.where(np.isfinite([low, high]).all(axis=0), [low, high], [[-1], [1]])
        shape = (count, len(low))
        shares = rng.uniform(-1, 1, shape) * rng.choice(_REACHES, shape)
        return ((high + low) / 2 + (high - low) / 2 * shares).astype(np.float32)

    joints = {x.joint_column: x.joint_limits for x in controls if x.joint_column is not None}
    ranges = {
        x.column: x.limits if np.isfinite(x.limits).all() else x.joint_limits for x in controls
    }
    rounds = []
    for _ in range(1 + -(-_TRIALS // count)):
        buffers.qpos[:, list(joints)] = for_every_env(draw(list(joints.values())))
        buffers.ctrl[:, list(ranges)] = for_every_env(draw(list(ranges.values())))
        buffers.qvel.copy_(for_every_env(draw([_NO_LIMITS] * buffers.qvel.shape[1])))
        steps = rng.integers(env.episode_length or _TRIALS, size=count)
        episodes.counters.step.copy_(for_every_env(steps))
        noise = for_every_env(rng.uniform(0, 0.01, count))
        for field, value in fields.items():
            field.copy_(value + noise.view(-1, *[1] * (field.ndim - 1)))
        actions = draw(bounds)
        episodes.actions.write(to_env(for_every_env(actions).view(-1, *space.shape)))
        state = [x[:count].to("cpu", copy=True) for x in (buffers.qpos, buffers.ctrl)]
        episodes.faults.live.fill_(True)  # where a compiled `act` writes. Each step sets it anew
        env.runner.run(episodes.run_control_hooks)
        rounds.append([actions, *state, buffers.ctrl[:count].to("cpu", copy=True)])
    del rounds[0]  # a controller's first step of an episode starts from the joints' positions
    return _Trials(*(np.vstack(each, dtype=float) for each in zip(*rounds, strict=True)))


def _fit(trials: _Trials, bounds: np.ndarray, control: Control) -> dict[str, Any] | None:
    """Return the formula that gives a control in every trial, if there is one.

    It is `clip(base + offset + scale * clip(action[index], *clip), *range)`.
    """
    results = trials.after[:, control.column]
    low, high = (
        end if (results == end).sum() > 1 else none
        for end, none in zip((results.min(), results.max()), _NO_LIMITS, strict=True)
    )
    free = (low < results) & (results < high)
    if free.sum() < _LEAST_UNCLIPPED or not np.isfinite(results).all():
        return None
    bases = {None: np.zeros_like(results), "control": trials.before[:, control.column]}
    if control.joint_column is not None:
        bases["position"] = trials.qpos[:, control.joint_column]
    for (name, base), clips in product(bases.items(), (bounds, [_NO_LIMITS] * len(bounds))):
        actions = trials.actions.clip(*np.transpose(clips))
        index, scale, offset = _best_line(actions[free], (results - base)[free])
        action = actions[:, index]
        errors = abs((base + offset + scale * action).clip(low, high) - results)
        sizes = 1 + abs(base) + abs(offset) + (1 + abs(scale)) * abs(action)
        if scale and (errors < _TOLERANCE * sizes).all():
            return {
                "index": index,
                "clip": list(clips[index]),
                "scale": scale,
                "offset": offset,
                "relative_to": name,
                "range": np.array([low, high]).clip(*control.limits).tolist(),
            }
    return None


def _best_line(xs: np.ndarray, y: np.ndarray) -> tuple[int, float, float]:
    """Return the column of `xs` whose line fits `y` best, and that line's slope and offset.

    Both are rounded to the digits that float32 trials can tell.
    """
    dx = xs - xs.mean(axis=0)
    dy = y - y.mean()
    slopes = dy @ dx / np.maximum(np.square(dx).sum(axis=0), np.finfo(float).tiny)
    index = int(np.square(dx * slopes - dy[:, None]).sum(axis=0).argmin())
    line = (slopes[index], np.median(y - slopes[index] * xs[:, index]))
    slope, offset = (float(f"{round(x, 6):.6g}") + 0.0 for x in line)
    return index, slope, offset
