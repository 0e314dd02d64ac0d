"""Runs a task's hooks in order. On a GPU, nothing here waits for the device or branches on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from simstate.buffers.defaults import Defaults
from simstate.compute.streams import is_capturing
from simstate.random.counters import COUNTER_LIMIT, resolve_seed, signed
from simstate.vector.arguments import ResetRequest
from simstate.vector.fault_reports import FaultReporter
from simstate.vector.faults import Faults
from simstate.vector.nan_checks import Screen
from simstate.vector.results import (
    Transition,
    check_rows,
    copy_rows,
    map_tensors,
    read_outcome,
    with_masks,
)
from simstate.vector.task import Task
from simstate.vector.termination import Ending


class Episodes:
    """A step takes what `actions` holds. Faults are reported to `alarm`."""

    def __init__(
        self,
        task: Task,
        mode: AutoresetMode,
        length: int | None,
        stagger: bool,
        actions: Tensor,
        alarm: FaultReporter,
    ) -> None:
        self._task = task
        self._scene = task.scene
        self._cursor = task.rng._cursor
        self._cursor.is_moved_by_env = True
        self._mode = mode
        self._observe = task.observe
        self._all = torch.ones(task.num_envs, dtype=torch.bool, device=task.device)
        self._awaits_reset = ~self._all
        self._actions = actions
        awaits_reset = self._awaits_reset if mode is AutoresetMode.NEXT_STEP else None
        self.faults = Faults(self._scene, actions, self._cursor, awaits_reset, alarm.reports)
        self._screen = Screen(list(self._scene.fields.values()), self.faults, alarm.causes)
        self._scene._check_reads(self.faults.check)
        timing = length, stagger, mode is AutoresetMode.SAME_STEP, awaits_reset
        self._ending = Ending(task.rng, self.faults, self._screen, *timing)
        own = (self._cursor.step, self.faults.flags, self.faults.failed)
        self._defaults = Defaults(self._scene._context, [*self._scene._defaults.tensors, *own])
        self._has_substep_hooks = any(
            getattr(getattr(task, hook), "__func__", None) is not getattr(Task, hook)
            for hook in ("before_substep", "after_substep")
        )

    def parts(self) -> dict[str, Tensor]:
        """Live views of the state that an env has beyond its scene's."""
        names = ("seed", "global_id", "episode", "step")
        counters = {f"env/{name}": getattr(self._cursor, name) for name in names}
        return counters | {"env/awaits_reset": self._awaits_reset, "env/fault": self.faults.flags}

    @contextmanager
    def rehearsal(self) -> Iterator[Any]:
        """Yields the first observation of a throwaway episode, and then leaves every env as new."""
        parameters = {parameter: parameter.value for parameter in self._scene.parameters.values()}
        self._cursor.seed.zero_()
        self._cursor.episode.zero_()
        self._ending.follow_seeds()
        self._restart(self._all)
        yield self.observe()
        for parameter, value in parameters.items():
            parameter.set(value)
        self._scene.reset(persistent=True)
        self._scene._engine.overflows.forget()
        self._scene._context.refusals.forget()
        self._cursor.seed.fill_(signed(resolve_seed(None)))
        self._cursor.episode.fill_(-1)
        self._cursor.step.zero_()

    def reset(self, request: ResetRequest) -> Any:
        """Starts episodes as asked, and returns every env's observation."""
        cursor = self._cursor
        mask = request.mask
        seeded = request.seeded
        episode = torch.where(seeded, 0, cursor.episode + 1)
        if request.episode is not None:
            episode = request.episode
            good = self._screen_episodes(request.episode, mask)
            mask = mask & good
            seeded = seeded & good
        cursor.episode.copy_(torch.where(mask, episode, cursor.episode))
        cursor.seed.copy_(torch.where(seeded, request.seed, cursor.seed))
        cursor.global_id.copy_(torch.where(seeded, request.global_id, cursor.global_id))
        self._awaits_reset &= ~mask
        self._ending.follow_seeds()
        self._scene._reset_persistent_fields(seeded)
        self._restart(mask)
        return self.observe(started=mask)

    def run_hooks(self) -> None:
        """Those of a step, without its physics."""
        task = self._task
        substeps = range(self._task.substeps)
        with self._hook("act", self._all):
            task.act(self._actions)
        for i, name in product(substeps, ("before_substep", "after_substep")):
            with self._hook(f"{name}[{i}]", self._all):
                getattr(task, name)(i)
        with self._hook("evaluate", self._all):
            read_outcome(task.evaluate(), self._scene)

    def step(self) -> Transition:
        """The tensors returned are new, though one mask may stand under several keys."""
        self.faults.check()
        live = self.faults.live
        with self._hook("act", live):
            self._task.act(self._actions)
        if self._has_substep_hooks:
            self._run_substeps(live)
        else:
            self._scene._engine.step(self._task.substeps, self.faults.failed)
            self._scene._context.note_step()
        self.faults.check(counter=self._cursor.step)
        with self._hook("evaluate", live):
            *outcome, info = read_outcome(self._task.evaluate(), self._scene)
        if self._mode is AutoresetMode.NEXT_STEP:
            self._autoreset(self._awaits_reset)
        observation = self._read_observation()  # before the verdict, since it may be at fault
        reward, terminated, truncated, fault, resets, others = self._ending(observation, *outcome)
        observation = copy_rows(observation, self.faults.failed)
        info = copy_rows(info, self.faults.void) | {"fault": fault}
        final = {}
        if self._mode is AutoresetMode.SAME_STEP:
            final = {"final_obs": observation, "_final_obs": resets}
            # A graph's results are copied key by key anyway.
            final_info = info if is_capturing(resets.device) else map_tensors(torch.clone, info)
            final |= with_masks({"final_info": final_info}, resets)
            self._autoreset(resets)
            observation = self.observe(started=resets)
        return observation, reward, terminated, truncated, with_masks(info, others) | final

    def observe(self, started: Tensor | None = None) -> Any:
        """A copy of the observation. A NaN in it is a fault of the envs in the mask `started`."""
        observation = self._read_observation()
        if started is None:
            return copy_rows(observation, self.faults.failed)
        return self._screen.first_observation(observation, started)

    def resume(self) -> Any:
        """The observation after `parts` were written from outside."""
        self.faults.follow_flags()
        self._ending.follow_seeds()
        if self._mode is not AutoresetMode.NEXT_STEP:
            self._awaits_reset.zero_()
        return self.observe()

    def close(self) -> None:
        vars(self).pop("_defaults", None)  # it holds the engine's arrays

    def _screen_episodes(self, episode: Tensor, mask: Tensor) -> Tensor:
        """Finds the numbers that are in range. The host has not seen those in a CUDA tensor."""
        good = (episode >= 0) & (episode < COUNTER_LIMIT)
        refusals = self._scene._context.refusals
        problem = "episode must be at least 0 and below 2**32, and is not for env "
        refusals.post(refusals.code(ValueError, problem), mask & ~good)
        return good

    def _run_substeps(self, live: Tensor) -> None:
        task = self._task
        context = self._scene._context
        engine = self._scene._engine
        try:
            for i in range(task.substeps):
                with self._hook(f"before_substep[{i}]", live):
                    task.before_substep(i)
                engine.step(1, self.faults.failed)
                self.faults.check()
                context.inertia_is_unchanged = True  # until a setter says otherwise
                with self._hook(f"after_substep[{i}]", live):
                    task.after_substep(i)
        finally:
            context.inertia_is_unchanged = False

    def _restart(self, mask: Tensor, counter: Tensor | None = None) -> None:
        self._defaults.restore(mask, counter)
        with self._hook("reset", mask):
            self._task.reset()
        self._scene._control_memory.restart(mask)

    def _autoreset(self, mask: Tensor) -> None:
        if mask.is_cuda or mask.any():  # asking is free on a CPU, and no result depends on it
            self._restart(mask, counter=self._cursor.episode)

    def _read_observation(self) -> Any:
        """The tensors returned may be the task's own."""
        with self._hook("observe", None):
            return check_rows("the observation", self._observe(), self._scene)

    @contextmanager
    def _hook(self, name: str, scope: Tensor | None) -> Iterator[None]:
        """`name` is part of the key of every draw in the hook, so it can never change."""
        with self._scene._context.running(name, scope), self._cursor.running(name):
            yield
