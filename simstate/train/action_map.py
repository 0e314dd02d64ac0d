"""Finds how a task turns an action into its actuators' controls, by trying its hooks.

A task's `act` is code, so nothing but running it can tell. That code may keep a count, or fail in a
state that it does not expect, which on a GPU ends the process. So the trials are for an env that
will train no more, and they start from the states that its envs are in.

A control gets a formula only if one that is linear between limits gives the result of every trial.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch

from simstate.rl.actions import for_learner
from simstate.vector.env import TaskVectorEnv

Formula = dict[str, Any]

_LEAST_TRIALS = 256
_MOST_ENVS = 1024  # whose trials are kept. The others repeat their actions
_STEPS = 2  # whole steps in each episode, with actions within their bounds
_ROUNDS = 4  # of the hooks alone after those, with any actions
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


def measure_action_map(env: TaskVectorEnv, controls: Sequence[Control]) -> list[Formula | None]:
    """Return each control's formula, or `None` where it has none. It raises what a hook raises.

    The envs end as they began, but whatever a hook keeps outside them does not.
    """
    space, _ = for_learner(env.single_action_space, env.device)
    bounds = np.stack([space.low.ravel(), space.high.ravel()], axis=1).astype(float)
    rounds = _try_hooks(env, bounds, {}, {})
    trials = _stack(rounds)
    formulas = {i: x for i, each in enumerate(controls) if (x := _fit(trials, bounds, each))}

    # A step from a position or from the last control shows its range only near the ends of that.
    positions = {}
    targets = {}
    for i, formula in formulas.items():
        control, base = controls[i], formula["relative_to"]
        if base == "position" and np.isfinite(control.joint_limits).all():
            positions[control.joint_column] = control.joint_limits
        elif base == "control":
            is_limited = np.isfinite(control.limits).all()
            targets[control.column] = control.limits if is_limited else control.joint_limits
    if positions or targets:
        trials = _stack(rounds + _try_hooks(env, bounds, positions, targets))
        formulas = {i: x for i in formulas if (x := _fit(trials, bounds, controls[i]))}
    return [_within(formulas.get(i), each.limits) for i, each in enumerate(controls)]


def _within(formula: Formula | None, limits: np.ndarray) -> Formula | None:
    """Return the formula of the control that the engine takes, which it clips to `limits`."""
    if formula is None:
        return None
    ends = np.clip(formula["range"], *limits)
    if formula["relative_to"] == "control" and not np.allclose(ends, formula["range"]):
        return None  # the task's last control winds up past the engine's
    return formula | {"range": ends.tolist()}


@contextmanager
def _unreported(env: TaskVectorEnv) -> Iterator[None]:
    """Keep the block's warnings, faults and refused writes from the user."""
    context = env.runner.simulation.context
    with context.lock, warnings.catch_warnings(action="ignore"):
        try:
            yield
        finally:
            env.runner.reporter.forget()
            context.refusals.forget()


def _try_hooks(
    env: TaskVectorEnv, bounds: np.ndarray, positions: dict[Any, Any], targets: dict[int, Any]
) -> list[list[np.ndarray]]:
    """Return the fields of `_Trials` for each round. A small batch plays further episodes too.

    Args:
        env: The env. Its wrappers and observers see nothing of this.
        bounds: The lowest and highest value of each entry of an action.
        positions: The limits within which to move some joints, by their columns in `qpos`.
        targets: The ranges around which to draw some last controls, by their columns in `ctrl`.
    """
    runner = env.runner
    buffers = runner.simulation.buffers
    space, to_env = for_learner(env.single_action_space, env.device)
    count = min(env.num_envs, _MOST_ENVS)
    rng = np.random.default_rng(0)

    def draw(ranges: Any, reaches: Sequence[float], most: float = np.inf) -> torch.Tensor:
        low, high = np.reshape(list(ranges), (-1, 2)).T
        low, high = np.where(np.isfinite([low, high]).all(axis=0), [low, high], [[-1], [1]])
        shape = (count, len(low))
        shares = (rng.uniform(-1, 1, shape) * rng.choice(reaches, shape)).clip(-most, most)
        rows = ((high + low) / 2 + (high - low) / 2 * shares).astype(np.float32)
        return torch.from_numpy(rows[np.arange(env.num_envs) % count]).to(env.device)

    def read(tensor: torch.Tensor) -> np.ndarray:
        return tensor[:count].to("cpu", copy=True).numpy()

    def try_once(is_step: bool) -> list[np.ndarray]:
        if positions and not is_step:
            buffers.qpos[:, list(positions)] = draw(positions.values(), [1.5], most=1)
        if targets and not is_step:
            buffers.ctrl[:, list(targets)] = draw(targets.values(), _REACHES)
        actions = draw(bounds, [1] if is_step else _REACHES)
        runner.episodes.actions.write(to_env(actions.view(-1, *space.shape)))
        fields = [read(x) for x in (actions, buffers.qpos, buffers.ctrl)]
        # A controller's first step of an episode starts from the joints' positions.
        counts = read(env.episode_step) > 0
        if is_step:
            runner.step_unobserved()
            counts &= read(env.episode_step) > 0
        else:
            runner.episodes.faults.live.fill_(True)  # where a compiled `act` writes
            runner.run(runner.episodes.run_control_hooks)
        return [x[counts] for x in (*fields, read(buffers.ctrl))]

    rounds = []
    with _unreported(env), runner.undone():
        for episode in range(-(-_LEAST_TRIALS // (count * _ROUNDS))):
            if episode:
                env.reset()
            rounds += [try_once(is_step=i < _STEPS) for i in range(_STEPS + _ROUNDS)]
    return rounds


def _stack(rounds: list[list[np.ndarray]]) -> _Trials:
    return _Trials(*(np.vstack(each, dtype=float) for each in zip(*rounds, strict=True)))


def _fit(trials: _Trials, bounds: np.ndarray, control: Control) -> Formula | None:
    """Return the formula that gives a control in every trial, if there is one.

    It is `clip(base + offset + scale * clip(action[index], *clip), *range)`.
    """
    results = trials.after[:, control.column]
    low, high = results.min(initial=np.inf), results.max(initial=-np.inf)
    if low == high and len(results) >= _LEAST_UNCLIPPED:  # as that of an arm which is only held
        return _formula(0, _NO_LIMITS, 0.0, float(low), None, _NO_LIMITS)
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
        line = base + offset + scale * action
        slack = _TOLERANCE * (1 + abs(base) + abs(offset) + (1 + abs(scale)) * abs(action))
        if scale and (abs(line.clip(low, high) - results) < slack).all():
            is_clipped = [(line < low - slack).any(), (line > high + slack).any()]
            ends = np.where(is_clipped, [low, high], _NO_LIMITS)
            return _formula(index, clips[index], scale, offset, name, ends)
    return None


def _formula(
    index: int, clip: Any, scale: float, offset: float, base: str | None, ends: Any
) -> Formula:
    return {
        "index": index,
        "clip": list(clip),
        "scale": scale,
        "offset": offset,
        "relative_to": base,
        "range": ends,
    }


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
