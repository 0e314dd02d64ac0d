"""Plays numbered episodes in one batch of envs after another, and keeps their statistics."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from simstate.compute.tensors import tensors_in
from simstate.console.video import VideoClip
from simstate.evaluation.options import EpisodeOptions
from simstate.evaluation.policy import BlockPolicy
from simstate.rl.batch import Statistics, Totals
from simstate.structs.names import list_briefly
from simstate.vector.env import TaskVectorEnv
from simstate.vector.faults import GROWING
from simstate.vector.results import Info, Transition, without_masks

MOST_STEPS = 10_000  # of an episode that has no time limit
_GPU_PERIOD = 32  # steps between two looks at whether all episodes have ended, which wait


class Player:
    """Plays episode 0 of the global ids `ids`. Use it inside `playing`.

    The envs of a batch start together, so that the episodes of a policy's block are at one step.
    An env whose episode has ended goes on, and nothing that it then does is counted.

    Args:
        env: A vector env that gives tensors, with its wrappers.
        policy: What acts in it.
        ids: The global ids of the episodes.
        seed: Their seed.
        options: Their reset options.
        cut_at: The step at which to score the episodes that have no time limit. Without it, one
            that lasts `MOST_STEPS` is an error.
    """

    def __init__(
        self,
        env: Any,
        policy: BlockPolicy,
        ids: range,
        seed: int,
        options: EpisodeOptions,
        cut_at: int | None,
    ) -> None:
        self._env = env
        self._core: TaskVectorEnv = env.unwrapped
        self._policy = policy
        self._ids = ids
        self._seed = seed
        self._options = options
        self._cut_at = cut_at
        self._parameters = {each: each.value for each in self._core.scene.parameters.values()}
        self._is_checked = False

    @contextmanager
    def playing(self) -> Iterator[None]:
        """Mute the env's reports of faults, which include those of episodes that do not count."""
        reporter = self._core.runner.reporter
        self._poll()  # the faults from before are the caller's
        on_fault, reporter.on_fault = reporter.on_fault, "ignore"
        try:
            with self._policy.isolated():
                yield
        finally:
            reporter.on_fault = on_fault
            reporter.forget()
            self._restore_parameters()

    def play(self, progress: bool) -> tuple[Statistics, Tensor]:
        """Return every episode's statistics and the bits of its `Fault`, on the CPU."""
        results = []
        # With `miniters`, the bar shows the step also while no episode ends.
        bar = tqdm(self._ids, desc="evaluating", unit="episode", miniters=0, disable=not progress)
        with bar:
            first = self._ids.start
            while first < self._ids.stop:
                ids = self._batch_from(first)
                results.append(self._play_with_room(ids, bar))
                first = ids.stop
        tables, faults = zip(*results, strict=True)
        return {name: torch.cat([x[name] for x in tables]) for name in tables[0]}, torch.cat(faults)

    def film(self, clip: VideoClip, frames: int) -> None:
        """Play the first batch again, and add its first `frames` states to `clip`."""
        for _ in islice(self._steps(self._batch_from(self._ids.start)), frames):
            clip.add_frame()

    def _batch_from(self, first: int) -> range:
        """Return the global ids that are played together. Memory holds one block's episodes."""
        stop = min(first + self._core.num_envs, self._ids.stop)
        width = self._policy.width
        if self._policy.has_memory:
            stop = min(stop, first - first % width + width)
        return range(first, stop)

    def _play_with_room(self, ids: range, bar: "tqdm[Any]") -> tuple[Statistics, Tensor]:
        """Play a batch, and again for as long as an overflow cuts an episode short.

        Which episodes that hits depends on the batch, and a larger capacity changes no other bit.
        """
        overflows = self._core.scene.simulation.engine.overflows
        while True:
            room = overflows.capacities
            statistics, faults = self._play(ids, bar)
            self._poll()  # which grows what has overflowed
            if not (faults & GROWING).any() or overflows.capacities is room:
                return statistics, faults

    def _play(self, ids: range, bar: "tqdm[Any]") -> tuple[Statistics, Tensor]:
        core = self._core
        limit = core.episode_length or self._cut_at or MOST_STEPS
        period = _GPU_PERIOD if core.device.type == "cuda" else 1
        totals = Totals(core.num_envs, core.device, core.task.possible_agents)
        running = torch.arange(core.num_envs, device=core.device) < len(ids)
        faults = torch.zeros_like(running, dtype=torch.int32)
        kept: Statistics = {}
        for step, transition in enumerate(islice(self._steps(ids), limit + 1)):
            if transition is None:
                continue
            _, reward, terminated, truncated, extras = transition
            info = _entries_of(extras.get("final_info", extras))
            done = terminated | truncated
            for name, values in totals.add(reward, terminated, done, info).items():
                kept[name] = torch.where(running, values, kept.get(name, values))
            faults = torch.where(running, info["fault"], faults)
            running = running & ~done
            if step % period == 0 or step == limit:
                left = int(running.sum())
                bar.set_postfix_str(f"step {step}", refresh=False)
                bar.update(ids.stop - self._ids.start - left - bar.n)
                if not left:
                    break
        else:
            if self._cut_at is None:
                unended = [str(ids[i]) for i in running.nonzero()[:, 0].tolist()]
                raise RuntimeError(
                    f"episodes have not ended after {limit:,} steps: {list_briefly(unended)}. "
                    "Give them a time limit, with episode_length"
                )
            bar.update(left)
        return {name: x[: len(ids)].cpu() for name, x in kept.items()}, faults[: len(ids)].cpu()

    def _steps(self, ids: range) -> Iterator[Transition | None]:
        """Start the episodes `ids` and yield `None`, and then yield each step's results."""
        observation = self._start(ids)
        yield None
        for step in count():
            transition = self._env.step(self._policy.act(observation, ids, step))
            if not self._is_checked:
                self._policy.check(observation, transition[0], ids)
                self._is_checked = True
            observation = transition[0]
            yield transition

    def _start(self, ids: range) -> Any:
        """Reset the envs to the global ids from `ids.start`, and return their observation.

        A seeded reset also returns the persistent fields to their defaults.
        """
        self._restore_parameters()
        options = self._options.of_batch(ids.start - self._ids.start, len(ids))
        counters = self._core.runner.episodes.counters
        own = counters.env_offset
        try:
            counters.env_offset = ids.start
            observation, _ = self._env.reset(seed=self._seed, options=options)
        finally:
            counters.env_offset = own
        if not tensors_in(observation):
            raise TypeError(
                "evaluate needs an env that gives tensors, so leave out output='numpy' and "
                "ArrayConversion. The policy may convert its input, and return arrays"
            )
        return observation

    def _restore_parameters(self) -> None:
        """Undo what the hooks have written to the parameters, which no reset does."""
        for parameter, value in self._parameters.items():
            parameter.set(value)

    def _poll(self) -> None:
        """Wait for the device, and act on the bad input and the faults that it has met."""
        self._core.scene.check()
        self._core.runner.reporter.poll()


def _entries_of(info: Info) -> Info:
    """Drop the masks, and the sums of a `RecordEpisodeStatistics`, which are zero until the end."""
    entries = without_masks(info).items()
    return {k: x for k, x in entries if not (isinstance(x, dict) and x.keys() == {"r", "l", "t"})}
