"""Runs a task's hooks in order. On a GPU, nothing here waits for the device or branches on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from simstate.buffers.defaults import Defaults
from simstate.random.counters import COUNTER_LIMIT, Counters, resolve_seed, signed
from simstate.scene.simulation import Simulation
from simstate.vector.actions import ActionBuffer
from simstate.vector.agents import AGENTS, Agents
from simstate.vector.arguments import ResetRequest
from simstate.vector.fault_reports import FaultReporter
from simstate.vector.faults import Faults
from simstate.vector.nan_checks import NanChecks
from simstate.vector.reset_options import ResetOptions
from simstate.vector.results import (
    Info,
    Transition,
    as_outcome,
    check_rows,
    copy_rows,
    map_tensors,
    read_outcome,
    with_masks,
)
from simstate.vector.task import Task
from simstate.vector.task_code import TaskCode
from simstate.vector.termination import StepResults, Termination, TimeLimit


class _Hooks:
    """The hooks that can be compiled, as functions of no arguments whose results are checked."""

    def __init__(self, task: Task, actions: ActionBuffer, agents: Agents | None) -> None:
        self._task = task
        self._actions = actions
        self._agents = agents
        self._observe = task.observe  # its own, before the env takes over that name

    def act(self) -> None:
        self._task.act(map_tensors(lambda x: x, self._actions.value))  # in dicts of its own

    def evaluate(self) -> tuple[Tensor, Tensor, Tensor, Info, dict[str, Tensor]]:
        """Return each env's reward, terminated, truncated and info, and its agents' results."""
        outcome = as_outcome(self._task.evaluate())
        of_agents: dict[str, Tensor] = {}
        if self._agents is not None:
            outcome, of_agents = self._agents.combine(outcome)
        return *read_outcome(outcome, self._task.scene), of_agents

    def observe(self) -> Any:
        return check_rows("the observation", self._observe(), self._task.scene)


class Episodes:
    """The episodes of a batch, whose counters it moves.

    Attributes:
        counters: Each env's seed, global id, episode and step.
        actions: The buffer from which a step takes its actions.
        agents: The task's agents, or `None` if it names none.
        reset_options: The task's own options of a reset.
        awaits_reset: A mask of the envs whose next step only resets them.
    """

    def __init__(
        self,
        task: Task,
        simulation: Simulation,
        counters: Counters,
        mode: AutoresetMode,
        limit: TimeLimit,
        actions: ActionBuffer,
        agents: Agents | None,
        reset_options: ResetOptions,
        reporter: FaultReporter,
    ) -> None:
        self.counters = counters
        self.actions = actions
        self.agents = agents
        self.reset_options = reset_options
        self._task = task
        self._scene = task.scene
        self._simulation = simulation
        self._context = simulation.context
        self._stepper = simulation.stepper
        self._mode = mode
        self._limit = limit
        self._hooks = _Hooks(task, actions, agents)
        self._all = torch.ones(task.num_envs, dtype=torch.bool, device=task.device)
        self.awaits_reset = ~self._all
        awaits_reset = self.awaits_reset if mode is AutoresetMode.NEXT_STEP else None
        faults = Faults(simulation, actions, counters, awaits_reset, reporter.reports)
        self.faults = faults
        self.nan_checks = NanChecks(simulation.contents, faults, reporter.causes)
        self._stepper.check_reads_with(faults.check)
        timing = mode is AutoresetMode.SAME_STEP, awaits_reset
        self._termination = Termination(limit, counters, faults, self.nan_checks, *timing)
        own = (counters.step, faults.flags, faults.failed)
        self._defaults = Defaults(self._context, [*simulation.renewed, *own])
        self._has_substep_hooks = _overrides(task, "before_substep", "after_substep")
        self._has_end_hook = _overrides(task, "end_episode")

    def parts(self) -> dict[str, Tensor]:
        """Return live views of the state that an env has beyond its scene's."""
        names = ("seed", "global_id", "episode", "step")
        counters = {f"env/{name}": getattr(self.counters, name) for name in names}
        return counters | {"env/awaits_reset": self.awaits_reset, "env/fault": self.faults.flags}

    @contextmanager
    def rehearsal(self) -> Iterator[Any]:
        """Yield the first observation of a throwaway episode, and then leave every env as new."""
        parameters = {parameter: parameter.value for parameter in self._scene.parameters.values()}
        self.counters.seed.zero_()
        self.counters.episode.zero_()
        self._limit.follow_seeds()
        self._restart(self._all)
        yield self.observe()
        for parameter, value in parameters.items():
            parameter.set(value)
        self._scene.reset(persistent=True)
        self._simulation.engine.overflows.forget()
        self._context.refusals.forget()
        self.counters.seed.fill_(signed(resolve_seed(None)))
        self.counters.episode.fill_(-1)
        self.counters.step.zero_()

    def reset(self, request: ResetRequest) -> Any:
        """Start episodes as asked, and return every env's observation."""
        counters = self.counters
        mask = request.mask
        seeded = request.seeded
        episode = torch.where(seeded, 0, counters.episode + 1)
        if request.episode is not None:
            episode = request.episode
            good = self._check_episodes(episode, mask)
            mask = mask & good
            seeded = seeded & good
        counters.episode.copy_(torch.where(mask, episode, counters.episode))
        counters.seed.copy_(torch.where(seeded, request.seed, counters.seed))
        counters.global_id.copy_(torch.where(seeded, request.global_id, counters.global_id))
        self.awaits_reset &= ~mask
        self._limit.follow_seeds()
        self._simulation.reset_persistent_fields(seeded)
        self._restart(mask)
        return self.observe(started=mask)

    def run_hooks(self) -> None:
        """Run the hooks of a step without its physics."""
        self.run_control_hooks()
        with self._hook("evaluate", self._all):
            self._hooks.evaluate()
        self._end(self._all)

    def run_control_hooks(self) -> None:
        """Run `act` and the hooks of the substeps, without the physics."""
        task = self._task
        with self._hook("act", self._all):
            self._hooks.act()
        for i, name in product(range(task.substeps), ("before_substep", "after_substep")):
            with self._hook(f"{name}[{i}]", self._all):
                getattr(task, name)(i)

    def fuse_hooks(self) -> None:
        """Replace `act`, `evaluate` and `observe` by their compiled forms, which runs them."""
        from simstate.vector.fusion.program import Hook, fuse  # slow to import

        task = self._task
        live = self.faults.live
        for name, scope in (("act", live), ("evaluate", live), ("observe", None)):
            running = partial(self._hook, name, scope)
            hook = Hook(
                name, getattr(self._hooks, name), running, task.device, TaskCode(type(task))
            )
            setattr(self._hooks, name, fuse(hook))

    def step(self, will_be_copied: bool = False) -> Transition:
        """Take a step, and return its results as new tensors.

        One mask may stand under several keys. So may any tensor if the results `will_be_copied`.
        """
        observation, results, info = self.advance(observes=True, resets=True)
        reward, terminated, truncated, _, resets, others = results
        final = {}
        if self._mode is AutoresetMode.SAME_STEP:
            final = {"final_obs": observation, "_final_obs": resets}
            final_info = info if will_be_copied else map_tensors(torch.clone, info)
            final |= with_masks({"final_info": final_info}, resets)
            self._autoreset(resets)
            observation = self.observe(started=resets)
        return observation, reward, terminated, truncated, with_masks(info, others) | final

    def advance(self, observes: bool, resets: bool) -> tuple[Any, StepResults, Info]:
        """Take a step as far as `end_episode`, and return its observation, results and info.

        Args:
            observes: Whether to run `observe`. If not, the observation is `None`.
            resets: Whether to reset the envs that await it.
        """
        if self.agents is not None:
            self.agents.idle_those_who_left(self.actions)
        self.faults.check()
        live = self.faults.live
        with self._hook("act", live):
            self._hooks.act()
        if self._has_substep_hooks:
            self._run_substeps(live)
        else:
            self._stepper.step(self._task.substeps, self.faults.failed, hook_follows=True)
        self.faults.check(counter=self.counters.step)
        with self._hook("evaluate", live):
            *outcome, info, of_agents = self._hooks.evaluate()
        if resets and self._mode is AutoresetMode.NEXT_STEP:
            self._autoreset(self.awaits_reset)
        # It comes first, since a NaN in it ends the episode.
        observation = self._read_observation() if observes else None
        results = self._termination(observation, *outcome)
        if observes:
            observation = copy_rows(observation, self.faults.failed)
        info = copy_rows(info, self.faults.void) | {"fault": results.fault}
        if self.agents is not None:
            info[AGENTS] = self.agents.report(of_agents, self.faults.void, results.terminated)
        if self._has_end_hook:
            self._end((results.terminated | results.truncated) & ~self.faults.void)
        return observation, results, info

    def has_ended(self) -> Tensor:
        """Return a mask of the envs that await their reset, or have reached their time limit."""
        return self.awaits_reset | self._limit.is_reached()

    def observe(self, started: Tensor | None = None) -> Any:
        """Return a copy of the observation. A NaN in it is a fault of the envs in `started`."""
        observation = self._read_observation()
        if started is None:
            return copy_rows(observation, self.faults.failed)
        return self.nan_checks.first_observation(observation, started)

    def follow_state(self) -> None:
        """Bring what follows from `parts` up to date, after they were written from outside."""
        self.faults.follow_flags()
        self._limit.follow_seeds()

    def resume(self) -> Any:
        """Return the observation after `parts` were written from outside."""
        self.follow_state()
        if self._mode is not AutoresetMode.NEXT_STEP:
            self.awaits_reset.zero_()
        return self.observe()

    def close(self) -> None:
        """Let go of the engine's arrays."""
        vars(self).pop("_defaults", None)

    def _check_episodes(self, episode: Tensor, mask: Tensor) -> Tensor:
        """Find the numbers that are in range. The host has not seen those in a CUDA tensor."""
        good = (episode >= 0) & (episode < COUNTER_LIMIT)
        refusals = self._context.refusals
        problem = "episode must be at least 0 and below 2**32, and is not for env "
        refusals.post(refusals.code(ValueError, problem), mask & ~good)
        return good

    def _run_substeps(self, live: Tensor) -> None:
        task = self._task
        with self._stepper.substepping():
            for i in range(task.substeps):
                with self._hook(f"before_substep[{i}]", live):
                    task.before_substep(i)
                self._stepper.step(1, self.faults.failed)
                self.faults.check()
                with self._hook(f"after_substep[{i}]", live):
                    task.after_substep(i)

    def _end(self, mask: Tensor) -> None:
        if mask.is_cuda or mask.any():
            with self._hook("end_episode", mask):
                self._task.end_episode()

    def _restart(self, mask: Tensor, counter: Tensor | None = None) -> None:
        self._defaults.restore(mask, counter)
        with self._hook("reset", mask):
            self._task.reset()
        self._simulation.finish_reset(mask)

    def _autoreset(self, mask: Tensor) -> None:
        if mask.is_cuda or mask.any():  # asking is free on a CPU, and no result depends on it
            self._restart(mask, counter=self.counters.episode)

    def _read_observation(self) -> Any:
        """Run the observe hook. The tensors returned may be the task's own."""
        with self._hook("observe", None):
            return self._hooks.observe()

    @contextmanager
    def _hook(self, name: str, scope: Tensor | None) -> Iterator[None]:
        """Run a hook. Its `name` is part of the key of every draw in it, so it can never change."""
        with self._stepper.hook(), self._context.running(name, scope), self.counters.running(name):
            yield


def _overrides(task: Task, *hooks: str) -> bool:
    """Tell whether a task defines any of these hooks."""
    return any(getattr(getattr(task, x), "__func__", None) is not getattr(Task, x) for x in hooks)
