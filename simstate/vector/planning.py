"""Plays a batch of action sequences from a snapshot, scores them, and puts the env back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import gymnasium as gym
import torch
import warp as wp
from torch import Tensor

from simstate.buffers.table import load
from simstate.compute import lanes
from simstate.compute.launch import MODULE, Launcher
from simstate.compute.memory import explain_out_of_memory
from simstate.compute.tensors import as_tensor
from simstate.scene.snapshot import Snapshot
from simstate.vector.actions import ActionBuffer
from simstate.vector.agents import AGENTS
from simstate.vector.faults import Fault
from simstate.vector.results import Info, map_tensors, named_leaves
from simstate.vector.rollout import Rollout
from simstate.vector.runner import Runner

wp.set_module_options(MODULE)

_KEPT_GRAPHS = 4  # each holds the actions and the results of its horizon
# An env whose episode has ended is marked as failed. Then it takes no writes, makes no contacts and
# reports nothing.
_RETIRED = int(Fault.STATE)


@dataclass(frozen=True)
class RolloutResult:
    """What `env.rollout` gives for `N` action sequences of `horizon` steps.

    Attributes:
        rewards: Each step's reward, as float32 of shape `(horizon, N)`. It is minus infinity for a
            step with a fault, and 0 for one that does not count.
        valid: Whether each step counts, as bools of shape `(horizon, N)`. The step that ends an
            episode does, and no later one.
        returns: The sum of each sequence's rewards, of shape `(N,)`, so minus infinity after a
            fault.
        terminated: Whether the task or a fault ended each episode, as bools of shape `(N,)`. One
            that ended otherwise was truncated.
        info: The task's info and "fault" at each step, of shape `(horizon, N, ...)`. It is zero
            where a step does not count.
        observations: The observation after each step, likewise, or `None` unless it was asked for.
        snapshot: Each env's state after its last step that counts.
    """

    rewards: Any
    valid: Any
    returns: Any
    terminated: Any
    info: Info
    observations: Any
    snapshot: Snapshot


@wp.kernel
def _score(
    is_last: int,
    reward_out: wp.array[float],
    terminated_out: wp.array[wp.bool],
    truncated_in: wp.array[wp.bool],
    fault_out: wp.array[int],
    valid_out: wp.array[wp.bool],
    returns_out: wp.array[float],
    ended_out: wp.array[wp.bool],
    was_terminated_out: wp.array[wp.bool],
    rows_out: wp.array2d[int],
    words_in: wp.array2d[wp.int64],
    awaits_reset_out: wp.array[wp.bool],
    flags_out: wp.array[int],
) -> None:
    """Turn a step's results into a rollout's, and keep the state of an env that takes its last."""
    env, lane = wp.tid()
    counts = not ended_out[env]
    ends = counts and (terminated_out[env] or truncated_in[env])
    lanes.sync()
    if lane == 0:
        valid_out[env] = counts
        if counts:
            reward = wp.where(fault_out[env] != 0, -wp.inf, reward_out[env])
            reward_out[env] = reward
            returns_out[env] = returns_out[env] + reward
            was_terminated_out[env] = terminated_out[env]
            ended_out[env] = ends
            awaits_reset_out[env] = ends
        else:
            fault_out[env] = 0
    lanes.sync()
    if ends or (counts and is_last != 0):
        for word in range(lane, words_in.shape[0], lanes.count()):
            rows_out[env, word] = load(words_in[word], env)
    lanes.sync()
    if lane == 0 and ends:
        flags_out[env] = _RETIRED


class Planner:
    """The rollouts of one env, with a graph for each of the horizons that it was last given.

    Args:
        runner: The env's runner.
        space: The action space of one env.
    """

    def __init__(self, runner: Runner, space: gym.Space[Any]) -> None:
        self._runner = runner
        self._space = space
        episodes = runner.episodes
        with torch.inference_mode(False):
            fixed = (runner.state.table.words(), episodes.awaits_reset, episodes.faults.flags)
        self._score = partial(
            Launcher(_score, runner.simulation.device, fixed), episodes.faults.dim
        )
        self._prepare = lru_cache(_KEPT_GRAPHS)(self._make_player)

    def rollout(self, restore: Callable[[], None], actions: Any, observes: bool) -> RolloutResult:
        """Play `actions` from the state that `restore` writes. The env then is as it was."""
        runner = self._runner
        simulation = runner.simulation
        horizon = _horizon_of(actions, runner.episodes.actions, simulation.num_envs)
        actions = runner.episodes.actions.check(actions, (horizon, simulation.num_envs))
        runner.reporter.poll()  # so that a capacity which the last rollout overflowed has grown
        what = f"a rollout of {horizon} steps"
        with explain_out_of_memory(what, simulation.num_envs, simulation.device):
            buffer, play = self._prepare(horizon, observes)
            with runner.undone() as before:
                restore()
                buffer.write(actions)
                results, rows, parameters = play()
        after = Snapshot(replace(before.data, rows=rows, parameters=parameters))
        return RolloutResult(**results, snapshot=after)

    def close(self) -> None:
        """Let go of the graphs."""
        self._prepare.cache_clear()

    def _make_player(self, horizon: int, observes: bool) -> tuple[ActionBuffer, Rollout[Any]]:
        runner = self._runner
        simulation = runner.simulation
        with torch.inference_mode(False):
            buffer = ActionBuffer(self._space, (horizon, simulation.num_envs), simulation.device)
        play = partial(runner.run, partial(self._play, buffer, horizon, observes))
        return buffer, Rollout(runner, play, lambda: None, not runner.has_graph)

    def _play(self, actions: ActionBuffer, horizon: int, observes: bool) -> tuple[Any, ...]:
        """Take the steps, and return the fields of the result, its rows and the parameters."""
        episodes = self._runner.episodes
        episodes.follow_state()
        rows = self._runner.state.table.read()
        ended = episodes.has_ended() & ~episodes.faults.failed  # which the first step scores
        episodes.faults.flags.masked_fill_(ended, _RETIRED)
        terminated = torch.zeros_like(ended)
        returns = torch.zeros_like(ended, dtype=torch.float32)
        valid = ended.new_empty((horizon, len(ended)))
        steps = []
        with self._runner.simulation.stepper.keeping_constants():
            for t in range(horizon):
                episodes.actions.write(map_tensors(itemgetter(t), actions.value))
                observation, step, info = episodes.advance(observes, resets=False)
                self._score(
                    int(t == horizon - 1), *step[:4], valid[t], returns, ended, terminated, rows
                )
                steps.append({"rewards": step.reward, "info": info, "observations": observation})
        results = _stack(steps)
        if episodes.agents is not None:
            results["info"] = _score_agents(results["info"], valid)
        results |= {"valid": valid, "returns": returns, "terminated": terminated}
        parameters = self._runner.simulation.contents.parameters
        return results, rows, {name: each.value for name, each in parameters.items()}


def _horizon_of(actions: Any, one_step: ActionBuffer, num_envs: int) -> int:
    """Return the length of the actions' first axis, and raise if that cannot be a horizon."""
    first = next(iter(named_leaves({"": actions}).values()), ())
    shape = as_tensor(first, what="the actions").shape
    is_lone = not isinstance(actions, Mapping) and isinstance(one_step.value, Tensor)
    if is_lone and (shape[1:] != one_step.value.shape or not shape[0]):
        expected = ", ".join(map(str, one_step.value.shape))
        raise ValueError(
            f"the actions must have shape (horizon, {expected}), which is at least one step for "
            f"each of the {num_envs} envs; got {tuple(shape)}"
        )
    return max(shape[0] if shape else 1, 1)


def _stack(trees: list[Any]) -> Any:
    """Stack the tensors of dicts that are alike, along a new first axis."""
    if isinstance(trees[0], dict):
        return {key: _stack([tree[key] for tree in trees]) for key in trees[0]}
    return None if trees[0] is None else torch.stack(trees)


def _score_agents(info: Info, valid: Tensor) -> Info:
    """Clear the agents' results where a step does not count, and give a fault its reward."""
    agents = map_tensors(lambda each: each.masked_fill(~valid, 0), info[AGENTS])
    for results in agents.values():
        results["reward"].masked_fill_(info["fault"] != 0, -torch.inf)
    return info | {AGENTS: agents}
