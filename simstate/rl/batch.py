"""What every adapter needs of an env: time-outs, final observations and episode statistics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from simstate.rl.actions import for_each_agent, for_learner
from simstate.rl.groups import assign_groups
from simstate.scene.snapshot import Snapshot
from simstate.vector.agents import AGENTS
from simstate.vector.env import TaskVectorEnv
from simstate.vector.results import Info, named_leaves, without_masks

Env = VectorEnv[Any, Any, Any]
Statistics = dict[str, Tensor]
_STANDARD = ("return", "length", "terminated", "fault")  # the statistics that every task has


@dataclass(frozen=True)
class Step:
    """The result of a step, in which each tensor has a row for every env.

    Attributes:
        observation: The observation after the step. Where `done`, it is the next episode's first.
        final_observation: The observation before any reset, or after a fault the last good one.
        reward: The rewards, of shape `(num_envs,)`.
        terminated: Whether the task ended each episode, as bools of shape `(num_envs,)`.
        timed_out: Whether a limit or a fault cut it off, the one case in which to bootstrap.
        done: Whether it terminated or timed out.
        info: The info before any reset.
        episode: The statistics of each episode up to this step, each of shape `(num_envs,)`.
    """

    observation: Any
    final_observation: Any
    reward: Tensor
    terminated: Tensor
    timed_out: Tensor
    done: Tensor
    info: Info
    episode: Statistics


class Batch:
    """A vector env with same-step resets, as every adapter steps it.

    Args:
        env: A simstate vector env that gives tensors. It is reset at once.
        seed: The seed of that reset.
        adapter: The name of the adapter that owns the batch, for errors.
        by_agent: Whether each of the task's agents, if it has any, keeps an action of its own.

    Attributes:
        env: The env with all its wrappers.
        core: The env without them.
        action_space: The action space of one env, as `for_learner` or `for_each_agent` has it.
        observation: The latest observation.
        totals: The running sums of each env's episode.
        listener: A function that is called with the `done` and `episode` of each `Step`, or `None`.
            For a rollout it is called once, with those of all its steps stacked.
        is_in_rollout: Whether a rollout is running that carries the batch's state.
    """

    observation: Any
    totals: "Totals"
    _fresh: Tensor

    def __init__(self, env: Env, seed: int | None, adapter: str, by_agent: bool = False) -> None:
        core = getattr(env, "unwrapped", None)
        how = "gym.make_vec(id, num_envs, autoreset_mode='SameStep')"
        if not isinstance(core, TaskVectorEnv):
            raise TypeError(f"{adapter} wraps a simstate vector env, as from {how}; got {env!r}")
        if core.autoreset_mode is not AutoresetMode.SAME_STEP:
            raise ValueError(
                f"{adapter} needs an env that resets in the same step, as from {how}; this one "
                f"has autoreset_mode={core.autoreset_mode.value!r}"
            )
        self.env = env
        self.core = core
        self._agents = core.task.possible_agents
        convert = for_each_agent if by_agent and self._agents else for_learner
        self.action_space, self._to_env = convert(env.single_action_space, core.device)
        self.listener: Callable[[Tensor, Statistics], None] | None = None
        self.is_in_rollout = False
        self.restart(seed)

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        """The names of the groups that the "actor" sees, and those that the "critic" does."""
        return assign_groups(self.core.task, self.observation)

    @property
    def carried(self) -> tuple[Any, Statistics, Tensor]:
        """All that the batch keeps from one step to the next."""
        return self.observation, self.totals.sums, self._fresh

    @carried.setter
    def carried(self, state: tuple[Any, Statistics, Tensor]) -> None:
        self.observation, self.totals.sums, self._fresh = state

    def restart(self, seed: int | None, options: dict[str, Any] | None = None) -> None:
        """Reset every env with `seed` and `options`, and clear the running sums."""
        observation, _ = self.env.reset(seed=seed, options=options)
        device = self.core.device
        if not all(isinstance(x, Tensor) for x in named_leaves({"": observation}).values()):
            raise TypeError(
                "an adapter needs the env's own tensors; leave out ArrayConversion and output="
            )
        self.observation = observation
        self.totals = Totals(self.core.num_envs, device, self._agents)
        # The envs that have just been reset, and that `reset` has not yet handed out.
        self._fresh = torch.ones(self.core.num_envs, dtype=torch.bool, device=device)

    def reset(self, mask: Tensor | None = None) -> Any:
        """Reset the envs in `mask`, or all, and return every env's observation.

        It is for libraries that reset envs themselves, and waits for the device. An env that has
        just been reset keeps that episode, so that none is skipped.
        """
        mask = torch.ones_like(self._fresh) if mask is None else mask
        stale = mask & ~self._fresh
        if stale.any():
            self.observation, _ = self.env.reset(options={"reset_mask": stale})
            self.totals.clear(stale)
        self._fresh = self._fresh & ~mask
        return self.observation

    def step(self, actions: Any) -> Step:
        """Step every env, with actions of `action_space`."""
        if not self.is_in_rollout:
            self.core.runner.refuse_in_rollout(
                "an RL library's adapter, which keeps its state in Python,",
                "step the env itself, or use the capture method of an RslRlEnv",
            )
        actions = self._to_env(actions)
        before = self.observation
        self.observation, reward, terminated, truncated, extras = self.env.step(actions)
        self._fresh = extras["_final_obs"]
        done = terminated | truncated
        info = without_masks(extras["final_info"])
        episode = self.totals.add(reward, terminated, done, info)
        # A fault counts as a time-out. A terminal state is worth 0, so where rewards are costs a
        # learner would seek faults.
        failed = episode["fault"]
        final = _last_good(failed, before, extras["final_obs"])
        terminated = terminated & ~failed
        step = Step(
            observation=self.observation,
            final_observation=final,
            reward=reward,
            terminated=terminated,
            timed_out=done ^ terminated,
            done=done,
            info=info,
            episode=episode,
        )
        if self.listener is not None:
            self.listener(done, episode)
        return step

    def preview(self) -> tuple[Info, Statistics]:
        """Return an example of a step's `info` and `episode`, for their keys, shapes and dtypes.

        It takes a step that no wrapper sees, and then undoes it.
        """
        before = self.core.snapshot()
        _, reward, terminated, _, extras = self.core.runner.step_unobserved()
        self.core.restore(before)
        self.core.runner.reporter.forget()
        info = without_masks(extras["final_info"])
        totals = Totals(len(reward), reward.device, self._agents)
        return info, totals.add(reward, terminated, terminated, info)

    def restore(self, snapshot: Snapshot, sums: Statistics) -> None:
        """Restore the envs from a snapshot, and their running sums from `sums`."""
        self.observation = self.core.restore(snapshot)
        self.totals.sums = sums


def _last_good(failed: Tensor, before: Any, final: Any) -> Any:
    """Return the observation `final`, with the rows of `before` in the envs that failed."""
    if isinstance(final, dict):
        return {key: _last_good(failed, before[key], item) for key, item in final.items()}
    return torch.where(failed.view(-1, *[1] * (final.ndim - 1)), before, final)


class Totals:
    """The running sums of each env's current episode, which never wait for the device.

    No tensor is changed in place, so callers may keep them, in any grad mode. Each of `agents`,
    the task's, has a return of its own.
    """

    def __init__(self, num_envs: int, device: torch.device, agents: Sequence[str] = ()) -> None:
        self._agents = agents
        self.sums = {"length": torch.zeros(num_envs, dtype=torch.int64, device=device)}

    def add(self, reward: Tensor, terminated: Tensor, done: Tensor, info: Info) -> Statistics:
        """Add a step, and return the statistics of every episode as if it ended there.

        Of the entries of `info` that have one number per env, floats are averaged over the episode,
        and the others are as at this step. The sums of the envs in `done` then start anew.
        """
        own = {f"{AGENTS}/{name}/return": info[AGENTS][name]["reward"] for name in self._agents}
        info = {key: x for key, x in info.items() if not (own and key == AGENTS)}
        entries = {name: x for name, x in named_leaves(info).items() if x.ndim == 1}
        fault = entries.pop("fault") != 0
        entries = prefix_taken_names(entries, "info/", taken={*_STANDARD, *own})
        floats = {name: x for name, x in entries.items() if x.is_floating_point()}

        terms = {"return": reward, **own, **floats}
        sums = {name: self.sums.get(name, 0) + x for name, x in terms.items()}
        length = self.sums["length"] + 1
        sums["length"] = length
        self.sums = sums
        self.clear(done)
        standard = dict(zip(_STANDARD, (sums["return"], length, terminated, fault), strict=True))
        means = {name: sums[name] / length for name in floats}
        return standard | {name: sums[name] for name in own} | entries | means

    def clear(self, mask: Tensor) -> None:
        """Set the sums of the envs in `mask` to zero."""
        self.sums = {name: torch.where(mask, 0, total) for name, total in self.sums.items()}


def prefix_taken_names(values: Mapping[str, Any], prefix: str, taken: set[str]) -> dict[str, Any]:
    """Give each name that is `taken` the prefix, as often as it takes to make a new name."""
    result: dict[str, Any] = {}
    for name, value in values.items():
        if name in taken:
            while name in taken or name in values or name in result:
                name = prefix + name
        result[name] = value
    return result
