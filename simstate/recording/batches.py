"""Reruns recorded trajectories side by side in one batch, and collects their observations."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium.vector.utils import create_empty_array

from simstate.recording import chunks
from simstate.recording.folder import Manifest
from simstate.recording.replay import (
    check_actions,
    differences,
    first_start,
    overflowed,
    prepare_step,
    repeat_step,
    step_number,
)
from simstate.recording.step_buffer import NO_SUCCESS, StepBuffer
from simstate.storage.files import Arrays, under
from simstate.vector.actions import ACTION
from simstate.vector.agents import AGENTS
from simstate.vector.env import TaskVectorEnv
from simstate.vector.results import named_leaves


class MismatchError(ValueError):
    """The error for an env that does not repeat a recorded `trajectory`."""

    def __init__(self, message: str, trajectory: Arrays) -> None:
        super().__init__(message)
        self.trajectory = trajectory


@dataclass(frozen=True)
class Rerun:
    """A trajectory that was simulated again from its first stored state.

    Attributes:
        env_id: The position that its env had in the recorded batch.
        number: The number of its episode.
        steps: The recorded columns of `steps`, with the rerun's "success".
        observations: An array with a row more than there are steps, or a dict of such.
        is_as_seen: Whether those are the observations of the recorded run.
    """

    env_id: int
    number: int
    steps: Arrays
    observations: Any
    is_as_seen: bool

    @property
    def length(self) -> int:
        """The number of its steps."""
        return len(self.steps["reward"])

    @property
    def actions(self) -> Any:
        """An array with a row for each step, or a dict of such."""
        return chunks.tree_of(ACTION, self.steps)

    @property
    def agents(self) -> dict[str, Arrays]:
        """Each agent's own results at every step, if the task has several."""
        return chunks.tree_of(AGENTS, self.steps)

    @property
    def success(self) -> bool | None:
        """Whether its last step succeeded, or `None` if the task does not say."""
        return as_success(self.steps["success"][-1])


def as_success(stored: int) -> bool | None:
    """Return what a value in the column "success" stands for."""
    return None if stored == NO_SUCCESS else bool(stored)


def replayable_steps(trajectory: Arrays) -> Arrays:
    """Return a trajectory's columns of `steps`, from its first stored state on."""
    first = first_start(trajectory)
    return {name: column[first:] for name, column in under("steps/", trajectory).items()}


def sharing_parameters(trajectories: Iterable[Arrays]) -> Iterator[list[Arrays]]:
    """Divide trajectories, in their order, into groups whose parameters agree at every step."""
    group: list[Arrays] = []
    longest = b""
    for trajectory in trajectories:
        rows = replayable_steps(trajectory)["parameters"]
        columns = [
            x[rows].reshape(len(rows), -1) for x in under("parameters/", trajectory).values()
        ]
        history = np.hstack([x.view(np.uint8) for x in columns]).tobytes() if columns else b""
        if not (history.startswith(longest) or longest.startswith(history)):
            yield group
            group, longest = [], b""
        group.append(trajectory)
        longest = max(longest, history, key=len)
    yield group


def rerun_together(
    env: TaskVectorEnv, manifest: Manifest, trajectories: Sequence[Arrays]
) -> list[Rerun]:
    """Rerun up to `num_envs` trajectories that share their parameters, and check every step.

    An env that has no trajectory, or has finished its own, repeats some action and is ignored.
    """
    padded = [*trajectories, *[trajectories[-1]] * (env.num_envs - len(trajectories))]
    firsts = [first_start(each) for each in padded]
    steps = [replayable_steps(each) for each in padded]
    lengths = [len(each["reward"]) for each in steps[: len(trajectories)]]
    successes = np.zeros((max(lengths), env.num_envs), np.int8)
    is_as_seen = [True] * len(lengths)
    kept = [create_empty_array(env.single_observation_space, n + 1) for n in lengths]
    leaves = [named_leaves({"": each}) for each in kept]

    def keep(observation: Any, time: int, slots: list[int]) -> None:
        for name, tensor in named_leaves({"": observation}).items() if slots else ():
            rows = (tensor if len(slots) == len(tensor) else tensor[slots]).cpu().numpy()
            for slot, row in zip(slots, rows, strict=True):
                leaves[slot][name][time] = row

    def prepare(time: int, slots: Iterable[int]) -> Any:
        following = {slot: (padded[slot], firsts[slot] + time) for slot in slots}
        return prepare_step(env, manifest.provenance, following, is_first=time == 0)

    try:
        keep(prepare(0, range(env.num_envs)), 0, list(range(len(lengths))))
        check_actions(env, steps[0])
    except ValueError as error:
        raise MismatchError(str(error), padded[0]) from error

    buffer = StepBuffer(env, list(range(env.num_envs)), 1, False, under("starts/", padded[0]))
    env.runner.observers.append(buffer)
    try:
        for time in range(max(lengths)):
            live = [slot for slot, length in enumerate(lengths) if time < length]
            if time:
                prepare(time, live)
            actions = {
                name: np.stack([x[name][min(time, len(x[name]) - 1)] for x in steps])
                for name in env.runner.episodes.actions.parts
            }
            (observation, *_, info), now = repeat_step(env, buffer, manifest, actions)
            hashes = now.pop("observation_hash")  # other observations are what a rerun is for
            for slot in live:
                is_as_seen[slot] &= hashes[slot] == steps[slot]["observation_hash"][time]
                _check_step(padded[slot], firsts[slot] + time, now, slot)
            successes[time] = now["success"]
            # Where the same step resets an env, its observation is already of the next episode.
            resets = info.get("_final_obs", torch.zeros(env.num_envs, dtype=torch.bool)).tolist()
            keep(observation, time + 1, [slot for slot in live if not resets[slot]])
            keep(info.get("final_obs"), time + 1, [slot for slot in live if resets[slot]])
    finally:
        env.runner.observers.remove(buffer)

    reruns = []
    for slot, trajectory in enumerate(trajectories):
        success = successes[: lengths[slot], slot]
        if overflowed(trajectory, -1):  # it has room here, so end it as the fault did
            success[-1] = min(success[-1], 0)
            for array in leaves[slot].values():
                array[-1] = 0
        env_id, number = (int(trajectory[f"runs/{name}"][0]) for name in ("env", "episode"))
        columns = steps[slot] | {"success": success}
        as_seen = is_as_seen[slot] or overflowed(trajectory, -1)
        reruns.append(Rerun(env_id, number, columns, kept[slot], as_seen))
    return reruns


def _check_step(trajectory: Arrays, i: int, now: Arrays, slot: int) -> None:
    """Raise unless the row `slot` of a step's columns repeats step `i` of a trajectory."""
    found = {name: column[slot : slot + 1] for name, column in now.items()}
    recorded = chunks.row(trajectory, "steps", i)
    if (differs := differences(found, recorded)) and not overflowed(trajectory, i):
        env, episode = (trajectory[f"runs/{name}"][0] for name in ("env", "episode"))
        raise MismatchError(
            f"env {env}, episode {episode} differs at step {step_number(trajectory, i)} in "
            f"{', '.join(differs)}",
            trajectory,
        )
